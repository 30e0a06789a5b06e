"""Which of a dataset's classes, photos and boxes a run uses, worked out on whole columns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from bfdet_ray.data.coco import Dataset
from bfdet_ray.data.names import clean, name_key, split_names, without
from bfdet_ray.data.segmentations import usable_segmentation
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime.storage import Row

SHARD_SIZE = 32


@dataclass(frozen=True)
class Selection:
    """What the index leaves out of an annotation file."""

    held_out: Sequence[str] = ()
    hold_out_rare: bool = False
    ignored: Sequence[str] = ()
    skip_empty: bool = False


class Classes:
    """The categories that are kept, and the names that are held out."""

    def __init__(self, dataset: Dataset, selection: Selection) -> None:
        self.held_out = _held_out(dataset, selection)
        hidden = {name_key(name) for name in (*self.held_out, *selection.ignored)}
        self.categories = [each for each in dataset.categories if name_key(each["name"]) not in hidden]
        self.names = {category["id"]: clean(category["name"]) for category in self.categories}
        self.hidden_ids = {category["id"] for category in dataset.categories} - self.names.keys()
        self.kept = np.isin(dataset.category_ids, list(self.names))


class Contents:
    """A dataset on its readable `photos`. Each array has a value for every annotation."""

    def __init__(self, dataset: Dataset, classes: Classes, photos: pa.Table) -> None:
        self.dataset, self.classes, self.photos = dataset, classes, photos
        ids = photos["image_id"].to_numpy()
        order = np.argsort(ids)
        # The row of each annotation's photo, where it `is_placed`.
        self.rows = order[np.searchsorted(ids, dataset.image_ids, sorter=order).clip(max=len(ids) - 1)]
        self.is_placed = ids[self.rows] == dataset.image_ids
        self.sizes = np.stack([photos["width"].to_numpy(), photos["height"].to_numpy()], 1)[self.rows]
        self.corners = dataset.boxes()
        self.corners[:, 2:] += self.corners[:, :2]
        self.clipped = np.hstack([self.corners[:, :2].clip(0), np.minimum(self.corners[:, 2:], self.sizes)])
        self.is_box = self.is_placed & (self.clipped[:, 2] > self.clipped[:, 0])
        self.is_box &= self.clipped[:, 3] > self.clipped[:, 1]
        self.is_crowd = dataset.column("iscrowd", bool)

    @cached_property
    def rows_by_class(self) -> dict[int, np.ndarray]:
        """By category id, hidden ones too, the photos that have an object of it."""
        chosen = self.is_box & ~self.is_crowd
        ids = np.unique(self.dataset.category_ids)
        columns = np.searchsorted(ids, self.dataset.category_ids[chosen])
        pairs = np.sort(columns * len(self.photos) + self.rows[chosen])
        columns, rows = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], len(self.photos))
        groups = np.split(rows, np.searchsorted(columns, np.arange(1, len(ids))))
        return {number: group for number, group in zip(ids.tolist(), groups, strict=False) if len(group)}

    def segmentation(self, number: int) -> str:
        text = self.dataset.annotations[number].segmentation
        return usable_segmentation(bytes(text), *self.sizes[number].tolist()) if len(text) > len("null") else ""

    def summary(self, images: str, skipped: list[str]) -> Row:
        dataset, classes = self.dataset, self.classes
        # A class that is listed but has no box is not known: nothing would teach it.
        counts = {name: len(self.rows_by_class[n]) for n, name in classes.names.items() if n in self.rows_by_class}
        objects = np.flatnonzero(self.is_box & ~self.is_crowd & classes.kept)
        whole, rest = divmod(len(self.photos), SHARD_SIZE)
        return {
            "images": images,
            "shard_sizes": [SHARD_SIZE] * whole + [rest] * bool(rest),
            "skipped": skipped,
            "annotated": list(counts),
            "image_counts": counts,
            "held_out": classes.held_out,
            "lvis": is_lvis(dataset),
            "segmented": any(self.segmentation(int(number)) for number in objects),
            "categories": classes.categories,
            "listed": sorted({name_key(category["name"]) for category in dataset.categories}),
            "licenses": dataset.licenses,
            "last_category_id": max((category["id"] for category in dataset.categories), default=0),
            "last_annotation_id": int(dataset.ids.max()) if dataset.annotations else 0,
        }


def label_ids(index: Row, names: Iterable[str]) -> dict[str, int]:
    """Category ids by `name_key`, as labels of these `names` have them: the user's own, and then the new ones."""
    ids = {name_key(category["name"]): category["id"] for category in index["categories"]}
    new = sorted(name for name in names if name_key(name) not in ids)
    return ids | {name_key(name): number for number, name in enumerate(new, index["last_category_id"] + 1)}


def is_lvis(dataset: Dataset) -> bool:
    return any(image.get("neg_category_ids") is not None for image in dataset.images)


def _held_out(dataset: Dataset, selection: Selection) -> list[str]:
    """The given names, then the rare ones."""
    names = list(selection.held_out)
    if selection.hold_out_rare:
        if not any(category.get("frequency") in ("r", "c", "f") for category in dataset.categories):
            raise BFDetError(
                f"data.hold_out_rare needs an LVIS file, but no category of {dataset.source} "
                "has a frequency (r, c or f): name the classes in data.novel instead"
            )
        rare = split_names([category["name"] for category in dataset.categories if category.get("frequency") == "r"])
        names += without(rare, [*names, *selection.ignored])
    return names
