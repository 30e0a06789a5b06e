"""Aligned RoIAlign with adaptive sampling, as one weighted lookup in channels-last maps.

It gives torchvision's values. That kernel needs float32 maps with their channels first, so each call would copy the
maps and its output twice, and on a CPU its backward pass takes ten times as long.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_area

# A box of this side belongs on the level of this stride (the FPN paper's Eq. 1).
CANONICAL_SIDE, CANONICAL_STRIDE = 224, 16


class Pyramid:
    """Maps [N, C, H, W] whose `strides` double from each to the next."""

    def __init__(self, maps: Sequence[Tensor], strides: Sequence[int]) -> None:
        self.dtype = maps[0].dtype
        rows = [each.permute(0, 2, 3, 1).flatten(0, 2) for each in maps]
        self.table = torch.cat(rows).float()
        self.strides, self.shapes = (
            torch.tensor(each, device=self.table.device) for each in (strides, [each.shape[2:] for each in maps])
        )
        self.starts = F.pad(self.shapes.prod(1).cumsum(0), (1, -1)) * len(maps[0])

    def pool(self, boxes: Sequence[Tensor], side: int, step: int = 1) -> Tensor:
        """[R, C, S, S] for each image's boxes: every `step`th row and column of a grid of `side` x `side` bins."""
        count, kept = sum(map(len, boxes)), len(range(0, side, step))
        if not count:
            return self.table[:0].to(self.dtype).reshape(0, self.table.shape[1], kept, kept)
        cells, offsets, weights = self._lookup(boxes, side, step)
        pooled = F.embedding_bag(cells, self.table, offsets, mode="sum", per_sample_weights=weights)
        return pooled.to(self.dtype).unflatten(0, (count, kept, kept)).permute(0, 3, 1, 2)

    @torch.no_grad()
    def _lookup(self, boxes: Sequence[Tensor], side: int, step: int) -> tuple[Tensor, Tensor, Tensor]:
        """The table rows that the bins read, where each bin's rows begin, and their weights."""
        images = torch.cat([each.new_full([len(each)], image, dtype=torch.long) for image, each in enumerate(boxes)])
        corners = torch.cat(list(boxes)).nan_to_num(0, 0, 0)  # A diverged model must reach the loop's own check.
        wanted = box_area(corners).sqrt() * CANONICAL_STRIDE / CANONICAL_SIDE
        levels = (wanted[:, None] >= self.strides[1:]).sum(1)
        (heights, widths), corners = self.shapes[levels].T, corners / self.strides[levels, None] - 0.5
        top, rows, down = _axis(corners[:, 1], corners[:, 3], heights, side, step)
        left, columns, across = _axis(corners[:, 0], corners[:, 2], widths, side, step)
        origins = (self.starts[levels] + images * heights * widths)[:, None] + top * widths[:, None]

        counts = (rows[:, :, None] * columns[:, None]).flatten()
        offsets, bins, kept = counts.cumsum(0) - counts, torch.repeat_interleave(counts), rows.shape[1]
        # Each entry's box and row of bins, its box and column of bins, and its cell within the bin.
        row, box = bins // kept, bins // kept**2
        column, place = box * kept + bins % kept, torch.arange(len(bins), device=bins.device) - offsets[bins]
        span = columns.flatten()[column]
        y, x = place // span, place % span
        cells = origins.flatten()[row] + y * widths[box] + left.flatten()[column] + x
        return cells, offsets, down.flatten(0, 1)[row, y] * across.flatten(0, 1)[column, x]


def _axis(starts: Tensor, ends: Tensor, lengths: Tensor, side: int, step: int) -> tuple[Tensor, Tensor, Tensor]:
    """Along one axis, each bin's first cell [R, S], how many it reads [R, S], and their weights [R, S, K]."""
    sizes, last = ((ends - starts) / side)[:, None, None], (lengths - 1)[:, None, None]
    samples = sizes.ceil()
    numbers = torch.arange(max(1, int(samples.max())), device=starts.device)
    bins = torch.arange(0, side, step, device=starts.device)[:, None]
    points = starts[:, None, None] + (bins + (numbers + 0.5) / samples.clamp(min=1)) * sizes
    counted = (numbers < samples) & (points >= -1) & (points <= last + 1)
    points = points.clamp(min=0).minimum(last)
    first = points[..., 0].floor()
    cells = first[..., None] + torch.arange(len(numbers) + 1, device=starts.device)
    tents = (1 - (points[..., None] - cells[:, :, None]).abs()).clamp(min=0)
    weights = (tents * counted[..., None]).sum(2) / samples.clamp(min=1)
    counts = ((weights > 0) * torch.arange(1, cells.shape[-1] + 1, device=starts.device)).amax(-1)
    return first.long(), counts, weights
