"""BFDet on Ray: teach a detector the objects that nobody labelled."""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING, Literal

from bfdet_ray.config import ClusterConfig, Config, LlmConfig, load_config
from bfdet_ray.errors import BFDetError
from bfdet_ray.fetching import fetch
from bfdet_ray.llm.mapping import ask_llm
from bfdet_ray.llm.serving import serve_llm, stop_llm
from bfdet_ray.pipeline import Result, base, check, evaluate, label, report, run, train
from bfdet_ray.prediction import predict, predict_each
from bfdet_ray.runtime.cluster import connect
from bfdet_ray.sample_run import demo
from bfdet_ray.shipping.exporting import export
from bfdet_ray.shipping.questions import Detection
from bfdet_ray.shipping.serving import serve_detector, stop_detector

if TYPE_CHECKING:
    from bfdet_ray.model import Model

__all__ = [
    "BFDetError", "ClusterConfig", "Config", "Detection", "LlmConfig", "Result", "ablate", "ask_llm", "base", "check",
    "check_cluster", "connect", "demo", "evaluate", "export", "fetch", "label", "load", "load_config", "predict",
    "predict_each", "report", "run", "serve_detector", "serve_llm", "stop_detector", "stop_llm", "train",
]  # fmt: skip


def ablate(config: Config) -> str:
    """The paper's ablations on cached stages, scored on `data.val_annotations`. Gives the page that it wrote."""
    from bfdet_ray import ablation

    return ablation.ablate(config)


def check_cluster(config: Config) -> list[str]:
    """Try operators, an all-reduce, the storage and the LLM on the cluster's own nodes. A line for each check."""
    from bfdet_ray import cluster_check

    return cluster_check.check_cluster(config)


def load(model: str | PathLike[str], precision: Literal["mixed", "float32"] | None = None) -> Model:
    """The detector in a run folder or its `model/`, by default at the precision of its run. It needs no Ray."""
    from bfdet_ray.model import Model

    return Model(model, precision)
