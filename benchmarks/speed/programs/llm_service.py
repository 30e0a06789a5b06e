"""The LLM's service on a private cluster, and its clients."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import openai

import bfdet_ray
from benchmarks.speed.programs.ports import free_port
from benchmarks.speed.spans import timed


def ask(model: str, file: str, n: int, sampling: dict, sizes: list[int]) -> float:
    """A span for the warm-up and for each size. Gives the answers' tokens for a request."""
    chats = json.loads(Path(file).read_bytes())
    with bfdet_ray.serve_llm(model, port=free_port(), engine="transformers", address="local") as url:
        client = openai.OpenAI(base_url=url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))

        def request(number: int) -> int:
            reply = client.chat.completions.create(model=model, messages=chats[number], n=n, seed=number, **sampling)
            return reply.usage.completion_tokens

        with ThreadPoolExecutor(bfdet_ray.LlmConfig().concurrency) as clients:
            for numbers in timed([[0], *(range(1, 1 + size) for size in sizes)]):
                tokens = list(clients.map(request, numbers))
    return fmean(tokens)
