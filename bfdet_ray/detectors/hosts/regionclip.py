"""RegionCLIP's fine-tuning and inference. The backbone and the region head are CLIP's own."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from bfdet_ray.detectors.blueprint import Blueprint
from bfdet_ray.detectors.hosts.classifiers import SoftmaxHost
from bfdet_ray.detectors.hosts.host import EIGHTY_PROMPTS, Regions
from bfdet_ray.detectors.protocol import Vocabulary
from bfdet_ray.vlm.text import TextTower


class RegionClip(SoftmaxHost):
    prompts = EIGHTY_PROMPTS
    hidden_regressor = False
    scale = 100.0
    soft_nms_sigma = 0.5

    def __init__(self, blueprint: Blueprint, text: TextTower) -> None:
        super().__init__(blueprint, text)
        self.background_weight, self.focal_power = (0.8, 0.0) if blueprint.lvis else (0.2, 0.5)
        self.weighted_mean = blueprint.lvis

    def rescore(
        self, scores: Tensor, regions: Regions, boxes: Sequence[Tensor], logits: Tensor, vocabulary: Vocabulary
    ) -> Tensor:
        # The published rule takes the logit, not its sigmoid. A negative one gives NaN there, which drops the box too.
        return (scores * logits.clamp(min=0)[:, None]).sqrt() if self.blueprint.lvis else scores
