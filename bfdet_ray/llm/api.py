"""The part of OpenAI's chat completions format that the service speaks."""

from __future__ import annotations

import time
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

if TYPE_CHECKING:
    from bfdet_ray.llm.engine import Sample

MAX_SAMPLES = 16
MAX_BODY_BYTES = 2**20
DEFAULT_MAX_TOKENS = 256


class Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str


class ChatRequest(BaseModel):
    # An option that the engine would ignore is refused.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str
    messages: Annotated[list[Message], Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    seed: int | None = None
    stream: Literal[False] = False
    # vLLM's switch for thinking, which is always off here.
    chat_template_kwargs: dict[Literal["enable_thinking"], Literal[False]] = {}


def completion(model: str, prompt_tokens: int, samples: Sequence[Sample]) -> dict[str, Any]:
    generated = sum(sample.tokens for sample in samples)
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [
            {
                "index": index,
                "message": {"role": "assistant", "content": sample.text},
                "finish_reason": sample.finish_reason,
            }
            for index, sample in enumerate(samples)
        ],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": prompt_tokens + generated,
        },
    }


def error(message: str, code: str | None = None) -> dict[str, Any]:
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}
