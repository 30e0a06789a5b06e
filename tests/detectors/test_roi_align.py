import pytest
import torch
from torchvision.ops import roi_align

from bfdet_ray.detectors.roi_align import Pyramid


def random_boxes(count, reach):
    """Thin, tiny and huge ones, some of them partly or wholly outside the image."""
    corners, sides = torch.rand(count, 2) * 1.3 * reach - 0.2 * reach, torch.rand(count, 2) ** 3 * reach
    return torch.cat([corners, corners + sides], dim=1)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("side", "step"), [(7, 1), (14, 1), (14, 2)])
def test_values_and_gradients_equal_torchvisions(seed, side, step):
    torch.manual_seed(seed)
    maps = torch.randn(3, 5, 23, 31, requires_grad=True)
    boxes = [random_boxes(40, 500), torch.zeros(0, 4), torch.tensor([[9.0, 9, 9, 9], [0, 0, 496, 368]])]
    ours = Pyramid([maps], [16]).pool(boxes, side, step)
    theirs = roi_align(maps, boxes, side, 1 / 16, aligned=True)[..., ::step, ::step]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    probe = torch.randn_like(theirs)
    gradients = [torch.autograd.grad(each, maps, probe)[0] for each in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("length", "stride"), [(20, 8), (223, 8), (224, 16), (447, 16), (448, 32), (640, 32)])
def test_a_box_is_read_from_the_level_of_its_size(length, stride):
    maps = {each: torch.randn(2, 3, 640 // each, 704 // each) for each in (8, 16, 32)}
    boxes = [torch.zeros(0, 4), torch.tensor([[0.0, 0, length, length]])]
    pooled = Pyramid(list(maps.values()), list(maps)).pool(boxes, 7)
    torch.testing.assert_close(pooled, roi_align(maps[stride], boxes, 7, 1 / stride, aligned=True), atol=1e-4, rtol=0)


def test_no_boxes():
    assert Pyramid([torch.ones(1, 3, 4, 4)], [16]).pool([torch.zeros(0, 4)], 14, 2).shape == (0, 3, 7, 7)
