"""CLIP's text tower. It is causal, so it never has to look at the padding, which is most of its 77 positions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from open_clip.model import _build_text_tower
from open_clip.tokenizer import SimpleTokenizer
from torch import Tensor, nn
from torch.nn import functional as F

from bfdet_ray.runtime.storage import Row

BATCH = 128
START, END = 49406, 49407


def by_length(sentences: Sequence[str]) -> Iterator[list[str]]:
    """The distinct sentences, in batches of like length."""
    distinct = sorted(set(sentences), key=lambda sentence: (len(sentence), sentence))
    return (distinct[start : start + BATCH] for start in range(0, len(distinct), BATCH))


def last_states(model: nn.Module, embedded: Tensor) -> Tensor:
    """The last block's output for token vectors [N, L, W]. `model` is open_clip's CLIP or its text transformer."""
    length = embedded.shape[1]
    positions, mask, transformer = (
        getattr(model, name) for name in ("positional_embedding", "attn_mask", "transformer")
    )
    return transformer(embedded + positions[:length], attn_mask=mask[:length, :length])


def end_states(model: nn.Module, tokens: Tensor) -> Tensor:
    ends = tokens.argmax(1)
    embedded = model.get_submodule("token_embedding")(tokens[:, : int(ends.max()) + 1])
    return last_states(model, embedded)[torch.arange(len(tokens)), ends]


def project(model: nn.Module, states: Tensor) -> Tensor:
    """States [..., W] as vectors in the space that text shares with images."""
    normed, projection = model.get_submodule("ln_final")(states), getattr(model, "text_projection")  # noqa: B009
    return projection(normed) if callable(projection) else normed @ projection


class TextTower(nn.Module):
    """The text half of an OpenAI-style CLIP, frozen. `settings` is the `model_cfg` of its open_clip_config.json."""

    def __init__(self, settings: Row) -> None:
        super().__init__()
        self.model = _build_text_tower(settings["embed_dim"], settings["text_cfg"], settings.get("quick_gelu", False))
        self.width, self.output_width = self.model.width, settings["embed_dim"]
        self.tokenizer = SimpleTokenizer()
        self.requires_grad_(False)

    @torch.no_grad()
    def embed(self, sentences: Sequence[str], raw: bool = False) -> Tensor:
        """Unit vectors [N, D]. `raw` ones are read before the final norm and projection."""
        device = self.model.positional_embedding.device
        vectors: dict[str, Tensor] = {}
        for batch in by_length(sentences):
            states = end_states(self.model, self.tokenizer(batch).to(device))
            vectors.update(zip(batch, F.normalize(states if raw else self.project(states), dim=-1), strict=True))
        if not vectors:
            return torch.zeros(0, self.width if raw else self.output_width, device=device)
        return torch.stack([vectors[sentence] for sentence in sentences])

    def read_words(self, words: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        """Read the `kept` [N, L] of word vectors [N, L, W] as sentences, with gradients.

        Returns the state of each end token [N, W], and of each word in its first place [N, L, W].
        """
        if not len(words):
            return words.sum(1), words
        order, counts, rows = (~kept).argsort(dim=1, stable=True), kept.sum(1), torch.arange(len(words))
        start, end = self.model.token_embedding.weight[START : END + 1]
        longest = int(counts.max())
        packed = F.pad(words[rows[:, None], order[:, :longest]], (0, 0, 0, 1))
        after = torch.arange(longest + 1, device=words.device) >= counts[:, None]
        embedded = torch.cat([start.expand(len(words), 1, -1), torch.where(after[..., None], end, packed)], dim=1)
        states = last_states(self.model, embedded)
        return states[rows, counts + 1], states[rows[:, None], kept.cumsum(1)]

    def project(self, states: Tensor) -> Tensor:
        return project(self.model, states)
