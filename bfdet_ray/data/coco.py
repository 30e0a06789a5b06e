"""Reading and writing COCO dataset files."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, NotRequired

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from pydantic_core import PydanticSerializationError, to_json
from typing_extensions import TypedDict

from bfdet_ray.data.names import MAX_NAME_LENGTH, name_key
from bfdet_ray.errors import BFDetError, describe, one_line
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.storage import Row

Id = Annotated[int, Field(ge=-(2**63), lt=2**63)]
# The fields in which an image lists classes: LVIS's two, and Detic's.
CLASS_LISTS = ("neg_category_ids", "not_exhaustive_category_ids", "pos_category_ids")
# Fields that are not named here are carried through unchanged.
_open_record = with_config(ConfigDict(extra="allow", allow_inf_nan=False))


@_open_record
class CocoImage(TypedDict):
    id: Id
    file_name: NotRequired[str | None]
    width: NotRequired[int | None]
    height: NotRequired[int | None]
    neg_category_ids: NotRequired[list[Id] | None]
    not_exhaustive_category_ids: NotRequired[list[Id] | None]
    pos_category_ids: NotRequired[list[Id] | None]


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


@_open_record
class Caption(TypedDict):
    image_id: Id
    caption: str


@_open_record
class CaptionsFile(TypedDict):
    images: list[CocoImage]
    annotations: list[Caption]


@_open_record
class ImageLabelsFile(TypedDict):
    images: list[CocoImage]
    categories: list[CocoCategory]


def parse_coco(content: bytes, source: str, packed: bool = False) -> Row:
    """A COCO dataset whose ids are distinct and refer to something. Every annotation has an id, area and iscrowd.

    With `packed`, each segmentation stays JSON, in bytes: as lists of floats, LVIS's would take five times the memory.
    """
    parsed = _parse(content, source, CocoFile, "dataset", _pack if packed else None)
    dataset: Row = {"annotations": [], "categories": [], **parsed}
    annotations, categories = dataset["annotations"], dataset["categories"]
    used = {box["category_id"] for box in annotations}
    _check_categories(source, categories, used, "an annotation", "boxes")
    _check_distinct(source, "class name", (name_key(entry["name"]) for entry in categories if entry["id"] in used))
    _check_distinct(source, "annotation id", (box["id"] for box in annotations if box.get("id") is not None))
    _check_listed(source, "an annotation has image_id", {box["image_id"] for box in annotations}, dataset["images"])
    next_id = max((annotation.get("id") or 0 for annotation in annotations), default=0) + 1
    for offset, annotation in enumerate(annotations):
        defaults = {"id": next_id + offset, "area": annotation["bbox"][2] * annotation["bbox"][3], "iscrowd": 0}
        annotation.update({field: value for field, value in defaults.items() if annotation.get(field) is None})
    return dataset


def parse_captions(content: bytes, source: str) -> Row:
    """A COCO captions file whose captions all belong to a listed image."""
    dataset = _parse(content, source, CaptionsFile, "captions")
    used = {caption["image_id"] for caption in dataset["annotations"]}
    _check_listed(source, "a caption has image_id", used, dataset["images"])
    return dataset


def parse_image_labels(content: bytes, source: str) -> Row:
    """A COCO file in Detic's form, whose images name their classes in `pos_category_ids`."""
    dataset = _parse(content, source, ImageLabelsFile, "image labels", _pack)
    used = {label for image in dataset["images"] for label in image.get("pos_category_ids") or []}
    if not used:
        raise BFDetError(f"{source} has no image labels: none of its images has pos_category_ids")
    _check_categories(source, dataset["categories"], used, "an image", "images")
    return dataset


def image_paths(image: Row) -> list[str]:
    """Where the photo may be, below the image folder. LVIS v1 gives only a URL, which ends `train2017/x.jpg`."""
    url = image.get("coco_url")
    parts = url.split("/") if isinstance(url, str) else [""]
    return [path for path in (image.get("file_name"), "/".join(parts[-2:]), parts[-1]) if path]


def annotations_json(annotations: Iterable[Row]) -> str:
    """Packed annotations as a JSON list. Their segmentations are spliced in, which is far quicker than parsing them."""
    texts = []
    for annotation in annotations:
        rest = dict(annotation)
        packed = rest.pop("segmentation", None)
        text = json.dumps(rest, default=json.loads)
        texts.append(f'{text[:-1]}, "segmentation": {packed.decode()}}}' if packed else text)
    return f"[{', '.join(texts)}]"


def _pack(record: Row) -> Row:
    if "segmentation" in record and "image_id" in record and "bbox" in record:
        try:
            record["segmentation"] = to_json(record["segmentation"])  # Several times as fast as json.dumps.
        except PydanticSerializationError:  # Broken text or deep nesting, which no mask has.
            record["segmentation"] = b"[]"
    return record


def _parse(content: bytes, source: str, form: Any, what: str, hook: Callable[[Row], Row] | None = None) -> Row:
    """A file of the given form, whose images each have their own id and name."""
    try:
        dataset: Row = TypeAdapter(form).validate_python(json.loads(content, object_hook=hook))
    except ValidationError as error:
        raise BFDetError(f"{source} is not a COCO {what} file: {describe(error)}") from None
    except (ValueError, RecursionError) as error:
        raise BFDetError(f"{source} is not valid JSON: {one_line(error)}") from None
    for image in dataset["images"]:
        if not image_paths(image):
            raise BFDetError(f"{source}: image {image['id']} has neither a file_name nor a coco_url")
    _check_distinct(source, "image id", (image["id"] for image in dataset["images"]))
    _check_distinct(source, "file name", (image_paths(image)[0] for image in dataset["images"]))
    return dataset


def _check_categories(source: str, categories: list[Row], used: set[int], user: str, uses: str) -> None:
    _check_distinct(source, "category id", (category["id"] for category in categories))
    _check_listed(source, f"{user} has category_id", used, categories)
    for category in categories:
        if category["id"] in used and not name_key(category["name"]):
            raise BFDetError(f"{source}: category {category['id']} has {uses} but no name")


def _check_distinct(source: str, what: str, values: Iterable[object]) -> None:
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise BFDetError(f"{source}: the {what} {repeated[0]!r} is used more than once")


def _check_listed(source: str, what: str, used: set[int], records: list[Row]) -> None:
    if unknown := used - {record["id"] for record in records}:
        raise BFDetError(f"{source}: {what} {min(unknown)}, which the file does not list")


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
