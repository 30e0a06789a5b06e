import math

import torch
from pytest import approx

from bfdet_ray.method.scenes import alignment, background_mask, reliable_scenes

NO_BOXES = torch.zeros(0, 4)
REGION = torch.tensor([1.0, 0.0])


def with_cosines(*cosines):
    return torch.tensor([[cosine, math.sqrt(1 - cosine**2)] for cosine in cosines])


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


def drawn(mask):
    return ["".join(".#"[not visible] for visible in row) for row in mask.tolist()]


def test_mask_hides_doubtful_boxes_but_not_the_context():
    mask = background_mask(3, 5, low=torch.tensor([[0.6, 0, 4.4, 2]]), context=torch.tensor([[3.0, 1, 5, 3]]))
    assert drawn(mask) == [".###.", ".##..", "....."]


def test_mask_clips_boxes_that_leave_the_image():
    low = torch.tensor([[-5.0, -5, 1, 1], [2, 1, 99, 99], [-9, -9, -1, -1]])
    assert drawn(background_mask(2, 3, low, NO_BOXES)) == ["#..", "..#"]


def test_alignment_is_scaled_and_centred():
    scores = alignment(REGION, with_cosines(0.28, 0.25, 0.24), neutral=with_cosines(0.25)[0], scale=100)
    assert scores.tolist() == approx([sigmoid(3), 0.5, sigmoid(-1)], abs=1e-5)
    assert reliable_scenes(scores, most=3).tolist() == [0]


def test_the_literal_reading_needs_a_cosine_that_clip_never_gives():
    scores = alignment(REGION, with_cosines(0.35, 0.40, 0.41), neutral=None, scale=1)
    assert scores.tolist() == approx([sigmoid(0.35), sigmoid(0.40), sigmoid(0.41)])
    assert reliable_scenes(scores, most=3).tolist() == [2]


def test_reliable_scenes_come_best_first_and_ties_keep_their_order():
    scores = torch.tensor([0.75, 0.5, 0.9, 0.75])
    assert reliable_scenes(scores).tolist() == [2]
    assert reliable_scenes(scores, alpha=0.5, most=9).tolist() == [2, 0, 3]


def test_empty_input():
    assert background_mask(2, 3, NO_BOXES, NO_BOXES).all()
    assert reliable_scenes(alignment(REGION, torch.zeros(0, 2), REGION, 100)).tolist() == []
