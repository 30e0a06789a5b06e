"""Giving each proposal a name from the pool (Eq. 10-12). Every scored candidate is kept; the cut comes later."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from bfdet_ray.config import LabelConfig
from bfdet_ray.detectors.suppression import SCORE_FLOOR, suppress
from bfdet_ray.labelling.calibration import BINS, default_cut, outcomes
from bfdet_ray.labelling.packing import as_boxes
from bfdet_ray.labelling.pool import Pool, read_pool, score_boxes
from bfdet_ray.labelling.tables import LABELS, strength
from bfdet_ray.method.matching import discount_nested, match, name_probabilities, repeats, voted
from bfdet_ray.method.regions import inside
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.shards import map_shards
from bfdet_ray.runtime.storage import Row

RIVALS_SHOWN = 3
GATES = ("name against rivals", "match (omega)", "repeats")


def match_boxes(run: Run, index: Stage, regions: Stage, objects: Stage | None, vocabulary: Stage, folder: str) -> Row:
    counts, trials = np.zeros(len(GATES) + 1, int), np.zeros((2, BINS), int)
    work = partial(_match_shard, run.config.label, index, regions, objects, vocabulary, folder)
    for shard_counts, shard_trials in map_shards(run, "match", regions, work, folder):
        counts, trials = counts + shard_counts, trials + shard_trials
    gates = [
        {"gate": gate, "tried": int(counts[step]), "passed": int(counts[step + 1])} for step, gate in enumerate(GATES)
    ]
    # An LVIS photo is not annotated for every class, so a right box may have no annotation.
    cut = default_cut(run.config, None if index.summary["lvis"] else trials)
    return {"gates": gates, "shard_sizes": regions.summary["shard_sizes"], "cut": cut}


def _match_shard(
    label: LabelConfig, index: Stage, regions: Stage, objects: Stage | None, vocabulary: Stage, folder: str, shard: int
) -> tuple[list[int], list[list[int]]]:
    best = objects.summary["suggestions"] if objects else {}
    matcher = Matcher(label, read_pool(vocabulary), best, len(index.summary["annotated"]))
    records, suggested = index.by_image(shard), objects.by_image(shard) if objects else {}
    rows: list[Row] = []
    counts, trials = np.zeros(len(GATES) + 1, int), np.zeros((2, BINS), int)
    for photo in regions.rows(shard):
        image_id = photo["image_id"]
        labels, passed, tried = matcher(records[image_id], photo, suggested[image_id]["suggestions"] if objects else [])
        rows.append({"image_id": image_id, "labels": labels})
        counts, trials = counts + passed, trials + tried
    storage.write_rows(storage.shard_path(folder, shard), rows, LABELS)
    return counts.tolist(), trials.tolist()


@dataclass(frozen=True)
class Matcher:
    """`best` holds each name's best suggestion anywhere. With no `annotated` class, known objects are labelled too."""

    label: LabelConfig
    pool: Pool
    best: dict[str, Row]
    annotated: int

    def __call__(self, record: Row, photo: Row, suggestions: list[Row]) -> tuple[list[Row], list[int], np.ndarray]:
        """One photo's labels, best first; how many boxes reached each gate; and how the annotated classes fared."""
        label, pool = self.label, self.pool
        suggestions = [each for each in suggestions if pool.column(each["name"]) is not None]
        prior = torch.zeros(len(pool.names))
        prior[[pool.column(each["name"]) for each in suggestions]] = label.scene_prior
        boxes, cosines, scores = score_boxes(photo, pool.vectors, label, prior)
        within = inside(boxes, as_boxes([each["region"] for each in suggestions]))
        probabilities = name_probabilities(cosines, label.scale, self._allowed(suggestions, within))
        columns, matched = match(probabilities, label.omega)
        scores = scores.gather(1, columns[:, None])[:, 0]

        wanted = pool.has_role("given", "discovered")[columns]
        if not self.annotated:
            wanted |= pool.has_role("known")[columns] & (torch.tensor(photo["known_probabilities"]) > label.theta)
        passed = [scores > SCORE_FLOOR]
        passed.append(passed[-1] & wanted)
        passed.append(passed[-1] & matched)
        annotated = as_boxes(record["boxes"])
        same_name = columns[:, None] == torch.tensor([pool.column(name) for name in record["names"]], dtype=torch.long)
        tried, found, worth = _distinct(boxes, scores * (matched & self._is_annotated[columns]), columns)
        trials = outcomes(found, worth, same_name[tried], annotated, as_boxes(record["crowds"]))
        trials *= bool(record["boxes"])  # A photo without a box may not have been annotated at all.
        kept, found, worth = _distinct(boxes, scores * (passed[-1] & ~repeats(boxes, annotated, same_name)), columns)

        labels = []
        for index, box, score in zip(kept.tolist(), found.tolist(), worth.tolist(), strict=True):
            column = int(columns[index])
            local = [each for each, holds in zip(suggestions, within[:, index].tolist(), strict=True) if holds]
            evidence = self._origin(column, local, suggestions) | self._contest(column, probabilities[index])
            labels.append({"name": pool.names[column], "box": box, "score": score, "evidence": evidence})
        return labels, [*(int(mask.sum()) for mask in passed), len(labels)], trials

    @cached_property
    def _is_annotated(self) -> Tensor:
        """The annotated classes come first in the pool."""
        return torch.arange(len(self.pool.names)) < self.annotated

    def _allowed(self, suggestions: list[Row], within: Tensor) -> Tensor:
        """Which names [B, N] compete for each box."""
        roles = ["given"]
        roles += ["discovered"] if self.label.pool == "dataset" else []
        roles += ["known", "background"] if self.label.rivals else []
        allowed = self.pool.has_role(*roles).repeat(within.shape[1], 1)
        for suggestion, holds in zip(suggestions, within, strict=True):
            allowed[:, self.pool.column(suggestion["name"])] |= holds
        return allowed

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


def _distinct(boxes: Tensor, scores: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One box for each object, best first: their indices, voted boxes and scores."""
    kept = suppress(boxes, scores, columns)
    found = voted(boxes, scores, columns, kept)
    worth, order = discount_nested(found, scores[kept], columns[kept]).sort(descending=True, stable=True)
    return kept[order], found[order], worth
