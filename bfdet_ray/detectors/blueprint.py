"""All that is needed to build a strict-track detector again. It is stored beside the weights."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage

FILE = "detector.json"
SETTINGS = ("kind", "host", "variant", "backbone", "clip", "masks", "image_size", "channels", "rois")
PUBLISHED_ROIS = 512


@dataclass(frozen=True)
class Blueprint:
    """Its first fields are the `SETTINGS` of the same names in `detector`."""

    kind: str
    host: str
    variant: str
    backbone: str
    clip: str
    masks: bool
    image_size: int
    channels: int
    rois: int
    clip_config: dict[str, Any]  # CLIP's open_clip_config.json
    captioned: bool = False  # BARON has another classifier when it learns from captions.
    # These follow from the weights that it started with, and not from any setting.
    stride_in_1x1: bool = False  # As in Caffe's ResNet, which some released checkpoints use.
    frozen_proposer: bool = False
    pyramid_proposer: bool = False  # RegionCLIP's separate proposer on LVIS.
    rpn_convolutions: int = 1

    @property
    def lvis(self) -> bool:
        return self.variant == "lvis"

    def built_like(self, other: Blueprint) -> Blueprint:
        """With what follows from the `other`'s weights."""
        chosen = {name: getattr(self, name) for name in (*SETTINGS, "clip_config", "captioned")}
        return replace(other, **chosen)

    def scaled(self, published: int, least: int = 1) -> int:
        """A published number of boxes, in proportion to `rois`."""
        return max(least, math.ceil(published * self.rois / PUBLISHED_ROIS))


def read_blueprint(folder: str) -> Blueprint:
    if not storage.exists(f"{folder}/{FILE}"):
        raise BFDetError(f"{folder} has no {FILE}: give the model/ of a run with the same detector.kind")
    try:
        return Blueprint(**storage.read_json(f"{folder}/{FILE}"))
    except TypeError as error:
        raise BFDetError(f"{folder}/{FILE} is damaged: {error}") from None
