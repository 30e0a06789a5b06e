"""A ViT encoder that runs its later layers on fewer tokens, by merging those that look alike (Bolya et al.'s ToMe)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_outputs import BaseModelOutput

WHOLE_LAYERS, MERGED_SHARE = 4, 0.45


class MergingEncoder(nn.Module):
    """It stands in for a transformers encoder, whose first token is the class token."""

    def __init__(self, layers: nn.ModuleList) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, inputs_embeds: Tensor, **_: Any) -> BaseModelOutput:
        states = inputs_embeds
        for layer in self.layers[:WHOLE_LAYERS]:
            states = layer(states, None)
        groups = _groups(states)
        members = F.one_hot(groups).transpose(1, 2).to(states.dtype)
        sizes = members.sum(2, keepdim=True)
        merged = before = (members / sizes @ states).to(states.dtype)
        for layer in self.layers[WHOLE_LAYERS:]:  # A merged token draws the attention of all its members.
            merged = layer(merged, sizes.log().transpose(1, 2)[:, None])
        return BaseModelOutput(states + (merged - before).gather(1, groups[..., None].expand_as(states)))


def _groups(states: Tensor) -> Tensor:
    """Each token's group [B, N]. Every other cell of a chequerboard may join the likest of the rest."""
    count = states.shape[1]
    side, cells = round((count - 1) ** 0.5), torch.arange(count - 1, device=states.device)
    black = (cells // side + cells % side) % 2 == 1
    movers, stayers = cells[black] + 1, cells[~black] + 1
    looks = F.normalize(states - states.mean(1, keepdim=True), dim=-1)
    likeness, partners = (looks[:, movers] @ looks[:, stayers].transpose(1, 2)).max(2)
    moved = likeness.topk(round(MERGED_SHARE * (count - 1))).indices
    own = torch.arange(count, device=states.device).expand(len(states), -1)
    leaders = own.scatter(1, movers[moved], stayers[partners.gather(1, moved)])
    return ((leaders == own).cumsum(1) - 1).gather(1, leaders)
