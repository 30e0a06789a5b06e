"""COCO files and results as stored stages, and the official packages' own numbers for them."""

import copy
import json
from collections import defaultdict
from unittest import mock

import numpy as np
import pyarrow as pa
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from bfdet_ray.runtime import storage
from bfdet_ray.runtime.run import Stage

SIZES = ["small", "medium", "large"]
AP = ["ap", "ap50", "ap75", *(f"ap_{size}" for size in SIZES)]
COCO_KEYS = [*AP, "ar1", "ar10", "ar100", *(f"ar_{size}" for size in SIZES)]
LVIS_KEYS = [*AP, "apr", "apc", "apf", "ar300", *(f"ar_{size}" for size in SIZES)]
FLOATS = pa.list_(pa.float32())
INDEX = {"image_id": "int64", "width": "int32", "height": "int32", "image_json": "string", "annotations_json": "string"}
FOUND = {"image_id": "int64", "boxes": pa.list_(FLOATS), "scores": FLOATS, "classes": pa.list_(pa.int64())}


def store(folder, dataset, results, lvis=False, unreadable=(), shard_size=4):
    """The index and the predictions. A result has a `bbox`, and may have a `segmentation`."""
    truth, found = defaultdict(list), defaultdict(list)
    for groups, records in ((truth, dataset["annotations"]), (found, results)):
        for each in records:
            groups[each["image_id"]].append(each)
    masks = any("segmentation" in each for each in results)
    shards = [dataset["images"][start : start + shard_size] for start in range(0, len(dataset["images"]), shard_size)]
    for number, images in enumerate(shards):
        records = [
            each
            | {"image_id": each["id"], "image_json": json.dumps(each)}
            | {"annotations_json": json.dumps(truth[each["id"]])}
            for each in images
        ]
        rows = [_row(each["id"], found[each["id"]], masks) for each in images if each["id"] not in unreadable]
        storage.write_rows(storage.shard_path(f"{folder}/index", number), records, pa.schema(INDEX))
        schema = pa.schema(FOUND | {"masks": pa.list_(pa.string())})
        storage.write_rows(storage.shard_path(f"{folder}/found", number), rows, schema)
    summary = {"shard_sizes": list(map(len, shards)), "categories": dataset["categories"], "lvis": lvis}
    return Stage("", f"{folder}/index", summary), Stage("", f"{folder}/found", {"masks": masks})


def _row(image, found, masks):
    return {
        "image_id": image,
        "boxes": [[x, y, x + width, y + height] for x, y, width, height in (each["bbox"] for each in found)],
        "scores": [each["score"] for each in found],
        "classes": [each["category_id"] for each in found],
        "masks": [each["segmentation"]["counts"] for each in found] if masks and found else None,
    }


def encode(polygons, image):
    merged = rle.merge(rle.frPyObjects(polygons, image["height"], image["width"]))
    return {"size": merged["size"], "counts": merged["counts"].decode()}


def outline(x, y, width, height):
    return [[x, y, x, y + height, x + width, y + height, x + width, y]]


def official(folder, dataset, results, kind, lvis):
    """The package's summary, from 0 to 100, and its precision. It shares no code with the product."""
    file = folder / "official.json"
    file.write_text(json.dumps({"info": {}, **dataset}))
    other = "segmentation" if kind == "bbox" else "bbox"
    results = [{key: value for key, value in each.items() if key != other} for each in copy.deepcopy(results)]
    if lvis:
        from lvis import LVISEval

        evaluation = LVISEval(str(file), results, kind)
        with mock.patch.object(np, "float", float, create=True):
            evaluation.run()
        summary = zip(LVIS_KEYS, evaluation.results.values(), strict=True)
    else:
        truth = COCO(str(file))
        evaluation = COCOeval(truth, truth.loadRes(results), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        summary = zip(COCO_KEYS, evaluation.stats, strict=True)
    precision = evaluation.eval["precision"] if lvis else evaluation.eval["precision"][..., -1]
    return {key: None if value < 0 else 100 * value for key, value in summary}, precision
