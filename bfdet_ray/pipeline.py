"""Each command as a function. It first runs the earlier stages that are missing or out of date."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from bfdet_ray.config import Config
from bfdet_ray.labelling.export import FILE as LABELS_FILE
from bfdet_ray.runtime.run import Run
from bfdet_ray.stages import Stages
from bfdet_ray.training.unfinished import check_resumable


@dataclass(frozen=True)
class Result:
    """What a command found, and where it put it. What the command did not reach is empty or None."""

    photos: int
    known: list[str]
    skipped: list[str]
    counts: dict[str, int] = field(default_factory=dict)
    """Labels by name, commonest first."""
    labels: str | None = None
    model: str | None = None
    metrics: dict[str, Any] | None = None
    report: str | None = None


def check(config: Config) -> Result:
    """Check the settings, the annotations and each image's header. Loads no model."""
    with _stages(config, save_config=False, trains=True) as stages:
        return _result(stages)


def base(config: Config) -> Result:
    """Make the base detector ready. A pretrained one is downloaded, and any other is trained on the known classes."""
    with _stages(config) as stages:
        return _result(stages, model=stages.weights.source if config.detector.is_strict else stages.weights.folder)


def label(config: Config) -> Result:
    """Write `labels/coco.json`."""
    with _stages(config) as stages:
        return _result(stages, **_labelled(stages))


def train(config: Config) -> Result:
    """Write `model/`."""
    with _stages(config, trains=True) as stages:
        return _result(stages, **_labelled(stages), model=stages.model.folder)


def evaluate(config: Config) -> Result:
    """Write `metrics.json`. Its scores are null if no validation set is given and no photos are held out."""
    with _stages(config, trains=True) as stages:
        return _result(stages, **_labelled(stages), model=stages.model.folder, metrics=stages.metrics)


def report(config: Config) -> Result:
    """Write `report.html`. It trains only for `label.rounds`, and shows the metrics if they are up to date."""
    with _stages(config) as stages:
        return _result(stages, **_labelled(stages), report=stages.write_report())


def run(config: Config) -> Result:
    """Every stage."""
    with _stages(config, trains=True) as stages:
        trained = {"model": stages.model.folder, "metrics": stages.metrics}
        return _result(stages, **_labelled(stages), **trained, report=stages.write_report(only_if_stale=True))


@contextmanager
def _stages(config: Config, save_config: bool = True, trains: bool = False) -> Iterator[Stages]:
    with Run(config) as current:
        stages = Stages(current)
        stages.check()
        check_resumable(config, base_only=not (trains or config.label.rounds))
        if save_config:
            current.save_config()
        yield stages


def _labelled(stages: Stages) -> dict[str, Any]:
    return {"counts": stages.labels.summary["counts"], "labels": f"{stages.run.folder}/{LABELS_FILE}"}


def _result(stages: Stages, **reached: Any) -> Result:
    readers = stages.readers if "labels" in reached else [stages.inputs.train.stage]
    read, skipped = readers[-1].summary, sorted({line for stage in readers for line in stage.summary["skipped"]})
    return Result(sum(read["shard_sizes"]), stages.known, skipped, **reached)
