"""A training run that has been cut short is resumed only with the settings that it began with."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from bfdet_ray.config import Config, settings
from bfdet_ray.errors import BFDetError, Diverged
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.storage import Row

STATE_FILE = "state.pt"
FILE = "checkpoints/unfinished.json"
# The settings that change what is trained, by how their keys begin and end.
DECIDE_BASE = ("seed", "precision", "data.", "detector.", "base.")
DECIDE_MODEL = (*DECIDE_BASE, "vlm.", "label.", "train.", "llm.model", "llm.temperature", "llm.top_p", "llm.max_tokens")
NEUTRAL = (
    ".workers",
    ".checkpoint_every",
    ".cache_gb",
    ".root",
    "detector.batch_size",
    ".detections",
    ".merge",
    ".trust_pickle",
    ".compile",
)
# They decide which photos are held back from training.
VALIDATION = {"data.val_images", "data.val_annotations"}
AFTER_BASE = (
    "data.captions",
    "data.image_labels",
    "data.weak_images",
    "data.caption_nouns",
    "data.teacher_vectors",
    "detector.proposals",
)


def whole_checkpoints(folder: str) -> list[str]:
    """Their names sort by step."""
    files = storage.list_files(folder) if storage.is_folder(folder) else {}
    return [name.removesuffix(f"/{STATE_FILE}") for name in files if name.endswith(f"/{STATE_FILE}")]


def check_resumable(config: Config, base_only: bool = False) -> None:
    """Refuse, before anything is relabelled or retrained, settings that an unfinished run cannot go on with."""
    if not (earlier := _unfinished(config)) or (base_only and not earlier["base"]):
        return
    now = _deciding(config, earlier["base"])
    if changed := [key for key, value in earlier["settings"].items() if now.get(key, value) != value]:
        named = "; ".join(f"{key} was {earlier['settings'][key]!s:.60}, and is {now[key]!s:.60}" for key in changed)
        why = " (the validation set decides which photos are trained on)" * bool(VALIDATION.intersection(changed))
        raise BFDetError(_refusal(config, earlier, named + why))


@contextmanager
def in_progress(config: Config, checkpoints: str, base: bool) -> Iterator[None]:
    marker = f"{config.output}/{FILE}"
    # A stage's folder is named by its inputs. The settings are the same, so one of the files has changed.
    if (earlier := _unfinished(config)) and _name(earlier["checkpoints"]) != _name(checkpoints):
        raise BFDetError(_refusal(config, earlier, "its photos, annotations, labels or models have changed"))
    storage.write_json(marker, {"checkpoints": checkpoints, "base": base, "settings": _deciding(config, base)})
    try:
        yield
    except Diverged:  # There is nothing to go on with, and the cure is another setting.
        storage.delete(marker)
        raise
    storage.delete(marker)


def _name(checkpoints: str) -> str:
    return checkpoints.removesuffix("/checkpoints").rpartition("/")[2]


def _unfinished(config: Config) -> Row | None:
    marker = f"{config.output}/{FILE}"
    earlier = storage.read_json(marker) if storage.exists(marker) else None
    return earlier if earlier and whole_checkpoints(earlier["checkpoints"]) else None


def _deciding(config: Config, base: bool) -> Row:
    values = config.model_dump(mode="json")
    keys = [key for key, _ in settings() if key.startswith(DECIDE_BASE if base else DECIDE_MODEL)]
    keys = [key for key in keys if not key.endswith(NEUTRAL) and not (base and key in AFTER_BASE)]
    return {key: values[key.split(".")[0]][key.split(".")[1]] if "." in key else values[key] for key in keys}


def _refusal(config: Config, earlier: Row, cause: str) -> str:
    return (
        f"{config.output} holds an unfinished {'base ' * earlier['base']}training that cannot be resumed: {cause}. "
        f"Restore that, set another output, or delete {config.output}/{FILE} to start anew"
    )
