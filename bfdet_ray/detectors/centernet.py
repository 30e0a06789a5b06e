"""CenterNet2's first stage: anchor-free and class-agnostic, with a heatmap of object centres."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_area, generalized_box_iou_loss

from bfdet_ray.detectors.blueprint import Blueprint
from bfdet_ray.detectors.lessons import Targets
from bfdet_ray.detectors.proposer import Dense, Proposer

# Each level's stride, and the range of half-diagonals that it is for.
LEVELS = {
    "p3": (8, 0, 80),
    "p4": (16, 64, 160),
    "p5": (32, 128, 320),
    "p6": (64, 256, 640),
    "p7": (128, 512, math.inf),
}
PRIOR, INITIAL_DISTANCE = 0.01, 8.0
ALPHA, GAMMA, BETA, LIKELY_OBJECT = 0.25, 2, 4, 0.85


class Centres(NamedTuple):
    """What each of an image's A cells should predict."""

    positives: Tensor  # [P] cells that hold a box's centre, once for each such box
    heat: Tensor  # [A]
    regressed: Tensor  # [A] whether it is next to the centre of a box of its level, and inside it
    boxes: Tensor  # [A, 4] the nearest such box
    ignored: Tensor  # [A] whether it is in a crowd or in a pseudo-box of its level, or holds the centre of either


def cells(level: str, height: int, width: int, device: torch.device | None = None) -> Tensor:
    """[A, 5]: the x and y of each cell's middle, then its level's stride and range."""
    stride = LEVELS[level][0]
    rows, columns = torch.meshgrid(*(torch.arange(side, device=device) for side in (height, width)), indexing="ij")
    middles = (torch.stack([columns, rows], dim=-1).flatten(0, 1) + 0.5) * stride
    return torch.cat([middles, middles.new_tensor(LEVELS[level]).expand(len(middles), -1)], dim=1)


@torch.no_grad()
def centre_targets(places: Tensor, target: Targets) -> Centres:
    points, boxes = places[:, None, :2], target.boxes
    ignored = _contains(target.crowds, places).any(1)
    ignored |= (_contains(target.pseudo_boxes, places) & _for_level(target.pseudo_boxes, places)).any(1)
    # A small box may hold no cell's middle. And on no level is an annotated box's centre a negative.
    ignored |= (_cells_away(torch.cat([target.crowds, target.pseudo_boxes]), places) == 0).any(1)
    if not len(boxes):
        nothing = torch.zeros_like(ignored)
        return Centres(nothing.nonzero()[:, 0], nothing.float(), nothing, places.new_zeros(len(places), 4), ignored)
    centres, for_level = (boxes[:, :2] + boxes[:, 2:]) / 2, _for_level(boxes, places)
    cells_away = _cells_away(boxes, places)
    distances = (points - centres).square().sum(-1) * (cells_away > 0) / (2 * box_area(boxes) / 81).clamp(min=16)
    near = (cells_away <= 1) & for_level & _contains(boxes, places)
    nearest = distances.masked_fill(~near, math.inf).argmin(1)
    positives = ((cells_away == 0) & for_level).nonzero()[:, 0]
    return Centres(positives, (-distances.amin(1)).exp(), near.any(1), boxes[nearest], ignored)


def heatmap_loss(logits: Tensor, centres: Centres) -> Tensor:
    """The focal loss of one image's `logits` [A], summed. A confident negative may be an unlabelled object."""
    chances = logits.sigmoid()
    counted = (chances < LIKELY_OBJECT) & ~centres.ignored
    negative = F.softplus(logits) * chances**GAMMA * (1 - centres.heat) ** BETA * counted
    return _positive_loss(logits[centres.positives]) + (1 - ALPHA) * negative.sum() / 2


class CenterNet(Proposer):
    nms_iou = 0.9
    before, after = (4000, 1000), (2000, 256)

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        width = blueprint.channels
        layers = [(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(width // 8, width), nn.ReLU()) for _ in range(4)]
        self.bbox_tower = nn.Sequential(*(layer for triple in layers for layer in triple))
        self.agn_hm, self.bbox_pred = nn.Conv2d(width, 1, 3, padding=1), nn.Conv2d(width, 4, 3, padding=1)
        self.scales = nn.Parameter(torch.ones(len(LEVELS)))
        biases = {self.agn_hm: math.log(PRIOR / (1 - PRIOR)), self.bbox_pred: INITIAL_DISTANCE}
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.normal_(layer.weight, std=0.01)
                nn.init.constant_(layer.bias, biases.get(layer, 0))

    def forward(self, maps: dict[str, Tensor]) -> Dense:
        dense = Dense([], [], [])
        for level, scale in zip(LEVELS, self.scales, strict=True):
            tower = self.bbox_tower(maps[level])
            dense.logits.append(self.agn_hm(tower).flatten(1).float())
            dense.codes.append((self.bbox_pred(tower).flatten(2).transpose(1, 2).float() * scale).relu())
            dense.places.append(cells(level, tower.shape[2], tower.shape[3], tower.device))
        return dense

    def decode(self, codes: Tensor, places: Tensor) -> Tensor:
        sides = codes * places[:, 2:3]
        return torch.cat([places[:, :2] - sides[:, :2], places[:, :2] + sides[:, 2:]], dim=1)

    def objectness(self, logits: Tensor) -> Tensor:
        return logits.sigmoid().sqrt()

    def nms_group(self, level: int) -> int:
        return 0

    def losses(self, output: Dense, targets: Sequence[Targets]) -> dict[str, Tensor]:
        logits, codes, places = torch.cat(output.logits, 1), torch.cat(output.codes, 1), torch.cat(output.places)
        heat, boxes, positives = [], [], 0
        for image, target in enumerate(targets):
            centres = centre_targets(places, target)
            heat.append(heatmap_loss(logits[image], centres))
            predicted = self.decode(codes[image, centres.regressed], places[centres.regressed])
            boxes.append(generalized_box_iou_loss(predicted, centres.boxes[centres.regressed]))
            positives += len(centres.positives)
        overlap = torch.cat(boxes)
        return {
            "objectness": torch.stack(heat).sum() / max(positives, 1),
            "proposal_box": overlap.sum() / max(len(overlap), 1),
        }

    def positive_loss(self, output: Dense, targets: Sequence[Targets]) -> Tensor:
        logits, places = torch.cat(output.logits, 1), torch.cat(output.places)
        found = torch.cat([logits[image, centre_targets(places, each).positives] for image, each in enumerate(targets)])
        return _positive_loss(found) / max(len(found), 1)


def _positive_loss(logits: Tensor) -> Tensor:
    return ALPHA * (F.softplus(-logits) * (1 - logits.sigmoid()) ** GAMMA).sum() / 2


def _cells_away(boxes: Tensor, places: Tensor) -> Tensor:
    """[A, G] how many steps, which may be diagonal, lead from each cell to the one that holds a box's centre."""
    centres, strides = (boxes[:, :2] + boxes[:, 2:]) / 2, places[:, None, 2:3]
    return ((centres / strides).floor() - (places[:, None, :2] / strides).floor()).abs().amax(-1)


def _contains(boxes: Tensor, places: Tensor) -> Tensor:
    points = places[:, None, :2]
    return ((points > boxes[:, :2]) & (points < boxes[:, 2:])).all(-1)


def _for_level(boxes: Tensor, places: Tensor) -> Tensor:
    half_diagonals = (boxes[:, 2:] - boxes[:, :2]).norm(dim=1) / 2
    return (half_diagonals >= places[:, 3:4]) & (half_diagonals <= places[:, 4:5])
