"""Detic's checkpoints, and VLDet's, which differ only in their text space and in what they store beside the network."""

from __future__ import annotations

from dataclasses import replace

from bfdet_ray.detectors.blueprint import Blueprint
from bfdet_ray.detectors.detectron.network import Network
from bfdet_ray.detectors.detectron.released.checkpoint import Checkpoint
from bfdet_ray.detectors.detectron.released.slots import TORCHVISION_RESNET, Renames, fill, fold_caffe_input, slots_of

CENTERNET_HEAD = "proposal_generator.centernet_head."
HEADS: Renames = [
    (r"^stages\.(\d)\.projection\.", r"roi_heads.box_predictor.\1.cls_score.linear."),
    (r"^stages\.(\d)\.regressor\.", r"roi_heads.box_predictor.\1.bbox_pred."),
    (r"^mask_head\.", "roi_heads.mask_head."),
]
C4: Renames = [
    *HEADS,
    (r"box_predictor\.0\.", "box_predictor."),
    (r"^stages\.0\.head\.", "roi_heads."),
    (r"^proposer\.", "proposal_generator."),
]
CASCADE: Renames = [*HEADS, (r"^stages\.(\d)\.head\.", r"roi_heads.box_head.\1."), (r"^proposer\.", CENTERNET_HEAD)]
TIMM_RESNET: Renames = [*TORCHVISION_RESNET, (r"\.bottom_up\.", ".bottom_up.base.")]
SWIN: Renames = [
    (r"\.bottom_up\.body\.", ".bottom_up."),
    # Patches are merged at the end of a stage there, and at the start of the next one in timm.
    *((rf"\.layers\.{stage + 1}\.downsample\.", f".layers.{stage}.downsample.") for stage in range(3)),
    *((rf"\.norms\.{stage}\.", f".norm{stage + 1}.") for stage in range(3)),
]
UNUSED = (
    r"\.cls_score\.(zs|detection)_weight$",  # Class and noun vectors.
    r"\bfreq_weight$",
    r"^(text_encoder|rn50_model)\.",  # Detic's and VLDet's frozen CLIP, for captions.
    r"^backbone\.bottom_up\.base\.fc\.",  # The ImageNet classifier.
    r"\.attn\.relative_position_index$",
)


def load(blueprint: Blueprint, checkpoint: Checkpoint) -> Network:
    if blueprint.kind == "faster_rcnn_c4":
        network = Network(replace(blueprint, stride_in_1x1=True))
        slots = slots_of(network, C4)
        fill(slots, checkpoint, UNUSED)
        fold_caffe_input(slots["backbone.stem.conv1.weight"])
        return network
    is_swin = blueprint.backbone.startswith("swin")
    network = Network(blueprint)
    slots = slots_of(network, [*CASCADE, *(SWIN if is_swin else TIMM_RESNET)])
    for level, scale in enumerate(slots.pop(f"{CENTERNET_HEAD}scales").split(1)):
        slots[f"{CENTERNET_HEAD}scales.{level}.scale"] = scale
    fill(slots, checkpoint, UNUSED)
    return network
