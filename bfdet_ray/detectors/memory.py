"""Vectors from earlier steps, as further negatives."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from bfdet_ray.runtime.devices import from_all_workers


class Memory(nn.Module):
    """A queue that every worker holds alike. It changes only between steps, in the order of the step's groups."""

    vectors: Tensor
    photos: Tensor

    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.length = length
        self.register_buffer("vectors", torch.zeros(0, width), persistent=False)
        self.register_buffer("photos", torch.zeros(0, dtype=torch.long), persistent=False)
        self._offered: list[tuple[int, Tensor, Tensor]] = []

    def offer(self, group: int, vectors: Tensor, photos: Tensor) -> None:
        self._offered.append((group, vectors.detach().cpu(), photos.cpu()))

    def discard(self) -> None:
        self._offered = []

    def commit(self) -> None:
        offered = sorted((each for part in from_all_workers(self._offered) for each in part), key=lambda each: each[0])
        self.discard()
        vectors = torch.cat([self.vectors.cpu(), *(vectors for _, vectors, _ in offered)])
        self.restore(vectors, torch.cat([self.photos.cpu(), *(photos for *_, photos in offered)]))

    def restore(self, vectors: Tensor, photos: Tensor) -> None:
        self.vectors, self.photos = (each[-self.length :].to(self.vectors.device) for each in (vectors, photos))
