"""Where prompts go: to an endpoint of the user's, or to a service on the cluster."""

from __future__ import annotations

import os
from typing import Any, Protocol

import openai
from pydantic import SecretStr

from bfdet_ray.config import LlmConfig
from bfdet_ray.errors import BFDetError
from bfdet_ray.llm.listening import KEY_VARIABLE, api_key

CONNECT_SECONDS = 10.0


class Endpoint(Protocol):
    """It can be sent to a worker, and opened there. Its maker closes it."""

    def open(self) -> openai.OpenAI: ...

    def close(self) -> None: ...


def connect(config: LlmConfig, url: str, key: str, http_client: openai.DefaultHttpxClient) -> openai.OpenAI:
    """OpenAI's client backs off between retries, for as long as `Retry-After` says if that is given."""
    key = key or "none"
    return openai.OpenAI(
        base_url=url,
        api_key=key,
        default_headers=_headers(key),
        timeout=openai.Timeout(config.timeout, connect=min(config.timeout, CONNECT_SECONDS)),
        max_retries=config.retries,
        http_client=http_client,
    )


def _headers(key: str) -> dict[str, Any]:
    """The library would send every endpoint the OpenAI account and the headers that the environment holds."""
    custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")]
    names = ["OpenAI-Organization", "OpenAI-Project", *custom]
    omitted = {name: openai.omit for name in names if name.lower() not in ("", "authorization")}
    return {**omitted, "Authorization": f"Bearer {key}"}


class UrlEndpoint:
    def __init__(self, config: LlmConfig) -> None:
        if not ((key := api_key()).isascii() and key.isprintable()):
            raise BFDetError(f"{KEY_VARIABLE} holds a character that no key has, such as a line break or a BOM")
        self.config, self.key = config, SecretStr(key)

    def open(self) -> openai.OpenAI:
        return connect(self.config, str(self.config.url), self.key.get_secret_value(), openai.DefaultHttpxClient())

    def close(self) -> None:
        pass
