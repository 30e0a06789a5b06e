"""Reading boxes from square maps by matrix products, which are fast both ways on any device, and export to ONNX."""

from __future__ import annotations

import torch
from torch import Tensor


def bin_weights(boxes: Tensor, cells: int, bins: int) -> tuple[Tensor, Tensor]:
    """How much each of a box's rows and columns of bins takes from each of a map's: [B, R, bins, cells] twice.

    `boxes` [B, R, 4] run from 0 to 1 across the map. A bin is the mean of what it covers, and covers at least one
    cell's width, which makes a small one a linear interpolation. What lies outside the map counts as zero.
    """
    steps = (torch.arange(bins, device=boxes.device) + 0.5) / bins
    edges = torch.arange(cells, device=boxes.device)

    def along(start: Tensor, end: Tensor) -> Tensor:
        lengths = (end - start)[..., None] * cells
        middles, half = (start[..., None] * cells + steps * lengths)[..., None], (lengths / bins).clamp(min=1) / 2
        half = half[..., None]
        return (torch.minimum(middles + half, edges + 1) - torch.maximum(middles - half, edges)).clamp(min=0) / half / 2

    return along(boxes[..., 1], boxes[..., 3]), along(boxes[..., 0], boxes[..., 2])


def pool_grid(maps: Tensor, boxes: Tensor, bins: int) -> Tensor:
    """[B, R, bins, bins, C] from maps [B, S, S, C]."""
    count, side, _, width = maps.shape
    down, across = (each.to(maps.dtype) for each in bin_weights(boxes, side, bins))
    rows = (down.flatten(1, 2) @ maps.flatten(2)).reshape(count, -1, bins, side, width)
    return across[:, :, None] @ rows


def box_means(maps: Tensor, boxes: Tensor) -> Tensor:
    """[B, R, C] from maps [B, S, S, C]."""
    return box_cells(boxes, maps.shape[1]).to(maps.dtype) @ maps.flatten(1, 2)


def box_cells(boxes: Tensor, cells: int) -> Tensor:
    """The weights [B, R, cells * cells] that give each box's mean."""
    down, across = bin_weights(boxes, cells, 1)
    return (down.transpose(2, 3) * across).flatten(2)
