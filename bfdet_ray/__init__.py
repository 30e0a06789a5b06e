"""BFDet on Ray: teach a detector the objects that nobody labelled."""

from __future__ import annotations

from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from bfdet_ray.ablation import ablate
    from bfdet_ray.cluster_check import check_cluster
    from bfdet_ray.config import ClusterConfig, Config, LlmConfig, load_config
    from bfdet_ray.errors import BFDetError
    from bfdet_ray.fetching import fetch
    from bfdet_ray.llm.mapping import ask_llm
    from bfdet_ray.llm.serving import serve_llm, stop_llm
    from bfdet_ray.model import Model
    from bfdet_ray.pipeline import Result, base, check, evaluate, label, report, run, train
    from bfdet_ray.prediction import predict, predict_each
    from bfdet_ray.runtime.cluster import connect
    from bfdet_ray.sample_run import demo
    from bfdet_ray.shipping.exporting import export
    from bfdet_ray.shipping.questions import Detection
    from bfdet_ray.shipping.serving import serve_detector, stop_detector

__all__ = [
    "BFDetError", "ClusterConfig", "Config", "Detection", "LlmConfig", "Result", "ablate", "ask_llm", "base", "check",
    "check_cluster", "connect", "demo", "evaluate", "export", "fetch", "label", "load", "load_config", "predict",
    "predict_each", "report", "run", "serve_detector", "serve_llm", "stop_detector", "stop_llm", "train",
]  # fmt: skip

# Each is imported when it is first used, since every command and every worker starts with this file.
_EXPORTS = {
    "ablation": ("ablate",),
    "cluster_check": ("check_cluster",),
    "config": ("ClusterConfig", "Config", "LlmConfig", "load_config"),
    "errors": ("BFDetError",),
    "fetching": ("fetch",),
    "llm.mapping": ("ask_llm",),
    "llm.serving": ("serve_llm", "stop_llm"),
    "pipeline": ("Result", "base", "check", "evaluate", "label", "report", "run", "train"),
    "prediction": ("predict", "predict_each"),
    "runtime.cluster": ("connect",),
    "sample_run": ("demo",),
    "shipping.exporting": ("export",),
    "shipping.questions": ("Detection",),
    "shipping.serving": ("serve_detector", "stop_detector"),
}


def load(model: str | PathLike[str], precision: Literal["mixed", "float32"] | None = None) -> Model:
    """The detector in a run folder or its `model/`, by default at the precision of its run. It needs no Ray."""
    from bfdet_ray.runtime.collector import paused

    with paused():
        from bfdet_ray.model import Model

        return Model(model, precision)


if not TYPE_CHECKING:  # A type checker would accept any name.

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
