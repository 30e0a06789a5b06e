"""Pseudo-labels from a COCO file, in the form that matching gives them."""

from __future__ import annotations

from collections import defaultdict
from itertools import compress

import torch

from bfdet_ray.data.coco import image_paths, parse_coco
from bfdet_ray.data.names import clean, name_key
from bfdet_ray.errors import BFDetError
from bfdet_ray.labelling.packing import as_boxes
from bfdet_ray.labelling.tables import LABELS
from bfdet_ray.method.matching import repeats
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.storage import Row

EVIDENCE: Row = {"name_from": "train.labels", "suggestion": None, "probability": 1.0, "rivals": []}


def import_labels(location: str, index: Stage, known: list[str], ignored: list[str], folder: str) -> Row:
    """Every box that has a score, or is of a class that the annotations lack. Photos are matched by id."""
    dataset = parse_coco(storage.read_bytes(location), location)
    names = {category["id"]: clean(category["name"]) for category in dataset["categories"]}
    annotated = {name_key(name) for name in known} if index.summary["annotated"] else set()
    dropped, images = {name_key(name) for name in ignored}, {image["id"]: image for image in dataset["images"]}
    boxes = defaultdict(list)
    for each in dataset["annotations"]:
        key = name_key(names[each["category_id"]])
        if not each["iscrowd"] and key not in dropped and (each.get("score") is not None or key not in annotated):
            boxes[each["image_id"]].append(each)
    count, sizes = 0, index.summary["shard_sizes"]
    for shard in range(len(sizes)):
        rows = []
        for record in index.rows(shard, ["image_id", "file_name", "width", "height", "boxes", "names"]):
            if own := boxes[record["image_id"]]:
                _check_photo(record, images[record["image_id"]], location)
            labels = [label for each in own if (label := _label(each, names[each["category_id"]], record, location))]
            labels = _new(labels, record)
            rows.append({"image_id": record["image_id"], "labels": sorted(labels, key=lambda each: -each["score"])})
            count += len(labels)
        storage.write_rows(storage.shard_path(folder, shard), rows, LABELS)
    if not count:
        raise BFDetError(f"train.labels={location} has no box with a score, or of a new class, on these photos")
    # Their maker has cut them already.
    return {"gates": [], "shard_sizes": sizes, "cut": 0.0}


def _new(labels: list[Row], record: Row) -> list[Row]:
    same = [name_key(label["name"]) == name_key(name) for label in labels for name in record["names"]]
    same_name = torch.tensor(same, dtype=torch.bool).reshape(len(labels), len(record["names"]))
    again = repeats(as_boxes([label["box"] for label in labels]), as_boxes(record["boxes"]), same_name)
    return list(compress(labels, (~again).tolist()))


def _check_photo(record: Row, image: Row, location: str) -> None:
    theirs = [path.replace("\\", "/").rpartition("/")[2] for path in image_paths(image)]
    if clean(record["file_name"].rpartition("/")[2]) not in map(clean, theirs):
        raise BFDetError(f"image {image['id']} is {theirs[0]} in {location}, but {record['file_name']} in this run")


def _label(annotation: Row, name: str, record: Row, location: str) -> Row | None:
    x, y, width, height = annotation["bbox"]
    box = [max(x, 0), max(y, 0), min(x + width, record["width"]), min(y + height, record["height"])]
    score = 1.0 if annotation.get("score") is None else annotation["score"]
    if not isinstance(score, int | float):
        raise BFDetError(f"{location}: the score of annotation {annotation['id']} is not a number")
    is_box = box[2] > box[0] and box[3] > box[1]
    return {"name": name, "box": box, "score": score, "evidence": EVIDENCE} if is_box else None
