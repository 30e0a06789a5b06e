"""What `predict` finds in a photo, and the forms that it takes: a drawing, a table row and a COCO file."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import PurePosixPath
from typing import Self

import pyarrow as pa

from bfdet_ray.data.coco import scored_annotation, write_coco
from bfdet_ray.data.images import Photo, is_image_name
from bfdet_ray.reporting.drawing import draw_boxes
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.storage import Row
from bfdet_ray.shipping.questions import Detection, Question
from bfdet_ray.shipping.targets import writing

DESCRIPTION = "Detections by bfdet-ray."
DRAWING_SUFFIX = ".boxes.jpg"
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


class Finder:
    """Holds the model, in this process or in one of Ray's. `drawings` and `tables` are folders."""

    def __init__(self, model: str, question: Question, drawings: str | None, tables: str = "") -> None:
        from bfdet_ray.model import Model

        self.model, self.question, self.drawings, self.tables = Model(model), question, drawings, tables

    def find(self, names: Sequence[str], photos: Sequence[Photo]) -> list[Found]:
        answers = self.model.answer(photos, [self.question] * len(photos))
        found = [Found(name, *photo.size, each) for name, photo, each in zip(names, photos, answers, strict=True)]
        if self.drawings:
            with writing(self.drawings):
                for each, photo in zip(found, photos, strict=True):
                    storage.write_bytes(drawing_path(self.drawings, each.name), _drawing(photo, each.detections))
        return found

    def __call__(self, shard: int, records: list[Row], photos: list[Photo]) -> Row:
        rows = [asdict(each) for each in self.find([record["name"] for record in records], photos)]
        with writing(self.tables):
            storage.write_rows(storage.shard_path(self.tables, shard), rows, SCHEMA)
        return {}


def drawing_path(folder: str, name: str) -> str:
    """The photo's own suffix stays in the name, so `a.jpg` and `a.png` differ and no photo is overwritten."""
    parts = [part for part in PurePosixPath(name).parts if part not in ("/", "..")]
    return f"{folder}/{'/'.join(parts)}{DRAWING_SUFFIX}"


def is_drawing(name: str) -> bool:
    return name.endswith(DRAWING_SUFFIX) and is_image_name(name.removesuffix(DRAWING_SUFFIX))


def _drawing(photo: Photo, detections: list[Detection]) -> bytes:
    content = io.BytesIO()
    draw_boxes(photo, [(each.name, each.score, each.box) for each in detections]).save(content, "JPEG", quality=90)
    return content.getvalue()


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
