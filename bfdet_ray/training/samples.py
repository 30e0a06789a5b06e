"""What each step trains on. That depends on the seed, the step and the sample, and never on the worker."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from bfdet_ray.config import Config
from bfdet_ray.data.augment import MIN_VISIBLE, View
from bfdet_ray.data.images import load_photo
from bfdet_ray.data.names import name_key
from bfdet_ray.detectors.features import FeatureCache, Input
from bfdet_ray.detectors.protocol import Detector, Targets
from bfdet_ray.labelling.export import cut
from bfdet_ray.labelling.packing import as_boxes
from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.storage import Row
from bfdet_ray.training.step import Sample

# Photos are shuffled within this many shuffled shards, so a worker holds only their tables.
WINDOW = 32


@dataclass(frozen=True)
class TrainingPhotos:
    """The labelled photos, less the ids that are `held_back` for validation."""

    index: Stage
    matches: Stage
    held_back: frozenset[int]

    def rows(self, shard: int, columns: list[str] | None = None) -> list[Row]:
        return [row for row in self.matches.rows(shard, columns) if row["image_id"] not in self.held_back]

    @cached_property
    def shard_sizes(self) -> list[int]:
        sizes = self.matches.summary["shard_sizes"]
        return [len(self.rows(shard, ["image_id"])) for shard in range(len(sizes))] if self.held_back else sizes


def epoch_order(shard_sizes: list[int], seed: int, epoch: int) -> np.ndarray:
    """Every (shard, row) once, as [photos, 2]."""
    random = np.random.default_rng([seed, epoch])
    shards = random.permutation(len(shard_sizes))
    windows = [
        [(shard, row) for shard in shards[start : start + WINDOW] for row in range(shard_sizes[shard])]
        for start in range(0, len(shards), WINDOW)
    ]
    return np.concatenate([random.permutation(window) for window in windows if window])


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


class Samples:
    """An endless sequence of samples. `names` are the classifier's columns, of which the first `known` are known."""

    def __init__(
        self,
        config: Config,
        source: TrainingPhotos,
        names: list[str],
        known: int,
        detector: Detector,
        cache: FeatureCache | None,
    ) -> None:
        self.config, self.source, self.index, self.known, self.detector = config, source, source.index, known, detector
        self.columns = {name_key(name): column for column, name in enumerate(names)}
        self.cache = None if config.train.augment == "jitter" else cache
        self.sizes = source.shard_sizes
        self.photos = sum(self.sizes)
        self._order = lru_cache(2)(lambda epoch: epoch_order(self.sizes, config.seed, epoch))
        self._shard = lru_cache(2 * WINDOW)(self._read_shard)

    def __getitem__(self, position: int) -> Sample:
        epoch, offset = divmod(position, self.photos)
        shard, row = self._order(epoch)[offset].tolist()
        record = self._shard(shard)[row]
        random = np.random.default_rng([self.config.seed, epoch, offset, 1])
        view = View.draw(self.config.train.augment, (record["width"], record["height"]), random)

        def pixels() -> Tensor:
            photo = load_photo(f"{self.index.summary['images']}/{record['file_name']}")
            return self.detector.preprocess(view.image(photo))

        targets = make_targets(view, record["known"], record["pseudo"], record["crowds"])
        return Sample(record["file_name"], Input.fetch(self.cache, record, view.flipped, pixels), targets)

    def _read_shard(self, shard: int) -> list[Row]:
        columns = ["file_name", "stamp", "position", "width", "height", "boxes", "names", "crowds"]
        records, annotated = self.index.by_image(shard, columns), bool(self.index.summary["annotated"])
        rows = []
        for row in self.source.rows(shard):
            record = records[row["image_id"]]
            boxes = zip(record["boxes"], record["names"], strict=True)
            known, pseudo = [{"box": box, "class": self.columns[name_key(name)]} for box, name in boxes], []
            for label in cut(row["labels"], self.config.label.min_score):
                column = self.columns.get(name_key(label["name"]))
                if not annotated and column is not None and column < self.known:
                    known.append({"box": label["box"], "class": column})
                elif self.config.train.bfdet_weight:
                    pseudo.append({"box": label["box"], "class": column})
            rows.append(record | {"known": known, "pseudo": pseudo})
        return rows
