"""What a host decides for a two-stage detector, and what it may ask of one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from open_clip.zero_shot_metadata import OPENAI_IMAGENET_TEMPLATES, SIMPLE_IMAGENET_TEMPLATES
from torch import Tensor, nn
from torch.nn import functional as F

from bfdet_ray.detectors.blueprint import Blueprint
from bfdet_ray.detectors.lessons import Course, Group, Size
from bfdet_ray.detectors.protocol import Vocabulary
from bfdet_ray.vlm.text import TextTower

EIGHTY_PROMPTS = tuple(template("{}") for template in OPENAI_IMAGENET_TEMPLATES)
SEVEN_PROMPTS = tuple(template("{}") for template in SIMPLE_IMAGENET_TEMPLATES)


class Regions(Protocol):
    """A batch of images after the backbone. Boxes are a tensor for each image, in the pixels of `pixels`."""

    pixels: list[Tensor]
    sizes: list[Size]

    def proposals(self, most: int) -> tuple[list[Tensor], list[Tensor]]:
        """The best boxes and their objectness, best first."""

    def pool(self, boxes: Sequence[Tensor]) -> Tensor:
        """What a region head sees [N, C, S, S]."""

    def cascade(self, boxes: Sequence[Tensor]) -> Iterator[Tensor]:
        """Each stage's projection [N, P] of the boxes, as the stage before it has refined them."""

    def fast(self) -> torch.autocast:
        """The precision that the networks run in."""


class Host(nn.Module, ABC):
    prompts: Sequence[str] = ("a {}",)
    # Whether names are read before the text tower's final norm and projection.
    raw_text = False
    scale = 50.0
    hidden_regressor = True
    weak_zoom = 1.0
    score_floor = 1e-4
    soft_nms_sigma: float | None = None

    def __init__(self, blueprint: Blueprint, text: TextTower) -> None:
        super().__init__()
        self.blueprint, self.text = blueprint, text

    def embed_names(self, names: Sequence[str]) -> Tensor:
        vectors = self.text.embed([prompt.format(name) for name in names for prompt in self.prompts], self.raw_text)
        return F.normalize(vectors.unflatten(0, (len(names), len(self.prompts))).sum(1), dim=-1)

    def projection(self, width: int) -> nn.Module:
        """What follows a region head of this width. CLIP's own head is in text space already."""
        return nn.Identity() if self.blueprint.kind == "clip_c4" else nn.Linear(width, self.text.output_width)

    def regressor(self, width: int) -> nn.Module:
        """A class-agnostic box regressor."""
        layer = nn.Linear(width, 4)
        nn.init.normal_(layer.weight, std=0.001)
        nn.init.zeros_(layer.bias)
        return nn.Sequential(nn.Linear(width, width), nn.ReLU(inplace=True), layer) if self.hidden_regressor else layer

    def attach(self, head: nn.Module, projection: nn.Module) -> None:
        """See the detector's first region head, once it is built."""

    def embed(self, projected: Tensor) -> Tensor:
        """Unit vectors [N, D] in the space of `embed_names`."""
        return F.normalize(projected.float(), dim=-1)

    def bias(self, vectors: Tensor) -> Tensor:
        """What is added [N] to every name's logit, so that the background's is 0."""
        return vectors.new_zeros(len(vectors))

    def logits(self, vectors: Tensor, names: Tensor) -> Tensor:
        return self.scale * vectors @ names.T + self.bias(vectors)[:, None]

    def begin(self, course: Course) -> None:
        """Get ready to train."""

    @abstractmethod
    def class_loss(self, vectors: Tensor, classes: Tensor, known: Tensor) -> Tensor:
        """The mean over sampled regions. `known` [K, D] are the known names, and class K is the background."""

    def further_losses(self, regions: Regions, group: Group, known: Tensor) -> dict[str, Tensor]:
        """What the host learns from besides boxes, averaged over the group."""
        return {}

    @abstractmethod
    def probabilities(self, vectors: Tensor, names: Tensor) -> Tensor:
        """[N, C], at test time."""

    def rescore(
        self, scores: Tensor, regions: Regions, boxes: Sequence[Tensor], logits: Tensor, vocabulary: Vocabulary
    ) -> Tensor:
        """The final scores [N, C] of the proposals `boxes`, whose objectness has these `logits` [N]."""
        return scores
