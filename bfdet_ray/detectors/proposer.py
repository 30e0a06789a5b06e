"""What the first stage of a two-stage detector offers, and how its output becomes proposals."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.ops import batched_nms, clip_boxes_to_image

from bfdet_ray.detectors.blueprint import Blueprint
from bfdet_ray.detectors.lessons import Size, Targets, whole_image
from bfdet_ray.detectors.suppression import has_area

FEWEST_PROPOSALS = 64


class Dense(NamedTuple):
    """For each level of a pyramid, what is predicted at its A places."""

    logits: list[Tensor]  # [N, A]
    codes: list[Tensor]  # [N, A, 4]
    places: list[Tensor]  # [A, ...] what `decode` needs beside the codes
    maps: Sequence[Tensor] = ()  # What they came from, if they carry no gradient.


class Proposer(nn.Module, ABC):
    """A first stage. `forward` turns the backbone's maps into `Dense`."""

    nms_iou: float
    # Boxes of each level before suppression, and of an image after it: in training, then at test time.
    before: tuple[int, int]
    after: tuple[int, int]

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint = blueprint

    @abstractmethod
    def decode(self, codes: Tensor, places: Tensor) -> Tensor: ...

    @abstractmethod
    def losses(self, output: Dense, targets: Sequence[Targets]) -> dict[str, Tensor]: ...

    @abstractmethod
    def positive_loss(self, output: Dense, targets: Sequence[Targets]) -> Tensor:
        """What the boxes of `targets` add to the objectness loss, with no background and no regression."""

    def objectness(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    @torch.no_grad()
    def select(
        self, output: Dense, sizes: Sequence[Size], most: int | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each image's proposals and their logits, best first. There is always one."""
        before, after = (
            self.blueprint.scaled(count[not self.training], FEWEST_PROPOSALS) for count in (self.before, self.after)
        )
        if most:  # Suppression takes the square of its input's length.
            before, after = min(before, max(20 * most, 1000)), most
        found, scored, levels = [], [], []
        for level, (logits, codes, places) in enumerate(zip(*output[:3], strict=True)):
            best, rows = logits.topk(min(before, logits.shape[1]))
            chosen = codes.gather(1, rows[..., None].expand(-1, -1, 4))
            found.append(self.decode(chosen.flatten(0, 1), places[rows.flatten()]).reshape(chosen.shape))
            scored.append(best)
            levels.append(torch.full_like(rows[0], self.nms_group(level)))
        groups, proposals, scores = torch.cat(levels), [], []
        for boxes, logits, (width, height) in zip(torch.cat(found, 1), torch.cat(scored, 1), sizes, strict=True):
            boxes = clip_boxes_to_image(boxes, (height, width))
            valid = has_area(boxes).nonzero()[:, 0]
            kept = valid[batched_nms(boxes[valid], logits[valid], groups[valid], self.nms_iou)[:after]]
            proposals.append(boxes[kept] if len(kept) else whole_image((width, height), boxes))
            scores.append(logits[kept] if len(kept) else logits[-1:])
        return proposals, scores

    def nms_group(self, level: int) -> int:
        """Boxes suppress only those of their own group."""
        return level
