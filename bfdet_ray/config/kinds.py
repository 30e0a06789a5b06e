"""The kinds of detector: where each one's code is, which settings it reads, and its defaults."""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from bfdet_ray.config.labelling import CLIP_RESNET, CLIP_VIT
from bfdet_ray.errors import BFDetError


@dataclass(frozen=True)
class Kind:
    # A module or `module:Class` with `open_detector(folder, precision)` and, unless pretrained, `new_detector(origin)`.
    code: str
    track: Literal["pretrained", "strict", "unverified"]
    keys: set[str]  # The `detector` settings that it reads, besides the `COMMON_KEYS`.
    defaults: dict[str, Any]  # For those.
    sections: dict[str, dict[str, Any]] = field(default_factory=dict)  # Defaults for the other sections.
    hosts: tuple[str, ...] = ("base",)
    caches_features: bool = False


COMMON_KEYS = {"kind", "host", "weights", "proposals", "batch_size", "detections"}
_SHAPE_KEYS = {"clip", "image_size", "channels", "rois"}
_BACKBONE_KEYS = {"backbone", "backbone_weights"}

# A detector that has seen only the known classes cannot name the others.
_STRICT_LABEL = {"matcher": "clip", "omega": 0.3}
_FROZEN_CLIP = {"augment": "flip", "group_size": 2, "batch_size": 4, "weight_decay": 0.05}
_TRAINED_WHOLE: dict[str, dict[str, Any]] = {
    "label": _STRICT_LABEL,
    "base": {"augment": "flip", "group_size": 2, "epochs": 12},
    "train": {"augment": "flip", "group_size": 2, "scope": "all"},
}
DETECTRON = Kind(
    "bfdet_ray.detectors.detectron.assembly",
    "strict",
    _SHAPE_KEYS | _BACKBONE_KEYS | {"variant", "masks", "trust_pickle"},
    {"clip": CLIP_VIT},
    _TRAINED_WHOLE,
)

KINDS = {
    "owl": Kind(
        "bfdet_ray.detectors.owl", "pretrained", set(), {"weights": "google/owlvit-base-patch32"}, caches_features=True
    ),
    "frozen_clip": Kind(
        "bfdet_ray.detectors.frozen_clip.detector",
        "strict",
        _SHAPE_KEYS | {"merge"},
        {"clip": CLIP_RESNET, "image_size": 576, "channels": 128, "rois": 40, "proposals": 48},
        {
            "label": _STRICT_LABEL,
            "base": _FROZEN_CLIP | {"epochs": 10, "rate": 2e-3},
            "train": _FROZEN_CLIP | {"epochs": 2, "rate": 1e-3},
        },
        caches_features=True,
    ),
    "faster_rcnn_c4": replace(DETECTRON, hosts=("base", "detic", "vldet", "baron")),
    "centernet2": replace(
        DETECTRON, hosts=("base", "detic", "vldet"), defaults={"clip": CLIP_VIT, "variant": "lvis", "masks": True}
    ),
    "mask_rcnn_fpn": replace(DETECTRON, hosts=("base", "vild", "baron"), defaults={"clip": CLIP_VIT, "masks": True}),
    "clip_c4": replace(
        DETECTRON, hosts=("base", "regionclip"), keys=DETECTRON.keys | {"proposer"}, defaults={"clip": CLIP_RESNET}
    ),
}


def is_plugin(name: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", name))


def find_kind(name: str) -> Kind:
    if name in KINDS:
        return KINDS[name]
    if is_plugin(name):  # It is given the known classes' boxes alone, but its code may load anything.
        return Kind(name, "unverified", _SHAPE_KEYS | _BACKBONE_KEYS, {"clip": CLIP_VIT}, _TRAINED_WHOLE)
    near = "".join(f" (did you mean '{each}'?)" for each in difflib.get_close_matches(name, KINDS, 1))
    raise BFDetError(f"unknown detector.kind {name!r}{near}: give {', '.join(KINDS)}, or your own module:Class")
