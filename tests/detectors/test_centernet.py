import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pytest import approx

from bfdet_ray.detectors.blueprint import Blueprint
from bfdet_ray.detectors.centernet import CenterNet, cells, centre_targets
from bfdet_ray.detectors.lessons import Targets
from bfdet_ray.detectors.proposer import Dense

SIZE = WIDTH, HEIGHT = 192, 96
RANGES = {8: (0, 80), 16: (64, 160), 32: (128, 320), 64: (256, 640), 128: (512, math.inf)}
SHAPES = {f"p{stride.bit_length() - 1}": (math.ceil(HEIGHT / stride), math.ceil(WIDTH / stride)) for stride in RANGES}
PLACES = [cells(level, *shape) for level, shape in SHAPES.items()]
CELLS = [
    (x + stride / 2, y + stride / 2, stride)
    for stride in RANGES
    for y in range(0, HEIGHT, stride)
    for x in range(0, WIDTH, stride)
]
NET = CenterNet(Blueprint("centernet2", "base", "lvis", "resnet50", "", False, 640, 16, 512, {}))
seeded = settings(derandomize=True, deadline=None, max_examples=30)


def around(x, y, across, down):
    return [x - across / 2, y - down / 2, x + across / 2, y + down / 2]


# Centres are in the image. Sides reach beyond it, so that so small a grid still has boxes for every level.
sides = st.integers(1, 30) | st.integers(30, 300) | st.integers(300, 1400)
box_lists = st.lists(st.builds(around, st.integers(1, WIDTH - 1), st.integers(1, HEIGHT - 1), sides, sides), max_size=4)


def target(boxes=(), pseudo=(), crowds=()):
    boxes, crowds, pseudo = (torch.tensor(each, dtype=torch.float32).reshape(-1, 4) for each in (boxes, crowds, pseudo))
    return Targets(SIZE, boxes, torch.zeros(len(boxes)), crowds, pseudo, torch.zeros(len(pseudo)))


def prediction(images, seed=0):
    random = torch.Generator().manual_seed(seed)
    logits = [(2 * torch.randn(images, len(each), generator=random)).requires_grad_() for each in PLACES]
    codes = [(4 * torch.rand(images, len(each), 4, generator=random)).requires_grad_() for each in PLACES]
    return Dense(logits, codes, PLACES)


def area(box):
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def centre(box):
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def cells_away(box, cell):
    return max(abs(centre(box)[axis] // cell[2] - cell[axis] // cell[2]) for axis in (0, 1))


def fits(box, cell):
    return RANGES[cell[2]][0] <= math.dist(box[:2], box[2:]) / 2 <= RANGES[cell[2]][1]


def holds(box, cell):
    return box[0] < cell[0] < box[2] and box[1] < cell[1] < box[3]


def spread(box, cell):
    squared = (centre(box)[0] - cell[0]) ** 2 + (centre(box)[1] - cell[1]) ** 2
    return squared / max(2 * area(box) / 81, 16) if cells_away(box, cell) else 0


def wanted(boxes, cell):
    """How many boxes a cell is the positive of, its heat, and the box that it regresses, if any."""
    positives = sum(fits(box, cell) and not cells_away(box, cell) for box in boxes)
    near = [box for box in boxes if fits(box, cell) and cells_away(box, cell) <= 1 and holds(box, cell)]
    heat = max((math.exp(-spread(box, cell)) for box in boxes), default=0)
    return positives, heat, min(near, key=lambda box: spread(box, cell), default=None)


def giou(one, other):
    shared = area([*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:])])
    hull, union = area([*map(min, one[:2], other[:2]), *map(max, one[2:], other[2:])]), area(one) + area(other) - shared
    return shared / union - (hull - union) / hull


@seeded
@given(box_lists)
@example([around(50, 50, 96 * scale, 128 * scale) for scale in (1, 2, 4, 8)])  # At the top of each range.
@example([around(64, 32, 128, 1e-4)])  # At the bottom of one, and on a corner of its cells.
def test_targets_equal_those_of_each_cell_on_its_own(boxes):
    boxes = target(boxes).boxes.tolist()
    centres = centre_targets(torch.cat(PLACES), target(boxes))
    positives, heat, regressed = zip(*(wanted(boxes, cell) for cell in CELLS), strict=True)
    assert centres.positives.bincount(minlength=len(CELLS)).tolist() == list(positives)
    assert len(boxes) <= len(centres.positives) <= 2 * len(boxes)
    assert centres.heat.tolist() == approx(heat, abs=1e-5)
    assert centres.regressed.tolist() == [box is not None for box in regressed]
    assert centres.boxes[centres.regressed].tolist() == [box for box in regressed if box]
    assert not centres.ignored.any()


