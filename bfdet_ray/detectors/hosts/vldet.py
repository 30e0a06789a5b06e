"""VLDet: a caption's nouns are matched one to one with the image's proposals."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F

from bfdet_ray.detectors.hosts.detic import WeaklySupervised
from bfdet_ray.detectors.hosts.host import EIGHTY_PROMPTS, Regions
from bfdet_ray.detectors.lessons import Course, Group, whole_image


def matching_loss(logits: Sequence[Tensor], nouns: Sequence[Sequence[int]]) -> Tensor:
    """`logits` [proposals, C] and the columns of its `nouns`, for each image.

    A matched region's noun is its positive. The other images' nouns are its negatives, unless its own image has them.
    """
    everyones, total = {noun for own in nouns for noun in own}, logits[0][:0].sum()
    for scores, own in zip(logits, nouns, strict=True):
        similarity = scores[:, list(own)]
        # A diverged model must reach the loop's own check, which names the step and the images.
        rows, columns = linear_sum_assignment(similarity.detach().nan_to_num(0, 0, 0).cpu().numpy(), maximize=True)
        negatives = scores[rows][:, sorted(everyones - set(own))]
        total = total + F.softplus(-similarity[rows, columns]).sum() + F.softplus(negatives).sum()
    return total / len(logits)


class Vldet(WeaklySupervised):
    prompts = EIGHTY_PROMPTS  # It takes its class vectors from RegionCLIP.

    def begin(self, course: Course) -> None:
        super().begin(course)
        self.use_names(course.weak_names)

    def further_losses(self, regions: Regions, group: Group, known: Tensor) -> dict[str, Tensor]:
        if not group.weak:
            return {}
        most, weight = (5, 0.05) if self.blueprint.backbone.startswith("swin") else (32, 0.01)
        proposals, _ = regions.proposals(min(most, self.blueprint.rois // 2))
        boxes = [
            torch.cat([each, whole_image(size, each)]) for each, size in zip(proposals, regions.sizes, strict=True)
        ]
        nouns, matched, wholes = self.label_columns(group), [], []
        for projected in regions.cascade(boxes):
            images = self.embed(projected).split([len(each) for each in boxes])
            matched.append(matching_loss([self.logits(each[:-1], self.weak_vectors) for each in images], nouns))
            wholes.append(torch.stack([each[-1] for each in images]))
        return {"matching": weight * torch.stack(matched).sum(), **self.caption_losses(wholes, group, ())}
