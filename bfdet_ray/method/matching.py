"""Matching boxes to names (Eq. 10-12)."""

from __future__ import annotations

import torch
from torch import Tensor
from torchvision.ops import box_area, box_iou

from bfdet_ray.method.regions import shared_area

CLIP_SCALE = 100.0
NESTED_PENALTY = 1.5
VOTING_IOU = 0.6
# A box this close to an annotation is that object, whatever its name. A cat on a chair overlaps it less.
REPEAT_IOU, SAME_NAME_IOU = 0.85, 0.5


def similarities(boxes: Tensor, names: Tensor) -> Tensor:
    """Eq. 10: cosines [B, N] of box vectors [B, D] with name vectors [N, D]."""
    return torch.nn.functional.normalize(boxes, dim=-1) @ torch.nn.functional.normalize(names, dim=-1).T


def name_probabilities(cosines: Tensor, scale: float = CLIP_SCALE, allowed: Tensor | None = None) -> Tensor:
    """Eq. 11: a softmax [B, N] over each box's `allowed` names [B, N]. A box with none gets zeros."""
    logits = scale * cosines
    if allowed is not None:
        logits = logits.masked_fill(~allowed, -torch.inf)
    return logits.softmax(-1).nan_to_num(0)


def match(probabilities: Tensor, omega: float = 0.6) -> tuple[Tensor, Tensor]:
    """Eq. 12: each box's best name [B], and whether it passes `omega` [B]. With no names, none passes."""
    if not probabilities.shape[1]:
        probabilities = probabilities.new_zeros(len(probabilities), 1)
    best, names = probabilities.max(-1)
    return names, best > omega


def repeats(boxes: Tensor, annotated: Tensor, same_name: Tensor) -> Tensor:
    """Which `boxes` [B] are an `annotated` object [G] again. `same_name` is [B, G]."""
    return (box_iou(boxes, annotated) > torch.where(same_name, SAME_NAME_IOU, REPEAT_IOU)).any(1)


def voted(boxes: Tensor, scores: Tensor, names: Tensor, kept: Tensor) -> Tensor:
    """Each `kept` box [K, 4] as the mean of the boxes of its name that it covers, weighted by their scores."""
    weights = (box_iou(boxes[kept], boxes) > VOTING_IOU) * (names[kept, None] == names) * scores.square()
    return weights @ boxes / weights.sum(1, keepdim=True)


def discount_nested(boxes: Tensor, scores: Tensor, names: Tensor) -> Tensor:
    """Lower scores [B] for boxes that lie in, or hold, a better box of their name: mostly parts and groups.

    They are not dropped, because one cow does stand in front of another.
    """
    areas = box_area(boxes)
    nesting = shared_area(boxes, boxes) / torch.minimum(areas[:, None], areas)
    better = (names[:, None] == names) & (scores[:, None] < scores)
    worst = torch.nn.functional.pad(nesting * better, (0, 1)).amax(1)
    return (scores.logit() - NESTED_PENALTY * worst**4).sigmoid()
