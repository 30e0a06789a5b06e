"""From scored pairs of a box and a name to an image's detections."""

from __future__ import annotations

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

NMS_IOU = 0.5
MAX_DETECTIONS = 100
PAIRS_PER_DETECTION = 3
# Below this a box is not a candidate at all.
SCORE_FLOOR = 0.01


def suppress(
    boxes: Tensor, scores: Tensor, classes: Tensor, floor: float = SCORE_FLOOR, most: int = MAX_DETECTIONS
) -> Tensor:
    """Indices of the candidates that no better box of the same class covers, best first."""
    candidates = _candidates(boxes, scores, floor).nonzero()[:, 0]
    kept = batched_nms(boxes[candidates], scores[candidates], classes[candidates], NMS_IOU)
    return candidates[kept[:most]]


def choose(boxes: Tensor, scores: Tensor, most: int, min_score: float) -> tuple[Tensor, Tensor, Tensor]:
    """The detections among boxes [N, 4] with `scores` [N, C]: their boxes, scores and classes, on the CPU."""
    best, rows, classes = best_pairs(scores, PAIRS_PER_DETECTION * most)
    kept = suppress(boxes[rows], best, classes, most=most)
    kept = kept[best[kept] >= min_score]
    return boxes[rows[kept]].cpu(), best[kept].cpu(), classes[kept].cpu()


def soften(
    boxes: Tensor, scores: Tensor, classes: Tensor, floor: float, most: int, sigma: float
) -> tuple[Tensor, Tensor]:
    """Gaussian soft-NMS: the indices and lowered scores of the `most` best, best first."""
    device = boxes.device
    boxes, classes, left = boxes.cpu(), classes.cpu(), scores.where(_candidates(boxes, scores, floor), 0).cpu()
    kept, lowered = [], []
    for _ in range(min(most, len(left))):
        if (score := float(left[best := int(left.argmax())])) <= floor:
            break
        kept.append(best)
        lowered.append(score)
        left *= (-(box_iou(boxes[best, None], boxes)[0] * (classes == classes[best])).square() / sigma).exp()
        left[best] = 0
    return torch.tensor(kept, dtype=torch.long, device=device), torch.tensor(lowered, device=device)


def best_pairs(scores: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `most` best of `scores` [boxes, names], with each one's box and name."""
    best, pairs = scores.flatten().topk(min(most, scores.numel()))
    return best, pairs // scores.shape[1], pairs % scores.shape[1]


def has_area(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] > boxes[:, :2]).all(1)


def _candidates(boxes: Tensor, scores: Tensor, floor: float) -> Tensor:
    return (scores > floor) & has_area(boxes)
