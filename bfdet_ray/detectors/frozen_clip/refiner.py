"""A second look at each box and its surroundings: where its edges should be, and the IoU that it has.

It never sees background, so it cannot learn that an unannotated object is none.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_iou, generalized_box_iou_loss

from bfdet_ray.detectors.frozen_clip.geometry import sizes, tidy
from bfdet_ray.detectors.frozen_clip.likeness import around_boxes
from bfdet_ray.detectors.frozen_clip.proposer import DETAIL_WIDTH, block
from bfdet_ray.method.regions import expand
from bfdet_ray.vlm.dense import Maps
from bfdet_ray.vlm.grids import bin_weights, pool_grid

# The box fills the middle 6 of 12 bins.
BINS, CONTEXT = 12, 2.0
# A box with less IoU is about something else. One with more than the second knows where to move.
RELATED_IOU, MOVED_IOU = 0.1, 0.3


class Refiner(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        half, last = channels // 2, nn.Linear(2 * channels, 5)
        self.layers = nn.Sequential(
            *(
                block(DETAIL_WIDTH + 8, half // 2),
                block(half // 2, half, stride=2),
                block(half, half, stride=2),
                nn.Flatten(),
            ),
            *(nn.Linear(half * (BINS // 4) ** 2, 2 * channels), nn.ReLU(inplace=True), last),
        )
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)

    def forward(self, looks: Maps, detail: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The logit [B, R] of each box's IoU, and the box moved [B, R, 4]."""
        windows = expand(boxes, CONTEXT)
        down, across = (each.sum(-1) for each in bin_weights(windows, looks.coarse.shape[1], BINS))
        in_image = down[..., None] * across[..., None, :]
        scale = (sizes(boxes)[..., :2].log().mean(-1)[..., None, None] / 2 + 1).expand_as(in_image)
        planes = [in_image, scale, *(each for look in looks for each in around_boxes(look, boxes, windows, BINS))]
        stacked = torch.stack([each.to(detail.dtype) for each in planes], dim=-1)
        grids = torch.cat([pool_grid(detail, windows, BINS), stacked], dim=-1)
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
