"""The hosts' networks with random weights, from stock parts set up as the hosts' configs say. No adapter is used."""

import re

import timm
import torch
import torchvision
from detectron2.config import get_cfg
from detectron2.layers import FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import FPN, Backbone, build_backbone, build_proposal_generator, build_roi_heads
from detectron2.modeling.backbone.fpn import LastLevelP6P7
from open_clip.modified_resnet import ModifiedResNet
from torch import nn

from tests.tiny import WIDTH

CHANNELS = 32
MASKS = {"ROI_MASK_HEAD.NAME": "MaskRCNNConvUpsampleHead", "ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": True}
C4 = {"ROI_HEADS.NAME": "Res5ROIHeads", "ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True}
PYRAMID = {
    "BACKBONE.NAME": "build_resnet_fpn_backbone",
    "RESNETS.OUT_FEATURES": ["res2", "res3", "res4", "res5"],
    "FPN.IN_FEATURES": ["res2", "res3", "res4", "res5"],
    "FPN.OUT_CHANNELS": CHANNELS,
    "ANCHOR_GENERATOR.SIZES": [[32], [64], [128], [256], [512]],
    "RPN.IN_FEATURES": ["p2", "p3", "p4", "p5", "p6"],
    "RPN.PRE_NMS_TOPK_TEST": 1000,
}
JITTERED = PYRAMID | {"BACKBONE.FREEZE_AT": 0, "RESNETS.NORM": "BN", "FPN.NORM": "BN", "RPN.CONV_DIMS": [-1, -1]}
CASCADE = MASKS | {
    "MASK_ON": True,
    "ROI_HEADS.NAME": "CascadeROIHeads",
    "ROI_HEADS.IN_FEATURES": ["p3", "p4", "p5"],
    "ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "ROI_BOX_HEAD.NUM_FC": 2,
    "ROI_BOX_HEAD.FC_DIM": 4 * CHANNELS,
    "ROI_BOX_HEAD.POOLER_RESOLUTION": 7,
    "ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
    "ROI_MASK_HEAD.NUM_CONV": 4,
    "ROI_MASK_HEAD.CONV_DIM": CHANNELS,
}


def config(settings):
    cfg = get_cfg()
    cfg.merge_from_list([part for key, value in settings.items() for part in (f"MODEL.{key}", value)])
    return cfg


def holder(**parts):
    module = nn.Module()
    for name, part in parts.items():
        module.add_module(name, part) if isinstance(part, nn.Module) else module.register_buffer(name, part)
    return module


@torch.no_grad()
def as_if_trained(model):
    """No two tensors are alike, so that a swap shows. A block adds little, so that features stay small."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            is_scale = name.endswith(("weight", "running_var", "scale"))
            tensor.uniform_(0.7, 1.3) if is_scale else tensor.normal_(std=0.05)
            tensor *= 0.2 if name.endswith(("conv3.norm.weight", "bn3.weight")) else 1
        elif name.endswith("stem.conv1.weight"):  # Caffe's pixels are about 58 times as large.
            tensor /= 58
        elif "mask_head.predictor" in name:
            tensor *= 100
    return model.eval()


def caffe_pixels(pixels):
    return pixels.flip(0)[None] - torch.tensor(get_cfg().MODEL.PIXEL_MEAN)[:, None, None]


def rgb_pixels(pixels, mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375)):
    return (pixels[None] - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]


def first_stage(settings):
    cfg = config(settings)
    backbone = build_backbone(cfg)
    return holder(backbone=backbone, proposal_generator=build_proposal_generator(cfg, backbone.output_shape()))


def two_layers(width):
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 4))


def _use_text_vectors(predictor, width):
    predictor.cls_score = holder(linear=nn.Linear(width, WIDTH), zs_weight=torch.randn(WIDTH, 81))
    predictor.bbox_pred = two_layers(width)
    predictor.register_buffer("freq_weight", torch.rand(80))


def detic_c4():
    model = first_stage(C4)
    model.roi_heads = build_roi_heads(config(C4), model.backbone.output_shape())
    _use_text_vectors(model.roi_heads.box_predictor, 2048)
    return as_if_trained(model)


class Levels(Backbone):
    def __init__(self, widths):
        super().__init__()
        self._out_features = ["3", "4", "5"]
        self._out_feature_channels = dict(zip("345", widths, strict=True))
        self._out_feature_strides = {"3": 8, "4": 16, "5": 32}


class TimmResNet(Levels):
    def __init__(self):
        super().__init__([512, 1024, 2048])
        self.base = FrozenBatchNorm2d.convert_frozen_batchnorm(timm.create_model("resnet50", num_classes=7))

    def forward(self, images):
        maps = self.base.forward_intermediates(images, indices=3, intermediates_only=True)
        return dict(zip("345", maps, strict=True))


class Swin(Levels):
    """torchvision's, which pads before it shifts and merges patches in the same order as Detic's."""

    def __init__(self):
        super().__init__([192, 384, 768])
        self.features = torchvision.models.swin_t().features
        self.norm1, self.norm2, self.norm3 = map(nn.LayerNorm, (192, 384, 768))

    def forward(self, images):
        states, maps = self.features[:2](images), {}
        for stage, norm in enumerate((self.norm1, self.norm2, self.norm3), 1):
            states = self.features[2 * stage : 2 * stage + 2](states)
            maps[str(stage + 2)] = norm(states).permute(0, 3, 1, 2)
        return maps


def detic_swin_name(name):
    def stage(match):
        number = int(match[1])
        return f"layers.{number // 2}.blocks." if number % 2 else f"layers.{number // 2 - 1}.downsample."

    name = name.replace("features.0.0.", "patch_embed.proj.").replace("features.0.2.", "patch_embed.norm.")
    return re.sub(r"features\.(\d)\.", stage, name).replace("mlp.0.", "mlp.fc1.").replace("mlp.3.", "mlp.fc2.")


def detic_centernet2(body):
    backbone = FPN(body, ["3", "4", "5"], CHANNELS, top_block=LastLevelP6P7(CHANNELS, CHANNELS, "p5"))
    tower = [(nn.Conv2d(CHANNELS, CHANNELS, 3, 1, 1), nn.GroupNorm(4, CHANNELS), nn.ReLU()) for _ in range(4)]
    head = holder(
        bbox_tower=nn.Sequential(*(layer for triple in tower for layer in triple)),
        bbox_pred=nn.Conv2d(CHANNELS, 4, 3, 1, 1),
        scales=nn.ModuleList(holder(scale=torch.ones(1)) for _ in range(5)),
        agn_hm=nn.Conv2d(CHANNELS, 1, 3, 1, 1),
    )
    heads = build_roi_heads(config(CASCADE), backbone.output_shape())
    for predictor in heads.box_predictor:
        _use_text_vectors(predictor, 4 * CHANNELS)
    return as_if_trained(holder(backbone=backbone, proposal_generator=holder(centernet_head=head), roi_heads=heads))


def regionclip(proposer, masks):
    """Around the image tower of `tests.tiny.tiny_clip`."""
    vectors = {f"{name}_score": nn.Linear(WIDTH, 3, bias=False) for name in ("cls", "test_cls", "cls_bg")}
    heads = holder(box_predictor=holder(bbox_pred=nn.Linear(WIDTH, 4), **vectors))
    if masks:
        settings = C4 | MASKS | {"MASK_ON": True, "RESNETS.RES2_OUT_CHANNELS": 32, "ROI_MASK_HEAD.CONV_DIM": CHANNELS}
        heads.mask_head = build_roi_heads(config(settings), {"res4": ShapeSpec(128, stride=16)}).mask_head
    backbone = FrozenBatchNorm2d.convert_frozen_batchnorm(ModifiedResNet([1] * 4, WIDTH, 4, width=8))
    model = as_if_trained(holder(backbone=backbone, roi_heads=heads, lang_encoder=nn.Linear(2, 2)))
    model.offline_backbone, model.offline_proposal_generator = proposer.backbone, proposer.proposal_generator
    return model


def baron_c4():
    """MMDetection's ResNet has torchvision's names. In its Caffe style the first convolution of a stage strides."""
    body = torchvision.models.resnet50()
    for stage in (body.layer2, body.layer3, body.layer4):
        stage[0].conv1.stride, stage[0].conv2.stride = (2, 2), (1, 1)
    backbone = holder(**dict(list(body.named_children())[:7]))
    rpn = holder(
        rpn_conv=nn.Conv2d(1024, 1024, 3, 1, 1), rpn_cls=nn.Conv2d(1024, 15, 1), rpn_reg=nn.Conv2d(1024, 60, 1)
    )
    head = holder(
        fc_cls=nn.Linear(2048, 4 * WIDTH),
        fc_reg=two_layers(2048),
        cls_embeddings=torch.randn(80, WIDTH),
        bg_embedding=nn.Linear(1, WIDTH),
    )
    roi_head = holder(
        shared_head=holder(layer4=body.layer4),
        bbox_head=head,
        clip=holder(text_encoder=nn.Linear(2, 2)),
        baron_kd=holder(positional_embed=holder(pos_proj=two_layers(2))),
    )
    model = as_if_trained(holder(backbone=backbone, rpn_head=rpn, roi_head=roi_head))
    backbone.conv1.weight.data /= 58
    return model
