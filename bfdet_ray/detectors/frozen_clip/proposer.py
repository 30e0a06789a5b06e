"""Class-agnostic boxes from a feature pyramid. A cell's score is the IoU that it expects of its box."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_area, generalized_box_iou_loss

from bfdet_ray.detectors.frozen_clip.geometry import paired_iou
from bfdet_ray.detectors.frozen_clip.likeness import along_axes
from bfdet_ray.detectors.lessons import Targets
from bfdet_ray.vlm.dense import STRIDES, Maps

# The longer sides of the boxes that each level is for, in pixels.
RANGES = ((0, 96), (48, 224), (128, math.inf))
# A box is learnt by the cells inside it that are within this many strides of its centre.
RADIUS = 2.0
PRIOR, DROPOUT = 0.02, 0.15
# How many cells away each level compares a cell with others.
REACHES = (8, 12, 12)
DETAIL_WIDTH = 32


class Cells(NamedTuple):
    logits: Tensor  # [B, A]
    boxes: Tensor  # [B, A, 4]
    detail: Tensor  # [B, S, S, DETAIL_WIDTH] from the finest level of the pyramid


class _GroupNorm(nn.GroupNorm):
    """In float32, as autocast has it on a GPU. A CPU takes up to five times as long in bfloat16."""

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.float()).to(inputs.dtype)


def block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, _GroupNorm(8, outputs), nn.ReLU(inplace=True))


class PyramidProposer(nn.Module):
    places: Tensor

    def __init__(self, widths: Sequence[int], channels: int, side: int) -> None:
        super().__init__()
        # The finest level has three quarters of the cells, so it gets half the channels and one layer.
        narrow = channels // 2
        levels = (narrow, channels, channels)
        self.laterals = nn.ModuleList(block(*pair, 1) for pair in zip(widths, levels, strict=True))
        self.outlines = nn.ModuleList(
            block(4 * reach + 2, each, 1) for reach, each in zip(REACHES, levels, strict=True)
        )
        self.detail = nn.Conv2d(narrow, DETAIL_WIDTH, 1)
        self.narrowing = nn.Conv2d(channels, narrow, 1)
        self.fine_tower = block(narrow, narrow)
        self.towers = nn.ModuleList(nn.Sequential(block(channels, channels), block(channels, channels)) for _ in "mc")
        self.outputs = nn.ModuleList(nn.Conv2d(width, 5, 3, padding=1) for width in levels)
        for output in self.outputs:
            assert isinstance(output, nn.Conv2d) and output.bias is not None
            nn.init.normal_(output.weight, std=0.003)
            output.bias.data = torch.tensor([math.log(PRIOR), 1, 1, 1, 1])
        self.register_buffer("places", _places(side), persistent=False)

    def forward(self, looks: Maps) -> Cells:
        fine, middle, coarse = (
            F.dropout2d(lateral(look.permute(0, 3, 1, 2)), DROPOUT, self.training)
            + outline(along_axes(look, reach).permute(0, 3, 1, 2))
            for lateral, outline, look, reach in zip(self.laterals, self.outlines, looks, REACHES, strict=True)
        )
        coarse = self.towers[1](coarse + F.avg_pool2d(middle, 2))
        middle = self.towers[0](middle + F.interpolate(coarse, scale_factor=2.0))
        fine = self.fine_tower(fine + F.interpolate(self.narrowing(middle), scale_factor=2.0))
        levels = (output(each).flatten(2) for output, each in zip(self.outputs, (fine, middle, coarse), strict=True))
        codes = torch.cat(list(levels), dim=2).transpose(1, 2).float()
        sides, middles = codes[..., 1:].clamp(max=5).exp() * self.places[:, 2:3], self.places[:, :2]
        boxes = torch.cat([middles - sides[..., :2], middles + sides[..., 2:]], dim=-1)
        return Cells(codes[..., 0], boxes, self.detail(fine).permute(0, 2, 3, 1))

    def losses(self, logits: Tensor, boxes: Tensor, target: Targets, doubt: Tensor) -> dict[str, Tensor]:
        """One image's sums over its objects. A cell counts as background less, the more `doubt` [A] there is."""
        cells, objects, shares = self._assign(target.boxes)
        truth = target.boxes[objects]
        excused = self._within(torch.cat([target.crowds, target.pseudo_boxes])).any(1)
        weights = (1 - doubt) * ~excused
        weights[cells] = 0
        negative = (F.softplus(logits) * logits.sigmoid().square() * weights).sum()
        return {
            "objectness": self._positive(logits[cells], boxes[cells], truth, shares) + negative / 8,
            "proposal_box": 2 * (generalized_box_iou_loss(boxes[cells], truth) * shares).sum(),
        }

    def pseudo_loss(self, logits: Tensor, boxes: Tensor, target: Targets) -> Tensor:
        cells, objects, shares = self._assign(target.pseudo_boxes)
        return self._positive(logits[cells], boxes[cells], target.pseudo_boxes[objects], shares)

    def _positive(self, logits: Tensor, boxes: Tensor, truth: Tensor, shares: Tensor) -> Tensor:
        """The quality focal loss."""
        quality = paired_iou(boxes.detach(), truth)
        errors = F.binary_cross_entropy_with_logits(logits, quality, reduction="none")
        return 2 * (errors * (logits.sigmoid() - quality).square() * shares).sum()

    def _within(self, boxes: Tensor) -> Tensor:
        """[A, G] whether a cell is on a box's level and inside it. A thin box is widened to hold a cell."""
        middles, strides, least, most = self.places[:, None].split([2, 1, 1, 1], dim=-1)
        sizes = boxes[:, 2:] - boxes[:, :2]
        inside = (middles - (boxes[:, :2] + boxes[:, 2:]) / 2).abs() <= torch.maximum(sizes, strides) / 2
        return (inside & (sizes.amax(1, keepdim=True) >= least) & (sizes.amax(1, keepdim=True) <= most)).all(-1)

    def _assign(self, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The cells that learn a box, the smallest such box of each, and each one's share of that box."""
        away = (self.places[:, None, :2] - (boxes[:, :2] + boxes[:, 2:]) / 2).abs().amax(-1)
        near = self._within(boxes) & (away <= RADIUS * self.places[:, 2:3])
        cells = near.any(1).nonzero()[:, 0]
        objects = box_area(boxes).where(near[cells], math.inf).argmin(1) if len(cells) else cells
        # Between counting cells and counting objects: a large one has more to teach, but must not drown the small.
        return cells, objects, (objects.bincount()[objects] * 16).rsqrt()


def _places(side: int) -> Tensor:
    """[A, 5]: each cell's middle, then its stride and its level's range."""
    levels = []
    for stride, limits in zip(STRIDES, RANGES, strict=True):
        steps = (torch.arange(side // stride) + 0.5) * stride
        middles = torch.cartesian_prod(steps, steps).flip(1)
        levels.append(torch.cat([middles, torch.tensor([stride, *limits]).expand(len(middles), -1)], dim=1))
    return torch.cat(levels) / side
