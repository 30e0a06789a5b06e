from dataclasses import replace

import pytest
import torch
from detectron2.layers import ShapeSpec
from torch.testing import assert_close

from bfdet_ray.detectors.detectron.rpn import Rpn
from bfdet_ray.detectors.origin import find_origin

SHAPES = [(9, 12), (5, 6), (3, 3), (2, 2), (1, 1)]


@pytest.mark.parametrize("levels", [1, 5])
@pytest.mark.parametrize("convolutions", [1, 2])
def test_chosen_anchors_have_the_values_and_gradients_of_the_whole_head(small, levels, convolutions):
    torch.manual_seed(levels)
    blueprint = replace(find_origin(small("mask_rcnn_fpn", "base")).blueprint, rpn_convolutions=convolutions)
    rpn = Rpn(blueprint, {f"p{level}": ShapeSpec(channels=8, stride=4 * 2**level) for level in range(levels)})
    for weight in rpn.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    maps = [torch.randn(3, 8, *shape, requires_grad=True) for shape in SHAPES[:levels]]
    logits, codes = (torch.cat([x.permute(0, 2, 3, 1).flatten(1) for x in part], 1) for part in rpn.rpn_head(maps))
    whole = torch.cat([logits[..., None], codes.unflatten(1, (-1, 4))], 2)
    chosen = [torch.randperm(whole.shape[1])[:count] for count in (whole.shape[1], 0, 20)]
    expected = torch.cat([each[own] for each, own in zip(whole, chosen, strict=True)])
    ours = torch.column_stack(rpn._at(maps, chosen))
    assert_close(ours, expected)
    inputs, upstream = [*maps, *rpn.parameters()], torch.randn_like(ours)
    assert_close(*(torch.autograd.grad(each, inputs, upstream) for each in (ours, expected)), atol=1e-3, rtol=1e-4)
    nothing, _ = rpn._at(maps, [chosen[1]] * 3)
    assert not any(each.any() for each in torch.autograd.grad(nothing.sum(), maps))
