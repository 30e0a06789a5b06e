"""A model at work for `predict`: it detects, and draws."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import asdict

from bfdet_ray import load
from bfdet_ray.data.images import Photo, UnreadableImage, load_photo
from bfdet_ray.errors import BFDetError
from bfdet_ray.reporting.drawing import draw_boxes
from bfdet_ray.runtime import console, storage
from bfdet_ray.runtime.storage import Row
from bfdet_ray.shipping.files import ImageFile, drawing_path
from bfdet_ray.shipping.found import SCHEMA, Found
from bfdet_ray.shipping.questions import Detection, Question
from bfdet_ray.shipping.targets import writing


class Finder:
    """Holds the model, in this process or in one of Ray's. `drawings` and `tables` are folders."""

    def __init__(self, model: str, question: Question, drawings: str | None, tables: str = "") -> None:
        self.model, self.question, self.drawings, self.tables = load(model), question, drawings, tables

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


def find_here(finder: Finder, files: Sequence[ImageFile]) -> tuple[list[Found], list[str]]:
    """What is found in this process, and a line for each photo that cannot be read."""
    found: list[Found] = []
    skipped, size = [], finder.model.batch_size
    with console.progress("predict", len(files), "photo") as bar:
        for start in range(0, len(files), size):
            part, photos = files[start : start + size], {}
            for file in part:
                try:
                    photos[file.name] = load_photo(file.location)
                except UnreadableImage as error:
                    skipped.append(str(error))
                    console.say(f"skipped {error}")
            found += finder.find(list(photos), list(photos.values()))
            bar.update(len(part))
    if not found:
        raise BFDetError("none of the images can be read")
    return found, skipped


def _drawing(photo: Photo, detections: list[Detection]) -> bytes:
    content = io.BytesIO()
    draw_boxes(photo, [(each.name, each.score, each.box) for each in detections]).save(content, "JPEG", quality=90)
    return content.getvalue()
