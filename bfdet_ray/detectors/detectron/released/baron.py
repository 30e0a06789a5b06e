"""BARON's two C4 checkpoints, in MMDetection's format."""

from __future__ import annotations

from dataclasses import replace

import torch

from bfdet_ray.detectors.blueprint import Blueprint
from bfdet_ray.detectors.detectron.network import Network
from bfdet_ray.detectors.detectron.released.checkpoint import Checkpoint
from bfdet_ray.detectors.detectron.released.slots import TORCHVISION_RESNET, Renames, fill, fold_caffe_input, slots_of
from bfdet_ray.errors import BFDetError

HEAD = "roi_head.bbox_head."
# Its configs order the anchors as detectron2 does, which is not MMDetection's default.
NAMES: Renames = [
    *TORCHVISION_RESNET,
    (r"^proposer\.rpn_head\.conv\.", "rpn_head.rpn_conv."),
    (r"^proposer\.rpn_head\.objectness_logits\.", "rpn_head.rpn_cls."),
    (r"^proposer\.rpn_head\.anchor_deltas\.", "rpn_head.rpn_reg."),
    (r"^stages\.0\.head\.", "roi_head.shared_head."),
    (r"^stages\.0\.projection\.", f"{HEAD}fc_cls."),
    (r"^stages\.0\.regressor\.", f"{HEAD}fc_reg."),
]
UNUSED = (
    r"\.bbox_head\.(cls_embeddings|bg_embedding)$",  # Class vectors, and the caption model's zero background.
    r"^roi_head\.clip\.",
    r"^roi_head\.baron_(kd|caption)\.positional_embed\.",  # For bags, in training only. Ours has another form.
)


def load(blueprint: Blueprint, checkpoint: Checkpoint) -> Network:
    _check_fit(blueprint, checkpoint)
    network = Network(replace(blueprint, stride_in_1x1=True))
    slots = slots_of(network, NAMES)
    del slots["host.positions.weight"], slots["host.positions.bias"]
    if blueprint.captioned:
        slots[f"{HEAD}cls_bias"] = slots.pop("host.training_bias")[None]
        fill(slots, checkpoint, UNUSED)
    else:  # The background is a linear layer's output for the constant 1.
        background = slots[f"{HEAD}bg_embedding.bias"] = slots.pop("host.background")
        weight = slots[f"{HEAD}bg_embedding.weight"] = torch.empty(len(background), 1)
        fill(slots, checkpoint, UNUSED)
        background += weight[:, 0]
    fold_caffe_input(slots["backbone.conv1.weight"])
    return network


def _check_fit(blueprint: Blueprint, checkpoint: Checkpoint) -> None:
    if not checkpoint.has(HEAD):
        return
    if checkpoint.has("neck."):
        raise BFDetError(f"{checkpoint.source} is BARON's FPN model, which cannot be loaded: give one of its C4 models")
    if blueprint.lvis:  # The same shapes, but read in another text space.
        raise BFDetError(f"{checkpoint.source} is one of BARON's COCO models: set detector.variant=coco")
    if blueprint.captioned and checkpoint.has(f"{HEAD}bg_embedding."):
        raise BFDetError(f"{checkpoint.source} was trained without captions: leave data.captions unset")
    if not blueprint.captioned and checkpoint.has(f"{HEAD}cls_bias"):
        raise BFDetError(f"{checkpoint.source} was trained with captions: set data.captions")
