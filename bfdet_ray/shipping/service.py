"""The detector as a Ray Serve application: the API before replicas that answer in batches."""

from __future__ import annotations

import asyncio
import tempfile
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, HTTPException
from ray import serve
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from bfdet_ray import load
from bfdet_ray.data.images import Photo, UnreadableImage, load_photo
from bfdet_ray.errors import last_line
from bfdet_ray.llm.listening import listen_on_node_address_only
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.capacity import HEAD, NOT_LLM, Capacity
from bfdet_ray.runtime.storage import Row
from bfdet_ray.shipping.api import Answer, build_api, busy
from bfdet_ray.shipping.questions import Question

MAX_BATCH = 16
# Under load a batch gathers while the one before it runs, so a lone request need hardly wait.
BATCH_WAIT_SECONDS = 0.005
QUIET = {"log_level": "WARNING", "enable_access_log": False}


def build(
    model: str, card: Row, capacity: Capacity, replicas: int, max_requests: int, key_digest: str | None
) -> serve.Application:
    # It reserves no CPUs: a job on the same node asks for all of them, and would wait for ever.
    actor = {"num_cpus": 0, "num_gpus": int(bool(capacity.gpus)), "label_selector": NOT_LLM}
    replica = serve.deployment(
        DetectorReplica,
        ray_actor_options=actor | {"runtime_env": {"env_vars": storage.worker_environment() if "://" in model else {}}},
        num_replicas=replicas,
        max_ongoing_requests=2 * MAX_BATCH,
        max_constructor_retry_count=1,
        logging_config=QUIET,
    )
    gateway = serve.deployment(
        serve.ingress()(DetectorGateway),
        ray_actor_options={"num_cpus": 0, "resources": {HEAD: 0.001}},
        # It counts for itself: Serve would keep the whole body of each request that it made wait.
        max_ongoing_requests=10**6,
        max_constructor_retry_count=1,
        logging_config=QUIET,
    )
    return gateway.bind(replica.bind(model, capacity.threads_each(replicas)), card, key_digest, max_requests)


class DetectorGateway:
    def __init__(self, replicas: DeploymentHandle, card: Row, key_digest: str | None, max_requests: int) -> None:
        listen_on_node_address_only()
        self.replicas = replicas
        self.api = build_api(card, self._detect, key_digest, max_requests)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self.api

    async def _detect(self, body: bytes, question: Question) -> Answer:
        try:
            answer: Answer | str = await self.replicas.detect.remote(body, question)
        except (RayActorError, DeploymentUnavailableError):
            raise busy(503, "the model's replica was lost") from None
        except RayTaskError as error:
            raise HTTPException(500, last_line(error)) from None
        if isinstance(answer, str):
            raise HTTPException(400, answer)
        return answer


class DetectorReplica:
    def __init__(self, model: str, threads: int) -> None:
        import torch

        listen_on_node_address_only()
        torch.set_num_threads(threads)
        self.model = load(model)
        self.model.vocabulary(tuple(self.model.classes))  # So that the first request does not wait for it.
        # One image at a time is at its full size, which bounds the memory.
        self.decoder = ThreadPoolExecutor(1)

    async def detect(self, body: bytes, question: Question) -> Answer | str:
        """Or why the image cannot be read, which is found before it could fail the others in its batch."""
        photo = await asyncio.wrap_future(self.decoder.submit(_decode, body))
        return photo if isinstance(photo, str) else await self._answer(photo, question)

    @serve.batch(max_batch_size=MAX_BATCH, batch_wait_timeout_s=BATCH_WAIT_SECONDS)
    async def _answer(self, photos: list[Photo], questions: list[Question]) -> list[Answer]:
        found = await asyncio.to_thread(self.model.answer, photos, questions)
        return [
            Answer(width=photo.size[0], height=photo.size[1], detections=own, batch_size=len(photos))
            for photo, own in zip(photos, found, strict=True)
        ]


def _decode(body: bytes) -> Photo | str:
    """Through a file, so that the pixels are the very ones that `predict` sees."""
    with tempfile.NamedTemporaryFile(prefix="bfdet-request-") as file:
        file.write(body)
        file.flush()
        try:
            return load_photo(file.name)
        except UnreadableImage as error:
            return str(error).replace(file.name, "the image")
