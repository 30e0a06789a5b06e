"""The C4 detectors' region heads: a ResNet's last stage, run on each region."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from detectron2.modeling.backbone.resnet import BottleneckBlock
from torch import Tensor, nn
from torch.nn import functional as F

from bfdet_ray.detectors.roi_align import Pyramid
from bfdet_ray.vlm.attention_pool import pool_regions

SIDE, STRIDE = 14, 16
# Gives res5's output [R, C, 7, 7] for each image's boxes.
Reader = Callable[[Sequence[Tensor]], Tensor]


class Res5Head(nn.Module):
    def __init__(self, res5: nn.Sequential) -> None:
        super().__init__()
        self.res5 = res5

    def reader(self, res4: Tensor) -> Reader:
        """Pooling is linear, so the two 1x1 convolutions that open res5 run once on the map, not on each region.

        That saves a quarter of the head's arithmetic, and the shortcut needs only a quarter of the bins.
        """
        block = self.res5[0]
        if not isinstance(block, BottleneckBlock):
            pyramid = Pyramid([res4], [STRIDE])
            return lambda boxes: self.res5(pyramid.pool(boxes, SIDE))
        narrow, shortcut = (partial(_convolved, *_before_pooling(conv, res4)) for conv in (block.conv1, block.shortcut))

        def read(boxes: Sequence[Tensor]) -> Tensor:
            states = block.conv3(block.conv2(narrow(boxes).relu_()).relu_())
            return self.res5[1:](states.add_(shortcut(boxes)).relu_())

        return read

    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).mean((1, 2))  # Its gradient then has its channels last too.


class ClipHead(Res5Head):
    def __init__(self, res5: nn.Sequential, pool: nn.Module) -> None:
        super().__init__(res5)
        self.attnpool = pool

    def forward(self, maps: Tensor) -> Tensor:
        return pool_regions(self.attnpool, maps)


def _before_pooling(conv: nn.Module, res4: Tensor) -> tuple[Pyramid, Tensor, int]:
    weight, bias = conv.folded()  # type: ignore[operator]
    return Pyramid([F.conv2d(res4, weight)], [STRIDE]), bias, conv.stride[0]  # type: ignore[index, return-value]


def _convolved(pyramid: Pyramid, bias: Tensor, stride: int, boxes: Sequence[Tensor]) -> Tensor:
    # The bias comes after the pooling, whose weights do not add up to one at the image's edge.
    return pyramid.pool(boxes, SIDE, stride) + bias[:, None, None].to(pyramid.dtype)
