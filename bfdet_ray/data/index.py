"""The index: each readable photo with its size and known boxes, in Parquet shards. Novel classes stop here."""

from __future__ import annotations

import hashlib
import json
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import PurePosixPath

import pyarrow as pa

from bfdet_ray.data.coco import parse_coco
from bfdet_ray.data.images import UnreadableImage, is_image_name, upright_size
from bfdet_ray.data.names import clean, name_key
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import console, storage
from bfdet_ray.runtime.storage import Row

SHARD_SIZE = 32
MOST_NAMED = 20
BOXES = pa.list_(pa.list_(pa.float32()))
SCHEMA = pa.schema(
    {
        "image_id": pa.int64(),
        "position": pa.int64(),
        "file_name": pa.string(),
        "stamp": pa.string(),
        "width": pa.int32(),
        "height": pa.int32(),
        "boxes": BOXES,
        "names": pa.list_(pa.string()),
        "crowds": BOXES,
        # The user's own records as JSON, to be written back unchanged.
        "image_json": pa.string(),
        "annotations_json": pa.string(),
    }
)


@dataclass(frozen=True)
class Source:
    """A folder of photos as it is now, with its annotation file if it has one."""

    images: str
    annotations: str | None
    stamps: dict[str, str]
    content: bytes

    @classmethod
    def scan(cls, images: str, annotations: str | None) -> Source:
        if not storage.is_folder(images):
            problem = "is a file, not a folder" if storage.exists(images) else "does not exist"
            raise BFDetError(f"the image folder {images} {problem}")
        if annotations and (storage.is_folder(annotations) or not storage.exists(annotations)):
            raise BFDetError(f"the annotation file {annotations} does not exist, or is a folder")
        stamps = {name: stamp for name, stamp in storage.list_files(images).items() if is_image_name(name)}
        if not stamps:
            raise BFDetError(f"the image folder {images} holds no images")
        return cls(images, annotations, stamps, storage.read_bytes(annotations) if annotations else b"")

    @property
    def key(self) -> str:
        return storage.fingerprint(self.images, self.stamps, hashlib.sha256(self.content).hexdigest())

    @cached_property
    def by_spelling(self) -> dict[str, str]:
        return {_spelling(name): name for name in self.stamps}


def build_index(source: Source, held_out: Sequence[str], max_unreadable: float, folder: str) -> Row:
    """Write the shards, leaving out the `held_out` classes. Reads only the images' headers."""
    if source.annotations:
        dataset = parse_coco(source.content, source.annotations)
        if not dataset["images"]:
            raise BFDetError(f"{source.annotations} lists no images")
    else:
        images = [{"id": number, "file_name": name} for number, name in enumerate(source.stamps, 1)]
        dataset = {"images": images, "annotations": [], "categories": []}
    hidden = {name_key(name) for name in held_out}
    categories = [category for category in dataset["categories"] if name_key(category["name"]) not in hidden]
    names = {category["id"]: clean(category["name"]) for category in categories}
    annotations = defaultdict(list)
    for annotation in dataset["annotations"]:
        if annotation["category_id"] in names:
            annotations[annotation["image_id"]].append(annotation)

    records: list[Row] = []
    skipped: list[str] = []
    with ThreadPoolExecutor(16) as threads:
        for image, size in zip(dataset["images"], threads.map(partial(_size, source), dataset["images"]), strict=True):
            if isinstance(size, str):
                skipped.append(size)
            else:
                records.append(_record(source, image, size, annotations[image["id"]], names, len(records)))
    report_skipped(skipped, len(dataset["images"]), max_unreadable)

    shards = [records[start : start + SHARD_SIZE] for start in range(0, len(records), SHARD_SIZE)]
    for number, shard in enumerate(shards):
        storage.write_rows(storage.shard_path(folder, number), shard, SCHEMA)
    boxed = {name for record in records for name in record["names"]}
    return {
        "images": source.images,
        "shard_sizes": [len(shard) for shard in shards],
        "skipped": skipped,
        # A class that is listed but has no box is not known: nothing would teach it.
        "annotated": [name for name in dict.fromkeys(names.values()) if name in boxed],
        "categories": categories,
        "listed": sorted({name_key(category["name"]) for category in dataset["categories"]}),
        "licenses": dataset.get("licenses", []),
        "last_category_id": max((category["id"] for category in dataset["categories"]), default=0),
        "last_annotation_id": max((annotation["id"] for annotation in dataset["annotations"]), default=0),
    }


def report_skipped(skipped: list[str], total: int, max_unreadable: float, earlier: int = 0) -> None:
    """Name each unreadable image, and stop if there are too many with the `earlier` ones."""
    count = len(skipped) + earlier
    if count == total or count > max(1, max_unreadable * total):
        example = f", such as {skipped[0]}" if skipped else ""
        raise BFDetError(f"{count} of {total} images cannot be read (over data.max_unreadable){example}")
    for line in skipped[:MOST_NAMED]:
        console.say(f"skipped {line}")
    if len(skipped) > MOST_NAMED:
        console.say(f"skipped {len(skipped) - MOST_NAMED} more images, which the report lists")


def _spelling(path: str) -> str:
    """Windows tools write backslashes, and macOS writes accents as separate characters."""
    return unicodedata.normalize("NFC", str(PurePosixPath(path.replace("\\", "/"))))


def _file_name(source: Source, image: Row) -> str:
    """The path below the image folder."""
    name: str = image["file_name"]
    return name if name in source.stamps else source.by_spelling.get(_spelling(name), name)


def _size(source: Source, image: Row) -> tuple[int, int] | str:
    """The upright size, or why the image cannot be used."""
    name = _file_name(source, image)
    location = f"{source.images}/{name}"
    if name not in source.stamps:
        return f"{location}: no such image in the folder"
    try:
        size = upright_size(location)
    except UnreadableImage as error:
        return str(error)
    declared = (image.get("width") or size[0], image.get("height") or size[1])
    if declared != size:
        return f"{location}: it is {size[0]}x{size[1]} when upright, but annotated as {declared[0]}x{declared[1]}"
    return size


def _record(
    source: Source, image: Row, size: tuple[int, int], annotations: list[Row], names: dict[int, str], position: int
) -> Row:
    width, height = size
    name = _file_name(source, image)
    record: Row = {"boxes": [], "names": [], "crowds": []}
    for annotation in annotations:
        x, y, box_width, box_height = annotation["bbox"]
        box = [max(x, 0), max(y, 0), min(x + box_width, width), min(y + box_height, height)]
        if box[2] <= box[0] or box[3] <= box[1]:
            continue
        if annotation["iscrowd"]:
            record["crowds"].append(box)
        else:
            record["boxes"].append(box)
            record["names"].append(names[annotation["category_id"]])
    return record | {
        "image_id": image["id"],
        "position": position,
        "file_name": name,
        "stamp": source.stamps[name],
        "width": width,
        "height": height,
        "image_json": json.dumps({**image, "width": width, "height": height}),
        "annotations_json": json.dumps(annotations),
    }
