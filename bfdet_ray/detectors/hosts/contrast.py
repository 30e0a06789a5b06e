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


class Contrast(nn.Module):
    def __init__(self, scale: float, width: int) -> None:
        super().__init__()
        self.scale, self.students, self.teachers = scale, Memory(MEMORY, width), Memory(MEMORY, width)

    def forward(
        self, students: Tensor, teachers: Tensor, positive: Tensor, photos: Tensor, teacher_photos: Tensor, group: int
    ) -> Tensor:
        """`positive` [S, T] pairs `students` [S, D] of `photos` [S] with `teachers` [T, D] of `teacher_photos` [T]."""
        students, teachers = F.normalize(students, dim=-1), F.normalize(teachers, dim=-1)
        self.students.offer(group, students, photos)
        self.teachers.offer(group, teachers, teacher_photos)
        there = self._one_way(students, teachers, positive, photos, self.teachers)
        return (there + self._one_way(teachers, students, positive.T, teacher_photos, self.students)) / 2

    def _one_way(self, queries: Tensor, keys: Tensor, positive: Tensor, photos: Tensor, memory: Memory) -> Tensor:
        elsewhere = photos[:, None] != memory.photos
        logits = self.scale * queries @ torch.cat([keys, memory.vectors]).T
        return info_nce(logits, F.pad(positive, (0, len(memory.photos))), torch.cat([~positive, elsewhere], dim=1))
