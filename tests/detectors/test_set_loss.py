import pytest
import torch
from pytest import approx

from bfdet_ray.detectors.lessons import Targets
from bfdet_ray.detectors.set_loss import assign, box_losses, class_losses, pair_tokens

# Two tokens look at the top left, two at the bottom right, and one at nothing. Classes 0 and 1 are known, 2 is not.
TOKENS = torch.tensor([[10, 10, 30, 30], [12, 12, 32, 32], [60, 60, 90, 90], [62, 62, 92, 92], [70, 5, 90, 20]])
CANVAS = torch.tensor([100.0, 200, 100, 200])
TOP_LEFT, BOTTOM_RIGHT = [9, 9, 30, 30], [59, 59, 90, 90]


def as_boxes(rows):
    return torch.tensor(rows, dtype=torch.float32).reshape(-1, 4)


def step(known=(), pseudo=(), crowds=()):
    """The losses, the pseudo-boxes' tokens and classes, and the gradients of the boxes and logits."""
    boxes, logits = (TOKENS / CANVAS).requires_grad_(), torch.zeros(5, 3, requires_grad=True)
    classes, pseudo_classes = torch.full([len(known)], 1), torch.full([len(pseudo)], 2)
    target = Targets((100, 200), as_boxes(known), classes, as_boxes(crowds), as_boxes(pseudo), pseudo_classes)
    pairs = pair_tokens(boxes, logits, target, CANVAS)
    losses = box_losses(boxes[pairs.regressed], pairs.boxes[pairs.regressed])
    losses |= class_losses(logits, pairs, 2)
    sum(losses.values()).backward()
    labels = {token: label for token, label in enumerate(pairs.pseudo_classes.tolist()) if label >= 0}
    return losses, labels, boxes.grad, logits.grad


def touched(gradient):
    return gradient.any(1).nonzero()[:, 0].tolist()


@pytest.mark.parametrize(("tokens", "count"), [(20, 6), (6, 6), (3, 6), (5, 0)])
def test_matching_is_one_to_one_even_when_all_want_the_same_token(tokens, count):
    corners = torch.rand(tokens, 2, generator=torch.Generator().manual_seed(0)) / 2
    boxes = torch.cat([corners, corners + 0.3], 1)
    chosen, matched = assign(boxes, torch.zeros(tokens, 2), boxes[:1].repeat(count, 1), torch.full([count], 1))
    assert len(chosen) == len(set(chosen.tolist())) == len(set(matched.tolist())) == min(tokens, count)


def test_among_equal_boxes_the_class_decides():
    boxes, logits = as_boxes([[0.1, 0.1, 0.5, 0.5]] * 2), torch.tensor([[-3.0, 3], [3, -3]])
    tokens, targets = assign(boxes, logits, boxes, torch.tensor([0, 1]))
    assert dict(zip(tokens.tolist(), targets.tolist(), strict=True)) == {0: 1, 1: 0}


def test_a_known_box_pulls_one_token_and_the_rest_are_background():
    _, _, boxes, logits = step(known=[TOP_LEFT])
    assert touched(boxes) == [0]
    assert (boxes[0, :2] > 0).all()
    assert logits.sign().tolist() == [[1, -1, 1]] + [[1, 1, 1]] * 4


def test_an_exact_box_has_no_box_loss():
    losses, *_ = step(known=[TOKENS[2].tolist()])
    assert [losses["l1"].item(), losses["giou"].item()] == approx([0, 0], abs=1e-4)


def test_a_pseudo_box_is_neither_background_nor_a_regression_target():
    _, pseudo, boxes, logits = step(known=[TOP_LEFT], pseudo=[BOTTOM_RIGHT])
    assert (pseudo, touched(boxes), touched(logits)) == ({2: 2}, [0], [0, 1, 2, 4])
    assert logits[2].sign().tolist() == [0, 0, -1]


def test_a_pseudo_boxs_token_is_not_background_however_little_they_overlap():
    _, pseudo, boxes, logits = step(pseudo=[[75, 10, 80, 15]])
    assert (pseudo, touched(boxes), touched(logits)) == ({4: 2}, [], [0, 1, 2, 3, 4])
    assert logits[4].sign().tolist() == [0, 0, -1]


def test_a_known_box_and_a_pseudo_box_never_share_a_token():
    _, pseudo, boxes, logits = step(known=[TOP_LEFT], pseudo=[[12, 12, 31, 31]])
    assert (pseudo, touched(boxes)) == ({1: 2}, [0])
    assert logits[0, 1] < 0


def test_a_crowd_is_ignored_but_an_annotated_object_in_it_is_not():
    crowds = [[50, 50, 100, 100]]
    assert touched(step(crowds=crowds)[3]) == [0, 1, 4]
    assert touched(step(known=[BOTTOM_RIGHT], crowds=crowds)[3]) == [0, 1, 2, 4]


def test_an_image_without_targets_is_all_background():
    losses, pseudo, boxes, logits = step()
    assert (losses["l1"], losses["giou"], pseudo, touched(boxes)) == (0, 0, {}, [])
    assert (logits[:, :2] > 0).all()


def test_a_diverged_model_still_gets_a_match():
    nan = torch.full([3, 4], torch.nan)
    assert assign(nan, nan, as_boxes([[0, 0, 1, 1]]), torch.tensor([0]))[1].tolist() == [0]
