import open_clip
import pytest
import torch
from torch.testing import assert_close

from bfdet_ray.vlm.attention_pool import pool_regions
from tests.tiny import WIDTH


@pytest.fixture(scope="module")
def pool(tiny_clips):
    return open_clip.create_model(f"local-dir:{tiny_clips['resnet']}").visual.attnpool


def test_vectors_and_gradients_equal_those_of_open_clip_s_pool(pool):
    torch.manual_seed(0)
    maps = (3 * torch.randn(3, pool.k_proj.in_features, 7, 7)).requires_grad_()
    ours, theirs = pool_regions(pool, maps), pool(maps)
    assert_close(ours, theirs)
    inputs = [maps, *pool.parameters()]
    gradients = [torch.autograd.grad(each.sum(), inputs, materialize_grads=True) for each in (ours, theirs)]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_there_may_be_no_regions(pool):
    assert pool_regions(pool, torch.zeros(0, pool.k_proj.in_features, 7, 7)).shape == (0, WIDTH)
