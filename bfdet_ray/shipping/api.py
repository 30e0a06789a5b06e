"""The detector's HTTP API: the routes, the key and the limits. It imports neither Ray nor torch."""

from __future__ import annotations

import asyncio
import io
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import ClientDisconnect

from bfdet_ray.data.images import FORMATS, check_pixels
from bfdet_ray.defaults import DEFAULT_MIN_SCORE
from bfdet_ray.errors import BFDetError
from bfdet_ray.llm.api import RETRY_AFTER_SECONDS
from bfdet_ray.llm.listening import digest
from bfdet_ray.runtime.model_folder import trained_names
from bfdet_ray.runtime.storage import Row
from bfdet_ray.shipping.questions import Detection, Question

MAX_BODY_BYTES = 25 * 2**20
# Of all the requests that run or wait.
MAX_HELD_BYTES = 100 * 2**20
# A JPEG shrinks as it is decoded. Other formats are held whole, in up to five copies.
MAX_PIXELS, MAX_JPEG_PIXELS = 25_000_000, 52_000_000
PIXEL_LIMIT = f"{MAX_PIXELS:,} pixels, or {MAX_JPEG_PIXELS:,} for a JPEG"
MAX_NAMES = 256
UPLOAD_SECONDS = 60
Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid")

    classes: list[str] | None = Field(
        None, description=f"Up to {MAX_NAMES} names, with commas between them. By default, those it was trained on."
    )
    min_score: float = Field(DEFAULT_MIN_SCORE, description="From 0 to 1.")


class Answer(BaseModel):
    width: int = Field(description="Of the upright image, after its EXIF rotation.")
    height: int
    detections: list[Detection] = Field(description="Best first. A box is x1, y1, x2, y2 in pixels.")
    batch_size: int = Field(description="How many requests were answered together with this one, itself included.")


class Description(BaseModel):
    kind: str
    classes: list[str] = Field(description="The names that it was trained on. It detects any others too.")
    limits: dict[str, int]


class Refusal(BaseModel):
    detail: str


REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": Refusal, "description": cause}
    for status, cause in {
        400: "The image is damaged.",
        401: "The key is missing or wrong.",
        408: f"The body took over {UPLOAD_SECONDS} seconds to arrive.",
        413: f"Over {MAX_BODY_BYTES:,} bytes, or over {PIXEL_LIMIT}.",
        415: "The body is not an image file.",
        422: "A bad option.",
        429: "The queue is full.",
        503: "The model's replica was lost.",
    }.items()
}
IMAGE_BODY = {"required": True, "content": {"image/*": {"schema": {"type": "string", "format": "binary"}}}}


def build_api(
    card: Row, detect: Callable[[bytes, Question], Awaitable[Answer]], key_digest: str | None, max_requests: int
) -> FastAPI:
    """`detect` is given only what is within the limits."""
    trained, queue = trained_names(card), Queue(max_requests)

    async def check_key(given: Credentials) -> None:
        if key_digest and not secrets.compare_digest(digest(given.credentials if given else ""), key_digest):
            raise HTTPException(401, "the key is missing or wrong", {"WWW-Authenticate": "Bearer"})

    # Not the application's dependency, which would guard its description too.
    guarded = APIRouter(dependencies=[Depends(check_key)] if key_digest else [])

    @guarded.post("/detect", responses=REFUSALS, openapi_extra={"requestBody": IMAGE_BODY})
    async def detect_objects(request: Request, options: Annotated[Options, Query()]) -> Answer:
        """The body is one image file's own bytes. The service never fetches a URL or opens a path."""
        question = _question(options, trained)
        async with queue.holding(request) as body:
            await asyncio.to_thread(_check_header, body)
            return await detect(body, question)

    @guarded.get("/model")
    async def describe_model() -> Description:
        limits = {"body_bytes": MAX_BODY_BYTES, "pixels": MAX_PIXELS, "jpeg_pixels": MAX_JPEG_PIXELS}
        limits |= {"classes": MAX_NAMES, "requests": max_requests}
        return Description(kind=card["kind"], classes=trained, limits=limits)

    api = FastAPI(
        title="bfdet detector",
        version=version("bfdet-ray"),
        redoc_url=None,
        exception_handlers={RequestValidationError: _bad_option},
    )
    api.include_router(guarded)
    return api


@dataclass
class Queue:
    """Counts the requests that run or wait, and their bytes."""

    max_requests: int
    requests: int = 0
    held: int = 0

    @asynccontextmanager
    async def holding(self, request: Request) -> AsyncIterator[bytes]:
        """The request's body. One that states its length is refused before any of it is read."""
        _check_length(int(request.headers.get("content-length", 0)))
        if self.requests >= self.max_requests:
            raise busy(429, f"the service is full, with {self.requests} requests")
        body = io.BytesIO()
        self.requests += 1
        try:
            await self._read(request, body)
            yield body.getvalue()
        finally:
            self.requests -= 1
            self.held -= body.tell()

    async def _read(self, request: Request, body: io.BytesIO) -> None:
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    _check_length(body.tell() + len(chunk))
                    if self.held + len(chunk) > MAX_HELD_BYTES:
                        raise busy(429, f"the service is full, with {self.held:,} bytes of requests")
                    self.held += body.write(chunk)
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"the body did not arrive within {UPLOAD_SECONDS} seconds") from None


def busy(status: int, cause: str) -> HTTPException:
    return HTTPException(status, cause, {"Retry-After": str(RETRY_AFTER_SECONDS)})


def _check_length(length: int) -> None:
    if length > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")


def _check_header(body: bytes) -> None:
    """Nothing is decoded, so a pixel bomb costs no memory and waits in no queue."""
    try:
        with Image.open(io.BytesIO(body), formats=FORMATS) as image:
            check_pixels(image, MAX_PIXELS, MAX_JPEG_PIXELS)
    except Image.DecompressionBombError:
        raise HTTPException(413, f"the image is over the limit of {PIXEL_LIMIT}") from None
    except Exception:  # A damaged header makes Pillow raise anything.
        advice = "send the file's own bytes, as `curl --data-binary @photo.jpg` does, and not a form, JSON or a URL"
        raise HTTPException(415, f"the body is not an image ({', '.join(FORMATS)}): {advice}") from None


def _question(options: Options, trained: list[str]) -> Question:
    classes = None if options.classes is None else ",".join(options.classes)
    if classes and "\N{REPLACEMENT CHARACTER}" in classes:
        raise HTTPException(422, "the classes must be percent-encoded UTF-8")
    try:
        question = Question.checked(classes, options.min_score, trained)
    except BFDetError as error:
        raise HTTPException(422, str(error)) from None
    if classes and len(question.names) > MAX_NAMES:
        raise HTTPException(422, f"{len(question.names)} classes are over the limit of {MAX_NAMES}")
    return question


async def _bad_option(_: Request, error: RequestValidationError) -> Response:
    problem = error.errors()[0]
    return JSONResponse({"detail": f"{problem['loc'][-1]}: {problem['msg']}"}, 422)
