import math
from collections import Counter

import pytest
import torch
from pytest import approx

from bfdet_ray.detectors.hosts.bags import choose_seeds, choose_subjects, draw_bags, draw_orders, neighbourhoods
from tests.detectors.hosts.plain import SIZE, as_boxes

SQUARE, WIDE = [90, 40, 110, 60], [80, 40, 120, 60]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_seeds_are_annotations_and_distinct_likely_proposals_of_a_fair_shape_and_size():
    proposals = [
        ([100, 0, 139, 10], 0.99, True),
        ([150, 0, 191, 10], 0.99, False),  # Too thin.
        ([100, 20, 114, 34], 0.99, False),  # Under 1% of the image.
        ([120, 20, 135, 34], 0.86, True),
        ([150, 20, 190, 60], 0.84, False),
        ([32, 0, 72, 40], 0.99, False),  # IoU 0.11 with the annotation.
        ([0, 33, 40, 73], 0.85 + 1e-3, True),  # IoU 0.096.
    ]
    boxes, scores, _ = zip(*proposals, strict=True)
    seeds = choose_seeds(as_boxes([0, 0, 40, 40]), as_boxes(boxes), torch.tensor(scores), SIZE)
    assert seeds.tolist() == [[0, 0, 40, 40], *(box for box, _, kept in proposals if kept)]


def test_a_caption_s_subjects_are_distinct_likely_proposals_or_else_the_best():
    boxes = as_boxes([[0, 0, 40, 40], [0, 26, 40, 66], [27, 0, 67, 40], [100, 0, 140, 40]])
    scores = torch.tensor([0.99, 0.98, 0.97, 0.5])
    assert sorted(choose_subjects(boxes, scores, SIZE, 10).tolist()) == boxes[[0, 2]].tolist()
    assert choose_subjects(boxes, scores / 2, SIZE, 10).tolist() == boxes[:1].tolist()


def test_neighbours_overlap_by_a_tenth_and_are_rarer_along_the_long_axis():
    grid, chances = neighbourhoods(as_boxes([SQUARE, WIDE]), SIZE)
    expected = [edge for y in (22, 40, 58) for x in (44, 80, 116) for edge in (x, y, x + 40, y + 20)]
    assert grid[1].flatten().tolist() == approx(expected)
    assert chances[0].tolist() == approx([0.3] * 4 + [1] + [0.3] * 4)
    side, corner = 0.3 / 2**3, math.sqrt(0.3 * 0.3 / 2**3)
    assert chances[1].tolist() == approx([corner, 0.3, corner, side, 1, side, corner, 0.3, corner])


@pytest.mark.parametrize(("left", "chance"), [(1.8, 0), (2.2, 0.3)])
def test_a_neighbour_that_is_four_fifths_outside_is_never_drawn(left, chance):
    grid, chances = neighbourhoods(as_boxes([left, 40, left + 20, 60]), SIZE)
    assert chances[0, [0, 3, 6]].tolist() == approx([chance] * 3)
    assert grid[0, 3].tolist() == approx([0, 40, left + 2, 60])


def test_a_first_bag_holds_each_neighbour_with_its_chance():
    boxes, bags = draw_bags(as_boxes([SQUARE] * 2000), SIZE, 1)
    counts = Counter(map(tuple, boxes[torch.cat(bags)].round().tolist()))
    assert counts.pop(tuple(SQUARE)) == 2000
    assert [count / 2000 for count in counts.values()] == approx([0.3] * 8, abs=0.04)


@pytest.mark.parametrize(("box", "count"), [(SQUARE, 6), (WIDE, 6), ([0, 0, 100, 100], 2), ([0, 0, *SIZE], 1)])
def test_a_seed_gets_as_many_different_bags_as_it_can(box, count):
    for _ in range(20):
        boxes, bags = draw_bags(as_boxes(box), SIZE, 6)
        assert len(bags) == len({tuple(bag.tolist()) for bag in bags}) == count
        assert all(box in boxes[bag].tolist() for bag in bags)
        assert set(torch.cat(bags).tolist()) == set(range(len(boxes)))


@pytest.mark.parametrize(("length", "most", "count"), [(1, 2, 1), (2, 2, 2), (2, 4, 2), (3, 4, 4), (11, 4, 4)])
def test_a_bag_s_orders_differ(length, most, count):
    bag = list(range(5, 5 + length))
    for _ in range(10):
        orders = [tuple(order.tolist()) for order in draw_orders(torch.tensor(bag), most)]
        assert len(orders) == len(set(orders)) == count
        assert all(sorted(order) == bag for order in orders)
