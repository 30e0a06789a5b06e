"""One prompt's samples from a chat endpoint, in the options that the endpoint takes."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import httpx2
import openai

from bfdet_ray.config import LlmConfig
from bfdet_ray.config.labelling import is_qwen3
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.llm.api import TOO_LONG, TOO_LONG_CODE
from bfdet_ray.method.prompts import Chat
from bfdet_ray.runtime import console

# OpenAI's newer models refuse these. They are tried first, because other endpoints ignore `max_completion_tokens`.
SAMPLING = ("temperature", "top_p", "seed")
REFUSABLE = (*SAMPLING, "n", "max_tokens")
# A 400 with one of these is about a single prompt: it is too long, or OpenAI's model thought until its tokens ran out.
NO_ANSWER = (TOO_LONG, "maximum model length", "max_tokens or model output limit was reached")


@dataclass(frozen=True)
class Completer:
    """Threads may share it. `refused` holds the options that the endpoint has turned down so far."""

    client: openai.OpenAI
    config: LlmConfig
    refused: set[str] = field(default_factory=set)

    def samples(self, chat: Chat, count: int, seed: int, schema: dict[str, Any] | None = None) -> list[str]:
        """The texts of those samples that were written to their end."""
        count = count if self.config.temperature else 1  # They would all be the same, and vLLM refuses that.
        answers = self._answers(chat, count, seed, schema)
        if len(answers) == 1:  # The endpoint may have refused or ignored `n`.
            for number in range(1, count):
                answers += self._answers(chat, 1, (seed + number) % 2**31, schema)
        return [text or "" for text, reason in answers if reason == "stop"]

    def failure(self, error: openai.APIError) -> BFDetError:
        problem = one_line(error)
        if isinstance(error.__cause__, httpx2.ConnectError):  # The library says only "Connection error."
            problem += f" {one_line(error.__cause__)}"
        if self.client.api_key != "none":
            problem = problem.replace(self.client.api_key, "[key]")
        return BFDetError(f"the LLM at {self.client.base_url} failed: {problem[:300]}")

    def _answers(
        self, chat: Chat, count: int, seed: int, schema: dict[str, Any] | None
    ) -> list[tuple[str | None, str]]:
        """Each choice's text, and why it ended."""
        while True:
            options = self._options(count, seed, schema)
            try:
                return self._request(chat, options)
            except openai.BadRequestError as error:
                if error.code == TOO_LONG_CODE or any(words in str(error) for words in NO_ANSWER):
                    return []
                if error.param not in REFUSABLE or error.param not in options:
                    raise
                self.refused.add(error.param)
                if error.param in SAMPLING:
                    _tell_of_refusal(self.config.model, error.param)

    def _options(self, count: int, seed: int, schema: dict[str, Any] | None) -> dict[str, Any]:
        config = self.config
        limit = "max_completion_tokens" if "max_tokens" in self.refused else "max_tokens"
        options: dict[str, Any] = {"temperature": config.temperature, "top_p": config.top_p, "seed": seed}
        options[limit] = config.max_tokens
        if count > 1:
            options["n"] = count
        if is_qwen3(config.model):
            options["extra_body"] = {"chat_template_kwargs": {"enable_thinking": False}}
        if schema is not None:
            options["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        return {name: value for name, value in options.items() if name == limit or name not in self.refused}

    def _request(self, chat: Chat, options: dict[str, Any]) -> list[tuple[str | None, str]]:
        try:
            response = self.client.chat.completions.create(
                model=self.config.model,
                messages=chat,  # type: ignore[arg-type]
                **options,
            )
            if response.choices:
                return [(choice.message.content, choice.finish_reason) for choice in response.choices]
        except (json.JSONDecodeError, AttributeError, TypeError):  # The library does not validate a response.
            pass
        raise BFDetError(f"{self.client.base_url} did not answer with a chat completion")


@cache
def _tell_of_refusal(model: str, option: str) -> None:
    console.say(f"warning: {model} refuses the option {option}, so it is asked without")
