"""What a service is made from. It holds no secret, so it may stand in a Serve config file or a log."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from bfdet_ray.config.fields import Count, ModelSource, Section
from bfdet_ray.config.labelling import CPU_LLM, Engine, LlmConfig
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.hub import ModelFiles, pin

# Requests that a replica works on at once. Serve adds a replica when each has had half as many for a while.
REPLICA_REQUESTS = 256


class ServiceArguments(Section):
    model: ModelSource = CPU_LLM
    revision: str | None = None
    """The exact version; the current one if unset."""
    engine: Engine = "transformers"
    threads: Count = 4
    """For the transformers engine."""
    gpu: bool = False
    """Whether the transformers engine takes a GPU. vLLM always does."""
    resources: dict[str, float] = Field(default_factory=dict)
    """Custom resources that each replica takes."""
    min_replicas: Annotated[int, Field(ge=0)] = 1
    max_replicas: Count = 1
    max_requests: Count = 512
    """Requests that may run or wait. More are refused."""
    engine_kwargs: dict[str, Any] = Field(default_factory=dict)
    """For vLLM."""

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError("min_replicas is above max_replicas")
        return self

    def pinned(self) -> Self:
        return self.model_copy(update={"revision": self.revision or pin_llm(self.model, self.engine).revision})

    @property
    def identity(self) -> str:
        """Services with the same identity give the same answers."""
        return f"{self.model} {self.engine} {self.revision}"

    @property
    def environment(self) -> dict[str, str]:
        """What a replica needs to read its model. Only one on S3 needs boto3, which vLLM's environment may lack."""
        return storage.worker_environment() if "://" in self.model else {}

    @property
    def deployment_options(self) -> dict[str, Any]:
        """Options of the engine's deployment."""
        return {
            "max_ongoing_requests": REPLICA_REQUESTS,
            "logging_config": {"enable_access_log": False},  # The gateway logs each request.
            "autoscaling_config": {
                "min_replicas": self.min_replicas,
                "initial_replicas": max(1, self.min_replicas),  # A model that cannot load fails now.
                "max_replicas": self.max_replicas,
                "target_ongoing_requests": REPLICA_REQUESTS // 2,
                "downscale_delay_s": 120,
            },
        }


def on_hub(model: str) -> bool:
    return not model.startswith("/") and "://" not in model


def pin_llm(model: str, engine: Engine) -> ModelFiles:
    """vLLM downloads the weights where it runs, so the driver is spared their gigabytes."""
    if engine != "vllm" or not on_hub(model):
        return pin(model)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, "config.json")
        file = cached if isinstance(cached, str) else hf_hub_download(model, "config.json")
    except Exception as error:  # The hub's and its HTTP client's errors share no narrower base.
        raise BFDetError(f"cannot download the model {model}: {one_line(error)}") from None
    return ModelFiles(model, Path(file).parent.name)


def identity(config: LlmConfig, files: ModelFiles | None) -> str:
    """Stands for the exact model in every cache key and seed. `files` are those of a model that is deployed here."""
    if not files:
        return f"{config.model} {config.url}"
    return ServiceArguments(model=files.source, revision=files.revision, engine=config.engine).identity
