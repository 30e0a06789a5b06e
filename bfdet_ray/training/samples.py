"""Endless sequences of samples. Each depends on the seed and its position, and never on the worker."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from bfdet_ray.config import TrainConfig
from bfdet_ray.data.augment import MIN_VISIBLE, View
from bfdet_ray.data.images import UnreadableImage, load_photo
from bfdet_ray.data.names import name_key
from bfdet_ray.detectors.features import FeatureCache, Input
from bfdet_ray.detectors.lessons import Course, Targets
from bfdet_ray.detectors.protocol import Detector
from bfdet_ray.errors import BFDetError
from bfdet_ray.labelling.export import cut
from bfdet_ray.labelling.packing import as_boxes, unpack
from bfdet_ray.runtime.storage import Row
from bfdet_ray.training.order import WINDOW, epoch_length, epoch_order
from bfdet_ray.training.photos import TrainingPhotos
from bfdet_ray.training.step import Sample

MOST_UNREADABLE_IN_A_ROW = 20
# CLIP's vector of a crop does not describe less of it than this.
TEACHER_VISIBLE = 0.8


def make_targets(view: View, known: list[Row], pseudo: list[Row], crowds: list[list[float]]) -> Targets:
    """Objects, each with a `box` and a `class`, as seen in `view`. One that is mostly cut off becomes a crowd."""
    ignored, shares = view.boxes(as_boxes(crowds))
    ignored = ignored[shares > 0]
    kept: list[Tensor] = []
    for objects in (known, pseudo):
        boxes, shares = view.boxes(as_boxes([each["box"] for each in objects]))
        classes, whole = torch.tensor([each["class"] for each in objects], dtype=torch.long), shares >= MIN_VISIBLE
        kept += [boxes[whole], classes[whole]]
        ignored = torch.cat([ignored, boxes[(shares > 0) & ~whole]])
    return Targets(view.size, kept[0], kept[1], ignored, kept[2], kept[3])


def with_masks(targets: Targets, view: View, known: list[Row]) -> Targets:
    """`known` is as for `make_targets`, with a `segmentation` each."""
    from bfdet_ray.data.masks import SIDE, box_mask  # Only the conda environment is sure to have pycocotools.

    boxes = as_boxes([each["box"] for each in known])
    rows = (view.boxes(boxes)[1] >= MIN_VISIBLE).nonzero()[:, 0]
    drawn = np.array([box_mask(known[row]["segmentation"], known[row]["box"]) for row in rows], np.uint8)
    masks = torch.from_numpy(drawn).reshape(-1, SIDE, SIDE)
    return replace(targets, masks=masks.flip(2) if view.flipped else masks, mask_boxes=view.move(boxes[rows]))


class Samples(ABC):
    """Safe to read from several threads. A photo that cannot be decoded gives its place to the next."""

    stream: int
    cache: FeatureCache | None = None

    def __init__(self, source: TrainingPhotos, train: TrainConfig, seed: int, detector: Detector, side: int) -> None:
        self.source, self.augment, self.seed, self.detector, self.side = source, train.augment, seed, detector, side
        self.photos = epoch_length(source.factors)
        self.skipped: set[str] = set()
        self._order = lru_cache(2)(lambda epoch: epoch_order(source.factors, seed, epoch))
        self._shard = lru_cache(2 * WINDOW)(self._read_shard)
        self._ordering = threading.Lock()

    def __getitem__(self, position: int) -> Sample:
        for place in range(position, position + MOST_UNREADABLE_IN_A_ROW):
            try:
                return self._sample(*self._draw(place))
            except UnreadableImage as error:
                self.skipped.add(last := str(error))
        raise BFDetError(f"{MOST_UNREADABLE_IN_A_ROW} images in a row cannot be read, such as {last}")

    def _draw(self, position: int) -> tuple[Row, np.random.Generator]:
        epoch, offset = divmod(position, self.photos)
        with self._ordering:
            shard, row = self._order(epoch)[offset].tolist()
        return self._shard(shard)[row], np.random.default_rng([self.seed, epoch, offset, self.stream])

    def _sample(self, record: Row, random: np.random.Generator) -> Sample:
        captions = _shuffled_captions(record, random)
        view = View.draw(self.augment, (record["width"], record["height"]), random)

        def pixels() -> Tensor:
            photo = load_photo(f"{self.source.index.summary['images']}/{record['file_name']}")
            return self.detector.preprocess(view.image(photo), self.side)

        targets = replace(self._targets(record, view), captions=captions, photo=record["position"])
        return Sample(record["file_name"], Input.fetch(self.cache, record, view.flipped, pixels), targets)

    @abstractmethod
    def _read_shard(self, shard: int) -> list[Row]: ...

    @abstractmethod
    def _targets(self, record: Row, view: View) -> Targets: ...


class BoxSamples(Samples):
    """Photos with their known boxes, and with the pseudo-labels from `min_score` up."""

    stream = 1

    def __init__(
        self,
        source: TrainingPhotos,
        train: TrainConfig,
        seed: int,
        detector: Detector,
        course: Course,
        min_score: float,
        cache: FeatureCache | None,
    ) -> None:
        super().__init__(source, train, seed, detector, train.image_size or detector.side)
        self.course, self.min_score, self.is_control = course, min_score, not train.bfdet_weight
        self.columns = {name_key(name): column for column, name in enumerate(course.names)}
        self.cache = cache if train.augment in ("none", "flip") else None

    def _read_shard(self, shard: int) -> list[Row]:
        rows = self.source.rows(shard, ["boxes", "names", "crowds", *["segmentations"] * self.detector.has_masks])
        for row in rows:
            shapes = row.pop("segmentations", [""] * len(row["boxes"]))
            row["pseudo"] = []
            row["known"] = [
                {"box": box, "class": self.columns[name_key(name)], "segmentation": shape}
                for box, name, shape in zip(row.pop("boxes"), row.pop("names"), shapes, strict=True)
            ]
            for label in cut(row.pop("labels", []), self.min_score):
                column = self.columns.get(name_key(label["name"]))
                if not self.course.annotated and column is not None and column < len(self.course.known):
                    row["known"].append({"box": label["box"], "class": column})
                elif not self.is_control:
                    row["pseudo"].append({"box": label["box"], "class": column})
        return rows

    def _targets(self, record: Row, view: View) -> Targets:
        targets = make_targets(view, record["known"], record["pseudo"], record["crowds"])
        if self.detector.has_masks:
            targets = with_masks(targets, view, record["known"])
        if record.get("teacher_boxes"):
            boxes, shares = view.boxes(as_boxes(record["teacher_boxes"]))
            vectors, seen = unpack(record["teacher_vectors"], len(boxes)), shares >= TEACHER_VISIBLE
            targets = replace(targets, teacher_boxes=boxes[seen], teacher_vectors=vectors[seen])
        return targets


class WeakSamples(Samples):
    """Photos with captions or image labels."""

    stream = 2

    def __init__(self, source: TrainingPhotos, train: TrainConfig, seed: int, detector: Detector) -> None:
        super().__init__(source, train, seed, detector, round((train.image_size or detector.side) * detector.weak_zoom))
        if self.augment.endswith("jitter"):  # A strong crop would lose what the caption speaks of.
            self.augment = "flip"

    def first_caption(self, position: int) -> tuple[str, ...]:
        """That of the sample at `position`, if it has any, without opening its photo."""
        return _shuffled_captions(*self._draw(position))[:1]

    def _read_shard(self, shard: int) -> list[Row]:
        return self.source.rows(shard, ["captions", "labels"])

    def _targets(self, record: Row, view: View) -> Targets:
        return replace(make_targets(view, [], [], []), labels=tuple(record["labels"]))


def _shuffled_captions(record: Row, random: np.random.Generator) -> tuple[str, ...]:
    captions = record.get("captions", [])
    return tuple(captions[row] for row in random.permutation(len(captions)))
