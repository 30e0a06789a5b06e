"""The service's one door, whichever the engine: the key, the limits and the routes."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

import ray
from ray import serve
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from ray.serve.metrics import Gauge
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from bfdet_ray.errors import last_line
from bfdet_ray.llm import api, listening
from bfdet_ray.llm.arguments import ServiceArguments
from bfdet_ray.runtime.capacity import HEAD

NAME = "LlmGateway"
OWNER_CHECK_SECONDS = 2


def bind(
    engine: serve.Application, arguments: ServiceArguments, owner: str | None, key_digest: str | None
) -> serve.Application:
    deployment = serve.deployment(
        Gateway,
        name=NAME,
        # On the head, it outlives spot nodes and keeps none from being given back.
        ray_actor_options={"num_cpus": 0, "resources": {HEAD: 0.001}},
        # It counts for itself, because Serve's own refusal does not have the API's shape.
        max_ongoing_requests=10**6,
        max_constructor_retry_count=1,
    )
    return deployment.bind(engine, arguments, owner, key_digest)


class Gateway:
    """`owner` is the Ray job that the service must not outlive. An owned service has no HTTP route."""

    def __init__(
        self, engine: DeploymentHandle, arguments: ServiceArguments, owner: str | None, key_digest: str | None
    ) -> None:
        listening.listen_on_node_address_only()
        self.engine, self.arguments, self.key_digest = engine.options(stream=True), arguments, key_digest
        self.requests = 0
        self.gauge = Gauge("bfdet_llm_requests", "Requests that are running or waiting.")
        self.gauge.set(0)
        if owner:
            self.watch = asyncio.get_running_loop().create_task(_end_with(owner))
        elif not key_digest:
            self.key_digest = listening.key_digest(serve.context._get_global_client().http_config.host)

    async def identity(self) -> str:
        return self.arguments.identity

    async def answer(self, body: bytes) -> api.Reply | str:
        """For jobs, which come through Ray and not through HTTP. They do not stream."""
        async with aclosing(self._forward(body)) as replies:
            return [reply async for reply in replies][-1]

    async def __call__(self, request: Request) -> Response:
        key = request.headers.get("authorization", "").partition(" ")[2].strip()
        if self.key_digest and not secrets.compare_digest(listening.digest(key), self.key_digest):
            return _whole(api.error(401, "the key is missing or wrong", "invalid_api_key"))
        route = request.method, request.url.path.partition("/v1/")[2]
        model = {"id": self.arguments.model, "object": "model", "created": 0, "owned_by": "bfdet-ray"}
        if route == ("POST", "chat/completions"):
            return await self._chat(request)
        if route == ("GET", "models"):
            return JSONResponse({"object": "list", "data": [model]})
        if route == ("GET", f"models/{self.arguments.model}"):
            return JSONResponse(model)
        return _whole(api.error(404, "use POST /v1/chat/completions or GET /v1/models"))

    async def _chat(self, request: Request) -> Response:
        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > api.MAX_BODY_BYTES:
                break
        replies = self._forward(body)
        first = await anext(replies)
        if isinstance(first, str):
            return StreamingResponse(_events(first, replies), media_type="text/event-stream")
        await replies.aclose()
        return _whole(first)

    async def _forward(self, body: bytes) -> AsyncGenerator[api.Reply | str]:
        if len(body) > api.MAX_BODY_BYTES:
            yield api.error(413, f"the request is over {api.MAX_BODY_BYTES} bytes")
            return
        if self.requests >= self.arguments.max_requests:
            yield api.error(429, f"the service is full, with {self.requests} requests", "rate_limit_exceeded")
            return
        replies = self.engine.respond.remote(body)
        self._count(1)
        try:
            async for reply in replies:
                yield reply
        except (RayActorError, DeploymentUnavailableError):
            yield api.error(503, "the model's replica was lost")
        except RayTaskError as error:
            yield api.error(500, last_line(error))
        finally:
            self._count(-1)
            replies.cancel()  # The client may have left.

    def _count(self, change: int) -> None:
        self.requests += change
        self.gauge.set(self.requests)


def _whole(reply: api.Reply) -> Response:
    return JSONResponse(reply.body, reply.status, reply.headers)


async def _events(first: str, rest: AsyncGenerator[api.Reply | str]) -> AsyncIterator[str]:
    async with aclosing(rest):
        yield first
        async for part in rest:
            yield part if isinstance(part, str) else api.event(part.body)


async def _end_with(owner: str) -> None:
    """A driver that is killed cannot delete its service, which would hold a GPU for ever."""
    while not any(job["JobID"] == owner and job["IsDead"] for job in await asyncio.to_thread(ray._private.state.jobs)):
        await asyncio.sleep(OWNER_CHECK_SECONDS)
    await asyncio.to_thread(serve.delete, serve.get_replica_context().app_name, _blocking=False)