@seeded
@given(st.lists(box_lists, min_size=1, max_size=2), st.integers(0, 9))
@example([[], []], 0)
def test_losses_equal_sums_over_cells(images, seed):
    output, focal, count, overlaps = prediction(len(images), seed), 0, 0, []
    logits, codes = torch.cat(output.logits, 1).tolist(), torch.cat(output.codes, 1).tolist()
    for image, boxes in enumerate(images):
        for (x, y, stride), logit, (left, up, right, down) in zip(CELLS, logits[image], codes[image], strict=True):
            (positives, heat, box), p = wanted(boxes, (x, y, stride)), 1 / (1 + math.exp(-logit))
            focal -= 0.5 * 0.25 * positives * (1 - p) ** 2 * math.log(p)
            focal -= 0.5 * 0.75 * (p < 0.85) * (1 - heat) ** 4 * p**2 * math.log(1 - p)
            count += positives
            if box:
                overlaps.append(giou([x - left * stride, y - up * stride, x + right * stride, y + down * stride], box))
    losses = NET.losses(output, list(map(target, images)))
    assert losses["objectness"].item() == approx(focal / max(count, 1), rel=1e-4)
    assert losses["proposal_box"].item() == approx(sum(1 - each for each in overlaps) / max(len(overlaps), 1), rel=1e-4)
    sum(losses.values()).backward()
    assert all(each.grad.isfinite().all() for each in output.logits + output.codes)


@seeded
@given(box_lists, box_lists, box_lists)
@example([], [[5, 5, 11, 11]], [[21, 5, 27, 11]])  # They hold no cell's middle.
def test_pseudo_boxes_and_crowds_are_never_background_and_never_positives(boxes, pseudo, crowds):
    gradients = []
    for each in (target(boxes), target(boxes, pseudo, crowds)):
        output = prediction(1)
        sum(NET.losses(output, [each]).values()).backward()
        gradients.append([torch.cat([part.grad[0] for part in parts]).tolist() for parts in output[:2]])
    (plain, plain_codes), (excused, codes) = gradients
    assert codes == plain_codes
    for cell, before, after in zip(CELLS, plain, excused, strict=True):
        covered = any(holds(box, cell) for box in crowds + [box for box in pseudo if fits(box, cell)])
        covered |= any(not cells_away(box, cell) for box in pseudo + crowds)
        assert after == approx(min(before, 0) if covered else before)


@seeded
@given(box_lists.filter(len))
def test_a_perfect_prediction_has_no_box_loss_and_decodes_to_its_boxes(boxes):
    logits, codes, regressed = [], [], set()
    for x, y, stride in CELLS:
        box = wanted(boxes, (x, y, stride))[2]
        logits.append(5.0 if box else -20.0)
        codes.append([abs(edge - place) / stride for edge, place in zip(box or [x, y] * 2, [x, y] * 2, strict=True)])
        regressed |= {(max(box[0], 0), max(box[1], 0), min(box[2], WIDTH), min(box[3], HEIGHT))} if box else set()
    lengths = list(map(len, PLACES))
    output = Dense(torch.tensor([logits]).split(lengths, 1), torch.tensor([codes]).split(lengths, 1), PLACES)
    assert NET.losses(output, [target(boxes)])["proposal_box"].item() == approx(0, abs=1e-5)
    found = list(map(tuple, NET.select(output, [SIZE])[0][0].tolist()))
    assert len(found) == len(set(found)) and set(found) <= (regressed or {(0, 0, *SIZE)})
    assert all(any(giou(box, other) > 0.8 for other in found) for box in regressed)


@pytest.mark.parametrize(("shift", "count"), [(5, 1), (6, 2)])
def test_proposals_suppress_each_other_across_levels_above_an_iou_of_nine_tenths(shift, count):
    codes = [torch.tensor([[[4, 4, 96, 46]]]) / 8, torch.tensor([[[8 - shift, 8, 92 + shift, 42]]]) / 16]
    output = Dense([torch.tensor([[0.0]]), torch.tensor([[1.0]])], codes, [each[:1] for each in PLACES[:2]])
    (boxes,), (logits,) = NET.select(output, [SIZE])
    assert boxes.tolist() == [[shift, 0, 100 + shift, 50], [0, 0, 100, 50]][:count]
    assert NET.objectness(logits).tolist() == approx([math.sqrt(1 / (1 + 1 / math.e)), math.sqrt(0.5)][:count])


@pytest.mark.parametrize(("training", "count"), [(True, 2000), (False, 256)])
def test_the_best_proposals_are_kept(training, count):
    logits = torch.arange(2500.0)
    output = Dense([logits[None]], [torch.full((1, 2500, 4), 0.5)], [cells("p3", 50, 50)])
    _, (kept,) = CenterNet(NET.blueprint).train(training).select(output, [(400, 400)])
    assert kept.tolist() == logits.flip(0)[:count].tolist()


def test_an_untrained_head_predicts_the_prior_and_eight_strides():
    output = NET({level: torch.zeros(2, 16, *shape) for level, shape in SHAPES.items()})
    assert torch.cat(output.places)[:, :3].tolist() == list(map(list, CELLS))
    torch.testing.assert_close(torch.cat(output.logits, 1).sigmoid(), torch.full((2, len(CELLS)), 0.01))
    torch.testing.assert_close(torch.cat(output.codes, 1), torch.full((2, len(CELLS), 4), 8.0))
