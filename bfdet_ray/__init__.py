"""BFDet on Ray: teach a detector the objects that nobody labelled."""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING

from bfdet_ray.config import ClusterConfig, Config, LlmConfig, load_config
from bfdet_ray.errors import BFDetError
from bfdet_ray.fetching import fetch
from bfdet_ray.llm.mapping import ask_llm
from bfdet_ray.llm.serving import serve_llm, stop_llm
from bfdet_ray.pipeline import Result, base, check, evaluate, label, report, run, train
from bfdet_ray.prediction import predict
from bfdet_ray.runtime.cluster import connect
from bfdet_ray.sample_run import demo

if TYPE_CHECKING:
    from bfdet_ray.model import Model

__all__ = [
    "BFDetError", "ClusterConfig", "Config", "LlmConfig", "Result", "ask_llm", "base", "check", "check_cluster",
    "connect", "demo", "evaluate", "fetch", "label", "load", "load_config", "predict", "report", "run", "serve_llm",
    "stop_llm", "train",
]  # fmt: skip


def check_cluster(config: Config) -> list[str]:
    """Try operators, an all-reduce, the storage and the LLM on the cluster's own nodes. A line for each check."""
    from bfdet_ray import cluster_check

    return cluster_check.check_cluster(config)


def load(model: str | PathLike[str]) -> Model:
    """The detector in a run folder or its `model/`. It needs no Ray."""
    from bfdet_ray.model import Model

    return Model(model)
