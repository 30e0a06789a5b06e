"""The detection loss of a DETR-like detector: one-to-one matching, then focal, L1 and GIoU losses."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import (
    box_convert,
    generalized_box_iou,
    generalized_box_iou_loss,
    sigmoid_focal_loss,
)

from bfdet_ray.detectors.lessons import Targets
from bfdet_ray.detectors.protocol import PSEUDO_LOSS

# OWL-ViT's own values; it weighs the three losses equally.
FOCAL_ALPHA, FOCAL_GAMMA = 0.3, 2.0


@torch.no_grad()
def assign(boxes: Tensor, logits: Tensor, wanted: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """The cheapest one-to-one pairs of tokens (boxes [T, 4], logits [T, C]) and wanted boxes [G, 4]."""
    from scipy.optimize import linear_sum_assignment  # Half a second, which prediction is spared.

    chosen = logits[:, classes]
    cost = (
        _focal(chosen, torch.ones_like(chosen))
        - _focal(chosen, torch.zeros_like(chosen))
        + torch.cdist(_centred(boxes), _centred(wanted), p=1)
        - generalized_box_iou(boxes, wanted)
    )
    # A diverged model must reach the loop's own check, which names the step and the images.
    tokens, targets = linear_sum_assignment(cost.nan_to_num(1e6, 1e6, 1e6).cpu().numpy())
    return torch.as_tensor(tokens, device=boxes.device), torch.as_tensor(targets, device=boxes.device)


class Pairing(NamedTuple):
    """What each of an image's T tokens should predict."""

    truth: Tensor  # [T, C] 1 for the class of its known object or pseudo-box
    counted: Tensor  # [T] whether it is a known object or background
    boxes: Tensor  # [T, 4] the box of a known object
    regressed: Tensor  # [T] whether it has one
    pseudo_classes: Tensor  # [T] the class of its pseudo-box, or -1


@torch.no_grad()
def pair_tokens(boxes: Tensor, logits: Tensor, target: Targets, canvas: Tensor) -> Pairing:
    """`boxes` [T, 4] are corners from 0 to 1, and `canvas` [4] brings the targets to that range.

    Known and pseudo-boxes are matched together, so that no token serves both.
    """
    target = target.resized(target.size, boxes.device)
    wanted = torch.cat([target.boxes, target.pseudo_boxes]) / canvas
    classes = torch.cat([target.classes, target.pseudo_classes])
    tokens, matches = assign(boxes, logits, wanted, classes)
    real = matches < len(target.boxes)

    ignored = target.excuses(boxes * canvas)
    ignored[tokens] = ~real
    truth, expected = torch.zeros_like(logits), torch.zeros_like(boxes)
    truth[tokens, classes[matches]] = 1
    expected[tokens[real]] = wanted[matches[real]]
    pseudo_classes = classes.new_full([len(boxes)], -1)
    pseudo_classes[tokens[~real]] = classes[matches[~real]]
    return Pairing(truth, ~ignored, expected, truth.any(1) & ~ignored, pseudo_classes)


def class_losses(logits: Tensor, pairs: Pairing, known: int) -> dict[str, Tensor]:
    """The focal loss on the first `known` names, and on the others, whose positives are the pseudo-boxes.

    L_BFDet only ranks the names of one box. The second loss is what ranks boxes for a name, as AP does.
    """
    losses = _focal(logits, pairs.truth)
    return {
        "class": losses[..., :known].sum(-1)[pairs.counted].sum(),
        PSEUDO_LOSS: losses[..., known:].sum(-1)[pairs.counted | (pairs.pseudo_classes >= 0)].sum(),
    }


def box_losses(predicted: Tensor, wanted: Tensor) -> dict[str, Tensor]:
    return {
        "l1": (_centred(predicted) - _centred(wanted)).abs().sum(),
        "giou": generalized_box_iou_loss(predicted, wanted, reduction="sum"),
    }


def _focal(logits: Tensor, truth: Tensor) -> Tensor:
    return sigmoid_focal_loss(logits, truth, FOCAL_ALPHA, FOCAL_GAMMA)


def _centred(boxes: Tensor) -> Tensor:
    return box_convert(boxes, "xyxy", "cxcywh")
