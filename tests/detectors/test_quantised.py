import pytest
import torch
from torch.nn import functional as F

from bfdet_ray.detectors import quantised
from bfdet_ray.detectors.linears import can_pack
from bfdet_ray.detectors.quantised import Int8Linear

pytestmark = pytest.mark.skipif(not can_pack(torch.device("cpu")), reason="needs an x86 CPU")


def error(inputs, weight, bias):
    exact = F.linear(inputs, weight, bias)
    return float(((Int8Linear(weight, bias)(inputs) - exact).norm(dim=-1) / exact.norm(dim=-1)).max())


@pytest.mark.parametrize("width", [7, 24, 768])
def test_each_token_is_near_float32_whatever_its_size_and_its_neighbours(width):
    torch.manual_seed(width)
    inputs = torch.randn(2, 9, width) * torch.logspace(-4, 4, 9)[:, None]
    weight, bias = torch.randn(40, width), torch.randn(40)
    assert error(inputs, weight, bias) < 0.03
    layer = Int8Linear(weight, bias)
    torch.testing.assert_close(layer(inputs[1:, 3:4]), layer(inputs)[1:, 3:4])
    assert torch.equal(layer(torch.zeros(1, width))[0], bias)


def test_the_largest_products_do_not_overflow():
    rotation = Int8Linear(torch.ones(1, 16), torch.zeros(1)).rotation
    # Once rotated, every input is at the highest level, and the weights at theirs in each pattern of four.
    patterns = torch.cartesian_prod(*[torch.tensor([-1.0, 0, 1])] * 4).repeat(1, 4)
    inputs, weight = ((each @ rotation.T).repeat(1, 8) for each in (torch.ones(5, 16), patterns))
    bias = torch.zeros(len(weight))
    torch.testing.assert_close(Int8Linear(weight, bias)(inputs), F.linear(inputs, weight), atol=1.5, rtol=0)


def test_an_outlying_channel_leaves_bits_for_the_others(monkeypatch):
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(20, 256), torch.randn(64, 256), torch.zeros(64)
    inputs[:, 5], weight[:, 5] = 100, 0.01
    rotated = error(inputs, weight, bias)
    monkeypatch.setattr(quantised, "GROUP", 1)
    assert rotated < 0.7 * error(inputs, weight, bias)
