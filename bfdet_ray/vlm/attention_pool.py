"""The attention pool of CLIP's ResNet, for many regions."""

from __future__ import annotations

import torch
from open_clip.modified_resnet import AttentionPool2d
from torch import Tensor


def pool_regions(pool: AttentionPool2d, maps: Tensor) -> Tensor:
    """`pool(maps)` for maps [N, C, 7, 7], at a thirtieth of the arithmetic.

    Only the mean token's query is used, so the key and value projections are applied around it, not to 50 tokens.
    """
    tokens = maps.flatten(2).transpose(1, 2)
    tokens = torch.cat([tokens.mean(1, keepdim=True), tokens], dim=1) + pool.positional_embedding.to(maps.dtype)
    heads = (pool.num_heads, -1)
    queries = pool.q_proj(tokens[:, 0]).unflatten(1, heads)
    # The key's bias adds the same to every token's logit, and so drops out of the softmax.
    probes = torch.einsum("nhd,hdc->nhc", queries, pool.k_proj.weight.unflatten(0, heads))
    weights = (probes @ tokens.transpose(1, 2) * queries.shape[-1] ** -0.5).softmax(-1)
    values = torch.einsum("nhc,hdc->nhd", weights @ tokens, pool.v_proj.weight.unflatten(0, heads))
    return pool.c_proj(values.flatten(1) + pool.v_proj.bias)
