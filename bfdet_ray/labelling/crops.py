"""The few boxes whose crops CLIP looks at, since a crop costs a tenth of a pass over the whole photo."""

from __future__ import annotations

import torch
from torch import Tensor
from torchvision.ops import box_iou, nms

from bfdet_ray.detectors.suppression import NMS_IOU

# A crop speaks for every box that overlaps it this much.
SHARED_IOU = 0.6
# A box with less objectness passes no useful cut, whatever its name.
LEAST_OBJECTNESS = 0.05


def choose_crops(boxes: Tensor, objectness: Tensor, annotated: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The likeliest distinct `boxes` that no annotation explains, and for each box which of those shows it, or -1."""
    open_ = ((objectness > LEAST_OBJECTNESS) & ~(box_iou(boxes, annotated) > NMS_IOU).any(1)).nonzero()[:, 0]
    chosen = open_[nms(boxes[open_], objectness[open_], SHARED_IOU)[:most]]
    overlaps, nearest = torch.nn.functional.pad(box_iou(boxes, boxes[chosen]), (0, 1)).max(1)
    rows = nearest.where(overlaps > SHARED_IOU, -1)
    rows[chosen] = torch.arange(len(chosen))
    return chosen, rows
