"""The LLM on Ray Serve: requests that arrive together are answered in one batch."""

from __future__ import annotations

import asyncio
import secrets
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import ray
from pydantic import BaseModel, ValidationError
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

from bfdet_ray.config import LlmConfig
from bfdet_ray.errors import BFDetError, describe, last_line
from bfdet_ray.llm import api
from bfdet_ray.runtime.cluster import Capacity
from bfdet_ray.runtime.hub import ModelFiles, pin

if TYPE_CHECKING:
    from bfdet_ray.llm.engine import Job, Sample

MAX_BATCH_SAMPLES = 128
MAX_BATCH_TOKENS = 32_768


class ServiceArguments(BaseModel):
    """What a Serve config file passes to `application`."""

    model: str = LlmConfig().model
    revision: str | None = None
    engine: str = "transformers"
    threads: int = 4


class ChatService:
    def __init__(self, arguments: ServiceArguments) -> None:
        import torch

        from bfdet_ray.llm.engine import ENGINES

        _listen_on_node_address_only()
        torch.set_num_threads(arguments.threads)
        self.name = arguments.model
        files = ModelFiles(self.name, arguments.revision) if arguments.revision else pin(self.name)
        self.engine = ENGINES[arguments.engine](files.folder)

    async def __call__(self, request: Request) -> JSONResponse:
        if request.method == "POST" and request.url.path.endswith("/v1/chat/completions"):
            return await self._chat(request)
        if request.method == "GET" and request.url.path.endswith("/v1/models"):
            model = {"id": self.name, "object": "model", "created": 0, "owned_by": "bfdet-ray"}
            return JSONResponse({"object": "list", "data": [model]})
        return JSONResponse(api.error("use POST /v1/chat/completions or GET /v1/models"), 404)

    async def _chat(self, request: Request) -> JSONResponse:
        from bfdet_ray.llm.engine import Job

        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > api.MAX_BODY_BYTES:
                return JSONResponse(api.error(f"the request is over {api.MAX_BODY_BYTES} bytes"), 413)
        try:
            chat = api.ChatRequest.model_validate_json(body)
        except ValidationError as error:
            return JSONResponse(api.error(describe(error)), 400)
        if chat.model != self.name:
            return JSONResponse(api.error(f"this service runs {self.name}", "model_not_found"), 404)
        prompt = self.engine.encode([message.model_dump() for message in chat.messages])
        max_tokens = chat.max_completion_tokens or chat.max_tokens or api.DEFAULT_MAX_TOKENS
        if len(prompt) + max_tokens > self.engine.context_length:
            problem = f"{len(prompt)} prompt and {max_tokens} answer tokens exceed {self.engine.context_length}"
            return JSONResponse(api.error(problem, "context_length_exceeded"), 400)
        seed = secrets.randbits(63) if chat.seed is None else chat.seed
        samples = await self._generate(Job(prompt, max_tokens, chat.temperature, seed, chat.n, chat.top_p))
        return JSONResponse(api.completion(self.name, len(prompt), samples))

    @serve.batch(max_batch_size=MAX_BATCH_SAMPLES, batch_wait_timeout_s=0.3)
    async def _generate(self, jobs: list[Job]) -> list[list[Sample]]:
        samples: list[list[Sample]] = []
        for batch in within_memory(jobs):
            samples += await asyncio.to_thread(self.engine.generate, batch)
        return samples


DEPLOYMENT = serve.deployment(ChatService, max_ongoing_requests=4 * MAX_BATCH_SAMPLES)


def within_memory(jobs: list[Job]) -> Iterator[list[Job]]:
    """Consecutive jobs, in groups whose padded tokens fit in memory."""
    batch: list[Job] = []
    for job in jobs:
        grown = [*batch, job]
        tokens = sum(each.n for each in grown) * max(len(each.prompt) + each.max_tokens for each in grown)
        if batch and tokens > MAX_BATCH_TOKENS:
            yield batch
            grown = [job]
        batch = grown
    yield batch


def application(arguments: dict[str, Any]) -> serve.Application:
    """The import path for `serve deploy`."""
    return DEPLOYMENT.bind(ServiceArguments(**arguments))


@contextmanager
def deployed(config: LlmConfig, files: ModelFiles, capacity: Capacity) -> Iterator[str]:
    """The base URL of a service that lasts for the block, after which its CPUs or GPU are free again."""
    name = f"bfdet-llm-{uuid.uuid4().hex[:8]}"
    serve.context._disconnect()  # It would keep a client of an earlier cluster, whose job had the same id.
    running = serve.context._get_global_client(raise_if_no_controller_running=False) is not None
    if not running:
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": _free_port()})
    threads = 1 if capacity.gpus else capacity.cpus_per_node
    arguments = ServiceArguments(model=files.source, revision=files.revision, engine=config.engine, threads=threads)
    # It reserves no CPUs: the stages that check its answers run between its requests, never beside them.
    resources = {"num_cpus": 0, "num_gpus": min(capacity.gpus, 1)}
    try:
        try:
            app = DEPLOYMENT.options(ray_actor_options=resources, max_constructor_retry_count=1).bind(arguments)
            serve.run(app, name=name, route_prefix=f"/{name}")
        except RuntimeError as error:
            raise BFDetError(f"the LLM {files.source} did not start: {last_line(error)}") from error
        yield f"{serve.context._get_global_client().root_url}/{name}/v1"
    finally:
        # Serve itself stays: other jobs may have deployed to it meanwhile.
        serve.delete(name)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _listen_on_node_address_only() -> None:
    """Serve opens each replica's gRPC port on every interface, even in a cluster that is on loopback."""
    from ray._common.network_utils import build_address
    from ray.serve._private import replica

    add_port, address = replica.add_port_to_grpc_server, build_address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)
