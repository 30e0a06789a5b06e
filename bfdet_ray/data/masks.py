"""COCO segmentations as small bitmaps that are stretched over their boxes, so that they follow any change of view."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image
from pycocotools import mask as coco_masks

# Four times the side of the largest mask that a head predicts.
SIDE = 112
# Drawing takes memory in proportion to a polygon's perimeter, which a sliver of a box would magnify without limit.
REACH = 1000 * SIDE


def box_mask(segmentation: str, box: Sequence[float]) -> np.ndarray:
    """uint8 [SIDE, SIDE] over `box`, from polygons or run lengths as JSON. It is all zero for an empty text."""
    if not segmentation:
        return np.zeros((SIDE, SIDE), np.uint8)
    shape = json.loads(segmentation)
    if isinstance(shape, list):
        corner, zoom = np.array(box[:2]), SIDE / np.subtract(box[2:], box[:2])
        moved = ((np.reshape(points, (-1, 2)) - corner) * zoom for points in shape)
        polygons = [points.clip(-REACH, REACH).ravel().tolist() for points in moved]
        return coco_masks.decode(coco_masks.merge(coco_masks.frPyObjects(polygons, SIDE, SIDE)))
    if isinstance(shape["counts"], list):
        shape = coco_masks.frPyObjects(shape, *shape["size"])
    whole = Image.fromarray(coco_masks.decode(shape) * 255)
    return (np.asarray(whole.resize((SIDE, SIDE), Image.Resampling.BILINEAR, tuple(box))) > 127).astype(np.uint8)  # type: ignore[arg-type]


def pasted(chances: np.ndarray, box: Sequence[float], size: tuple[int, int]) -> str:
    """The `run_lengths` in a whole photo of a predicted mask [S, S] that is stretched over `box`."""
    (columns, across), (rows, down) = (_stretch(box[axis], box[axis + 2], size[axis], len(chances)) for axis in (0, 1))
    mask = np.zeros(size[::-1], np.uint8, order="F")
    mask[rows, columns] = (across @ chances.T @ down.T >= 0.5).T
    return run_lengths(mask)


def _stretch(start: float, end: float, length: int, side: int) -> tuple[slice, np.ndarray]:
    """The pixels from `start` to `end` along one axis, and their bilinear weights [pixels, side]."""
    pixels = slice(max(0, math.floor(start)), min(length, math.ceil(end)))
    places = (np.arange(pixels.start, pixels.stop) + 0.5 - start) / (end - start) * side - 0.5
    return pixels, (1 - np.abs(places[:, None] - np.arange(side))).clip(0).astype(np.float32)


def run_lengths(mask: np.ndarray) -> str:
    """The `counts` of COCO's compressed form of a bitmap [H, W]."""
    return str(coco_masks.encode(np.asfortranarray(mask, np.uint8))["counts"].decode())
