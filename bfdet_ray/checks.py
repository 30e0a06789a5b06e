"""Settings that are valid alone, but wrong for this data."""

from __future__ import annotations

import difflib
import os
from itertools import product

from bfdet_ray.config import Config
from bfdet_ray.config.data import BELOW_ROOT
from bfdet_ray.data.names import name_key, singular
from bfdet_ray.errors import BFDetError
from bfdet_ray.evaluation.choice import check_evaluator
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.hub import pin
from bfdet_ray.runtime.storage import Row

MISSPELT = 0.8


def check_locations(config: Config) -> None:
    """A run must not replace its own input, lose its output, or find late that a model is missing."""
    _check_present(config)
    for key, source, folder in (
        ("detector.weights", config.detector.weights, "model"),
        ("train.labels", config.train.labels, "labels"),
        ("data.annotations", config.data.annotations, "labels"),
        ("data.val_annotations", config.data.val_annotations, "labels"),
    ):
        if source and f"{os.path.realpath(source)}/".startswith(f"{os.path.realpath(f'{config.output}/{folder}')}/"):
            raise BFDetError(f"{key} is in this run's own {folder}/, which it would overwrite: set another output")
    if "/runtime_resources/working_dir_files/" in config.output:
        raise BFDetError("output is in the job's temporary working directory, which Ray deletes: give a whole path")
    for source in (config.detector.weights, config.vlm.model, config.llm.model):
        if source and source.startswith("/") and not (source == config.llm.model and config.llm.url):
            pin(source)
    if config.vlm.model.startswith("/") and not storage.exists(f"{config.vlm.model}/open_clip_config.json"):
        raise BFDetError(f"vlm.model={config.vlm.model} is not an open_clip model")


def _check_present(config: Config) -> None:
    """Name every missing input at once."""
    data = config.data
    inputs = {f"data.{key}": getattr(data, key) for key in BELOW_ROOT} | {"train.labels": config.train.labels}
    missing = {key: place for key, place in inputs.items() if place and not storage.exists(place)}
    if not missing:
        return
    message = "; ".join(f"{key}: {place} does not exist" for key, place in missing.items())
    for dataset in ("lvis", "coco"):
        if data.root and any(f"{place}/".startswith(f"{data.root}/{dataset}/") for place in missing.values()):
            raise BFDetError(f"{message}. `bfdet fetch {dataset} --root {data.root}` downloads the official files")
    raise BFDetError(message)


def check_classes(config: Config, known: list[str], train: Row, val: Row | None) -> None:
    """A misspelt novel class would be trained on, or left out of the novel score, and nothing would show it."""
    if val and not val["annotated"]:
        raise BFDetError(f"{config.data.val_annotations} has no boxes to score against")
    if val:
        check_evaluator(config.evaluator, val["lvis"])
    if config.detector.on_detectron and not train["annotated"]:
        raise BFDetError(f"{config.data.annotations} has no boxes of a known class for {config.detector.kind} to learn")
    if config.detector.masks and not train["segmented"]:
        raise BFDetError(
            f"{config.data.annotations} has no segmentations to learn masks from: set detector.masks=false"
        )
    listed = {*train["listed"], *(val["listed"] if val else [])}
    held_out = {name_key(name) for name in config.data.novel}
    if config.data.known and train["annotated"]:
        raise BFDetError("set data.known or data.annotations, not both: the annotated boxes give the known names")
    for name, other in product(sorted(held_out), map(name_key, known)):
        alike = name[:3] == other[:3] and "s" in name[-1] + other[-1]  # Spares most runs the import of inflect.
        if alike and singular(name) == singular(other):
            raise BFDetError(f"data.novel has '{name}', but '{other}' is a known class; did you mean '{other}'?")
    if unlisted := sorted({name_key(name) for name in config.data.ignored} - listed):
        raise BFDetError(f"data.ignored has '{unlisted[0]}', which no annotation file lists")
    for name in sorted(held_out - listed):
        if nearest := difflib.get_close_matches(name, listed - held_out, n=1, cutoff=MISSPELT):
            raise BFDetError(f"data.novel has '{name}', which no annotation file lists; did you mean '{nearest[0]}'?")
        if val:
            raise BFDetError(f"data.novel has '{name}', which no annotation file lists, so it cannot be scored")
