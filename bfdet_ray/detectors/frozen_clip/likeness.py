"""How alike two places of a photo look to CLIP. That outlines an object of any class in the same way."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from bfdet_ray.method.regions import expand
from bfdet_ray.vlm.dense import Maps
from bfdet_ray.vlm.grids import bin_weights, box_means

# Cosines of centred features are small beside the layers' other inputs.
GAIN = 4.0
CORE = 0.7


@torch.no_grad()
def looks_of(maps: Maps) -> Maps:
    """Unit vectors about each image's mean."""
    return Maps(*(_unit(each - each.mean((1, 2), keepdim=True)) for each in maps))


@torch.no_grad()
def along_axes(look: Tensor, reach: int) -> Tensor:
    """[B, S, S, 4 reach + 2]: each cell's cosines with the cells of its row and its column. -1 is outside the image."""
    side = look.shape[1]
    offsets = torch.arange(side, device=look.device)[:, None] + torch.arange(2 * reach + 1, device=look.device)

    def in_rows(rows: Tensor) -> Tensor:
        cosines = F.pad(GAIN * (rows @ rows.transpose(2, 3)), (reach, reach), value=-1)
        return cosines.gather(3, offsets.expand(rows.shape[0], side, -1, -1))

    return torch.cat([in_rows(look), in_rows(look.transpose(1, 2).contiguous()).transpose(1, 2)], dim=-1)


@torch.no_grad()
def around_boxes(look: Tensor, boxes: Tensor, windows: Tensor, bins: int) -> list[Tensor]:
    """Two grids [B, R, bins, bins] over the windows: cosines with the box's core, and with that less the window."""
    core, whole = box_means(look, torch.cat([expand(boxes, CORE), windows], dim=1)).chunk(2, dim=1)
    # In this order, since a CPU copies a transposed factor, and the map is the larger.
    cosines = (
        (look.flatten(1, 2) @ _unit(torch.cat([core, core - whole], dim=1)).transpose(1, 2))
        .transpose(1, 2)
        .contiguous()
    )
    down, across = (each.to(look.dtype) for each in bin_weights(windows, look.shape[1], bins))
    return [GAIN * down @ each @ across.transpose(2, 3) for each in cosines.unflatten(2, look.shape[1:3]).chunk(2, 1)]


def _unit(vectors: Tensor) -> Tensor:
    """In the same precision, where `normalize` under autocast would widen it."""
    return vectors / (torch.linalg.vector_norm(vectors, dim=-1, keepdim=True) + 1e-3).to(vectors.dtype)
