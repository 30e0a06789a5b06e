"""Reading and writing COCO dataset files."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, NotRequired

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from bfdet_ray.data.names import MAX_NAME_LENGTH, name_key
from bfdet_ray.errors import BFDetError, describe, one_line
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.storage import Row

Id = Annotated[int, Field(ge=-(2**63), lt=2**63)]
# Fields that are not named here are carried through unchanged.
_open_record = with_config(ConfigDict(extra="allow", allow_inf_nan=False))


@_open_record
class CocoImage(TypedDict):
    id: Id
    file_name: str
    width: NotRequired[int | None]
    height: NotRequired[int | None]


@_open_record
class CocoAnnotation(TypedDict):
    id: NotRequired[Id | None]
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    area: NotRequired[float | None]
    iscrowd: NotRequired[int | None]


@_open_record
class CocoCategory(TypedDict):
    id: Id
    name: Annotated[str, Field(max_length=MAX_NAME_LENGTH)]


@_open_record
class CocoFile(TypedDict):
    images: list[CocoImage]
    annotations: NotRequired[list[CocoAnnotation]]
    categories: NotRequired[list[CocoCategory]]


def parse_coco(content: bytes, source: str) -> Row:
    """A COCO dataset whose ids are distinct and refer to something. Every annotation has an id, area and iscrowd."""
    try:
        dataset: Row = {
            "annotations": [],
            "categories": [],
            **TypeAdapter(CocoFile).validate_python(json.loads(content)),
        }
    except ValidationError as error:
        raise BFDetError(f"{source} is not a COCO dataset file: {describe(error)}") from None
    except (ValueError, RecursionError) as error:
        raise BFDetError(f"{source} is not valid JSON: {one_line(error)}") from None
    images, annotations, categories = dataset["images"], dataset["annotations"], dataset["categories"]
    used = {annotation["category_id"] for annotation in annotations}
    for what, values in {
        "image id": [image["id"] for image in images],
        "file name": [image["file_name"] for image in images],
        "category id": [category["id"] for category in categories],
        "class name": [name_key(category["name"]) for category in categories if category["id"] in used],
        "annotation id": [annotation["id"] for annotation in annotations if annotation.get("id") is not None],
    }.items():
        if repeated := [value for value, count in Counter(values).items() if count > 1]:
            raise BFDetError(f"{source}: the {what} {repeated[0]!r} is used more than once")
    for field, records in (("image_id", images), ("category_id", categories)):
        if unknown := {annotation[field] for annotation in annotations} - {record["id"] for record in records}:
            raise BFDetError(f"{source}: an annotation has {field} {min(unknown)}, which the file does not list")
    for category in categories:
        if category["id"] in used and not name_key(category["name"]):
            raise BFDetError(f"{source}: category {category['id']} has boxes but no name")
    next_id = max((annotation.get("id") or 0 for annotation in annotations), default=0) + 1
    for offset, annotation in enumerate(annotations):
        defaults = {"id": next_id + offset, "area": annotation["bbox"][2] * annotation["bbox"][3], "iscrowd": 0}
        annotation.update({field: value for field, value in defaults.items() if annotation.get(field) is None})
    return dataset


def scored_annotation(number: int, image_id: int, category_id: int, box: Sequence[float], score: float) -> Row:
    """A COCO annotation for a box (x1, y1, x2, y2) that a model found."""
    x1, y1, x2, y2 = (round(edge, 2) for edge in box)
    width, height = round(x2 - x1, 2), round(y2 - y1, 2)
    return {
        "id": number,
        "image_id": image_id,
        "category_id": category_id,
        "bbox": [x1, y1, width, height],
        "area": round(width * height, 2),
        "iscrowd": 0,
        "score": round(score, 5),
    }


def write_coco(location: str, header: Row, images: Iterable[Row], annotations: Iterable[Row]) -> None:
    """Streams the two long lists, so that a large dataset is never held whole."""
    info = {**header.get("info", {}), "format_version": storage.FORMAT_VERSION}
    with storage.open_write(location) as file:
        file.write(json.dumps({**header, "info": info})[:-1].encode())
        for name, records in (("images", images), ("annotations", annotations)):
            file.write(f',\n"{name}": ['.encode())
            for number, record in enumerate(records):
                file.write(((",\n" if number else "\n") + json.dumps(record)).encode())
            file.write(b"\n]")
        file.write(b"}\n")
