"""`bfdet ablate`: the paper's Figures 4 and 6. Each variant labels, trains and is scored, on the run's own stages."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bfdet_ray.config import Config
from bfdet_ray.errors import BFDetError, NoLabels
from bfdet_ray.evaluation.bootstrap import Estimate
from bfdet_ray.reporting.figures import draw_ablations
from bfdet_ray.runtime import console, storage
from bfdet_ray.runtime.run import Run
from bfdet_ray.runtime.storage import Row
from bfdet_ray.stages import Stages
from bfdet_ray.training.unfinished import check_resumable

CONTROL = "control"
VARIANTS: dict[str, dict[str, Any]] = {
    "full": {},
    "no scene reasoning": {"scene_choice": "none"},
    # The LLM is the only source of names, so what goes is CLIP's check of them.
    "no object reasoning": {"beta": 0.0},
    "no mask": {"scene_choice": "unmasked"},
    "wrong scene": {"scene_choice": "wrong"},
    "literal equations": {"scale": 1.0, "centred": False, "rivals": False, "scene_prior": 0.0},
}
SWEEPS = {"alpha": (0.2, 0.9), "beta": (0.8,)}


def ablate(config: Config) -> str:
    """Write `ablations/results.json` and `ablations/figures.svg`, and return where the figures are."""
    if config.provenance["mode"] != "discover" or not config.label.discovers or not config.train.bfdet_weight:
        given = "label.vocabulary, label.review, train.labels and train.bfdet_weight"
        raise BFDetError(f"the ablations are of discover mode: unset {given}")
    variants = VARIANTS | {f"{key} {value}": {key: value} for key, values in SWEEPS.items() for value in values}
    with Run(config) as run:
        (stages := Stages(run)).check()
        if not stages.val_index:
            raise BFDetError("the ablations are scored on data.val_annotations, which is not set")
        with _variant(run, CONTROL, {"rounds": 0}, {"bfdet_weight": 0.0}) as own:
            control = own.resampled_scores()
        rows = [{"name": CONTROL, "labels": 0, "ap50": _estimates(control)}]
        for name, settings in variants.items():
            label = config.label.model_copy(update=settings)
            row: Row = {"name": name, "settings": settings, "alpha": label.alpha, "beta": label.beta}
            try:
                with _variant(run, name, settings, {}) as own:
                    scores, counts = own.resampled_scores(), own.labels.summary["counts"]
            except NoLabels as error:
                rows.append(row | {"labels": 0, "failure": str(error)})
                continue
            gains = _estimates({group: draws - control[group] for group, draws in scores.items()})
            rows.append(
                row | {"labels": sum(counts.values()), "names": len(counts), "ap50": _estimates(scores), "gain": gains}
            )
        folder = f"{config.output}/ablations"
        storage.write_json(
            f"{folder}/results.json",
            {**config.provenance, "seed": config.seed, "merge": config.detector.merge, "variants": rows},
        )
        storage.write_bytes(f"{folder}/figures.svg", draw_ablations(rows, list(SWEEPS)))
    return f"{folder}/figures.svg"


@contextmanager
def _variant(run: Run, name: str, label: Row, train: Row) -> Iterator[Stages]:
    console.say(f"ablation: {name}")
    config = run.config
    changes = {
        "label": config.label.model_copy(update=label),
        "train": config.train.model_copy(update=train),
        "output": f"{config.output}/ablations/{name.replace(' ', '-')}",
        "stages": config.stages or f"{config.output}/stages",
    }
    with Run(config.model_copy(update=changes), within=run) as own:
        own.claim_folder()
        check_resumable(own.config)
        own.save_config()
        yield Stages(own)


def _estimates(scores: Row) -> Row:
    return {group: Estimate.of(draws)._asdict() for group, draws in scores.items()}
