"""Detic: an image's labels go to its largest proposal, and its caption to the whole image."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_area

from bfdet_ray.data.names import name_key, without
from bfdet_ray.detectors.hosts.classifiers import SigmoidHost
from bfdet_ray.detectors.hosts.host import Regions
from bfdet_ray.detectors.lessons import Course, Group, whole_image

WEAK_WEIGHT = 0.1


def max_size_loss(logits: Tensor, labels: Sequence[Sequence[int]]) -> Tensor:
    """For each label of an image, BCE over all its box's `logits` [N, C]; averaged over labels and images."""
    # Each label is the one positive of its own term, so the mean of those terms has this soft target.
    truth = torch.zeros_like(logits)
    for row, columns in enumerate(labels):
        truth[row, list(columns)] = 1 / max(len(columns), 1)
    losses = F.binary_cross_entropy_with_logits(logits, truth, reduction="none").sum(1)
    return (losses * truth.any(1)).mean()


def caption_loss(logits: Tensor, own: Tensor, negative_weight: float) -> Tensor:
    """BCE of whole images [N] against captions [M], of which the column `own` [N] is an image's own."""
    truth = F.one_hot(own, logits.shape[1]).float()
    weights = truth + negative_weight * (1 - truth)
    return F.binary_cross_entropy_with_logits(logits, truth, weights, reduction="sum") / len(logits)


class WeaklySupervised(SigmoidHost):
    """What Detic and VLDet share: a second vocabulary, and the caption loss."""

    weak_zoom = 0.5
    negative_weight = 1.0  # Of another image's caption.

    def use_names(self, names: Sequence[str]) -> None:
        self.weak_vectors = self.embed_names([name_key(name) for name in names])
        self.weak_columns = {name_key(name): column for column, name in enumerate(names)}

    def label_columns(self, group: Group) -> list[list[int]]:
        return [sorted({self.weak_columns[name_key(name)] for name in target.labels}) for target in group.targets]

    def caption_losses(self, wholes: Sequence[Tensor], group: Group, others: Sequence[str]) -> dict[str, Tensor]:
        """`wholes` are each stage's vectors of the whole images. `others` are negatives beside the group's captions."""
        rows = [row for row, target in enumerate(group.targets) if target.captions]
        if not rows:
            return {}
        own = [group.targets[row].captions[0] for row in rows]
        captions = list(dict.fromkeys([*own, *others]))
        vectors = self.text.embed(captions)
        columns = torch.tensor([captions.index(caption) for caption in own], device=vectors.device)
        losses = [caption_loss(self.logits(each[rows], vectors), columns, self.negative_weight) for each in wholes]
        return {"caption": WEAK_WEIGHT * torch.stack(losses).sum()}


class Detic(WeaklySupervised):
    def begin(self, course: Course) -> None:
        super().begin(course)
        self.negative_weight = 0.125 if self.blueprint.lvis else 1.0
        if not course.base:
            self.use_names(course.known + without(course.weak_names, course.known))

    def further_losses(self, regions: Regions, group: Group, known: Tensor) -> dict[str, Tensor]:
        if not group.weak:
            return {}
        proposals, _ = regions.proposals(128 if self.blueprint.lvis else 32)
        # Only these two boxes of an image get a loss, so the others never pass through the heads.
        pairs = [
            torch.cat([boxes[box_area(boxes).argmax(), None], whole_image(size, boxes)])
            for boxes, size in zip(proposals, regions.sizes, strict=True)
        ]
        stages, labels = [self.embed(projected) for projected in regions.cascade(pairs)], self.label_columns(group)
        losses = [max_size_loss(self.logits(vectors[::2], self.weak_vectors), labels) for vectors in stages]
        captions = self.caption_losses([vectors[1::2] for vectors in stages], group, group.step_captions)
        return {"max_size": WEAK_WEIGHT * torch.stack(losses).sum(), **captions}
