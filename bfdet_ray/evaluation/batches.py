"""The index and the predictions, joined shard by shard into what COCO's evaluators read."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from bfdet_ray.data.segmentations import sound_segmentation
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.storage import Row

Kind = Literal["bbox", "segm"]
Floats = NDArray[np.float64]
# Precision [IoU, recall, class, size] and recall [IoU, class, size, detection limit], -1 where there is no object.
Curves = tuple[Floats, Floats]
IMAGE, BOX, SCORE, CLASS = 0, slice(1, 5), 5, 6
LVIS_LISTS = ("neg_category_ids", "not_exhaustive_category_ids")


@dataclass(frozen=True)
class Batch:
    """Some photos with their annotations and detections. Every id is one that `numbers` gave."""

    images: list[Row]
    truth: list[Row]
    found: Floats  # [N, 7]: image, x, y, width, height, score, class
    masks: pa.Array | None = None  # N compressed RLE strings, left in Arrow because LVIS's rules drop most of them

    def take(self, rows: NDArray[np.intp]) -> Batch:
        return replace(self, found=self.found[rows], masks=None if self.masks is None else self.masks.take(rows))

    def mask_results(self) -> list[Row]:
        """They have no `bbox`, so that the evaluators take the area from the mask."""
        assert self.masks is not None
        sizes = {image["id"]: [image["height"], image["width"]] for image in self.images}
        images, classes = self.found[:, [IMAGE, CLASS]].T.astype(int).tolist()
        columns = zip(images, classes, self.found[:, SCORE].tolist(), self.masks.to_pylist(), strict=True)
        return [
            {"image_id": i, "category_id": c, "score": score, "segmentation": {"size": sizes[i], "counts": counts}}
            for i, c, score, counts in columns
        ]


def numbers(ids: Iterable[int]) -> dict[int, int]:
    """Ids from 1, since the evaluators read 0 as "no match". The order stays, since it breaks ties in score."""
    return {each: number for number, each in enumerate(sorted(set(ids)), 1)}


def read_batches(index: Stage, predictions: Stage) -> Iterator[Batch]:
    """A photo without a row of predictions could not be read, and is left out."""
    shards = range(len(index.summary["shard_sizes"]))
    images = numbers(row["image_id"] for shard in shards for row in index.rows(shard, ["image_id"]))
    classes = numbers(each["id"] for each in index.summary["categories"])
    lvis, masks = bool(index.summary.get("lvis")), bool(predictions.summary.get("masks"))
    count = 0
    for shard in shards:
        with storage.open_read(storage.shard_path(predictions.folder, shard)) as file:
            table = pq.ParquetFile(file).read(use_threads=False)
        if not len(table):
            continue
        records = index.by_image(shard, ["width", "height", "image_json", "annotations_json"])
        photos, truth = [], []
        for image_id in table["image_id"].to_pylist():
            record, number = records[image_id], images[image_id]
            photos.append({"id": number, "width": record["width"], "height": record["height"]})
            if lvis:
                own = json.loads(record["image_json"])
                photos[-1] |= {key: [classes[c] for c in own.get(key) or [] if c in classes] for key in LVIS_LISTS}
            for each in json.loads(record["annotations_json"]):
                count += 1
                ids = {"id": count, "image_id": number, "category_id": classes[each["category_id"]]}
                truth.append(ids | _object(each, photos[-1], lvis, masks))
        found = _detections(table, [photo["id"] for photo in photos], classes)
        yield Batch(photos, truth, found, table["masks"].combine_chunks().flatten() if masks else None)


def with_true_masks(batch: Batch, lvis: bool) -> Batch:
    """An annotation without a mask is neither missed nor held against the masks that find it."""
    if all("segmentation" in each for each in batch.truth):
        return batch
    images, truth = {image["id"]: dict(image) for image in batch.images}, []
    for each in batch.truth:
        if "segmentation" not in each:
            x, y, width, height = each["bbox"]
            outline = [x, y, x, y + height, x + width, y + height, x + width, y]
            each = each | {"segmentation": [outline], "ignore" if lvis else "iscrowd": 1}
            if lvis:  # It has no crowds, which is how COCO excuses what lies inside a region.
                image = images[each["image_id"]]
                image["not_exhaustive_category_ids"] = [*image["not_exhaustive_category_ids"], each["category_id"]]
        truth.append(each)
    return replace(batch, images=list(images.values()), truth=truth)


def _object(annotation: Row, photo: Row, lvis: bool, masks: bool) -> Row:
    plain = {"bbox": annotation["bbox"], "area": annotation["area"]}
    # pycocotools reads only `iscrowd`, and lvis only `ignore`.
    flag = "ignore" if lvis else "iscrowd"
    plain[flag] = int(bool(annotation.get(flag)))
    if masks and (shape := _segmentation(annotation, photo["width"], photo["height"])):
        plain["segmentation"] = shape
    return plain


def _segmentation(annotation: Row, width: int, height: int) -> object:
    """Polygons or an RLE, or None. A damaged one would make hotcoco raise, and pycocotools never return."""
    match shape := annotation.get("segmentation"):
        case {"size": [int(rows), int(columns)], "counts": counts} if counts and (rows, columns) != (height, width):
            raise BFDetError(
                f"validation annotation {annotation['id']} has a mask of {columns}x{rows},"
                f" but its photo is {width}x{height}"
            )
    return sound_segmentation(shape, width, height)


def _detections(table: pa.Table, images: Sequence[int], classes: dict[int, int]) -> Floats:
    boxes, scores, ids = (table[name].combine_chunks() for name in ("boxes", "scores", "classes"))
    distinct, columns = np.unique(ids.flatten().to_numpy(), return_inverse=True)
    found = np.empty((len(columns), 7))
    found[:, IMAGE] = np.repeat(images, scores.value_lengths().to_numpy())
    # Hundredths of a pixel, as in a results file. float32's noise would decide overlaps that lie on a threshold.
    corners = boxes.flatten().flatten().to_numpy().reshape(-1, 4).astype(np.float64).round(2)
    found[:, BOX] = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(2)
    found[:, SCORE] = scores.flatten().to_numpy()
    found[:, CLASS] = np.array([classes[each] for each in distinct.tolist()])[columns]
    if not np.isfinite(found).all():
        raise BFDetError("the detector gave a box or a score that is not a number: its training may have diverged")
    return found
