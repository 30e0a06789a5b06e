"""The LLM as a Ray Serve application: a gateway before an engine's replicas."""

from __future__ import annotations

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from bfdet_ray.config.labelling import Engine
from bfdet_ray.errors import BFDetError, last_line
from bfdet_ray.llm import gateway
from bfdet_ray.llm.arguments import ServiceArguments
from bfdet_ray.runtime.capacity import HEAD, LLM_RESOURCE, Capacity

VLLM_PYTHON = "BFDET_VLLM_PYTHON"


def application(arguments: dict[str, Any]) -> serve.Application:
    """The import path for a Serve config file, whose `args` are `ServiceArguments`."""
    return build(ServiceArguments(**arguments).pinned())


def build(arguments: ServiceArguments, owner: str | None = None, key_digest: str | None = None) -> serve.Application:
    engine = import_module(f"bfdet_ray.llm.{arguments.engine}_replica")
    return gateway.bind(engine.bind(arguments), arguments, owner, key_digest)


def has_vllm() -> bool:
    return bool(os.environ.get(VLLM_PYTHON) or find_spec("vllm"))


def placement(engine: Engine, capacity: Capacity) -> dict[str, Any]:
    """The arguments that depend on the cluster. None of them changes an answer."""
    gpu = bool(capacity.llm_gpus or capacity.gpus)
    if engine == "vllm" and not (gpu and has_vllm()):
        lack = f"the Python of an environment with ray[llm] in {VLLM_PYTHON}" if gpu else "a GPU, and there is none"
        raise BFDetError(f"llm.engine=vllm needs {lack}; or set llm.url, or another llm.model or llm.engine")
    resources = {LLM_RESOURCE: 1.0} if capacity.llm_gpus else {}
    return {"gpu": gpu, "threads": 1 if gpu else capacity.cpus_per_node, "resources": resources}


def deploy(name: str, arguments: ServiceArguments, owner: str | None = None, key_digest: str | None = None) -> None:
    """Returns once the service answers. Serve must be running."""
    python = os.environ.get(VLLM_PYTHON) if arguments.engine == "vllm" else None
    try:
        if python:  # Only vLLM's environment can build the application, whose replicas then inherit it.
            task = ray.remote(num_cpus=0, resources={HEAD: 0.001}, runtime_env={"py_executable": python})(_run)
            ray.get(task.remote(name, arguments, owner, key_digest))
        else:
            _run(name, arguments, owner, key_digest)
    except (RuntimeError, RayError) as error:
        cause = last_line(RuntimeError(failure(name) or error))
        raise BFDetError(f"the LLM {arguments.model} did not start: {cause}") from error


def failure(name: str) -> str | None:
    """Serve's own error says only which deployment failed."""
    status = serve.status().applications.get(name)
    deployments = status.deployments.values() if status else []
    return next((each.message for each in deployments if each.status == "DEPLOY_FAILED"), None)


def _run(name: str, arguments: ServiceArguments, owner: str | None, key_digest: str | None) -> None:
    serve.run(build(arguments, owner, key_digest), name=name, route_prefix=None if owner else "/v1")


def controller() -> Any:
    """Serve's client, if Serve is running."""
    serve.context._disconnect()  # It would keep a client of an earlier cluster, whose job had the same id.
    return serve.context._get_global_client(raise_if_no_controller_running=False)
