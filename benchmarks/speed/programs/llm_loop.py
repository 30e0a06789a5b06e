"""The LLM's baseline."""

import json
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed.spans import timed
from bfdet_ray.runtime.hub import pin


def ask(model: str, file: str, n: int, sampling: dict, count: int) -> float:
    """Gives the answers' tokens for a request."""
    folder = pin(model).folder
    tokenizer = AutoTokenizer.from_pretrained(folder)
    llm = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    longest, tokens = sampling.pop("max_tokens"), []
    torch.manual_seed(0)
    for chat in timed(json.loads(Path(file).read_bytes())[: 1 + count]):
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        output = llm.generate(
            **inputs, do_sample=True, num_return_sequences=n, top_k=0, max_new_tokens=longest, **sampling
        )
        answers = output[:, inputs["input_ids"].shape[1] :]
        tokens.append(sum(min(len(row), int((row != tokenizer.eos_token_id).sum()) + 1) for row in answers))
    return fmean(tokens[1:])
