"""A batch of images after the backbone, from which any box can be read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from detectron2.modeling.roi_heads.cascade_rcnn import _ScaleGradient
from detectron2.structures import ImageList
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import clip_boxes_to_image

from bfdet_ray.detectors.detectron.c4_heads import Reader
from bfdet_ray.detectors.detectron.network import BOX_SIDE, MASK_SIDE, Network, Stage
from bfdet_ray.detectors.proposer import Dense
from bfdet_ray.detectors.roi_align import Pyramid
from bfdet_ray.runtime.devices import autocast

IMAGENET = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
# Batches are padded to a multiple of this, so that a pyramid's levels fit and kernels see few shapes.
PADDING = 32
# On a CPU in bfloat16, a strided convolution of a map one cell wide gets a garbage weight gradient. P6 must be wider.
NARROWEST = 96


class ImageRegions:
    """It is the hosts' `Regions`. Boxes are a tensor for each image, in the pixels of `pixels`."""

    def __init__(self, network: Network, pixels: list[Tensor], precision: str) -> None:
        self.network, self.pixels, self.precision = network, pixels, precision
        self.sizes = [(each.shape[2], each.shape[1]) for each in pixels]
        is_clip = network.blueprint.kind == "clip_c4"
        self.maps = self._see(
            network.backbone, network.blueprint.clip_config["preprocess_cfg"] if is_clip else IMAGENET
        )

    def fast(self) -> torch.autocast:
        return autocast(self.pixels[0].device, self.precision)

    @cached_property
    def dense(self) -> Dense:
        separate = self.network.proposer_backbone
        maps = self._see(separate, IMAGENET) if separate else self.maps
        with self.fast():
            return self.network.proposer(maps)

    @torch.no_grad()
    def proposals(self, most: int) -> tuple[list[Tensor], list[Tensor]]:
        boxes, logits = self.network.proposer.select(self.dense, self.sizes, most)
        return boxes, [self.network.proposer.objectness(each) for each in logits]

    def pool(self, boxes: Sequence[Tensor], side: int = BOX_SIDE) -> Tensor:
        """What a head sees of the boxes. On C4 that is res5's output, for the mask head too."""
        if not self.network.c4:
            return self._pyramid.pool(boxes, side)
        with self.fast():
            return self._res5(boxes)

    def read(self, stage: Stage, boxes: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """One stage's projections [N, P] and box corrections [N, 4]."""
        pooled, stages = self.pool(boxes), len(self.network.stages)
        if stages > 1:  # The backbone learns from a cascade as much as it would from one stage.
            pooled = _ScaleGradient.apply(pooled, 1 / stages)
        with self.fast():
            features = stage.head(pooled)
        return stage.projection(features.float()), stage.regressor(features.float())

    @torch.no_grad()
    def refine(self, stage: Stage, boxes: Sequence[Tensor], corrections: Tensor) -> list[Tensor]:
        refined = stage.coder.apply_deltas(corrections, torch.cat(list(boxes))).split([len(each) for each in boxes])
        return [clip_boxes_to_image(each, size[::-1]) for each, size in zip(refined, self.sizes, strict=True)]

    def steps(self, boxes: Sequence[Tensor]) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Each stage's projections, with the boxes as it has refined them."""
        for stage in self.network.stages:
            projected, corrections = self.read(stage, boxes)
            yield projected, (boxes := self.refine(stage, boxes, corrections))

    def cascade(self, boxes: Sequence[Tensor]) -> Iterator[Tensor]:
        return (projected for projected, _ in self.steps(boxes))

    def embed(self, projected: Tensor) -> Tensor:
        with self.fast():
            return self.network.host.embed(projected)

    def mask_logits(self, boxes: Sequence[Tensor]) -> Tensor:
        """[N, S, S], each stretched over its box."""
        assert self.network.mask_head
        pooled = self.pool(boxes, MASK_SIDE)
        with self.fast():
            return self.network.mask_head.layers(pooled)[:, 0].float()

    @cached_property
    def _pyramid(self) -> Pyramid:
        levels = {level: shape.stride for level, shape in self.network.backbone.output_shape().items() if level <= "p5"}
        return Pyramid([self.maps[level] for level in levels], list(levels.values()))

    @cached_property
    def _res5(self) -> Reader:
        return self.network.stages[0].head.reader(self.maps["res4"])  # type: ignore[operator]

    def _see(self, backbone: nn.Module, statistics: dict) -> dict[str, Tensor]:
        mean, std = torch.tensor([statistics["mean"], statistics["std"]], device=self.pixels[0].device)[..., None, None]
        images = ImageList.from_tensors([(each / 255 - mean) / std for each in self.pixels], PADDING).tensor
        if images.shape[3] < NARROWEST:
            images = F.pad(images, (0, NARROWEST - images.shape[3]))
        with self.fast():
            return backbone(images.contiguous(memory_format=torch.channels_last))
