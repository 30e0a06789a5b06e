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
from torch import Tensor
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
        levels = [maps[level] for level in self.levels]
        logits, codes = (
            [each.permute(0, 2, 3, 1).flatten(1).float() for each in part] for part in self.rpn_head(levels)
        )
        anchors = [each.tensor for each in self.anchors(levels)]
        return Dense(logits, [each.unflatten(1, (-1, 4)) for each in codes], anchors)

    def decode(self, codes: Tensor, places: Tensor) -> Tensor:
        return self.coder.apply_deltas(codes, places)

    def losses(self, output: Dense, targets: Sequence[Targets]) -> dict[str, Tensor]:
        logits, codes, anchors = torch.cat(output.logits, 1), torch.cat(output.codes, 1), torch.cat(output.places)
        ranking, placing = [], []
        for image, target in enumerate(targets):
            objects, background, boxes = self.sample(anchors, target)
            ranking += [F.softplus(-logits[image, objects]), F.softplus(logits[image, background])]
            placing.append(codes[image, objects] - self.coder.get_deltas(anchors[objects], boxes))
        count = SAMPLED * len(targets)
        return {"objectness": torch.cat(ranking).sum() / count, "proposal_box": torch.cat(placing).abs().sum() / count}

    def positive_loss(self, output: Dense, targets: Sequence[Targets]) -> Tensor:
        logits, anchors = torch.cat(output.logits, 1), torch.cat(output.places)
        found = [logits[image, self.sample(anchors, target)[0]] for image, target in enumerate(targets)]
        return F.softplus(-torch.cat(found)).sum() / (SAMPLED * len(targets))

    @torch.no_grad()
    def sample(self, anchors: Tensor, target: Targets) -> tuple[Tensor, Tensor, Tensor]:
        """The anchors that are objects, those that are background, and the objects' boxes."""
        nearest, labels = self.matcher(
            torch.cat([box_iou(part, anchors) for part in target.boxes.split(BOXES_AT_ONCE)])
        )
        labels[(labels == 0) & target.excuses(anchors, BACKGROUND_IOU)] = -1
        objects, background = subsample_labels(labels, SAMPLED, 0.5, 0)
        return objects, background, target.boxes[nearest[objects]]
