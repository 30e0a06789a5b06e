"""What generates text for the service. Runs without Ray."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import llguidance.hf
import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from bfdet_ray.errors import BFDetError
from bfdet_ray.llm import attention
from bfdet_ray.runtime.devices import best_device


@dataclass(frozen=True)
class Job:
    """One request: `n` samples for one tokenised prompt."""

    prompt: tuple[int, ...]
    max_tokens: int
    temperature: float
    seed: int
    n: int = 1
    top_p: float = 1.0
    stop: tuple[str, ...] = ()
    grammar: LLMatcher | None = None
    listener: Callable[[int, str], object] | None = None
    """Is given a sample's number and each new piece of its text."""


@dataclass(frozen=True)
class Sample:
    text: str
    finish_reason: Literal["stop", "length"]
    tokens: int


class TransformersEngine:
    """Batched decoding for Llama-style chat models. A sample depends on its own job alone, never on its batch.

    The start that all prompts share is computed and stored once, each prompt is read once for all its samples,
    and finished samples leave the batch. It runs in float32: bfloat16's rounding depends on the batch's shape,
    by enough to change a sample.
    """

    def __init__(self, folder: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.device = best_device()
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation=attention.NAME)
        self.model = model.to(self.device).eval()
        self.context_length = model.config.max_position_embeddings
        self.ends = {*np.atleast_1d(model.generation_config.eos_token_id).tolist(), self.tokenizer.eos_token_id}

    def encode(self, messages: list[dict[str, str]]) -> tuple[int, ...]:
        """Tokens of the chat. A message cannot spell the template's own markers, so it stays text."""
        markers = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        safe = []
        for message in messages:
            content = message["content"]
            for marker in markers:
                content = content.replace(marker, f"{marker[0]} {marker[1:]}")
            safe.append({**message, "content": content})
        chat = self.tokenizer.apply_chat_template(safe, add_generation_prompt=True, enable_thinking=False)
        return tuple(chat["input_ids"])

    def grammar(self, schema: dict[str, Any]) -> LLMatcher:
        """Allows only JSON that fits `schema`, spaced in one way: a small model can write blanks for ever."""
        spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        try:
            matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_json_schema(schema, spacing), log_level=0)
            problem = matcher.get_error()
        except ValueError as error:
            problem = str(error)
        if problem:
            raise BFDetError(f"the schema cannot be followed: {problem.splitlines()[0]}")
        return matcher

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        return llguidance.hf.from_tokenizer(self.tokenizer, self.model.config.vocab_size)

    @torch.inference_mode()
    def generate(self, jobs: Sequence[Job]) -> list[list[Sample]]:
        prefix, cache, visible, logits = self._read_prompts([job.prompt for job in jobs])
        draws = [_Draw(row, job, number) for row, job in enumerate(jobs) for number in range(job.n)]
        active, rows = draws, [draw.job_index for draw in draws]
        logits = logits[rows]
        while True:
            for draw, token in zip(active, _sample(logits, active), strict=True):
                self._advance(draw, token)
            going = [index for index, draw in enumerate(active) if not draw.finish_reason]
            if not going:
                break
            active, rows = [active[index] for index in going], [rows[index] for index in going]
            if rows != list(range(len(visible))):
                cache.batch_select_indices(self._tensor(rows))
            visible = torch.nn.functional.pad(visible[rows], (0, 1), value=True)
            logits = self._forward(self._tensor([draw.tokens[-1:] for draw in active]), prefix, cache, visible)
            rows = list(range(len(active)))
        samples: list[list[Sample]] = [[] for _ in jobs]
        for draw in draws:
            samples[draw.job_index].append(Sample(draw.text, draw.finish_reason or "length", len(draw.tokens)))
        return samples

    def _read_prompts(self, prompts: list[tuple[int, ...]]) -> tuple[DynamicCache, DynamicCache, Tensor, Tensor]:
        """The shared start's cache, the rest's cache, which of the rest is not padding, and the next logits."""
        first, last = min(prompts), max(prompts)
        shared = 0
        while shared < min(map(len, prompts)) - 1 and first[shared] == last[shared]:
            shared += 1
        prefix, cache = DynamicCache(), DynamicCache()
        if shared:
            self._forward(self._tensor([first[:shared]]), DynamicCache(), prefix, self._tensor([[True] * shared]))
        width = max(map(len, prompts))
        tokens = self._tensor([(-1,) * (width - len(prompt)) + prompt[shared:] for prompt in prompts])
        visible = tokens >= 0
        return prefix, cache, visible, self._forward(tokens.clamp(min=0), prefix, cache, visible)

    def _forward(self, tokens: Tensor, prefix: DynamicCache, cache: DynamicCache, visible: Tensor) -> Tensor:
        positions = prefix.get_seq_length() + (visible.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self.model(
            tokens, position_ids=positions, cache=cache, logits_to_keep=1, shared_prefix=prefix, visible=visible
        )
        return output.logits[:, -1]

    def _advance(self, draw: _Draw, token: int) -> None:
        job = draw.job
        draw.tokens.append(token)
        if token in self.ends:
            draw.finish_reason = "stop"
        elif len(draw.tokens) >= job.max_tokens:
            draw.finish_reason = "length"
        if draw.matcher and not draw.matcher.consume_token(token):  # The grammar has outgrown llguidance's limits.
            draw.finish_reason = "length"
        if not (draw.finish_reason or job.stop or job.listener):
            return
        text = self.tokenizer.decode(draw.tokens, skip_special_tokens=True)
        if stops := [text.index(stop) for stop in job.stop if stop in text]:
            text, draw.finish_reason = text[: min(stops)], "stop"
        if not draw.finish_reason:  # Half a character, and what may yet become a stop word, are held back.
            text = text.rstrip("\ufffd")
            text = text[: max(0, len(text) + 1 - max(map(len, job.stop), default=1))]
        if job.listener and (piece := text[len(draw.text) :]):
            job.listener(draw.number, piece)
        draw.text = text

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)


