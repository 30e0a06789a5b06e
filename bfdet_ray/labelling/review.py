"""A reviewer's decisions, applied to the labels. It reads tables only: no model, no cluster and no torch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from hotcoco.mask import bbox_iou

from bfdet_ray.data.names import clean, name_key
from bfdet_ray.errors import NoLabels
from bfdet_ray.labelling.decisions import Review, as_bbox, read_review
from bfdet_ray.runtime import console, storage
from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.storage import Row

# A rerun on other hardware moves a box a little.
SAME_LABEL_IOU = 0.9
# Matching's own threshold for two boxes of one name. Importing it would load torch.
SAME_OBJECT_IOU = 0.5


def apply_review(location: str, index: Stage, matches: Stage, known: list[str], folder: str) -> Row:
    """Write `matches` again as reviewed. Candidates under the cut are reviewed too, so any cut can follow."""
    reviewer = _Reviewer(read_review(location), known)
    tried = passed = 0
    for shard in range(len(matches.summary["shard_sizes"])):
        before, after = _review_shard(reviewer, index, matches, folder, shard)
        tried, passed = tried + before, passed + after
    if tried and not passed:
        raise NoLabels(f"no labels: the review {location} leaves none of {tried} boxes")
    notes = reviewer.notes()
    console.say_first("review:", notes, "more notes, which the report lists")
    return matches.summary | {
        "gates": [*matches.summary["gates"], {"gate": "review", "tried": tried, "passed": passed}],
        "review": {"decisions": reviewer.decisions(), "sources": reviewer.sources(), "notes": notes},
    }


def _review_shard(reviewer: _Reviewer, index: Stage, matches: Stage, folder: str, shard: int) -> tuple[int, int]:
    """How many labels it had, and has. The evidence stays in Arrow, as converting it would take most of the time."""
    with storage.open_read(storage.shard_path(matches.folder, shard)) as file:
        table = pq.ParquetFile(file).read(use_threads=False)
    lists, records = table["labels"].combine_chunks(), index.by_image(shard, ["file_name", "boxes", "names"])
    stored, offsets = lists.flatten(), lists.offsets.to_pylist()
    fields = zip(*(stored.field(name).to_pylist() for name in ("name", "box", "score")), strict=True)
    labels = [{"row": row, "name": name, "box": box, "score": score} for row, (name, box, score) in enumerate(fields)]
    kept, ends = [], [0]
    for image_id, (start, end) in zip(table["image_id"].to_pylist(), pairwise(offsets), strict=True):
        kept += reviewer(records[image_id], labels[start:end])
        ends.append(len(kept))

    taken = stored.take(pa.array([label["row"] for label in kept], pa.int64()))
    evidence = taken.field("evidence")
    origins = zip(kept, evidence.field("name_from").to_pylist(), strict=True)
    evidence = _with(evidence, "name_from", ["review" if "renamed" in label else old for label, old in origins])
    taken = _with(_with(taken, "name", [label["name"] for label in kept]), "evidence", evidence)
    column = pa.ListArray.from_arrays(ends, taken, type=lists.type)
    with storage.open_write(storage.shard_path(folder, shard)) as file:
        pq.write_table(table.set_column(table.column_names.index("labels"), "labels", column), file)
    return len(labels), len(kept)


def _with(struct: pa.StructArray, name: str, values: Any) -> pa.StructArray:
    """The structs with one field's values replaced."""
    arrays = [pa.array(values, each.type) if each.name == name else struct.field(each.name) for each in struct.type]
    return pa.StructArray.from_arrays(arrays, fields=list(struct.type))


