"""The two ways in which the hosts learn from boxes."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bfdet_ray.detectors.blueprint import Blueprint
from bfdet_ray.detectors.hosts.host import Host
from bfdet_ray.detectors.lessons import Course
from bfdet_ray.vlm.text import TextTower

FEDERATED_CLASSES = 50


def federated_columns(classes: Tensor, image_counts: Tensor, wanted: int = FEDERATED_CLASSES) -> Tensor:
    """The classes [K] that a loss covers: those present, topped up in proportion to the root of their image count.

    LVIS does not annotate every class in every image, so most absent ones are not negatives.
    """
    columns = torch.bincount(classes, minlength=len(image_counts) + 1)[:-1] > 0
    weights = image_counts.sqrt() * ~columns
    if (missing := min(wanted - int(columns.sum()), int((weights > 0).sum()))) > 0:
        columns[torch.multinomial(weights, missing)] = True
    return columns


class SigmoidHost(Host):
    """Detic's box-supervised detector, which is the paper's Base."""

    def begin(self, course: Course) -> None:
        self.image_counts = torch.tensor(course.image_counts or [1] * len(course.known), dtype=torch.float32)

    def class_loss(self, vectors: Tensor, classes: Tensor, known: Tensor) -> Tensor:
        truth = F.one_hot(classes, len(known) + 1)[:, :-1].float()
        losses = F.binary_cross_entropy_with_logits(self.logits(vectors, known), truth, reduction="none")
        if self.blueprint.lvis:
            losses = losses * federated_columns(classes, self.image_counts.to(classes.device))
        return losses.sum() / max(len(classes), 1)

    def probabilities(self, vectors: Tensor, names: Tensor) -> Tensor:
        return self.logits(vectors, names).sigmoid()


class SoftmaxHost(Host):
    """A softmax over the names and a background, whose vector is zero unless it is learned."""

    learns_background = False
    background_weight = 1.0
    # Whether the loss is divided by the sum of the regions' weights, and not by their number.
    weighted_mean = False
    focal_power = 0.0

    def __init__(self, blueprint: Blueprint, text: TextTower) -> None:
        super().__init__(blueprint, text)
        if self.learns_background:
            width = text.width if self.raw_text else text.output_width
            self.background = nn.Parameter(torch.randn(width) / width**0.5)

    def bias(self, vectors: Tensor) -> Tensor:
        if not self.learns_background:
            return super().bias(vectors)
        return -self.scale * vectors @ F.normalize(self.background, dim=0)

    def class_loss(self, vectors: Tensor, classes: Tensor, known: Tensor) -> Tensor:
        losses = F.cross_entropy(F.pad(self.logits(vectors, known), (0, 1)), classes, reduction="none")
        # Clamped, because the root's slope is infinite where the loss is zero.
        losses = losses * (-torch.expm1(-losses)).clamp(min=1e-12) ** self.focal_power
        weights = torch.where(classes == len(known), self.background_weight, 1)
        return (losses * weights / (weights.sum() if self.weighted_mean else len(classes))).sum()

    def probabilities(self, vectors: Tensor, names: Tensor, temperature: float = 1.0) -> Tensor:
        return F.pad(self.logits(vectors, names) / temperature, (0, 1)).softmax(1)[:, :-1]
