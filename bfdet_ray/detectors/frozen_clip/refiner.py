"""A second look at each box and its surroundings: where its edges should be, and the IoU that it has.

It never sees background, so it cannot learn that an unannotated object is none. Beside the pyramid it reads how like
the box's middle each place is to CLIP, which outlines an object of any class in the same way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_iou, generalized_box_iou_loss

from bfdet_ray.detectors.frozen_clip.geometry import grown, sizes, tidy
from bfdet_ray.detectors.frozen_clip.proposer import block
from bfdet_ray.vlm.dense import Maps
from bfdet_ray.vlm.grids import bin_weights, box_cells, pool_grid

# The box fills the middle 6 of 12 bins.
BINS, CONTEXT, CORE = 12, 2.0, 0.7
# A box with less IoU is about something else. One with more than the second knows where to move.
RELATED_IOU, MOVED_IOU = 0.1, 0.3
WIDTH = 32


class Surroundings(NamedTuple):
    detail: Tensor  # [B, S, S, WIDTH]
    looks: list[Tensor]  # CLIP's maps as unit vectors about the image's mean, [B, S * S, C] each


class Refiner(nn.Module):
    def __init__(self, detail_width: int, channels: int) -> None:
        super().__init__()
        self.narrowing = nn.Linear(detail_width, WIDTH)
        half, last = channels // 2, nn.Linear(2 * channels, 5)
        self.layers = nn.Sequential(
            *(block(WIDTH + 8, half), block(half, half, stride=2), block(half, half, stride=2), nn.Flatten()),
            *(nn.Linear(half * (BINS // 4) ** 2, 2 * channels), nn.ReLU(inplace=True), last),
        )
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)

    def survey(self, maps: Maps, detail: Tensor) -> Surroundings:
        flat = (each.flatten(1, 2) for each in maps)
        return Surroundings(self.narrowing(detail), [_unit(each - each.mean(1, keepdim=True)) for each in flat])

    def forward(self, around: Surroundings, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The logit [B, R] of each box's IoU, and the box moved [B, R, 4]."""
        window = grown(boxes, CONTEXT)
        detail = pool_grid(around.detail, window, BINS)
        grids = torch.cat([detail, _likeness(around.looks, boxes, window).to(detail.dtype)], dim=-1)
        codes = self.layers(grids.flatten(0, 1).permute(0, 3, 1, 2)).float().unflatten(0, boxes.shape[:2])
        return codes[..., 0], boxes + codes[..., 1:] * sizes(boxes) / 4

    def losses(self, logits: Tensor, moved: Tensor, boxes: Tensor, truth: Tensor) -> dict[str, Tensor]:
        """One image's means over all its `boxes` [R, 4]."""
        overlaps, nearest = F.pad(box_iou(boxes, truth), (0, 1)).max(1)
        related, near = overlaps > RELATED_IOU, overlaps > MOVED_IOU
        quality = F.binary_cross_entropy_with_logits(logits[related], overlaps[related], reduction="sum")
        edges = generalized_box_iou_loss(moved[near], truth[nearest[near]], reduction="sum")
        return {"quality": 2 * quality / len(boxes), "box": 3 * edges / len(boxes)}


def jittered(boxes: Tensor, count: int) -> Tensor:
    """`count` boxes around these: near misses, parts and loose fits."""
    chosen = boxes[torch.randint(len(boxes), [count]).to(boxes.device)]
    shifts = torch.randn(count, 4) * torch.rand(count, 1) * 0.4
    moved = chosen + shifts.to(boxes.device) * sizes(chosen)
    return tidy(torch.cat([moved[:, :2].minimum(moved[:, 2:]), moved[:, :2].maximum(moved[:, 2:])], dim=1))


@torch.no_grad()
def _likeness(looks: Sequence[Tensor], boxes: Tensor, window: Tensor) -> Tensor:
    """[B, R, BINS, BINS, 8]: for each map, the cosine with the box's middle and the same less the surroundings'.

    The last two are which bins are in the image, and the box's size.
    """
    planes = []
    for look in looks:
        side = round(look.shape[1] ** 0.5)
        inner, outer = (box_cells(each, side).to(look.dtype) for each in (grown(boxes, CORE), window))
        queries = _unit(torch.cat([inner, inner - outer], dim=1) @ look)
        cosines = (queries @ look.transpose(1, 2)).unflatten(2, (side, side)).chunk(2, dim=1)
        down, across = (each.to(look.dtype) for each in bin_weights(window, side, BINS))
        planes += [4 * down @ each @ across.transpose(2, 3) for each in cosines]
    seen = down.sum(-1)[..., None] * across.sum(-1)[..., None, :]
    scale = sizes(boxes)[..., :2].log().mean(-1)[..., None, None] / 2 + 1
    return torch.stack([*planes, seen, scale.to(seen.dtype).expand_as(seen)], dim=-1)


def _unit(vectors: Tensor) -> Tensor:
    """In the same precision, where `normalize` under autocast would widen it."""
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt().to(vectors.dtype)
