"""What `predict` finds in a photo, as a table row and in a COCO file."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from typing import Self

import pyarrow as pa

from bfdet_ray.data.coco import scored_annotation, write_coco
from bfdet_ray.runtime.storage import Row
from bfdet_ray.shipping.questions import Detection
from bfdet_ray.shipping.targets import writing

DESCRIPTION = "Detections by bfdet-ray."
MASK = pa.struct({"size": pa.list_(pa.int64()), "counts": pa.string()})
DETECTION = pa.struct({"name": pa.string(), "score": pa.float64(), "box": pa.list_(pa.float64()), "mask": MASK})
SCHEMA = pa.schema({"name": pa.string(), "width": pa.int64(), "height": pa.int64(), "detections": pa.list_(DETECTION)})


@dataclass(frozen=True)
class Found:
    name: str
    width: int
    height: int
    detections: list[Detection]

    @classmethod
    def of_row(cls, row: Row) -> Self:
        detections = [Detection(**each | {"box": tuple(each["box"])}) for each in row["detections"]]
        return cls(row["name"], row["width"], row["height"], detections)


def write_found(location: str, ids: dict[str, int], read: Callable[[], Iterable[Found]], info: Row) -> None:
    """A COCO dataset file. It `read`s the photos twice, and so holds none of them."""
    numbers = count(1)
    images = (
        {"id": number, "file_name": photo.name, "width": photo.width, "height": photo.height}
        for number, photo in enumerate(read(), 1)
    )
    annotations = (
        scored_annotation(next(numbers), image_id, ids[each.name], each.box, each.score)
        | ({"segmentation": each.mask} if each.mask else {})
        for image_id, photo in enumerate(read(), 1)
        for each in photo.detections
    )
    categories = [{"id": number, "name": name} for name, number in ids.items()]
    header = {"info": {"description": DESCRIPTION, **info}, "categories": categories}
    with writing(location):
        write_coco(location, header, images, annotations)
