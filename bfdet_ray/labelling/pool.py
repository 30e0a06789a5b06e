"""The names that compete for a box, with their vectors, and how a box scores against them."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torchvision.ops import box_iou

from bfdet_ray.config import LabelConfig
from bfdet_ray.data.names import name_key
from bfdet_ray.detectors.suppression import NMS_IOU
from bfdet_ray.labelling.packing import pack, unpack, unpack_proposals
from bfdet_ray.labelling.tables import POOL
from bfdet_ray.method.matching import CLIP_SCALE, name_probabilities, similarities
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.storage import Row

# A crop's share of the cosine, where there is one.
CROP_SHARE = 0.5


@dataclass(frozen=True)
class Pool:
    """A name's role is `given` (by the user), `known`, `background` or `discovered`.

    For CLIP's matching, its vector in the dense model's text space is followed by that in the cropping model's.
    """

    names: list[str]
    roles: list[str]
    vectors: Tensor
    merged: dict[str, str] = field(default_factory=dict)

    @cached_property
    def _columns(self) -> dict[str, int]:
        return {name_key(name): column for column, name in enumerate(self.names)}

    @cached_property
    def _masks(self) -> dict[str, Tensor]:
        return {role: torch.tensor([each == role for each in self.roles]) for role in set(self.roles)}

    def column(self, name: str) -> int | None:
        """The position of a name, or of the one that it was merged into."""
        return self._columns.get(name_key(self.merged.get(name, name)))

    def has_role(self, *roles: str) -> Tensor:
        masks = (self._masks[role] for role in roles if role in self._masks)
        return sum(masks, start=torch.zeros(len(self.names), dtype=torch.bool))

    def only(self, columns: list[int], merged: dict[str, str]) -> Pool:
        names, roles = ([values[column] for column in columns] for values in (self.names, self.roles))
        return Pool(names, roles, self.vectors[columns], merged)

    def write(self, folder: str) -> None:
        columns = zip(self.names, self.roles, map(pack, self.vectors), strict=True)
        storage.write_rows(f"{folder}/pool.parquet", [dict(zip(POOL.names, row, strict=True)) for row in columns], POOL)


def read_pool(stage: Stage) -> Pool:
    rows = storage.read_rows(f"{stage.folder}/pool.parquet")
    names, roles, vectors = ([row[column] for row in rows] for column in POOL.names)
    return Pool(names, roles, unpack(b"".join(vectors), len(names)), stage.summary["merged"])


def score_boxes(
    photo: Row, names: Tensor, label: LabelConfig, prior: Tensor | float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """A photo's boxes [B, 4], their cosines with `names` [B, N], and the score that each pair would have as a label.

    `prior` [N] is added to the names' logits in Eq. 11.
    """
    proposals, is_own = unpack_proposals(photo), label.matcher == "detector"
    cosines = (similarities(proposals.vectors, names) if is_own else _clip_cosines(photo, names)) + prior / CLIP_SCALE
    if is_own:
        scores = proposals.logits(names).sigmoid()
    else:  # CLIP cannot tell a good box from a poor one, so the detector's objectness shares the score.
        scores = (name_probabilities(cosines) * proposals.objectness[:, None]).sqrt()
    if any(photo["mirrored"]):
        scores = agreed(proposals.boxes, scores, torch.tensor(photo["mirrored"]))
    return proposals.boxes, cosines, scores


def agreed(boxes: Tensor, scores: Tensor, mirrored: Tensor) -> Tensor:
    """`scores` [B, N], each averaged with the best that the other view gives the same place."""
    rows, others = ((box_iou(boxes, boxes) > NMS_IOU) & (mirrored[:, None] != mirrored)).nonzero().T
    echoes = torch.zeros_like(scores).scatter_reduce(
        0, rows[:, None].expand(-1, scores.shape[1]), scores[others], "amax"
    )
    # A poor box must not rise to its better neighbour's level.
    return (scores + echoes.minimum(2 * scores)) / 2


def _clip_cosines(photo: Row, names: Tensor) -> Tensor:
    dense, rows = unpack(photo["dense_vectors"], len(photo["boxes"])), torch.tensor(photo["crop_rows"])
    cosines, cropped = similarities(dense, names[:, : dense.shape[1]]), rows >= 0
    if cropped.any():
        crops = similarities(unpack(photo["crop_vectors"], int(rows.max()) + 1), names[:, dense.shape[1] :])
        cosines[cropped] = cosines[cropped].lerp(crops[rows[cropped]], CROP_SHARE)
    return cosines
