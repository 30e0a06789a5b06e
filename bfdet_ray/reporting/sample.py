"""Which labels and photos the report shows. The work is bounded, however many there are."""

from __future__ import annotations

import heapq
import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import NamedTuple

from bfdet_ray.labelling.export import cut
from bfdet_ray.runtime.run import Stage

MOST_SHARDS = 200
MOST_PHOTOS = 200
# The other photos are drawn at random, so that the page does not show only the best.
MOST_BEST_PHOTOS = 150
MOST_CROPS, CROPS_EACH = 1200, 4
COLUMNS = ["image_id", *(f"labels.list.element.{field}" for field in ("name", "box", "score"))]


class Place(NamedTuple):
    shard: int
    image_id: int


class Crop(NamedTuple):
    score: float
    place: Place
    name: str
    box: list[float]


@dataclass(frozen=True)
class Sample:
    photos: list[Place]
    crops: list[Crop]
    levels: dict[str, Counter[int]]
    """For each name, how many of the labels that were read have each `level`."""
    photos_read: int


def level(score: float) -> int:
    """The highest cut, in hundredths, that keeps this score."""
    return min(100, max(0, int(score * 100 + 1e-9)))


def draw_sample(labels: Stage, names: list[str], min_score: float, seed: int) -> Sample:
    """`names` are commonest first, which is the order in which they get a photo and crops."""
    levels: dict[str, Counter[int]] = {name: Counter() for name in names}
    best: dict[str, list[Crop]] = defaultdict(list)
    labelled: list[Place] = []
    empty: list[Place] = []
    shards = len(labels.summary["shard_sizes"])
    for shard in sorted({step * shards // MOST_SHARDS for step in range(MOST_SHARDS)}):
        for row in labels.rows(shard, COLUMNS):
            place = Place(shard, row["image_id"])
            own = [label for label in cut(row["labels"], min_score) if label["name"] in levels]
            (labelled if own else empty).append(place)
            for label in own:
                levels[label["name"]][level(label["score"])] += 1
            # A photo's labels are best first, and it gives each name one crop at most.
            for name, label in {label["name"]: label for label in reversed(own)}.items():
                push = heapq.heappush if len(best[name]) < CROPS_EACH else heapq.heappushpop
                push(best[name], Crop(label["score"], place, name, label["box"]))
    ranked = [sorted(best[name], reverse=True) for name in names if name in best]
    crops = [crop for crop in chain.from_iterable(zip_longest(*ranked)) if crop][:MOST_CROPS]
    firsts = list(dict.fromkeys(each[0].place for each in ranked))[:MOST_BEST_PHOTOS]
    random.Random(seed).shuffle(labelled)
    photos = list(dict.fromkeys([*firsts, *labelled, *empty]))[:MOST_PHOTOS]
    return Sample(photos, crops, levels, len(labelled) + len(empty))