class _Draw:
    """One sample, while it is being written."""

    def __init__(self, job_index: int, job: Job, number: int) -> None:
        self.job_index, self.job, self.number = job_index, job, number
        self.random = np.random.default_rng([job.seed % 2**64, number])
        self.matcher = job.grammar.deep_copy() if job.grammar else None
        self.tokens: list[int] = []
        self.text = ""
        self.finish_reason: Literal["stop", "length"] | None = None


def _sample(logits: Tensor, draws: Sequence[_Draw]) -> list[int]:
    """The Gumbel-max trick: rounding changes a token only if the best two all but tie."""
    for row, draw in zip(logits, draws, strict=True):
        if draw.matcher:
            forbidden = np.frombuffer(draw.matcher.compute_logit_bias(), np.uint8) == 0
            row.masked_fill_(torch.from_numpy(forbidden).to(row.device), -torch.inf)
    noise = np.stack([draw.random.standard_exponential(logits.shape[1], np.float32) for draw in draws])
    temperatures = logits.new_tensor([[draw.job.temperature] for draw in draws])
    scores = logits - temperatures * torch.from_numpy(noise).to(logits.device).clamp(min=1e-20).log()
    limits = logits.new_tensor([draw.job.top_p if draw.job.temperature else 1.0 for draw in draws])
    shares = (logits / temperatures.clamp(min=1e-6)).softmax(1)
    while True:  # Striking out a winner that is beyond top_p costs less than sorting the vocabulary.
        tokens = scores.argmax(1, keepdim=True)
        own = shares.gather(1, tokens)
        beyond = (limits < 1) & ((shares * (shares > own)).sum(1) >= limits)
        if not beyond.any():
            return tokens[:, 0].tolist()
        scores.masked_fill_(beyond[:, None] & (shares <= own), -torch.inf)
