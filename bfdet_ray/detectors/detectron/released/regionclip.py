"""RegionCLIP's fine-tuned detectors, and the Mask R-CNNs whose first stages it released as proposers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from detectron2.layers import FrozenBatchNorm2d
from torch import Tensor
from torch.nn.utils.fusion import fuse_conv_bn_weights

from bfdet_ray.detectors.blueprint import Blueprint
from bfdet_ray.detectors.detectron.network import Network
from bfdet_ray.detectors.detectron.released.checkpoint import Checkpoint
from bfdet_ray.detectors.detectron.released.slots import NORMS_OUTSIDE, Renames, Slots, fill, fold_caffe_input, slots_of
from bfdet_ray.detectors.tensors import prefixed
from bfdet_ray.errors import BFDetError

NAMES: Renames = [
    (r"^backbone\.body\.", "backbone."),
    (r"^stages\.0\.head\.res5\.", "backbone.layer4."),
    (r"^stages\.0\.head\.", "backbone."),
    (r"^stages\.0\.regressor\.", "roi_heads.box_predictor.bbox_pred."),
    (r"^mask_head\.", "roi_heads.mask_head."),
    *NORMS_OUTSIDE,
]
PROPOSER: Renames = [(r"^proposer_backbone\.", "backbone."), (r"^proposer\.", "proposal_generator.")]
# The background's vector is zero and frozen.
UNUSED = (r"^roi_heads\.box_predictor\.(cls|test_cls|cls_bg)_score\.weight$", r"^lang_encoder\.")
# What a fine-tuned detector puts before the names of its proposer.
OFFLINE = "offline_"


def load(blueprint: Blueprint, checkpoint: Checkpoint) -> Network:
    if checkpoint.has("backbone.attnpool.") and not checkpoint.has("roi_heads.box_predictor.bbox_pred."):
        raise BFDetError(
            f"{checkpoint.source} has no roi_heads.box_predictor.bbox_pred, so it is only pretrained and not yet a "
            "detector: give a regionclip_finetuned file, or leave detector.weights unset to start from CLIP"
        )
    network = _network(blueprint, checkpoint, OFFLINE)
    _fill(network, slots_of(network, NAMES, ("backbone.", "stages.", "mask_head.")), checkpoint, OFFLINE, UNUSED)
    return network


def load_proposer(blueprint: Blueprint, checkpoint: Checkpoint) -> Network:
    network = _network(blueprint, checkpoint, "")
    _fill(network, {}, checkpoint, "", [r"^roi_heads\."])
    return network


def _network(blueprint: Blueprint, checkpoint: Checkpoint, prefix: str) -> Network:
    """COCO's proposer is on C4 and LVIS's is on a pyramid. The one trained with scale jitter has a deeper head."""
    built = replace(
        blueprint,
        frozen_proposer=True,
        stride_in_1x1=True,
        pyramid_proposer=checkpoint.has(f"{prefix}backbone.bottom_up."),
        rpn_convolutions=2 if checkpoint.has(f"{prefix}proposal_generator.rpn_head.conv.conv0.") else 1,
    )
    return Network(built)


def _fill(network: Network, others: Slots, checkpoint: Checkpoint, prefix: str, unused: Sequence[str]) -> None:
    """The proposer, whose names start with `prefix`, and the `others`."""
    slots = others | prefixed(slots_of(network, PROPOSER, "proposer"), prefix)
    # That one's pyramid has batch norms too. It is frozen, so they fold into our weights and biases.
    norms: list[tuple[Tensor, Tensor, FrozenBatchNorm2d]] = []
    if checkpoint.has(f"{prefix}backbone.fpn_lateral2.norm."):
        for name in [name for name in slots if ".fpn_" in name and name.endswith(".bias")]:
            conv, bias = name.removesuffix("bias"), slots.pop(name)
            norm = FrozenBatchNorm2d(len(bias))
            slots |= prefixed(norm.state_dict(), f"{conv}norm.")
            norms.append((slots[f"{conv}weight"], bias, norm))
    fill(slots, checkpoint, unused)
    for weight, bias, norm in norms:
        fused = fuse_conv_bn_weights(
            weight, None, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        weight.copy_(fused[0].detach())
        bias.copy_(fused[1].detach())
    fold_caffe_input(next(tensor for name, tensor in slots.items() if name.endswith(".stem.conv1.weight")))
