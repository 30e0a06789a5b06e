"""BARON's bags: a seed box with some of its eight neighbours."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torchvision.ops import box_area, box_convert, clip_boxes_to_image, nms

from bfdet_ray.detectors.lessons import Size

MIN_OBJECTNESS, MAX_ASPECT, MIN_AREA, SEED_IOU = 0.85, 4.0, 0.01, 0.1
OVERLAP, MOST_LIKELY, LEAST_INSIDE = 0.1, 0.3, 0.2
# A neighbour along a box's long axis would make a thin bag, which CLIP sees badly.
ASPECT_POWER = 3.0
STEPS = [(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)]
CENTRE = STEPS.index((0, 0))


def choose_seeds(annotated: Tensor, proposals: Tensor, objectness: Tensor, size: Size) -> Tensor:
    boxes = torch.cat([annotated, proposals])
    scores = torch.cat([objectness.new_ones(len(annotated)), objectness])
    sides = boxes[:, 2:] - boxes[:, :2]
    fit = (scores > MIN_OBJECTNESS) & (sides.amax(1) < MAX_ASPECT * sides.amin(1))
    fit &= box_area(boxes) > MIN_AREA * size[0] * size[1]
    return boxes[fit][nms(boxes[fit], scores[fit], SEED_IOU)]


def neighbourhoods(seeds: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    """Each seed's grid [S, 9, 4], cut to the image, and the chance [S, 9] that a bag holds each cell."""
    sides, steps = seeds[:, 2:] - seeds[:, :2], seeds.new_tensor(STEPS)
    grid = seeds[:, None] + (steps * sides[:, None] * (1 - OVERLAP)).repeat(1, 1, 2)
    cut = clip_boxes_to_image(grid, (size[1], size[0]))
    inside = (cut[..., 2:] - cut[..., :2]).prod(-1) / sides.prod(-1, keepdim=True)
    along = (sides.flip(1) / sides).clamp(max=1) ** ASPECT_POWER
    chances = MOST_LIKELY * along @ steps.abs().T / steps.abs().sum(1).clamp(min=1) * (inside > LEAST_INSIDE)
    chances[:, CENTRE] = 1
    return cut, chances


def draw_bags(seeds: Tensor, size: Size, each: int) -> tuple[Tensor, list[Tensor]]:
    """The boxes [B, 4] that some bag holds, and the rows of each distinct bag."""
    grid, chances = neighbourhoods(seeds.cpu(), size)
    drawn = torch.rand(len(seeds), each, len(STEPS)) < chances[:, None]
    used = drawn.any(1)
    rows = used.flatten().cumsum(0).reshape(used.shape) - 1
    bags = [rows[seed][cells] for seed in range(len(seeds)) for cells in drawn[seed].unique(dim=0)]
    return grid[used].to(seeds.device), bags


def enclosing(boxes: Tensor) -> Tensor:
    """The box [..., 4] around boxes [..., N, 4]."""
    return torch.cat([boxes[..., :2].amin(-2), boxes[..., 2:].amax(-2)], dim=-1)


def within(boxes: Tensor, frames: Tensor) -> Tensor:
    """Boxes [..., 4] as corners from 0 to 1 of their `frames` [..., 4]."""
    return (boxes - frames[..., [0, 1, 0, 1]]) / (frames[..., 2:] - frames[..., :2])[..., [0, 1, 0, 1]]


def sine_code(boxes: Tensor, width: int) -> Tensor:
    """[..., width] for corners [..., 4] from 0 to 1."""
    periods = 10_000 ** (torch.arange(width // 8, device=boxes.device) / (width // 8))
    angles = 2 * math.pi * box_convert(boxes, "xyxy", "cxcywh")[..., None] / periods
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-3)
