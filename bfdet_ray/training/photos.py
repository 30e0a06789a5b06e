"""The photos that a run trains on, with what the earlier stages know about each."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.storage import Row
from bfdet_ray.training.order import repeat_factor

PHOTO = ["image_id", "file_name", "stamp", "position", "width", "height"]
# Without the evidence, which is most of the table.
LABELS = [f"labels.list.element.{field}" for field in ("name", "box", "score")]


@dataclass(frozen=True)
class TrainingPhotos:
    """The rows of `index`, less the ids that are `held_back` for validation, and less those that `matches` lacks."""

    index: Stage
    matches: Stage | None = None
    teacher: Stage | None = None
    held_back: frozenset[int] = frozenset()
    repeat_threshold: float = 0.0
    min_score: float = 0.0

    def rows(self, shard: int, columns: list[str]) -> list[Row]:
        """With `labels` and the teacher's columns too, where those stages exist."""
        matches = self.matches.by_image(shard, LABELS) if self.matches else {}
        teacher = self.teacher.by_image(shard) if self.teacher else {}
        return [
            row | matches.get(row["image_id"], {}) | teacher.get(row["image_id"], {})
            for row in self._chosen(shard, [*PHOTO, *columns])
        ]

    @cached_property
    def factors(self) -> list[np.ndarray]:
        """Each shard's repeat factors."""
        sizes = (self.matches or self.index).summary["shard_sizes"]
        if not self.held_back and not self.repeat_threshold:
            return [np.ones(size) for size in sizes]
        photos = sum(self.index.summary["shard_sizes"])
        shares = {name: count / photos for name, count in self.index.summary["image_counts"].items()}
        shards = (self._chosen(shard, ["image_id", "names"]) for shard in range(len(sizes)))
        return [
            np.array([repeat_factor(row["names"], shares, self.repeat_threshold) for row in rows]) for rows in shards
        ]

    def _chosen(self, shard: int, columns: list[str]) -> list[Row]:
        rows = [row for row in self.index.rows(shard, columns) if row["image_id"] not in self.held_back]
        readable = {row["image_id"] for row in self.matches.rows(shard, ["image_id"])} if self.matches else None
        return [row for row in rows if readable is None or row["image_id"] in readable]
