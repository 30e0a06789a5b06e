import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from bfdet_ray.method.regions import confident, expand, inside, known_probabilities

NO_BOXES = torch.zeros(0, 4)
few = settings(derandomize=True, deadline=None, max_examples=40)
corner, side = st.integers(-20, 20), st.integers(1, 20)
boxes = st.builds(lambda x, y, width, height: [x, y, x + width, y + height], corner, corner, side, side)


def floats(*rows):
    return torch.tensor(rows, dtype=torch.float32)


def test_expand_doubles_each_side_and_does_not_clip():
    assert expand(floats([10, 20, 30, 60], [0, 0, 2, 4])).tolist() == [[0, 0, 40, 80], [-1, -2, 3, 6]]


@few
@given(boxes, st.sampled_from([1, 1.5, 2, 4]))
def test_expand_keeps_the_centre_scales_the_sides_and_holds_the_box(box, gamma):
    region = expand(floats(box), gamma)
    x1, y1, x2, y2 = region[0].tolist()
    assert (x1 + x2, y1 + y2) == (box[0] + box[2], box[1] + box[3])
    assert (x2 - x1, y2 - y1) == (gamma * (box[2] - box[0]), gamma * (box[3] - box[1]))
    assert inside(floats(box), region, share=1).item()


def test_inside_has_a_row_for_each_region():
    whole, most, half = [2, 2, 8, 8], [0.5, 0, 10.5, 10], [5, 0, 15, 10]
    touching, point = [10, 0, 12, 10], [5, 5, 5, 5]
    candidates, regions = floats(whole, most, half, touching, point), floats([0, 0, 10, 10], [5, 0, 20, 10])
    assert inside(candidates, regions).int().tolist() == [[1, 1, 0, 0, 0], [0, 0, 1, 1, 0]]
    assert inside(candidates, regions, share=1)[0].int().tolist() == [1, 0, 0, 0, 0]


@few
@given(boxes, boxes, st.sampled_from([0.25, 0.5, 1]))
def test_inside_agrees_with_counting_pixels(box, region, share):
    own, other = ({(x, y) for x in range(x1, x2) for y in range(y1, y2)} for x1, y1, x2, y2 in (box, region))
    assert inside(floats(box), floats(region), share).item() == (len(own & other) >= share * len(own))


@pytest.mark.parametrize(("background", "expected"), [(None, [1 / 4, 3 / 4]), (math.log(4), [1 / 8, 3 / 8])])
def test_known_probabilities(background, expected):
    assert known_probabilities(floats([0, math.log(3)]), background)[0].tolist() == approx(expected)


def test_only_a_background_logit_keeps_a_wall_from_being_a_known_object():
    wall = floats([-9, -12])
    assert confident(known_probabilities(wall))[0].item()
    assert not confident(known_probabilities(wall, background=0.0))[0].item()


def test_confident_needs_more_than_theta():
    passed, classes = confident(floats([0.25, 0.75], [0.5, 0.25], [0.1, 0.2]), theta=0.5)
    assert (passed.tolist(), classes.tolist()) == ([True, False, False], [1, 0, 1])


def test_no_boxes():
    assert expand(NO_BOXES).shape == (0, 4)
    assert inside(NO_BOXES, floats([0, 0, 1, 1])).shape == (1, 0)
    assert inside(floats([0, 0, 1, 1]), NO_BOXES).shape == (0, 1)
    passed, classes = confident(known_probabilities(torch.zeros(0, 3), background=0.0))
    assert passed.shape == classes.shape == (0,)
