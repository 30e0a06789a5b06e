"""Symmetric InfoNCE, with several positives and with negatives from earlier steps."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bfdet_ray.detectors.memory import Memory

MEMORY = 1024
# Stands for minus infinity, whose gradient would be NaN in a row without negatives.
NEVER = -1e4


def info_nce(logits: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """The mean over `positive` pairs [N, M] of the cross-entropy against their row's `negative` ones."""
    rivals = logits.masked_fill(~negative, NEVER).logsumexp(1, keepdim=True)
    return F.softplus(rivals - logits)[positive].mean()


def shared_cross_entropy(logits: Tensor, positive: Tensor) -> Tensor:
    """The mean over rows of the cross-entropy with a target that the row's `positive` pairs [N, M] share, if any."""
    return -((logits.log_softmax(1) * positive).sum(1) / positive.sum(1).clamp(min=1)).mean()


class Contrast(nn.Module):
    def __init__(self, scale: float, width: int) -> None:
        super().__init__()
        self.scale, self.students, self.teachers = scale, Memory(MEMORY, width), Memory(MEMORY, width)

    def forward(
        self, students: Tensor, teachers: Tensor, positive: Tensor, photos: Tensor, teacher_photos: Tensor, group: int
    ) -> Tensor:
        """`positive` [S, T] pairs `students` [S, D] of `photos` [S] with `teachers` [T, D] of `teacher_photos` [T]."""
        students = _offer(self.students, group, students, photos)
        teachers = _offer(self.teachers, group, teachers, teacher_photos)
        there = self._one_way(students, teachers, positive, photos, self.teachers)
        return (there + self._one_way(teachers, students, positive.T, teacher_photos, self.students)) / 2

    def by_photo(
        self, students: Tensor, teachers: Tensor, photos: Tensor, teacher_photos: Tensor, group: int
    ) -> Tensor:
        """As `forward`, where all pairs of one photo are positive and remembered vectors are queries too.

        They are then most of the mean and pass on little gradient, which BARON's caption weight allows for.
        """
        students = torch.cat([_offer(self.students, group, students, photos), self.students.vectors])
        teachers = torch.cat([_offer(self.teachers, group, teachers, teacher_photos), self.teachers.vectors])
        same = torch.cat([photos, self.students.photos])[:, None] == torch.cat([teacher_photos, self.teachers.photos])
        logits = self.scale * students @ teachers.T
        return (shared_cross_entropy(logits, same) + shared_cross_entropy(logits.T, same.T)) / 2

    def _one_way(self, queries: Tensor, keys: Tensor, positive: Tensor, photos: Tensor, memory: Memory) -> Tensor:
        elsewhere = photos[:, None] != memory.photos
        logits = self.scale * queries @ torch.cat([keys, memory.vectors]).T
        return info_nce(logits, F.pad(positive, (0, len(memory.photos))), torch.cat([~positive, elsewhere], dim=1))


def _offer(memory: Memory, group: int, vectors: Tensor, photos: Tensor) -> Tensor:
    """`vectors` at unit length, as `memory` will hold them after this step."""
    vectors = F.normalize(vectors, dim=-1)
    memory.offer(group, vectors, photos)
    return vectors
