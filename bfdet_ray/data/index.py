"""The index: each readable photo with its size and known boxes, in Parquet shards. Novel classes stop here."""

from __future__ import annotations

import hashlib
import json
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import PurePosixPath

import pyarrow as pa

from bfdet_ray.data.coco import CLASS_LISTS, annotations_json, image_paths, parse_coco
from bfdet_ray.data.images import UnreadableImage, is_image_name, upright_size
from bfdet_ray.data.names import clean, name_key, split_names, without
from bfdet_ray.data.segmentations import usable_segmentation
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import console, storage
from bfdet_ray.runtime.storage import Row

SHARD_SIZE = 32
MOST_NAMED = 20
BOXES = pa.list_(pa.list_(pa.float32()))
PHOTO_COLUMNS = {
    "image_id": pa.int64(),
    "position": pa.int64(),
    "file_name": pa.string(),
    "stamp": pa.string(),
    "width": pa.int32(),
    "height": pa.int32(),
}
SCHEMA = pa.schema(
    {
        **PHOTO_COLUMNS,
        "boxes": BOXES,
        "names": pa.list_(pa.string()),
        # For each box, its polygons or RLE as JSON, or "" if it has none that can be drawn.
        "segmentations": pa.list_(pa.string()),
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
    digest: str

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
        digest = hashlib.sha256()
        if annotations:
            with storage.open_read(annotations) as file:
                while block := file.read(2**24):
                    digest.update(block)
        return cls(images, annotations, stamps, digest.hexdigest())

    @property
    def key(self) -> str:
        return storage.fingerprint(self.images, self.stamps, self.digest)

    @cached_property
    def by_spelling(self) -> dict[str, str]:
        return {_spelling(name): name for name in self.stamps}

    def find(self, image: Row) -> str:
        """The path below the image folder of a COCO image record: the first that exists, or else the first."""
        paths = image_paths(image)
        for path in paths:
            if found := path if path in self.stamps else self.by_spelling.get(_spelling(path)):
                return found
        return paths[0]


@dataclass(frozen=True)
class Selection:
    """What the index leaves out of an annotation file."""

    held_out: Sequence[str] = ()
    hold_out_rare: bool = False
    ignored: Sequence[str] = ()
    skip_empty: bool = False


def build_index(source: Source, selection: Selection, max_unreadable: float, folder: str) -> Row:
    """Write the shards, with no trace of the held-out and ignored classes. Reads only the images' headers."""
    dataset = _dataset(source)
    held_out = _held_out(source, dataset["categories"], selection)
    hidden = {name_key(name) for name in (*held_out, *selection.ignored)}
    categories = [category for category in dataset["categories"] if name_key(category["name"]) not in hidden]
    names = {category["id"]: clean(category["name"]) for category in categories}
    hidden_ids = {category["id"] for category in dataset["categories"]} - names.keys()
    annotations = defaultdict(list)
    for annotation in dataset["annotations"]:
        if annotation["category_id"] in names:
            annotations[annotation["image_id"]].append(annotation)

    images = [_without_classes(image, hidden_ids) for image in dataset["images"]]
    lvis = any(image.get("neg_category_ids") is not None for image in images)
    # LVIS scores a detection on an empty photo as false when its class is among the photo's negatives.
    if selection.skip_empty and (held_out or not lvis):
        images = [image for image in images if image["id"] in annotations]
        if not images:
            raise BFDetError(f"data.skip_empty leaves no photo of {source.annotations}: none has a box that is used")
    photos, skipped = readable_photos(source, images, max_unreadable)
    image_counts: Counter[str] = Counter()
    segmented = False

    def records() -> Iterator[Row]:
        nonlocal segmented
        for image, photo in photos:
            record = _record(image, photo, annotations[image["id"]], names)
            image_counts.update(set(record["names"]))
            segmented = segmented or any(record["segmentations"])
            yield record

    shard_sizes = write_shards(records(), SCHEMA, folder)
    # A class that is listed but has no box is not known: nothing would teach it.
    annotated = [name for name in dict.fromkeys(names.values()) if name in image_counts]
    return {
        "images": source.images,
        "shard_sizes": shard_sizes,
        "skipped": skipped,
        "annotated": annotated,
        "image_counts": {name: image_counts[name] for name in annotated},
        "held_out": held_out,
        "lvis": lvis,
        "segmented": segmented,
        "categories": categories,
        "listed": sorted({name_key(category["name"]) for category in dataset["categories"]}),
        "licenses": dataset.get("licenses", []),
        "last_category_id": max((category["id"] for category in dataset["categories"]), default=0),
        "last_annotation_id": max((annotation["id"] for annotation in dataset["annotations"]), default=0),
    }


def readable_photos(
    source: Source, images: list[Row], max_unreadable: float
) -> tuple[list[tuple[Row, Row]], list[str]]:
    """Each COCO image record that can be used with its `PHOTO_COLUMNS`, and why each of the others cannot."""
    photos: list[tuple[Row, Row]] = []
    skipped: list[str] = []
    with ThreadPoolExecutor(16) as threads:
        for image, photo in zip(images, threads.map(partial(_photo, source), images), strict=True):
            if isinstance(photo, str):
                skipped.append(photo)
            else:
                photos.append((image, photo | {"position": len(photos)}))
    report_skipped(skipped, len(images), max_unreadable)
    return photos, skipped


def write_shards(records: Iterator[Row], schema: pa.Schema, folder: str) -> list[int]:
    """The size of each shard written. Only one is held at a time."""
    sizes: list[int] = []
    while shard := list(islice(records, SHARD_SIZE)):
        storage.write_rows(storage.shard_path(folder, len(sizes)), shard, schema)
        sizes.append(len(shard))
    return sizes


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


def _dataset(source: Source) -> Row:
    if not source.annotations:
        images = [{"id": number, "file_name": name} for number, name in enumerate(source.stamps, 1)]
        return {"images": images, "annotations": [], "categories": []}
    dataset = parse_coco(storage.read_bytes(source.annotations), source.annotations, packed=True)
    if not dataset["images"]:
        raise BFDetError(f"{source.annotations} lists no images")
    return dataset


def _held_out(source: Source, categories: list[Row], selection: Selection) -> list[str]:
    """The given names, then the rare ones."""
    names = list(selection.held_out)
    if selection.hold_out_rare:
        if not any(category.get("frequency") in ("r", "c", "f") for category in categories):
            raise BFDetError(
                f"data.hold_out_rare needs an LVIS file, but no category of {source.annotations or source.images} "
                "has a frequency (r, c or f): name the classes in data.novel instead"
            )
        rare = split_names([category["name"] for category in categories if category.get("frequency") == "r"])
        names += without(rare, [*names, *selection.ignored])
    return names


def _without_classes(image: Row, ids: set[int]) -> Row:
    lists = {field: image[field] for field in CLASS_LISTS if image.get(field)}
    return image | {field: [number for number in listed if number not in ids] for field, listed in lists.items()}


def _photo(source: Source, image: Row) -> Row | str:
    """The photo's columns, with its upright size, or why it cannot be used."""
    name = source.find(image)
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
    return {
        "image_id": image["id"],
        "file_name": name,
        "stamp": source.stamps[name],
        "width": size[0],
        "height": size[1],
    }


def _record(image: Row, photo: Row, annotations: list[Row], names: dict[int, str]) -> Row:
    width, height = photo["width"], photo["height"]
    record: Row = {**photo, "boxes": [], "names": [], "segmentations": [], "crowds": []}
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
            record["segmentations"].append(usable_segmentation(annotation.get("segmentation", b"[]"), width, height))
    found = {"file_name": image.get("file_name") or photo["file_name"], "width": width, "height": height}
    return record | {"image_json": json.dumps(image | found), "annotations_json": annotations_json(annotations)}
