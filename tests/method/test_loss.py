import math

import pytest
import torch
from pytest import approx

from bfdet_ray.method.loss import bfdet_loss, total_loss

NAMES = torch.eye(2)
REGIONS, LABELS = torch.tensor([[3.0, 4], [2, 0]]), torch.tensor([1, 0])


@pytest.mark.parametrize("tau", [1, 0.1])
def test_the_loss_is_the_mean_cross_entropy_of_cosines(tau):
    # The right name leads by 0.8 - 0.6 for the first region, and by 1 - 0 for the second.
    expected = (math.log1p(math.exp(-0.2 / tau)) + math.log1p(math.exp(-1 / tau))) / 2
    assert bfdet_loss(REGIONS, NAMES, LABELS, tau).item() == approx(expected, rel=1e-5)


def test_workers_shares_add_up_to_the_whole_batch():
    shares = [bfdet_loss(REGIONS[part], NAMES, LABELS[part], 1, count=2) for part in ([0], [1], [])]
    assert sum(shares).item() == approx(bfdet_loss(REGIONS, NAMES, LABELS, 1).item())


def test_the_gradient_turns_a_region_towards_its_name():
    region = torch.tensor([[1.0, 1.0]], requires_grad=True)
    bfdet_loss(region, NAMES, torch.tensor([1]), 1).backward()
    assert region.grad[0].tolist() == approx([0.5 / math.sqrt(2), -0.5 / math.sqrt(2)])


@pytest.mark.parametrize("count", [None, 0, 3])
def test_no_pseudo_label_gives_a_zero_that_is_joined_to_the_graph(count):
    regions = REGIONS.clone().requires_grad_()
    loss = bfdet_loss(regions[:0], NAMES, LABELS[:0], 0.02, count)
    loss.backward()
    assert loss.item() == 0
    assert not regions.grad.any()


def test_total_loss_weighs_only_the_bfdet_term():
    own, bfdet = {"class": torch.tensor(1.0), "box": torch.tensor(2.0)}, torch.tensor(4.0)
    assert [total_loss(own, bfdet, weight).item() for weight in (1, 0.5, 0)] == [7, 5, 3]
    assert total_loss({}, bfdet).item() == 4
