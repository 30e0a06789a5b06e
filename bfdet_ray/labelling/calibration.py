"""The default cut. The annotated classes are labelled like any other, and their annotations show what a score means."""

from __future__ import annotations

import numpy as np
from torch import Tensor
from torchvision.ops import box_iou

from bfdet_ray.config import Config
from bfdet_ray.method.regions import inside

BINS = 100
# A strict detector has learnt so little that it gains more from many labels than from sure ones.
PRECISIONS = {"pretrained": 0.75, "strict": 0.55}
# With fewer right boxes than this above a cut, its precision is mostly chance.
FEWEST_RIGHT = 50


def default_cut(config: Config, counts: np.ndarray | None) -> float:
    """From the `outcomes` if they are enough, or else a usual cut. Among given names, fewer are wrong at one score."""
    is_strict = config.detector.is_strict
    if counts is not None and (cut := calibrated_cut(counts, PRECISIONS["strict" if is_strict else "pretrained"])):
        return cut
    return 0.5 if is_strict else 0.17 if config.label.vocabulary else 0.2


def outcomes(boxes: Tensor, scores: Tensor, same_name: Tensor, annotated: Tensor, crowds: Tensor) -> np.ndarray:
    """[2, BINS]: how many `boxes` of each score are wrong and right. They come best first; `same_name` is [B, G]."""
    counts = np.zeros((2, BINS), int)
    overlaps, in_crowd = (box_iou(boxes, annotated) * same_name).numpy(), inside(boxes, crowds, 0.5).any(0).tolist()
    for row, score in enumerate(scores.tolist()):
        if is_right := bool(overlaps[row].max(initial=0) >= 0.5):
            overlaps[:, overlaps[row].argmax()] = 0
        counts[int(is_right), min(int(score * BINS), BINS - 1)] += is_right or not in_crowd[row]
    return counts


def calibrated_cut(counts: np.ndarray, precision: float) -> float | None:
    """The lowest right box's score from which the boxes have this `precision`, if enough of them do."""
    wrong, right = counts[:, ::-1].cumsum(1)[:, ::-1]
    sound = np.flatnonzero((counts[1] > 0) & (right >= FEWEST_RIGHT) & (right >= precision * (wrong + right)))
    return int(sound[0]) / BINS if len(sound) else None
