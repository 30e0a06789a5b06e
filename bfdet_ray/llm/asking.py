"""Asks an OpenAI-compatible endpoint. Each distinct prompt is asked once, and its answer kept."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import httpx2
import openai
from tqdm import tqdm

from bfdet_ray.config import LlmConfig
from bfdet_ray.config.labelling import is_qwen3
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.llm.api import TOO_LONG
from bfdet_ray.llm.endpoints import Endpoint, UrlEndpoint
from bfdet_ray.method.prompts import Chat
from bfdet_ray.runtime import console, storage

TRIAL_SECONDS, TRIAL_RETRIES = 15.0, 1


@dataclass(frozen=True)
class Form:
    """The kind of answer that is wanted. `clean` gives the text to keep, or nothing if a reply is of no use."""

    clean: Callable[[str], str | None]
    samples: int = 1
    schema: dict[str, Any] | None = None


@dataclass(frozen=True)
class Asker:
    """`identity` stands for the exact model. `endpoint` is called only if an answer is new."""

    config: LlmConfig
    identity: str
    seed: int
    cache: str
    endpoint: Callable[[], Endpoint]

    def replies(self, title: str | None, chats: Sequence[Chat], form: Form) -> list[list[str]]:
        """The usable replies to each chat. A prompt that is too long for the model has none."""
        settings: list[object] = [self.identity, self.config.sampling, self.seed, form.samples]
        if form.schema is not None:
            settings.append(json.dumps(form.schema))  # As text, because the order of its fields shapes the answer.
        keys = [storage.fingerprint(chat, settings) for chat in chats]
        distinct = dict(zip(keys, chats, strict=True))
        with ThreadPoolExecutor(self.config.concurrency) as threads:
            replies = dict(zip(distinct, threads.map(self._kept, distinct), strict=True))
            if new := [key for key in distinct if replies[key] is None]:
                with self.endpoint().open() as client, _progress(title, len(new)) as bar:
                    asked = threads.map(lambda key: self._ask(client, key, distinct[key], form), new)
                    for key, reply in zip(new, asked, strict=True):
                        replies[key] = reply
                        bar.update()
        return [replies[key] or [] for key in keys]

    def _kept(self, key: str) -> list[str] | None:
        location = f"{self.cache}/{key}.json"
        return storage.read_json(location)["replies"] if storage.exists(location) else None

    def _ask(self, client: openai.OpenAI, key: str, chat: Chat, form: Form) -> list[str]:
        try:
            answers = _complete(client, self.config, chat, form, int(key, 16) % 2**31)
        except openai.APIError as error:
            if isinstance(error, openai.BadRequestError) and TOO_LONG in str(error):
                return []
            raise _failure(client, error) from None
        replies = [reply for text, reason in answers if reason == "stop" and (reply := form.clean(text or ""))]
        if replies:
            storage.write_json(f"{self.cache}/{key}.json", {"prompt": chat[-1]["content"], "replies": replies})
        return replies


def check_url(config: LlmConfig) -> None:
    """Ask `llm.url` for one token, so that a wrong address, key or model is refused before long work.

    An endpoint that is only busy, or is still starting, passes.
    """
    trial = config.model_copy(
        update={"max_tokens": 1, "timeout": min(config.timeout, TRIAL_SECONDS), "retries": TRIAL_RETRIES}
    )
    with UrlEndpoint(trial).open() as client:
        try:
            _complete(client, trial, [{"role": "user", "content": "Hello."}], Form(str), seed=0)
        except openai.APIError as error:
            is_busy = isinstance(error, openai.RateLimitError | openai.InternalServerError)
            if not is_busy and not isinstance(error.__cause__, httpx2.ReadTimeout):
                raise _failure(client, error) from None


def _complete(
    client: openai.OpenAI, config: LlmConfig, chat: Chat, form: Form, seed: int
) -> list[tuple[str | None, str]]:
    """Each sample's text, and why it ended."""
    options: dict[str, Any] = {}
    if is_qwen3(config.model):
        options["extra_body"] = {"chat_template_kwargs": {"enable_thinking": False}}
    if form.schema is not None:
        options["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": form.schema}}
    try:
        response = client.chat.completions.create(
            model=config.model,
            messages=chat,  # type: ignore[arg-type]
            n=form.samples if config.temperature else 1,  # They would all be the same, and vLLM refuses that.
            temperature=config.temperature,
            top_p=config.top_p,
            max_tokens=config.max_tokens,
            seed=seed,
            **options,
        )
        if response.choices:
            return [(choice.message.content, choice.finish_reason) for choice in response.choices]
    except (json.JSONDecodeError, AttributeError, TypeError):  # The library does not validate a response.
        pass
    raise BFDetError(f"{client.base_url} did not answer with a chat completion")


def _failure(client: openai.OpenAI, error: openai.APIError) -> BFDetError:
    problem = one_line(error)
    if isinstance(error.__cause__, httpx2.ConnectError):  # The library says only "Connection error."
        problem += f" {one_line(error.__cause__)}"
    if client.api_key != "none":
        problem = problem.replace(client.api_key, "[key]")
    return BFDetError(f"the LLM at {client.base_url} failed: {problem[:300]}")


def _progress(title: str | None, prompts: int) -> tqdm:
    return console.progress(title, prompts, "prompt") if title else tqdm(disable=True)
