"""ResNet, Swin and CLIP's ResNet as detectron2 backbones, and their pretrained weights under those names."""

from __future__ import annotations

import re
from typing import Any

import timm
import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling.backbone import FPN, Backbone, ResNet
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7
from detectron2.modeling.backbone.resnet import BasicStem
from open_clip.modified_resnet import ModifiedResNet
from timm.models.swin_transformer import SwinTransformerBlock
from torch import Tensor, nn
from torch.nn import functional as F

from bfdet_ray.detectors.blueprint import Blueprint
from bfdet_ray.detectors.detectron.c4_heads import ClipHead

SWINS = {"swin_t": ("swin_tiny_patch4_window7_224", 96, 0.2), "swin_b": ("swin_base_patch4_window7_224", 128, 0.3)}
RES = ["res2", "res3", "res4", "res5"]


class FoldedConv(Conv2d):
    """A convolution with its frozen batch norm folded into the weights, which saves two passes over its output."""

    def folded(self) -> tuple[Tensor, Tensor]:
        scale = self.norm.weight * (self.norm.running_var + self.norm.eps).rsqrt()
        return self.weight * scale[:, None, None, None], self.norm.bias - self.norm.running_mean * scale

    def forward(self, inputs: Tensor) -> Tensor:
        return F.conv2d(inputs, *self.folded(), self.stride, self.padding)


def resnet(blueprint: Blueprint, outputs: list[str]) -> tuple[ResNet, nn.Sequential]:
    """The stages up to the last of `outputs`, and res5 by itself."""
    depth = int(blueprint.backbone.removeprefix("resnet"))
    options = {"stride_in_1x1": blueprint.stride_in_1x1} if depth >= 50 else {}
    stages = ResNet.make_default_stages(depth, norm="FrozenBN", **options)
    body, last = ResNet(BasicStem(norm="FrozenBN"), stages, out_features=outputs), nn.Sequential(*stages[-1])
    for module in [*body.modules(), *last.modules()]:
        if type(module) is Conv2d:
            module.__class__ = FoldedConv
    return body, last


def pyramid(blueprint: Blueprint) -> FPN:
    """P3 to P7 for CenterNet2, and P2 to P6 for Mask R-CNN."""
    width = blueprint.channels
    if blueprint.kind != "centernet2":
        return FPN(resnet(blueprint, RES)[0], RES, width, top_block=LastLevelMaxPool())
    body = Swin(blueprint.backbone) if blueprint.backbone in SWINS else resnet(blueprint, RES[1:])[0]
    return FPN(body, RES[1:], width, top_block=LastLevelP6P7(width, width, "p5"))


class PaddedSwinBlock(SwinTransformerBlock):
    """It pads a map to whole windows and then shifts it. timm shifts first, which mixes opposite edges."""

    def _attn(self, x: Tensor) -> Tensor:
        (height, width), side = x.shape[1:3], self.window_size[0]
        return super()._attn(F.pad(x, (0, 0, 0, -width % side, 0, -height % side)))[:, :height, :width]


class Swin(Backbone):
    def __init__(self, name: str) -> None:
        super().__init__()
        architecture, width, drop_path = SWINS[name]
        self.body: Any = timm.create_model(
            architecture, num_classes=0, drop_path_rate=drop_path, strict_img_size=False, always_partition=True
        )
        self.body.norm = nn.Identity()
        for module in self.body.modules():
            if type(module) is SwinTransformerBlock:
                module.__class__ = PaddedSwinBlock
        self._out_features = RES[1:]
        self._out_feature_strides = dict(zip(RES[1:], (8, 16, 32), strict=True))
        widths = [width * factor for factor in (2, 4, 8)]
        self._out_feature_channels = dict(zip(RES[1:], widths, strict=True))
        self.norms = nn.ModuleList(map(nn.LayerNorm, widths))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        states, maps = self.body.layers[0](self.body.patch_embed(images)), {}
        for name, layer, norm in zip(RES[1:], self.body.layers[1:], self.norms, strict=True):
            states = layer(states)
            maps[name] = norm(states).permute(0, 3, 1, 2)
        return maps


class ClipResNet(Backbone):
    """CLIP's ResNet up to stride 16. Its last stage and its attention pool become the region head."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        settings = blueprint.clip_config["model_cfg"]
        layers, width = (settings["vision_cfg"][key] for key in ("layers", "width"))
        self.body = ModifiedResNet(layers, settings["embed_dim"], width // 2, width=width)
        for parent in list(self.body.modules()):
            for conv, norm in (("conv1", "bn1"), ("conv2", "bn2"), ("conv3", "bn3"), ("0", "1")):
                if isinstance(plain := getattr(parent, conv, None), nn.Conv2d):
                    shape = plain.in_channels, plain.out_channels, plain.kernel_size, plain.stride, plain.padding
                    setattr(parent, conv, FoldedConv(*shape, bias=False, norm=FrozenBatchNorm2d(plain.out_channels)))
                    setattr(parent, norm, nn.Identity())
        self._out_features = ["res4"]
        self._out_feature_strides, self._out_feature_channels = {"res4": 16}, {"res4": 16 * width}

    def take_head(self) -> nn.Module:
        head = ClipHead(self.body.layer4, self.body.attnpool)
        del self.body.layer4, self.body.attnpool
        return head

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return {"res4": self.body.layer3(self.body.layer2(self.body.layer1(self.body.stem(images))))}


def is_early(name: str) -> bool:
    """Whether a backbone's parameter is in the stem or res2 of a ResNet. Every host keeps those frozen."""
    return bool(re.match(r"(bottom_up\.)?(stem|res2)\.|body\.(conv\d|layer1)\.", name))


def with_norms_inside(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A torchvision, timm or CLIP ResNet's tensors, with each batch norm inside its convolution."""
    return {
        re.sub(r"\bbn(\d)\.", r"conv\1.norm.", key).replace("downsample.1.", "downsample.0.norm."): tensor
        for key, tensor in tensors.items()
        if not key.endswith("num_batches_tracked")
    }


def resnet_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A torchvision or timm ResNet's tensors under detectron2's names, without its classifier."""

    def rename(key: str) -> str:
        key = re.sub(r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}", key)
        return re.sub(r"^conv1", "stem.conv1", key).replace("downsample.0", "shortcut")

    return {rename(key): tensor for key, tensor in with_norms_inside(tensors).items() if not key.startswith("fc.")}


def swin_names(tensors: dict[str, Tensor], swin: Swin) -> dict[str, Tensor]:
    """A timm Swin's tensors. The norms of the three outputs are new."""
    stale = re.compile(r"^(norm|head)\.|attn_mask$|relative_position_index$")
    body = {f"body.{key}": tensor for key, tensor in tensors.items() if not stale.search(key)}
    return body | {f"norms.{key}": torch.clone(tensor) for key, tensor in swin.norms.state_dict().items()}
