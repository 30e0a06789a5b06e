"""Attention over one copy of a prefix that the whole batch shares.

Worked examples are most of every prompt. Copied into each row's cache, they cost more than the model's weights do.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, DynamicCache

NAME = "bfdet_shared_prefix"


def shared_prefix_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    shared_prefix: DynamicCache,
    visible: Tensor,
    **options: Any,
) -> tuple[Tensor, None]:
    """Causal attention of queries [B, H, Q, D] over the prefix, then the row's own `visible` [B, K] keys."""
    batch, heads, queries, width = query.shape
    groups, keys = key.shape[1:3]
    length = shared_prefix.get_seq_length()
    if options.get("softcap") or length + keys > (options.get("sliding_window") or length + keys):
        raise NotImplementedError("this model's attention needs another engine: serve it elsewhere and set llm.url")
    grouped = (query * scaling).reshape(batch, groups, -1, width)
    causal = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
    hidden = ~(visible[:, None, None] & causal.repeat(heads // groups, 1))
    scores = (grouped @ key.mT).masked_fill(hidden, torch.finfo(query.dtype).min)
    if length:
        layer = shared_prefix.layers[module.layer_idx]
        weights = torch.cat([torch.einsum("bgqd,gpd->bgqp", grouped, layer.keys[0]), scores], -1).softmax(-1)
        output = torch.einsum("bgqp,gpd->bgqd", weights[..., :length], layer.values[0]) + weights[..., length:] @ value
    else:
        output = scores.softmax(-1) @ value
    return output.reshape(batch, heads, queries, width).transpose(1, 2), None


AttentionInterface.register(NAME, shared_prefix_attention)
