"""From proposals to scores: crops, the two views, voting and the calibrated cut."""

import numpy as np
import pytest
import torch

from bfdet_ray.labelling.calibration import BINS, calibrated_cut, outcomes
from bfdet_ray.labelling.crops import choose_crops
from bfdet_ray.labelling.pool import agreed
from bfdet_ray.method.matching import voted

BOXES = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 9], [20, 0, 30, 10], [40, 0, 50, 10], [60, 0, 70, 10]])


def test_crops_go_to_likely_boxes_that_no_annotation_explains_and_speak_for_their_neighbours():
    objectness = torch.tensor([0.5, 0.6, 0.9, 0.4, 0.01])
    assert [each.tolist() for each in choose_crops(BOXES, objectness, BOXES[2:3], 9)] == [[1, 3], [0, 0, -1, 1, -1]]
    assert [each.tolist() for each in choose_crops(BOXES, objectness, BOXES[:0], 1)] == [[2], [-1, -1, 0, -1, -1]]
    assert [each.tolist() for each in choose_crops(BOXES, objectness, BOXES[:0], 0)] == [[], [-1] * 5]


def test_a_box_that_only_one_view_sees_keeps_half_its_score():
    scores = agreed(BOXES[:3], torch.tensor([[0.6], [0.4], [0.8]]), torch.tensor([False, True, False]))
    assert scores[:, 0].tolist() == pytest.approx([0.5, 0.5, 0.4])


def test_only_boxes_of_one_name_vote():
    scores, kept = torch.tensor([0.4, 0.2, 1, 1, 1]), torch.tensor([0])
    assert voted(BOXES, scores, torch.zeros(5), kept)[0].tolist() == pytest.approx([0, 0, 10, 9.8])
    assert voted(BOXES, scores, torch.arange(5), kept)[0].tolist() == pytest.approx([0, 0, 10, 10])


def test_an_annotation_makes_one_box_right_and_a_crowd_excuses():
    same_name = torch.tensor([[True, False]] * 5)
    counts = outcomes(BOXES, torch.tensor([1, 0.805, 0.705, 0.605, 0.505]), same_name, BOXES[[0, 2]], BOXES[3:4])
    assert [np.flatnonzero(row).tolist() for row in counts] == [[50, 70, 80], [99]]


def test_the_cut_is_the_lowest_that_is_precise_enough_and_needs_evidence():
    counts = np.zeros((2, BINS), int)
    counts[:, 60], counts[:, 40], counts[:, 20] = (0, 60), (20, 20), (500, 5)
    assert calibrated_cut(counts, 0.75) == 0.4
    assert calibrated_cut(counts // 4, 0.75) is None
