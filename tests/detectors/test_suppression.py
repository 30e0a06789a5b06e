import math

import pytest
import torch
from pytest import approx

from bfdet_ray.detectors.suppression import best_pairs, soften, suppress


def area(box):
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def iou(one, other):
    shared = area([*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:])])
    return shared / (area(one) + area(other) - shared)


def candidates(seed, count):
    """Crowded boxes of three classes, some of them without area and one without a score."""
    random = torch.Generator().manual_seed(seed)
    corners, scores = torch.randint(8, (count, 2), generator=random), torch.rand(count, generator=random)
    scores[:1] = math.nan
    boxes = torch.cat([corners, corners + torch.randint(20, (count, 2), generator=random)], 1).float()
    return boxes, scores, torch.randint(3, (count,), generator=random)


def greedy(boxes, scores, classes, floor, most, factor):
    left = {row: score for row, score in enumerate(scores.tolist()) if area(boxes[row].tolist())}
    kept = {}
    while len(kept) < most and (left := {row: score for row, score in left.items() if score > floor}):
        best = max(left, key=left.get)
        kept[best] = left.pop(best)
        for row in left:
            if classes[row] == classes[best]:
                left[row] *= factor(iou(boxes[row].tolist(), boxes[best].tolist()))
    return kept


@pytest.mark.parametrize(("count", "most"), [(0, 5), (1, 5), (60, 5), (60, 100)])
@pytest.mark.parametrize("seed", range(3))
def test_hard_and_soft_nms_equal_a_plain_loop(seed, count, most):
    given = (*candidates(seed, count), 0.1, most)
    rows, scores = soften(*given, sigma=0.5)
    expected = greedy(*given, lambda overlap: math.exp(-(overlap**2) / 0.5))
    assert rows.tolist() == list(expected) and scores.tolist() == approx(list(expected.values()), rel=1e-5)
    assert suppress(*given).tolist() == list(greedy(*given, lambda overlap: overlap <= 0.5))


def test_the_best_pairs_name_their_box_and_class():
    scores = torch.tensor([[1, 6, 2], [5, 3, 4]])
    assert [part.tolist() for part in best_pairs(scores, 3)] == [[6, 5, 4], [0, 1, 1], [1, 0, 2]]
    assert len(best_pairs(scores, 100)[0]) == 6
