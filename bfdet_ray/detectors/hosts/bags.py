"""BARON's bags: a seed box with some of its eight neighbours."""

from __future__ import annotations

import math
from itertools import product

import torch
from torch import Tensor
from torchvision.ops import box_area, box_convert, clip_boxes_to_image, nms

from bfdet_ray.detectors.lessons import Size

MIN_OBJECTNESS, MAX_ASPECT, MIN_AREA, SEED_IOU = 0.85, 4.0, 0.01, 0.1
SUBJECT_IOU = 0.2
OVERLAP, MOST_LIKELY, LEAST_INSIDE = 0.1, 0.3, 0.2
# A neighbour along a box's long axis would make a thin bag, which CLIP sees badly.
ASPECT_POWER = 3.0
STEPS = [(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)]
CENTRE = STEPS.index((0, 0))
# [256, 9] every bag that a seed can have.
BAGS = torch.tensor([cells for cells in product((False, True), repeat=len(STEPS)) if cells[CENTRE]])


def choose_seeds(annotated: Tensor, proposals: Tensor, objectness: Tensor, size: Size) -> Tensor:
    boxes = torch.cat([annotated, proposals])
    return _likely_objects(boxes, torch.cat([objectness.new_ones(len(annotated)), objectness]), size, SEED_IOU)


def choose_subjects(proposals: Tensor, objectness: Tensor, size: Size, most: int) -> Tensor:
    """What a caption may speak of: a random `most` of the distinct likely objects, or else the best proposal."""
    likely = _likely_objects(proposals, objectness, size, SUBJECT_IOU)
    return likely[torch.randperm(len(likely))[:most]] if len(likely) else proposals[:1]


def neighbourhoods(seeds: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    """Each seed's grid [S, 9, 4], cut to the image, and the chance [S, 9] that a bag holds each cell."""
    sides, steps = seeds[:, 2:] - seeds[:, :2], seeds.new_tensor(STEPS)
    grid = seeds[:, None] + (steps * sides[:, None] * (1 - OVERLAP)).repeat(1, 1, 2)
    cut = clip_boxes_to_image(grid, (size[1], size[0]))
    inside = (cut[..., 2:] - cut[..., :2]).prod(-1) / sides.prod(-1, keepdim=True)
    along = (sides.flip(1) / sides).clamp(max=1) ** ASPECT_POWER
    # A corner has the geometric mean of the two axes' chances.
    shares = steps.abs() / steps.abs().sum(1, keepdim=True).clamp(min=1)
    chances = MOST_LIKELY * (along[:, None] ** shares).prod(-1) * (inside > LEAST_INSIDE)
    chances[:, CENTRE] = 1
    return cut, chances


def draw_bags(seeds: Tensor, size: Size, each: int) -> tuple[Tensor, list[Tensor]]:
    """The boxes [B, 4] that some bag holds, and each bag's rows. A seed has `each` distinct bags, if it can."""
    grid, chances = neighbourhoods(seeds.cpu(), size)
    likelihoods = torch.where(BAGS, chances[:, None], 1 - chances[:, None]).prod(-1)
    # The winners of this race are distributed as if bags were drawn until `each` of them differed.
    speeds, winners = (likelihoods / torch.empty_like(likelihoods).exponential_()).topk(min(each, len(BAGS)))
    drawn = BAGS[winners] & (speeds > 0)[..., None]
    used = drawn.any(1)
    rows = used.flatten().cumsum(0).reshape(used.shape) - 1
    bags = [rows[seed][cells] for seed in range(len(seeds)) for cells in drawn[seed] if cells.any()]
    return grid[used].to(seeds.device), bags


def draw_orders(bag: Tensor, most: int) -> list[Tensor]:
    """`most` different orders of `bag`, or all that it has."""
    orders: dict[tuple[int, ...], None] = {}
    while len(orders) < min(most, math.factorial(len(bag))):
        orders[tuple(torch.randperm(len(bag)).tolist())] = None
    return [bag[list(order)] for order in orders]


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


def _likely_objects(boxes: Tensor, scores: Tensor, size: Size, iou: float) -> Tensor:
    sides = boxes[:, 2:] - boxes[:, :2]
    fit = (scores > MIN_OBJECTNESS) & (sides.amax(1) < MAX_ASPECT * sides.amin(1))
    fit &= box_area(boxes) > MIN_AREA * size[0] * size[1]
    return boxes[fit][nms(boxes[fit], scores[fit], iou)]
