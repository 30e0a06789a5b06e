"""The transformers engine on Ray Serve: requests that arrive together are answered in one batch."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import ValidationError
from ray import serve

from bfdet_ray.errors import BFDetError, describe
from bfdet_ray.llm import api
from bfdet_ray.llm.arguments import ServiceArguments
from bfdet_ray.llm.listening import listen_on_node_address_only
from bfdet_ray.runtime.hub import ModelFiles

if TYPE_CHECKING:
    from bfdet_ray.llm.engine import Job, Sample

MAX_BATCH_REQUESTS = 128
MAX_BATCH_TOKENS = 32_768


def bind(arguments: ServiceArguments) -> serve.Application:
    # It reserves no CPUs: a job on the same node asks for all of them, and would wait for ever.
    actor = {"num_cpus": 0, "num_gpus": int(arguments.gpu), "resources": arguments.resources}
    deployment = serve.deployment(
        TransformersReplica,
        ray_actor_options=actor | {"runtime_env": {"env_vars": arguments.environment}},
        max_replicas_per_node=None if arguments.gpu else 1,
        max_constructor_retry_count=1,
        **arguments.deployment_options,
    )
    return deployment.bind(arguments)


class TransformersReplica:
    def __init__(self, arguments: ServiceArguments) -> None:
        import torch

        from bfdet_ray.llm.engine import TransformersEngine

        listen_on_node_address_only()
        torch.set_num_threads(arguments.threads)
        self.name = arguments.model
        self.engine = TransformersEngine(ModelFiles(self.name, str(arguments.revision)).folder)

    async def respond(self, body: bytes) -> AsyncIterator[api.Reply | str]:
        """One whole reply, or the events of a stream."""
        try:
            chat = api.ChatRequest.model_validate_json(body)
        except ValidationError as error:
            yield api.error(400, describe(error))
            return
        job = await asyncio.to_thread(self._job, chat)
        if isinstance(job, api.Reply):
            yield job
        elif chat.stream:
            async for event in self._stream(job, chat.stream_options.include_usage):
                yield event
        else:
            yield api.Completion(self.name, len(job.prompt)).whole(await self._generate(job))

    def _job(self, chat: api.ChatRequest) -> Job | api.Reply:
        """Whatever is wrong with a request is found here, where it cannot fail the others in its batch."""
        from jinja2 import TemplateError

        from bfdet_ray.llm.engine import Job

        if chat.model != self.name:
            return api.error(404, f"this service runs {self.name}", "model_not_found")
        schema, limit = chat.response_format.definition, self.engine.context_length
        try:
            prompt = self.engine.encode([message.plain() for message in chat.messages])
            grammar = None if schema is None else self.engine.grammar(schema)
        except (BFDetError, TemplateError) as error:
            return api.error(400, str(error))
        most = chat.max_completion_tokens or chat.max_tokens or max(1, min(api.DEFAULT_MAX_TOKENS, limit - len(prompt)))
        if len(prompt) + most > limit:
            problem = f"{len(prompt)} prompt and {most} answer tokens exceed the {api.TOO_LONG}, {limit}"
            return api.error(400, problem, api.TOO_LONG_CODE)
        seed = secrets.randbits(63) if chat.seed is None else chat.seed
        return Job(prompt, most, chat.temperature, seed, chat.n, chat.top_p, tuple(chat.stop), grammar)

    async def _stream(self, job: Job, with_usage: bool) -> AsyncIterator[str]:
        completion, loop = api.Completion(self.name, len(job.prompt)), asyncio.get_running_loop()
        events: asyncio.Queue[str | None] = asyncio.Queue()

        def listener(number: int, piece: str) -> None:
            loop.call_soon_threadsafe(events.put_nowait, completion.chunk(number, content=piece))

        writing = asyncio.ensure_future(self._generate(replace(job, listener=listener)))
        writing.add_done_callback(lambda _: events.put_nowait(None))
        try:
            for number in range(job.n):
                yield completion.chunk(number, role="assistant", content="")
            while event := await events.get():
                yield event
        finally:
            writing.cancel()
        samples = writing.result()
        for number, sample in enumerate(samples):
            yield completion.chunk(number, sample.finish_reason)
        if with_usage:
            yield completion.usage_chunk(samples)
        yield api.END_OF_STREAM

    @serve.batch(max_batch_size=MAX_BATCH_REQUESTS, batch_wait_timeout_s=0.3)
    async def _generate(self, jobs: list[Job]) -> list[list[Sample]]:
        samples: list[list[Sample]] = []
        for batch in within_memory(jobs):
            samples += await asyncio.to_thread(self.engine.generate, batch)
        return samples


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
