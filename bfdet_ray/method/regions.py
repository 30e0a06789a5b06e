"""Expanded regions and their context objects (Eq. 4-6)."""

from __future__ import annotations

import torch
from torch import Tensor
from torchvision.ops import box_area


def expand(boxes: Tensor, gamma: float = 2.0) -> Tensor:
    """Eq. 4: boxes [..., 4] grown `gamma` times about their centres."""
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    half = (boxes[..., 2:] - boxes[..., :2]) * gamma / 2
    return torch.cat([centres - half, centres + half], dim=-1)


def shared_area(first: Tensor, second: Tensor) -> Tensor:
    """The area [N, M] that each of boxes [N, 4] shares with each of boxes [M, 4]."""
    low = torch.maximum(first[:, None, :2], second[None, :, :2])
    high = torch.minimum(first[:, None, 2:], second[None, :, 2:])
    return (high - low).clamp(min=0).prod(-1)


def inside(boxes: Tensor, regions: Tensor, share: float = 0.9) -> Tensor:
    """Eq. 5's subset test, as [regions, boxes]. `share` of a box's area is enough, as edges are never exact."""
    overlap = shared_area(regions, boxes)
    return (overlap >= share * box_area(boxes)) & (overlap > 0)


def known_probabilities(logits: Tensor, background: float | None = None) -> Tensor:
    """Eq. 6: a softmax over the known classes, from logits [N, C].

    Without a `background` logit every box, even an empty wall, is some known class.
    """
    if background is None:
        return logits.softmax(-1)
    return torch.nn.functional.pad(logits, (0, 1), value=background).softmax(-1)[..., :-1]


def confident(probabilities: Tensor, theta: float = 0.6) -> tuple[Tensor, Tensor]:
    """Eq. 5: which boxes are context objects [N], and each box's best known class [N]."""
    best, classes = probabilities.max(-1)
    return best > theta, classes
