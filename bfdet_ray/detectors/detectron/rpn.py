"""The region proposal network, on detectron2's parts. Anchors on a pseudo-box are not background."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator.rpn import StandardRPNHead
from detectron2.modeling.sampling import subsample_labels
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_iou

from bfdet_ray.detectors.blueprint import Blueprint
from bfdet_ray.detectors.lessons import Targets
from bfdet_ray.detectors.proposer import Dense, Proposer

SIZES, RATIOS = (32, 64, 128, 256, 512), (0.5, 1.0, 2.0)
BACKGROUND_IOU, OBJECT_IOU, SAMPLED = 0.3, 0.7, 256
# An LVIS photo can hold 700 boxes, and box_iou makes eight numbers for each pair of a box and an anchor.
BOXES_AT_ONCE = 32

# It comes from detectron2's anchors, and a user can do nothing about it.
warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming release")


class Rpn(Proposer):
    nms_iou = 0.7

    def __init__(self, blueprint: Blueprint, shapes: dict[str, ShapeSpec]) -> None:
        super().__init__(blueprint)
        self.levels, alone = list(shapes), len(shapes) == 1
        self.before, self.after = ((12_000, 6000), (2000, 1000)) if alone else ((2000, 1000), (1000, 1000))
        self.anchors = DefaultAnchorGenerator(
            sizes=[SIZES] if alone else [[size] for size in SIZES],
            aspect_ratios=[RATIOS],
            strides=[shape.stride for shape in shapes.values()],
            offset=0.0,
        )
        width = shapes[self.levels[0]].channels
        self.rpn_head = StandardRPNHead(
            in_channels=width, num_anchors=self.anchors.num_anchors[0], conv_dims=[width] * blueprint.rpn_convolutions
        )
        self.coder = Box2BoxTransform((1.0, 1.0, 1.0, 1.0))
        self.matcher = Matcher([BACKGROUND_IOU, OBJECT_IOU], [0, -1, 1], allow_low_quality_matches=True)

    def forward(self, maps: dict[str, Tensor]) -> Dense:
        """The losses read only a few anchors, so the backward pass is left to `_at`."""
        levels = [maps[level] for level in self.levels]
        with torch.no_grad():
            outputs = self.rpn_head(levels)
        logits, codes = ([each.permute(0, 2, 3, 1).flatten(1).float() for each in part] for part in outputs)
        anchors = [each.tensor for each in self.anchors(levels)]
        return Dense(logits, [each.unflatten(1, (-1, 4)) for each in codes], anchors, levels)

    def decode(self, codes: Tensor, places: Tensor) -> Tensor:
        return self.coder.apply_deltas(codes, places)

    def losses(self, output: Dense, targets: Sequence[Targets]) -> dict[str, Tensor]:
        anchors = torch.cat(output.places)
        objects, background, boxes = zip(*(self.sample(anchors, target) for target in targets), strict=True)
        logits, codes = self._at(output.maps, objects, background)
        found, count = sum(map(len, objects)), SAMPLED * len(targets)
        ranking = F.softplus(-logits[:found]).sum() + F.softplus(logits[found:]).sum()
        placing = codes[:found] - self.coder.get_deltas(anchors[torch.cat(objects)], torch.cat(boxes))
        return {"objectness": ranking / count, "proposal_box": placing.abs().sum() / count}

    def positive_loss(self, output: Dense, targets: Sequence[Targets]) -> Tensor:
        anchors = torch.cat(output.places)
        logits, _ = self._at(output.maps, [self.sample(anchors, target)[0] for target in targets])
        return F.softplus(-logits).sum() / (SAMPLED * len(targets))

    @torch.no_grad()
    def sample(self, anchors: Tensor, target: Targets) -> tuple[Tensor, Tensor, Tensor]:
        """The anchors that are objects, those that are background, and the objects' boxes."""
        nearest, labels = self.matcher(
            torch.cat([box_iou(part, anchors) for part in target.boxes.split(BOXES_AT_ONCE)])
        )
        labels[(labels == 0) & target.excuses(anchors, BACKGROUND_IOU)] = -1
        objects, background = subsample_labels(labels, SAMPLED, 0.5, 0)
        return objects, background, target.boxes[nearest[objects]]

    def _at(self, maps: Sequence[Tensor], *chosen: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The logits [S] and codes [S, 4] of each image's `chosen` anchors, from the patches around their cells."""
        head, each_cell = self.rpn_head, self.anchors.num_anchors[0]
        convolutions = [each for each in head.conv.modules() if isinstance(each, nn.Conv2d)]
        table, patches = _patches(maps, reach=len(convolutions))
        each_image = each_cell * patches.shape[1]
        anchors = torch.cat([own + image * each_image for part in chosen for image, own in enumerate(part)])
        cells, rows = (anchors // each_cell).unique(return_inverse=True)
        around = patches.flatten(0, 1)[cells]
        states = F.embedding(around, table)
        for convolution in convolutions:
            around = around[:, 1:-1, 1:-1]
            states = _unpadded(convolution, states).relu() * (around[..., None] > 0)
        outputs = [
            _unpadded(each, states).float().reshape(len(cells) * each_cell, width)
            for each, width in ((head.objectness_logits, 1), (head.anchor_deltas, 4))
        ]
        both = torch.cat(outputs, 1)[rows * each_cell + anchors % each_cell]
        return both[:, 0], both[:, 1:]


def _patches(maps: Sequence[Tensor], reach: int) -> tuple[Tensor, Tensor]:
    """A table of all the cells after a row of zeros, and the rows [N, cells, P, P] within `reach` of each cell."""
    rows = [maps[0].new_zeros(1, maps[0].shape[1])]
    patches, side = [], 2 * reach + 1
    for level in maps:
        start = sum(map(len, rows))
        rows.append(level.permute(0, 2, 3, 1).flatten(0, 2))
        numbers = torch.arange(start, start + len(rows[-1]), device=level.device).view(level[:, 0].shape)
        patches.append(F.pad(numbers, [reach] * 4).unfold(1, side, 1).unfold(2, side, 1).flatten(1, 2))
    return torch.cat(rows), torch.cat(patches, 1)


def _unpadded(convolution: nn.Conv2d, states: Tensor) -> Tensor:
    """On patches [S, P, P, C]. As one matrix product, since a convolution's backward pass is slow on so small a map."""
    assert convolution.bias is not None
    side, weight = convolution.kernel_size[0], convolution.weight.permute(0, 2, 3, 1).flatten(1)
    starts = range(states.shape[1] - side + 1)
    windows = torch.stack([states[:, y : y + side, x : x + side].flatten(1) for y in starts for x in starts], 1)
    outputs = F.linear(windows, weight.to(states.dtype), convolution.bias.to(states.dtype))
    return outputs.unflatten(1, (len(starts), len(starts)))
