"""Requests a second: the CPU service beside a plain transformers loop, on the same model, prompts and cores.

    python benchmarks/llm.py [--model NAME] [--requests 64] [--plain 12] [--n 3]

The prompts are labelling's own, with its sampling settings. The loop takes the first `--plain` of them, one
`generate` each, since its rate does not depend on their number. Loading is timed on neither side.
"""

import argparse
import itertools
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import bfdet_ray
from bfdet_ray.method.prompts import object_chat
from bfdet_ray.runtime.hub import pin

SCENES = ["kitchen", "street", "park", "office", "beach", "farm", "airport", "bedroom"]
OBJECTS = ["person", "chair", "car", "bottle", "bird", "book", "bench", "bicycle"]
LLM = bfdet_ray.LlmConfig()


def plain_loop(options, chats):
    folder = pin(options.model).folder
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def ask(chat):
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        sampling = {"temperature": LLM.temperature, "top_p": LLM.top_p, "top_k": 0, "max_new_tokens": LLM.max_tokens}
        output = model.generate(**inputs, do_sample=True, num_return_sequences=options.n, **sampling)
        answers = output[:, inputs["input_ids"].shape[1] :]
        return sum(min(len(row), int((row != tokenizer.eos_token_id).sum()) + 1) for row in answers)

    torch.manual_seed(0)
    return timed("plain loop", ask, chats[: options.plain], map)


def service(options, chats):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with bfdet_ray.serve_llm(options.model, port=port, engine="transformers", address="local") as url:
        client = openai.OpenAI(base_url=url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))

        def ask(chat):
            sampling = {"temperature": LLM.temperature, "top_p": LLM.top_p, "max_tokens": LLM.max_tokens}
            reply = client.chat.completions.create(
                model=options.model, messages=chat, n=options.n, seed=chats.index(chat), **sampling
            )
            return reply.usage.completion_tokens

        with ThreadPoolExecutor(LLM.concurrency) as clients:
            return timed("service", ask, chats, clients.map)


def timed(name, ask, chats, mapper):
    ask(chats[0])
    start = time.perf_counter()
    tokens = sum(mapper(ask, chats))
    rate = len(chats) / (time.perf_counter() - start)
    print(f"{name}: {rate:.2f} requests/s over {len(chats)}, with {tokens / len(chats):.0f} answer tokens each")
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LLM.model)
    parser.add_argument("--requests", type=int, default=64, choices=range(1, 65), metavar="1..64")
    parser.add_argument("--plain", type=int, default=12)
    parser.add_argument("--n", type=int, default=3, help="samples for each request")
    options = parser.parse_args()
    # In this order, any eight in a row have every scene and every object.
    pairs = [(SCENES[i], OBJECTS[(i + shift) % 8]) for shift, i in itertools.product(range(8), range(8))]
    chats = [object_chat(scene, [name], 5) for scene, name in pairs[: options.requests]]
    plain = plain_loop(options, chats)
    print(f"{service(options, chats) / plain:.1f} times the loop, on {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
