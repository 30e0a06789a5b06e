"""A vector for every box from one pass of CLIP's ResNet over the whole photo."""

from __future__ import annotations

from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torchvision.transforms.v2.functional import pil_to_tensor, resize

from bfdet_ray.runtime.devices import autocast
from bfdet_ray.vlm.clip import Clip
from bfdet_ray.vlm.grids import box_means

SIDE = 576
STRIDES = (8, 16, 32)


class Maps(NamedTuple):
    """[B, S, S, C] at each of `STRIDES`."""

    fine: Tensor
    middle: Tensor
    coarse: Tensor


class DenseClip(Clip):
    """Photos are stretched to a square of `side` pixels, so that they batch and their features have one size."""

    def __init__(self, folder: str, precision: str = "mixed", side: int = SIDE) -> None:
        super().__init__(folder, precision)
        self.side, self.visual = side, self.model.visual
        _fold_norms(self.visual)
        self.visual.to(memory_format=torch.channels_last).requires_grad_(False)  # type: ignore[call-overload, unused-ignore]
        pool = self.visual.attnpool
        self.to_text = nn.Linear(pool.v_proj.in_features, pool.c_proj.out_features).requires_grad_(False)
        self.to_text.weight.data = pool.c_proj.weight @ pool.v_proj.weight
        self.to_text.bias.data = pool.c_proj(pool.v_proj.bias)
        self.visual.attnpool = self.to_text
        width = self.visual.conv3.out_channels
        self.widths = (4 * width, 16 * width, 32 * width)

    def square(self, image: Image.Image) -> Tensor:
        return resize(pil_to_tensor(image), [self.side, self.side])

    @torch.no_grad()
    def features(self, pixels: Tensor) -> Tensor:
        """One float16 row for each of the uint8 images [B, 3, side, side], which `maps` takes apart."""
        visual, images = self.visual, self._normalised(pixels).contiguous(memory_format=torch.channels_last)
        with autocast(self.device, self.precision):
            early = visual.layer2(visual.layer1(visual.stem(images)))
            # The next block's narrow view of the finest map says as much, in half the space.
            fine = visual.layer3[0].conv1(early).relu_()
            middle = visual.layer3(early)
            maps = fine, middle, visual.layer4(middle)
        return torch.cat([each.permute(0, 2, 3, 1).flatten(1).half() for each in maps], dim=1)

    def maps(self, features: Tensor) -> Maps:
        """In the precision that the networks run in."""
        with autocast(self.device, self.precision):
            kind = self.device.type
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        shapes = [(self.side // stride, width) for stride, width in zip(STRIDES, self.widths, strict=True)]
        parts = features.to(self.device).split([side * side * width for side, width in shapes], dim=1)
        # A CPU has vector instructions for each 16-bit type to and from float32, and none between the two.
        return Maps(*(x.float().to(dtype).reshape(-1, s, s, w) for x, (s, w) in zip(parts, shapes, strict=True)))

    @torch.no_grad()
    def embed_boxes(self, maps: Maps, boxes: Tensor) -> Tensor:
        """Unit vectors [B, R, D] for boxes [B, R, 4] that run from 0 to 1.

        Each is the mean of the attention pool's values in the box. That names boxes as well as the pool itself does
        on a 7 x 7 grid of them, at a tenth of the cost.
        """
        with autocast(self.device, self.precision):
            vectors = self.to_text(box_means(maps.coarse, boxes))
        return F.normalize(vectors.float(), dim=-1)


def _fold_norms(visual: nn.Module) -> None:
    """Each frozen batch norm goes into its convolution, which saves two passes over that one's output."""
    for parent in list(visual.modules()):
        for conv, norm in (("conv1", "bn1"), ("conv2", "bn2"), ("conv3", "bn3"), ("0", "1")):
            if isinstance(getattr(parent, conv, None), nn.Conv2d):
                setattr(parent, conv, fuse_conv_bn_eval(getattr(parent, conv), getattr(parent, norm)))
                setattr(parent, norm, nn.Identity())
