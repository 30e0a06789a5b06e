"""Boxes [..., 4] in fixed numbers, so that whole batches go through at once."""

from __future__ import annotations

import torch
from torch import Tensor

SMALLEST = 0.004


def sizes(boxes: Tensor) -> Tensor:
    """Width, height, width, height."""
    each = boxes[..., 2:] - boxes[..., :2]
    return torch.cat([each, each], dim=-1)


def tidy(boxes: Tensor) -> Tensor:
    """Inside the image, and not empty."""
    low = boxes[..., :2].clamp(0, 1 - SMALLEST)
    return torch.cat([low, torch.maximum(boxes[..., 2:].clamp(max=1), low + SMALLEST)], dim=-1)


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """The IoU of each box with its partner. The two broadcast."""
    low, high = torch.maximum(first[..., :2], second[..., :2]), torch.minimum(first[..., 2:], second[..., 2:])
    shared, *areas = (each[..., 0] * each[..., 1] for each in ((high - low).clamp(min=0), sizes(first), sizes(second)))
    return shared / (areas[0] + areas[1] - shared).clamp(min=1e-9)


def distinct(boxes: Tensor, scores: Tensor, iou: float, count: int) -> Tensor:
    """The indices [B, count] of the best boxes [B, N, 4] that no better one overlaps, then of the others.

    Unlike greedy suppression it has no loop, so a box that is itself covered still covers others.
    """
    better = scores[:, :, None] < scores[:, None]
    covered = (better & (paired_iou(boxes[:, :, None], boxes[:, None]) > iou)).any(2)
    return (scores - covered.float()).topk(min(count, scores.shape[1])).indices


def take(values: Tensor, indices: Tensor) -> Tensor:
    """Each image's `values` [B, N, ...] at its `indices` [B, K]."""
    return values[torch.arange(values.shape[0], device=values.device)[:, None], indices]
