"""The part of OpenAI's chat completions format that the service speaks."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

if TYPE_CHECKING:
    from bfdet_ray.llm.engine import Sample

MAX_SAMPLES = 16
MAX_BODY_BYTES = 2**20
DEFAULT_MAX_TOKENS = 256
RETRY_AFTER_SECONDS = 5
END_OF_STREAM = "data: [DONE]\n\n"
# Clients know this error by vLLM's words, or by OpenAI's code.
TOO_LONG, TOO_LONG_CODE = "maximum context length", "context_length_exceeded"


class _Strict(BaseModel):
    # An option that the engine would ignore is refused.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    def plain(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class NamedSchema(BaseModel):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> ResponseFormat:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self

    @property
    def definition(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(_Strict):
    include_usage: bool = False


class ChatRequest(_Strict):
    model: str
    messages: Annotated[list[Message], Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1)]],
        BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
        Field(max_length=4),
    ] = []
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Many libraries send these at their defaults, which change nothing.
    user: str = ""
    logprobs: Literal[False] = False
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    presence_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    # vLLM's switch for thinking, which is always off here.
    chat_template_kwargs: dict[Literal["enable_thinking"], Literal[False]] = {}


@dataclass(frozen=True)
class Reply:
    """A whole response. A streamed one is a series of server-sent events instead."""

    body: dict[str, Any]
    status: int = 200

    @property
    def headers(self) -> dict[str, str]:
        return {"Retry-After": str(RETRY_AFTER_SECONDS)} if self.status in (429, 503) else {}


def error(status: int, message: str, code: str | None = None) -> Reply:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return Reply({"error": {"message": message, "type": kind, "param": None, "code": code}}, status)


def event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"


@dataclass(frozen=True)
class Completion:
    """Writes the answer to one request, whole or in chunks."""

    model: str
    prompt_tokens: int
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid.uuid4().hex}")
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, samples: Sequence[Sample]) -> Reply:
        choices = [
            {
                "index": index,
                "message": {"role": "assistant", "content": each.text},
                "finish_reason": each.finish_reason,
            }
            for index, each in enumerate(samples)
        ]
        return Reply(self._body("chat.completion", choices) | self._usage(samples))

    def chunk(self, index: int, finish_reason: str | None = None, **delta: str) -> str:
        choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
        return event(self._body("chat.completion.chunk", [choice]))

    def usage_chunk(self, samples: Sequence[Sample]) -> str:
        return event(self._body("chat.completion.chunk", []) | self._usage(samples))

    def _body(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def _usage(self, samples: Sequence[Sample]) -> dict[str, Any]:
        read, written = self.prompt_tokens, sum(sample.tokens for sample in samples)
        return {"usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}}