class _Reviewer:
    """Reviews one photo at a time, and remembers which decisions found something."""

    def __init__(self, review: Review, known: list[str]) -> None:
        self.review, self.key = review, cache(name_key)
        self.rejected = set(map(name_key, review.rejected_names))
        self.targets = {name_key(name): target for name, target in review.renamed.items()}
        # One spelling for each name: the user's own class's, or else the reviewer's.
        self.spelling = {name_key(name): name for name in (*review.renamed.values(), *known)}
        self.by_photo: dict[str, list[int]] = defaultdict(list)
        for number, each in enumerate(review.rejected_labels):
            self.by_photo[_photo_key(each.file_name)].append(number)
        self.names: dict[str, None] = {}
        self.found: set[int] = set()

    def __call__(self, record: Row, labels: list[Row]) -> list[Row]:
        self.names |= dict.fromkeys(label["name"] for label in labels)
        for number in self.by_photo.get(_photo_key(record["file_name"]), []):
            labels = self._without(number, labels)
        by_name = defaultdict(list)
        for label in labels:
            if self.key(label["name"]) not in self.rejected:
                by_name[self.final(label["name"])].append(label)
        kept = [label for name, own in by_name.items() for label in self._renamed(name, own, record)]
        return sorted(kept, key=lambda label: -label["score"])

    def final(self, name: str) -> str:
        target = self.targets.get(self.key(name), name)
        return self.spelling.get(self.key(target), target)

    def _without(self, number: int, labels: list[Row]) -> list[Row]:
        """A rejection says that this box is not this thing, whichever of the merged names it came under."""
        rejected = self.review.rejected_labels[number]
        keys = {self.key(rejected.name), self.key(self.final(rejected.name))}
        overlaps = _overlaps([as_bbox(label["box"]) for label in labels], [rejected.bbox])[:, 0]
        kept = [
            label
            for label, overlap in zip(labels, overlaps, strict=True)
            if overlap < SAME_LABEL_IOU or self.key(self.final(label["name"])) not in keys
        ]
        if len(kept) < len(labels):
            self.found.add(number)
        return kept

    def _renamed(self, name: str, labels: list[Row], record: Row) -> list[Row]:
        """The labels that now share `name`, best first, less those that this makes repeats."""
        if all(label["name"] == name for label in labels):
            return labels
        boxes, olds = [as_bbox(label["box"]) for label in labels], [self.key(label["name"]) for label in labels]
        annotated = zip(record["boxes"], record["names"], strict=True)
        theirs = [as_bbox(box) for box, each in annotated if self.key(each) == self.key(name)]
        repeats = (_overlaps(boxes, theirs) > SAME_OBJECT_IOU).any(1)
        same = (_overlaps(boxes, boxes) > SAME_OBJECT_IOU) & np.not_equal.outer(olds, olds)
        kept: list[int] = []
        for position in np.flatnonzero(~repeats).tolist():
            if not same[position, kept].any():
                kept.append(position)
        for position in kept:
            if olds[position] != self.key(name):
                labels[position]["renamed"] = True
        return [labels[position] | {"name": name} for position in kept]

    def decisions(self) -> Row:
        """The review in the labeller's spellings, for the report to add to. It keeps what found nothing."""
        spelt = {self.key(name): name for name in self.names}
        rejected = [spelt.get(self.key(name), name) for name in self.review.rejected_names]
        renamed = {spelt.get(self.key(name), name): self.final(name) for name in self.review.renamed}
        renamed |= {name: final for final, names in self.sources().items() for name in names if name != final}
        return self.review.model_dump() | {"rejected_names": rejected, "renamed": renamed}

    def sources(self) -> dict[str, list[str]]:
        """For each name that the review gave, the labeller's names that it now stands for."""
        groups = defaultdict(list)
        for name in self.names:
            if self.key(name) not in self.rejected:
                groups[self.final(name)].append(name)
        return {final: names for final, names in groups.items() if names != [final]}

    def notes(self) -> list[str]:
        """Each decision that did nothing, or less than it seems to."""
        review, present = self.review, set(map(self.key, self.names))
        decided = (*review.rejected_names, *review.renamed)
        notes = [f"no label is named '{name}'" for name in decided if self.key(name) not in present]
        for name, target in review.renamed.items():
            key = self.key(target)
            if self.key(name) in present and (key in self.rejected or self.key(self.final(target)) != key):
                notes.append(f"'{name}' becomes '{target}' and stays so: the decision on '{target}' does not follow it")
        return notes + [
            f"{clean(each.file_name)} has no label '{each.name}' at {list(each.bbox)}"
            for number, each in enumerate(review.rejected_labels)
            if number not in self.found
        ]


def _photo_key(file_name: str) -> str:
    """Not the id: without annotations, one more photo in the folder renumbers the others."""
    return clean(file_name.replace("\\", "/"))


def _overlaps(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> np.ndarray:
    """IoU [len(first), len(second)] of COCO boxes."""
    if not first or not second:
        return np.zeros((len(first), len(second)))
    return bbox_iou(np.array(first, float), np.array(second, float), [False] * len(second))
