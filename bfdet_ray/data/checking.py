"""Checking one set of photos and annotations, and keeping what was learnt for the index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bfdet_ray.data.coco import Dataset, read_coco
from bfdet_ray.data.contents import Classes, Contents, Selection, is_lvis
from bfdet_ray.data.names import name_key
from bfdet_ray.data.photos import readable_photos
from bfdet_ray.data.problems import Findings
from bfdet_ray.data.source import Source
from bfdet_ray.data.split import choose_validation
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.storage import Row

PHOTOS_FILE, CONVERTED_FILE = "photos.parquet", "coco.json"
# Tools round, so a box that is over the edge by less than this many pixels is not worth a word.
SLACK = 1.5
MOST_BAD_BOXES = 10_000


def check_source(
    source: Source, selection: Selection, max_unreadable: float, folder: str, share: float = 0, seed: int = 0
) -> Row:
    """The index's summary, and `checked` for what only checks need. It raises `BadData` with every problem."""
    dataset = _converted(source) if source.labels else read_dataset(source, folder)
    findings = dataset.findings
    try:
        contents = _contents(source, dataset, selection, max_unreadable)
    except BFDetError as error:
        findings.errors.append(str(error))
    findings.stop_on_errors()
    by_class, classes = contents.rows_by_class, contents.classes
    keys = {category["id"]: name_key(category["name"]) for category in dataset.categories}
    held_out = set(map(name_key, classes.held_out))
    novel = {keys[number]: rows for number, rows in by_class.items() if keys[number] in held_out}
    known = [rows for number, rows in by_class.items() if number in classes.names]
    split = np.zeros(len(contents.photos), bool)
    if share:
        split = choose_validation(contents.photos["file_name"].to_pylist(), known, novel.values(), share, seed)
    photos = contents.photos.append_column("validation", pa.array(split))
    with storage.open_write(f"{folder}/{PHOTOS_FILE}") as file:
        pq.write_table(photos.replace_schema_metadata({"format_version": str(storage.FORMAT_VERSION)}), file)
    if source.labels:
        storage.write_bytes(f"{folder}/{CONVERTED_FILE}", dataset.content)
    has_own_ids = not (source.labels and source.labels.is_voc)
    checked = {
        "warnings": findings.warnings,
        "class_ids": [[number, keys[number]] for number in by_class if has_own_ids],
        "split": int(split.sum()),
        "unscored": sorted(held_out - {name for name, rows in novel.items() if split[rows].any()}),
    }
    return contents.summary(source.images, findings.skipped) | {"checked": checked}


def read_dataset(source: Source, checked: str) -> Dataset:
    """A folder of labels is read as its check, in the folder `checked`, has converted it."""
    if not source.annotations:
        return Dataset(source.images, _Numbered(list(source.stamps)))
    location = f"{checked}/{CONVERTED_FILE}" if source.labels else source.annotations
    return read_coco(storage.read_bytes(location), source.annotations)


def read_photos(checked: str, columns: list[str] | None = None) -> pa.Table:
    with storage.open_read(f"{checked}/{PHOTOS_FILE}") as file:
        return pq.ParquetFile(file).read(columns, use_threads=False)


def too_many_skipped(skipped: list[str], total: int, max_unreadable: float, earlier: int = 0) -> None:
    count = len(skipped) + earlier
    if count == total or count > max(1, max_unreadable * total):
        example = f", such as {skipped[0]}" if skipped else ""
        raise BFDetError(f"{count} of {total} images cannot be read (over data.max_unreadable){example}")


class _Numbered(Sequence[Row]):
    """The image records of a folder without annotations, made as they are asked for."""

    def __init__(self, names: list[str]) -> None:
        self.names = names

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, row: Any) -> Any:
        return {"id": row + 1, "file_name": self.names[row]}


def _converted(source: Source) -> Dataset:
    from bfdet_ray.data.voc import read_voc
    from bfdet_ray.data.yolo_labels import read_yolo

    assert source.labels
    return (read_voc if source.labels.is_voc else read_yolo)(source, source.labels)


def _contents(source: Source, dataset: Dataset, selection: Selection, max_unreadable: float) -> Contents:
    classes, images, findings = Classes(dataset, selection), dataset.images, dataset.findings
    if not images:
        findings.stop_on_errors()
        if findings.skipped:
            too_many_skipped(findings.skipped, len(findings.skipped), max_unreadable)
        raise BFDetError(f"{source.annotations} lists no images")
    # LVIS scores a detection on an empty photo as false when its class is among the photo's negatives.
    if selection.skip_empty and (classes.held_out or not is_lvis(dataset)):
        used = set(np.unique(dataset.image_ids[classes.kept]).tolist())
        if not (images := [image for image in images if image["id"] in used]):
            raise BFDetError(f"data.skip_empty leaves no photo of {source.annotations}: none has a box that is used")
    photos = readable_photos(source, images, findings)
    if len(photos):
        contents = Contents(dataset, classes, photos)
        _check_boxes(contents, findings)
    too_many_skipped(findings.skipped, len(photos) + len(findings.skipped), max_unreadable)
    return contents


def _check_boxes(contents: Contents, findings: Findings) -> None:
    dataset, corners, placed = contents.dataset, contents.corners, contents.is_placed
    if len(corners) and corners.max() <= 2 and (corners % 1).any() and not dataset.places:
        findings.errors.append(f"{dataset.source}: its boxes are shares of the photo, but COCO's are in pixels")
    is_over = (np.abs(corners - contents.clipped) > SLACK).any(1)
    bad = np.flatnonzero(placed & (is_over | ~contents.is_box))
    if len(bad) >= 10 and len(bad) > placed.sum() / 3:
        advice = "were the photos resized?" + " Are its boxes x, y, width, height?" * (not dataset.places)
        findings.warnings.append(f"{dataset.source}: {len(bad):,} of {placed.sum():,} boxes do not fit: {advice}")
    for number in bad[:MOST_BAD_BOXES].tolist():
        box, (width, height) = dataset.annotations[number].bbox, contents.sizes[number]
        photo = f"{contents.photos['file_name'][contents.rows[number]]} ({width}x{height})"
        if contents.is_box[number]:
            problem = f"reaches outside {photo}, and is clipped for training"
        else:
            problem = f"{'has no area on' if min(box[2:]) <= 0 else 'is outside'} {photo}, and is not trained on"
        findings.warnings.append(f"{dataset.place(number)}: the box [{', '.join(f'{n:g}' for n in box)}] {problem}")
    if len(bad) > MOST_BAD_BOXES:
        findings.warnings.append(f"{dataset.source}: {len(bad) - MOST_BAD_BOXES:,} more boxes do not fit their photos")
