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
from bfdet_ray.llm.completions import Completer
from bfdet_ray.llm.endpoints import Endpoint, UrlEndpoint
from bfdet_ray.method.prompts import Chat
from bfdet_ray.runtime import console, storage

TRIAL_SECONDS, TRIAL_RETRIES = 15.0, 1
NO_CREDIT = "insufficient_quota"  # OpenAI gives it the status of a busy service.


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
                    completer = Completer(client, self.config)
                    asked = threads.map(lambda key: self._ask(completer, key, distinct[key], form), new)
                    for key, reply in zip(new, asked, strict=True):
                        replies[key] = reply
                        bar.update()
        return [replies[key] or [] for key in keys]

    def _kept(self, key: str) -> list[str] | None:
        location = f"{self.cache}/{key}.json"
        return storage.read_json(location)["replies"] if storage.exists(location) else None

    def _ask(self, completer: Completer, key: str, chat: Chat, form: Form) -> list[str]:
        try:
            texts = completer.samples(chat, form.samples, int(key, 16) % 2**31, form.schema)
        except openai.APIError as error:
            raise completer.failure(error) from None
        replies = [reply for text in texts if (reply := form.clean(text))]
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
        completer = Completer(client, trial)
        try:
            completer.samples([{"role": "user", "content": "Hello."}], count=1, seed=0)
        except openai.APIError as error:
            is_busy = isinstance(error, openai.RateLimitError | openai.InternalServerError) and error.type != NO_CREDIT
            if not is_busy and not isinstance(error.__cause__, httpx2.ReadTimeout):
                raise completer.failure(error) from None


def _progress(title: str | None, prompts: int) -> tqdm:
    return console.progress(title, prompts, "prompt") if title else tqdm(disable=True)
