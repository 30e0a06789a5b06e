"""Asks an OpenAI-compatible endpoint for lists of names. Each distinct prompt is asked once, and its answer kept."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import openai

from bfdet_ray.config import LlmConfig
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.llm.answers import parse_names
from bfdet_ray.method.prompts import Chat
from bfdet_ray.runtime import console, storage

KEY_VARIABLE = "BFDET_LLM_API_KEY"


def _api_key() -> str:
    """A key that was read from a file often ends in a line break, which no header may hold."""
    return os.environ.get(KEY_VARIABLE, "").strip()


@dataclass(frozen=True)
class NameClient:
    """`identity` stands for the exact model. `endpoint` gives the base URL, and is called only if an answer is new."""

    config: LlmConfig
    identity: str
    seed: int
    cache: str
    endpoint: Callable[[], str]

    def ask(self, title: str, chats: Sequence[Chat], samples: int, most: int) -> list[Counter[str]]:
        """For each chat, how many of `samples` answers gave each name. An answer gives `most` names at most."""
        settings = self.identity, self.config.sampling, self.seed, samples
        keys = [storage.fingerprint(chat, settings) for chat in chats]
        with ThreadPoolExecutor(self.config.concurrency) as threads:
            replies = dict(zip(keys, threads.map(self._kept, keys), strict=True))
            new = {key: chat for key, chat in zip(keys, chats, strict=True) if replies[key] is None}
            if new:
                with self._connect() as client, console.progress(title, len(new), "prompt") as bar:
                    asked = threads.map(lambda key: self._ask(client, key, new[key], samples), new)
                    for key, reply in zip(new, asked, strict=True):
                        replies[key] = reply
                        bar.update()
        return [Counter(name for reply in replies[key] or [] for name in parse_names(reply, most)) for key in keys]

    def _kept(self, key: str) -> list[str] | None:
        location = f"{self.cache}/{key}.json"
        return storage.read_json(location)["replies"] if storage.exists(location) else None

    def _connect(self) -> openai.OpenAI:
        external = self.config.url is not None
        # The environment's OpenAI account is sent to no endpoint, and its proxy never stands before our own service.
        return openai.OpenAI(
            base_url=self.endpoint(),
            api_key=(external and _api_key()) or "none",
            default_headers=dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.omit),  # type: ignore[arg-type]
            http_client=openai.DefaultHttpxClient(trust_env=external),
        )

    def _ask(self, client: openai.OpenAI, key: str, chat: Chat, samples: int) -> list[str]:
        thinks = "qwen3" in self.config.model.lower()
        try:
            response = client.chat.completions.create(
                model=self.config.model,
                messages=chat,  # type: ignore[arg-type]
                n=samples,
                temperature=self.config.temperature,
                top_p=self.config.top_p,
                max_tokens=self.config.max_tokens,
                seed=int(key, 16) % 2**31,
                extra_body={"chat_template_kwargs": {"enable_thinking": False}} if thinks else None,
            )
            answers = [(choice.message.content, choice.finish_reason) for choice in response.choices]
        except (json.JSONDecodeError, AttributeError, TypeError):  # The library does not validate a response.
            answers = []
        except openai.APIError as error:
            problem = one_line(error).replace(_api_key() or "\0", "[key]")[:300]
            raise BFDetError(f"the LLM at {client.base_url} failed: {problem}") from None
        if not answers:
            raise BFDetError(f"{client.base_url} did not answer with a chat completion")
        whole = [text for text, reason in answers if reason == "stop"]
        replies = [", ".join(names) for reply in whole if (names := parse_names(reply, self.config.max_tokens))]
        if replies:
            storage.write_json(f"{self.cache}/{key}.json", {"prompt": chat[-1]["content"], "replies": replies})
        return replies
