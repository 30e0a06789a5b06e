import math

import pytest
import torch
from pytest import approx

from bfdet_ray.method.matching import discount_nested, match, name_probabilities, repeats, similarities


def softmax(logits):
    return [math.exp(logit) / sum(map(math.exp, logits)) for logit in logits]


def test_similarities_are_cosines_whatever_the_lengths():
    cosines = similarities(torch.tensor([[3.0, 4], [0, 0]]), torch.tensor([[2.0, 0], [0, -5], [12, 5]]))
    assert cosines.tolist() == [approx([3 / 5, -4 / 5, 56 / 65]), [0, 0, 0]]


@pytest.mark.parametrize(("scale", "passes"), [(100, True), (1, False)], ids=["clip", "literal"])
def test_a_clear_winner_passes_omega_only_with_a_scale(scale, passes):
    cosines = [0.22, 0.30, 0.25]
    probabilities = name_probabilities(torch.tensor([cosines]), scale)
    assert probabilities[0].tolist() == approx(softmax([scale * cosine for cosine in cosines]), rel=1e-4)
    assert [part.item() for part in match(probabilities)] == [1, passes]


def test_match_needs_more_than_omega():
    names, passed = match(torch.tensor([[0.5, 0.25], [0.25, 0.75]]), omega=0.5)
    assert (names.tolist(), passed.tolist()) == ([0, 1], [False, True])


@pytest.mark.parametrize("seed", range(5))
def test_each_box_chooses_among_its_own_names_alone(seed):
    random = torch.Generator().manual_seed(seed)
    cosines, allowed = torch.rand(12, 4, generator=random) / 10, torch.rand(12, 4, generator=random) < 0.5
    allowed[0] = False
    probabilities = name_probabilities(cosines, allowed=allowed)
    names, passed = match(probabilities, omega=0)
    assert not probabilities[~allowed].any()
    assert passed.tolist() == allowed.any(1).tolist()
    for box in passed.nonzero()[:, 0]:
        own = cosines[box, allowed[box]].tolist()
        assert probabilities[box, allowed[box]].tolist() == approx(softmax([100 * value for value in own]), rel=1e-4)
        assert cosines[box, names[box]] == max(own)


@pytest.mark.parametrize("seed", range(5))
def test_the_order_of_names_does_not_matter(seed):
    random = torch.Generator().manual_seed(seed)
    boxes, names = torch.randn(2, 7, 16, generator=random)
    order = torch.randperm(7, generator=random)
    best, passed = match(name_probabilities(similarities(boxes, names)))
    shuffled, still = match(name_probabilities(similarities(boxes, names[order])))
    assert order[shuffled].tolist() == best.tolist()
    assert still.tolist() == passed.tolist()


@pytest.mark.parametrize(("boxes", "names"), [(0, 3), (2, 0), (0, 0)])
def test_no_boxes_or_no_names_match_nothing(boxes, names):
    best, passed = match(name_probabilities(similarities(torch.ones(boxes, 4), torch.ones(names, 4))), omega=0)
    assert best.shape == (boxes,)
    assert passed.tolist() == [False] * boxes


def test_a_box_inside_or_around_a_better_one_of_its_name_is_discounted():
    boxes = torch.tensor([[0.0, 0, 10, 10], [2, 2, 4, 4], [2, 2, 4, 4], [0, 0, 30, 10], [8, 0, 12, 2], [50, 0, 60, 9]])
    scores, names = torch.tensor([0.9, 0.5, 0.5, 0.5, 0.5, 0.5]), torch.tensor([0, 0, 1, 0, 0, 0])
    whole, half = 1 / (1 + math.exp(1.5)), 1 / (1 + math.exp(1.5 / 16))
    assert discount_nested(boxes, scores, names).tolist() == approx([0.9, whole, 0.5, whole, half, 0.5])
    assert discount_nested(boxes[:0], scores[:0], names[:0]).tolist() == []


@pytest.mark.parametrize(("same_name", "expected"), [(True, [False, True, True]), (False, [False, False, True])])
def test_a_box_repeats_an_annotation_of_another_name_only_if_it_nearly_coincides(same_name, expected):
    boxes = torch.tensor([[0, 0, 10, 10 * iou] for iou in (0.45, 0.8, 0.9)])
    annotated, same = torch.tensor([[0.0, 0, 10, 10], [50, 50, 60, 60]]), torch.tensor([[same_name, True]] * 3)
    assert repeats(boxes, annotated, same).tolist() == expected
    assert not repeats(boxes, annotated[:0], same[:, :0]).any()
