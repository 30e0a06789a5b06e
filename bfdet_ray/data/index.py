"""The index: each readable photo with its size and known boxes, in Parquet shards. Novel classes stop here."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa

from bfdet_ray.data.checking import check_source, read_dataset, read_photos, too_many_skipped
from bfdet_ray.data.coco import CLASS_LISTS
from bfdet_ray.data.contents import SHARD_SIZE, Classes, Contents, Selection
from bfdet_ray.data.photos import each_photo
from bfdet_ray.data.source import Source
from bfdet_ray.runtime import console, storage
from bfdet_ray.runtime.storage import Row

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


def build_index(source: Source, selection: Selection, max_unreadable: float, folder: str) -> Row:
    """Check and index in one step, outside a run."""
    with tempfile.TemporaryDirectory() as checked:
        skipped = check_source(source, selection, max_unreadable, checked)["skipped"]
        return write_index(source, selection, checked, skipped, folder)


def write_index(
    source: Source, selection: Selection, checked: str, skipped: list[str], folder: str, only_split: bool = False
) -> Row:
    """Write the shards, with no trace of the held-out and ignored classes. It opens no photo."""
    dataset, photos = read_dataset(source, checked), read_photos(checked)
    if only_split:
        photos = photos.filter(photos["validation"])
    contents = Contents(dataset, Classes(dataset, selection), photos)
    write_shards(_records(contents), SCHEMA, folder)
    return contents.summary(source.images, skipped)


def write_shards(records: Iterator[Row], schema: pa.Schema, folder: str) -> list[int]:
    """The size of each shard written. Only one is held at a time."""
    sizes: list[int] = []
    while shard := list(islice(records, SHARD_SIZE)):
        storage.write_rows(storage.shard_path(folder, len(sizes)), shard, schema)
        sizes.append(len(shard))
    return sizes


def report_skipped(skipped: list[str], total: int, max_unreadable: float, earlier: int = 0) -> None:
    """Name each unreadable image, and stop if there are too many with the `earlier` ones."""
    too_many_skipped(skipped, total, max_unreadable, earlier)
    console.say_first("skipped", skipped, "more images, which the output lists")


def _records(contents: Contents) -> Iterator[Row]:
    dataset, classes = contents.dataset, contents.classes
    kept = np.flatnonzero(contents.is_placed & classes.kept)
    kept = kept[np.argsort(contents.rows[kept], kind="stable")]
    starts = np.searchsorted(contents.rows[kept], np.arange(len(contents.photos) + 1))
    images = iter(dataset.images)  # The photos are in their order.
    for row, photo in enumerate(each_photo(contents.photos)):
        image = _without_classes(next(each for each in images if each["id"] == photo["image_id"]), classes.hidden_ids)
        found = {"file_name": image.get("file_name") or photo["file_name"]}
        found |= {"width": photo["width"], "height": photo["height"]}
        own = kept[starts[row] : starts[row + 1]]
        boxes = own[contents.is_box[own]]
        objects = boxes[~contents.is_crowd[boxes]]
        yield photo | {
            "boxes": contents.clipped[objects].tolist(),
            "names": [classes.names[number] for number in dataset.category_ids[objects].tolist()],
            "segmentations": [contents.segmentation(number) for number in objects.tolist()],
            "crowds": contents.clipped[boxes[contents.is_crowd[boxes]]].tolist(),
            "image_json": json.dumps(image | found),
            "annotations_json": dataset.to_json(own.tolist()),
        }


def _without_classes(image: Row, ids: set[int]) -> Row:
    lists = {field: image[field] for field in CLASS_LISTS if image.get(field)}
    return image | {field: [number for number in listed if number not in ids] for field, listed in lists.items()}
