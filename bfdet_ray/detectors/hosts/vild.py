"""ViLD's ensemble: one head learns the known classes, and a second learns CLIP's vectors of cropped proposals."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bfdet_ray.detectors.hosts.classifiers import SoftmaxHost
from bfdet_ray.detectors.hosts.host import SEVEN_PROMPTS, Regions
from bfdet_ray.detectors.lessons import Course, Group
from bfdet_ray.detectors.protocol import Vocabulary

DISTILLATION_WEIGHT = 0.5


def distillation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """L1 between unit vectors [N, D], summed over the dimensions and averaged over the boxes."""
    return (F.normalize(student, dim=-1) - F.normalize(teacher, dim=-1)).abs().sum() / max(len(student), 1)


def ensemble(text: Tensor, distilled: Tensor, known: Tensor) -> Tensor:
    """The geometric mean of two heads' probabilities [N, C]. Each has two thirds of the say on its own classes."""
    share = torch.where(known, 2 / 3, 1 / 3)
    return text**share * distilled ** (1 - share)


class Vild(SoftmaxHost):
    prompts = SEVEN_PROMPTS
    scale = 100.0
    learns_background, hidden_regressor = True, False
    distilled: Tensor

    def attach(self, head: nn.Module, projection: nn.Module) -> None:
        self.first = [nn.Sequential(head, projection)]  # In a list, because the detector owns these weights.
        self.student = copy.deepcopy(self.first[0])
        self.register_buffer("distilled", torch.tensor(False))

    def begin(self, course: Course) -> None:
        if not course.base and not self.distilled:
            self.student.load_state_dict(self.first[0].state_dict())
            self.distilled.fill_(True)

    def further_losses(self, regions: Regions, group: Group, known: Tensor) -> dict[str, Tensor]:
        teachers = [target.teacher_vectors for target in group.targets if target.teacher_vectors is not None]
        if not sum(map(len, teachers)):
            return {}
        students = self._student(regions, [target.teacher_boxes for target in group.targets])
        return {"distillation": DISTILLATION_WEIGHT * distillation_loss(students, torch.cat(teachers))}

    def rescore(
        self, scores: Tensor, regions: Regions, boxes: Sequence[Tensor], logits: Tensor, vocabulary: Vocabulary
    ) -> Tensor:
        if not self.distilled:  # A base detector has seen only boxes.
            return scores
        distilled = (self.scale * self._student(regions, boxes) @ vocabulary.vectors.T).softmax(1)
        return ensemble(scores, distilled, vocabulary.known)

    def _student(self, regions: Regions, boxes: Sequence[Tensor]) -> Tensor:
        pooled = regions.pool(boxes)
        with regions.fast():
            projected = self.student(pooled)
        return self.embed(projected)
