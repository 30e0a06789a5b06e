"""`bfdet serve llm`: a service that outlives jobs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from bfdet_ray.config import ClusterConfig
from bfdet_ray.config.labelling import CPU_LLM, GPU_LLM, Engine
from bfdet_ray.errors import BFDetError, describe
from bfdet_ray.llm.applications import listen, stop
from bfdet_ray.llm.arguments import ServiceArguments
from bfdet_ray.llm.listening import DEFAULT_PORT, LOOPBACK, key_digest
from bfdet_ray.runtime.capacity import Capacity
from bfdet_ray.runtime.cluster import connect

NAME = "bfdet-llm"


@contextmanager
def serve_llm(
    model: str | None = None,
    *,
    host: str = LOOPBACK,
    port: int = DEFAULT_PORT,
    engine: Engine | None = None,
    min_replicas: int = 1,
    max_replicas: int | None = None,
    max_requests: int = ServiceArguments().max_requests,
    address: str | None = None,
) -> Iterator[str]:
    """Deploy an OpenAI-compatible endpoint, in place of an earlier one, and give its base URL on the head node.

    On a running cluster it stays after the block. A private cluster, which is started if there is none, ends with it.
    With GPUs and vLLM, the defaults are vLLM and Qwen3. A key in `BFDET_LLM_API_KEY` is required of every client.
    """
    if not 0 < port < 2**16:
        raise BFDetError(f"{port} is not a port")
    digest = key_digest(host)
    with connect(ClusterConfig(address=address)) as capacity:
        from ray import serve
        from ray._common.network_utils import build_address

        from bfdet_ray.llm import service

        engine = engine or ("vllm" if (capacity.llm_gpus or capacity.gpus) and service.has_vllm() else "transformers")
        try:
            arguments = ServiceArguments(
                model=model or (GPU_LLM if engine == "vllm" else CPU_LLM),
                engine=engine,
                min_replicas=min_replicas,
                max_replicas=max(_room(capacity), min_replicas) if max_replicas is None else max_replicas,
                max_requests=max_requests,
                **service.placement(engine, capacity),
            ).pinned()
        except ValidationError as error:
            raise BFDetError(describe(error)) from None
        listen(host, port, NAME)
        try:
            service.deploy(NAME, arguments, key_digest=digest)
        except BFDetError:
            serve.delete(NAME)
            raise
        yield f"http://{build_address(host, port)}/v1"


def stop_llm(address: str | None = None) -> bool:
    """Delete what `serve_llm` left on a running cluster. Says whether there was anything."""
    return stop(NAME, address)


def _room(capacity: Capacity) -> int:
    return capacity.llm_gpus or capacity.gpus or max(1, capacity.cpus // capacity.cpus_per_node)
