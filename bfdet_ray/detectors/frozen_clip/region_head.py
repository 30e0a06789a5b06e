"""The trainable region embedding. It starts as CLIP's own, and learns a correction and a logit for the background."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bfdet_ray.method.matching import CLIP_SCALE
from bfdet_ray.vlm.dense import Maps
from bfdet_ray.vlm.grids import box_means

# Cosines differ by hundredths, so a correction as long as the vector would drown them.
REACH = 0.1
# About what a name that fits scores.
BACKGROUND_COSINE = 0.2
HIDDEN, DROPOUT = 256, 0.3


def describe(maps: Maps, boxes: Tensor, quality: Tensor) -> Tensor:
    """What a head reads of each box [B, R, ...]: its mean on the two deeper maps, and its predicted IoU."""
    means = [F.layer_norm(box_means(each, boxes).float(), each.shape[-1:]) for each in maps[1:]]
    return torch.cat([*means, 4 * quality[..., None]], dim=-1)


class RegionHead(nn.Module):
    def __init__(self, widths: Sequence[int], text_width: int) -> None:
        super().__init__()
        last = nn.Linear(HIDDEN, text_width + 1)
        self.layers = nn.Sequential(nn.Dropout(DROPOUT), nn.Linear(widths[1] + widths[2] + 1, HIDDEN), nn.GELU(), last)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)

    def forward(self, described: Tensor, frozen: Tensor) -> tuple[Tensor, Tensor]:
        """Unit vectors [B, R, D], and what is added [B, R] to each name's logit so that the background's is 0."""
        outputs = self.layers(described).float()
        vectors = F.normalize(frozen + outputs[..., 1:] * REACH / frozen.shape[-1] ** 0.5, dim=-1)
        return vectors, outputs[..., 0] - CLIP_SCALE * BACKGROUND_COSINE
