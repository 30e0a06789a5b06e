"""Giving each proposal a name from the pool (Eq. 10-12). Every scored candidate is kept; the cut comes later."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bfdet_ray.config import LabelConfig
from bfdet_ray.detectors.suppression import SCORE_FLOOR, suppress
from bfdet_ray.labelling.packing import as_boxes
from bfdet_ray.labelling.pool import Pool, read_pool, score_boxes
from bfdet_ray.labelling.tables import LABELS, strength
from bfdet_ray.method.matching import discount_nested, match, name_probabilities, repeats
from bfdet_ray.method.regions import inside
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.shards import map_shards
from bfdet_ray.runtime.storage import Row

RIVALS_SHOWN = 3
GATES = ("name against rivals", "match (omega)", "repeats")


def match_boxes(run: Run, index: Stage, regions: Stage, objects: Stage | None, vocabulary: Stage, folder: str) -> Row:
    counts: Counter[int] = Counter()
    work = partial(_match_shard, run.config.label, index, regions, objects, vocabulary, folder)
    for shard_counts in map_shards(run, "match", regions, work, folder):
        counts.update(dict(enumerate(shard_counts)))
    gates = [{"gate": gate, "tried": counts[step], "passed": counts[step + 1]} for step, gate in enumerate(GATES)]
    return {"gates": gates, "shard_sizes": regions.summary["shard_sizes"]}


def _match_shard(
    label: LabelConfig, index: Stage, regions: Stage, objects: Stage | None, vocabulary: Stage, folder: str, shard: int
) -> list[int]:
    best = objects.summary["suggestions"] if objects else {}
    matcher = Matcher(label, read_pool(vocabulary), best, labels_known=not index.summary["annotated"])
    records, suggested = index.by_image(shard), objects.by_image(shard) if objects else {}
    rows: list[Row] = []
    counts: Counter[int] = Counter()
    for photo in regions.rows(shard):
        image_id = photo["image_id"]
        labels, passed = matcher(records[image_id], photo, suggested[image_id]["suggestions"] if objects else [])
        rows.append({"image_id": image_id, "labels": labels})
        counts.update(dict(enumerate(passed)))
    storage.write_rows(storage.shard_path(folder, shard), rows, LABELS)
    return [counts[step] for step in range(len(GATES) + 1)]


@dataclass(frozen=True)
class Matcher:
    """`best` holds each name's best suggestion anywhere. Without annotations, it `labels_known` objects too."""

    label: LabelConfig
    pool: Pool
    best: dict[str, Row]
    labels_known: bool

    def __call__(self, record: Row, photo: Row, suggestions: list[Row]) -> tuple[list[Row], list[int]]:
        """One photo's labels, best first, and how many of its boxes reached each gate."""
        label, pool = self.label, self.pool
        boxes, cosines, scores = score_boxes(photo, pool.vectors, label)
        suggestions = [each for each in suggestions if pool.column(each["name"]) is not None]
        within = inside(boxes, as_boxes([each["region"] for each in suggestions]))
        probabilities = name_probabilities(cosines, label.scale, self._allowed(suggestions, within))
        columns, matched = match(probabilities, label.omega)
        scores = scores.gather(1, columns[:, None])[:, 0]

        wanted = pool.has_role("given", "discovered")[columns]
        if self.labels_known:
            wanted |= pool.has_role("known")[columns] & (torch.tensor(photo["known_probabilities"]) > label.theta)
        passed = [scores > SCORE_FLOOR]
        passed.append(passed[-1] & wanted)
        passed.append(passed[-1] & matched)
        kept = suppress(boxes, scores * (passed[-1] & ~self._repeats(record, boxes, columns)), columns)
        scores[kept] = discount_nested(boxes[kept], scores[kept], columns[kept])
        kept = kept[scores[kept].argsort(descending=True, stable=True)]

        labels = []
        for index in kept.tolist():
            column = int(columns[index])
            local = [each for each, holds in zip(suggestions, within[:, index].tolist(), strict=True) if holds]
            evidence = self._origin(column, local, suggestions) | self._contest(column, probabilities[index])
            found = {"name": pool.names[column], "box": boxes[index].tolist(), "score": float(scores[index])}
            labels.append(found | {"evidence": evidence})
        return labels, [*(int(mask.sum()) for mask in passed), len(labels)]

    def _allowed(self, suggestions: list[Row], within: Tensor) -> Tensor:
        """Which names [B, N] compete for each box."""
        roles = ["given"]
        roles += ["discovered"] if self.label.pool == "dataset" else []
        roles += ["known", "background"] if self.label.rivals else []
        allowed = self.pool.has_role(*roles).repeat(within.shape[1], 1)
        for suggestion, holds in zip(suggestions, within, strict=True):
            allowed[:, self.pool.column(suggestion["name"])] |= holds
        return allowed

    def _repeats(self, record: Row, boxes: Tensor, columns: Tensor) -> Tensor:
        annotated = torch.tensor([self.pool.column(name) for name in record["names"]], dtype=torch.long)
        return repeats(boxes, as_boxes(record["boxes"]), columns[:, None] == annotated)

    def _origin(self, column: int, local: list[Row], in_image: list[Row]) -> Row:
        """Where the name came from, with the nearest suggestion that gave it."""
        role, name = self.pool.roles[column], self.pool.names[column]
        if role != "discovered":
            return {"name_from": "vocabulary" if role == "given" else "known names", "suggestion": None}
        for place, suggestions in (("this region", local), ("this image", in_image)):
            if own := [each for each in suggestions if self.pool.column(each["name"]) == column]:
                return {"name_from": place, "suggestion": max(own, key=strength)}
        return {"name_from": "another image", "suggestion": self.best[name]}

    def _contest(self, column: int, probabilities: Tensor) -> Row:
        shares, columns = probabilities.topk(min(RIVALS_SHOWN + 1, len(probabilities)))
        rivals = [
            {"name": self.pool.names[other], "score": share}
            for share, other in zip(shares.tolist(), columns.tolist(), strict=True)
            if other != column and share > 0
        ]
        return {"probability": float(probabilities[column]), "rivals": rivals}
