"""The four two-stage networks, put together from a blueprint."""

from __future__ import annotations

from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.roi_heads import FastRCNNConvFCHead, MaskRCNNConvUpsampleHead
from torch import nn

from bfdet_ray.detectors.blueprint import Blueprint
from bfdet_ray.detectors.centernet import CenterNet
from bfdet_ray.detectors.detectron.backbones import ClipResNet, pyramid, resnet
from bfdet_ray.detectors.detectron.c4_heads import Res5Head
from bfdet_ray.detectors.detectron.rpn import Rpn
from bfdet_ray.detectors.hosts import Host, host_class
from bfdet_ray.detectors.proposer import Proposer
from bfdet_ray.vlm.text import TextTower

CASCADE_IOUS = (0.6, 0.7, 0.8)
# The bins that a pyramid's heads see of a region.
BOX_SIDE, MASK_SIDE = 7, 14


class Stage(nn.Module):
    """One region head. A box is its object from an overlap of `iou`. Later stages make finer corrections."""

    def __init__(self, head: nn.Module, width: int, host: Host, iou: float = 0.5, number: int = 1) -> None:
        super().__init__()
        self.head, self.projection, self.regressor = head, host.projection(width), host.regressor(width)
        self.iou, self.coder = iou, Box2BoxTransform(tuple(number * weight for weight in (10.0, 10.0, 5.0, 5.0)))


class Network(nn.Module):
    proposer: Proposer

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint = blueprint
        self.host = host_class(blueprint.host, blueprint.captioned)(
            blueprint, TextTower(blueprint.clip_config["model_cfg"])
        )
        self.proposer_backbone: nn.Module | None = None
        self.mask_head: MaskRCNNConvUpsampleHead | None = None
        self.c4 = blueprint.kind.endswith("_c4")
        self.stages: list[Stage] = nn.ModuleList(self._c4() if self.c4 else self._pyramid())  # type: ignore[assignment]
        self.host.attach(self.stages[0].head, self.stages[0].projection)

    def _c4(self) -> list[Stage]:
        blueprint = self.blueprint
        body, res5 = resnet(blueprint, ["res4"])
        if blueprint.pyramid_proposer:
            body = pyramid(blueprint)
        self.proposer = Rpn(blueprint, body.output_shape())
        if blueprint.kind == "clip_c4":
            self.proposer_backbone, self.backbone = body, ClipResNet(blueprint)
            head, width = self.backbone.take_head(), self.host.text.output_width
        else:
            self.backbone, head, width = body, Res5Head(res5), res5[-1].out_channels
        self._add_masks(ShapeSpec(2 * self.backbone.output_shape()["res4"].channels, 7, 7), convolutions=0)
        return [Stage(head, width, self.host)]

    def _pyramid(self) -> list[Stage]:
        blueprint, channels = self.blueprint, self.blueprint.channels
        self.backbone = pyramid(blueprint)
        self._add_masks(ShapeSpec(channels, MASK_SIDE, MASK_SIDE), convolutions=4)
        pooled, width = ShapeSpec(channels, BOX_SIDE, BOX_SIDE), 4 * channels
        if blueprint.kind == "centernet2":
            self.proposer = CenterNet(blueprint)
            heads = [FastRCNNConvFCHead(pooled, conv_dims=[], fc_dims=[width] * 2) for _ in CASCADE_IOUS]
            return [Stage(heads[n], width, self.host, iou, n + 1) for n, iou in enumerate(CASCADE_IOUS)]
        self.proposer = Rpn(blueprint, self.backbone.output_shape())
        # Group norm, where ViLD and BARON have SyncBN: a batch's statistics would depend on the number of workers.
        head = FastRCNNConvFCHead(pooled, conv_dims=[channels] * 4, fc_dims=[width] * 2, conv_norm="GN")
        return [Stage(head, width, self.host)]

    def _add_masks(self, shape: ShapeSpec, convolutions: int) -> None:
        if self.blueprint.masks:
            widths = [self.blueprint.channels] * (convolutions + 1)
            self.mask_head = MaskRCNNConvUpsampleHead(shape, num_classes=1, conv_dims=widths)
