"""The names that compete for a box, with their vectors, and how a box scores against them."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from bfdet_ray.config import LabelConfig
from bfdet_ray.data.names import name_key
from bfdet_ray.labelling.packing import unpack, unpack_proposals
from bfdet_ray.labelling.tables import POOL
from bfdet_ray.method.matching import name_probabilities, similarities
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.storage import Row


@dataclass(frozen=True)
class Pool:
    """A name's role is `given` (by the user), `known`, `background` or `discovered`."""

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
        columns = zip(self.names, self.roles, self.vectors.tolist(), strict=True)
        storage.write_rows(f"{folder}/pool.parquet", [dict(zip(POOL.names, row, strict=True)) for row in columns], POOL)


def read_pool(stage: Stage) -> Pool:
    rows = storage.read_rows(f"{stage.folder}/pool.parquet")
    names, roles, vectors = ([row[column] for row in rows] for column in POOL.names)
    return Pool(names, roles, torch.tensor(vectors), stage.summary["merged"])


def score_boxes(photo: Row, names: Tensor, label: LabelConfig) -> tuple[Tensor, Tensor, Tensor]:
    """A photo's boxes [B, 4], their cosines with `names` [B, N], and the score that each pair would have as a label."""
    proposals = unpack_proposals(photo)
    if label.matcher == "detector":
        return proposals.boxes, similarities(proposals.vectors, names), proposals.logits(names).sigmoid()
    # CLIP cannot tell a good box from a poor one, so the detector's objectness shares the score.
    cosines = similarities(unpack(photo["crop_vectors"], len(proposals.boxes)), names)
    return proposals.boxes, cosines, (name_probabilities(cosines) * proposals.objectness[:, None]).sqrt()
