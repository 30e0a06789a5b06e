"""Scene reasoning (Eq. 7-8)."""

from __future__ import annotations

import torch
from torch import Tensor


def background_mask(height: int, width: int, low: Tensor, context: Tensor) -> Tensor:
    """The pixels [height, width] of r': all but the low-confidence boxes [L, 4].

    Context objects [H, 4] stay visible where the two overlap, because the sentence names them.
    """
    visible = torch.ones(height, width, dtype=torch.bool)
    for boxes, value in ((low, False), (context, True)):
        for x1, y1, x2, y2 in boxes.round().clamp(min=0).int().tolist():
            visible[y1:y2, x1:x2] = value
    return visible


def alignment(region: Tensor, sentences: Tensor, neutral: Tensor | None, scale: float) -> Tensor:
    """Eq. 7-9: sigmoid(scale (cos - cos_ref)) of one region vector [D] with sentences [S, D].

    cos_ref is the cosine with a `neutral` sentence [D]. No neutral sentence and scale 1 is the literal reading.
    """
    reference = 0.0 if neutral is None else neutral @ region
    return torch.sigmoid(scale * (sentences @ region - reference))


def reliable_scenes(probabilities: Tensor, alpha: float = 0.6, most: int = 1) -> Tensor:
    """Eq. 8's gate: indices of at most `most` scenes above `alpha`, best first."""
    order = probabilities.argsort(descending=True, stable=True)[:most]
    return order[probabilities[order] > alpha]
