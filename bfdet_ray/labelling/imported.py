"""Pseudo-labels from a COCO file, in the form that matching gives them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import compress

import torch

from bfdet_ray.data.coco import MAX_FILE_BYTES, parse_coco
from bfdet_ray.data.names import clean, name_key
from bfdet_ray.data.photos import pair_records, size_problem
from bfdet_ray.data.problems import Findings, first_few
from bfdet_ray.data.source import Source
from bfdet_ray.data.text import check_size
from bfdet_ray.errors import BFDetError
from bfdet_ray.labelling.packing import as_boxes
from bfdet_ray.labelling.tables import LABELS
from bfdet_ray.method.matching import repeats
from bfdet_ray.runtime import console, storage
from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.storage import Row

EVIDENCE: Row = {"name_from": "train.labels", "suggestion": None, "probability": 1.0, "rivals": []}


def import_labels(location: str, photos: Source, index: Stage, ignored: list[str], folder: str) -> Row:
    """Every box that repeats no annotation. Photos are matched by path, since tools and added photos change the ids."""
    check_size(location, MAX_FILE_BYTES)
    dataset, source = parse_coco(storage.read_bytes(location), location), replace(photos, annotations=location)
    names = {category["id"]: clean(category["name"]) for category in dataset["categories"]}
    dropped, boxes, findings = {name_key(name) for name in ignored}, defaultdict(list), Findings()
    for each in dataset["annotations"]:
        if not each["iscrowd"] and name_key(names[each["category_id"]]) not in dropped:
            boxes[each["image_id"]].append(each)
    images = {name: image for image, name in pair_records(source, dataset["images"], findings) if boxes[image["id"]]}
    count, sizes = 0, index.summary["shard_sizes"]
    for shard in range(len(sizes)):
        rows = []
        for record in index.rows(shard, ["image_id", "file_name", "width", "height", "boxes", "names"]):
            own = []
            if image := images.pop(record["file_name"], None):
                own = boxes[image["id"]]
                if problem := size_problem(source, image, record["file_name"], (record["width"], record["height"])):
                    findings.errors.append(problem)
            labels = [label for each in own if (label := _label(each, names[each["category_id"]], record, location))]
            labels = _new(labels, record)
            rows.append({"image_id": record["image_id"], "labels": sorted(labels, key=lambda each: -each["score"])})
            count += len(labels)
        storage.write_rows(storage.shard_path(folder, shard), rows, LABELS)
    if images:
        unused = first_few(list(images))
        findings.warnings.append(f"{location}: {len(images):,} photos have boxes but are not in this run: {unused}")
    _tell(findings)
    if not count:
        raise BFDetError(f"train.labels={location} has no box on these photos, other than their annotations")
    # Their maker has cut them already.
    return {"gates": [], "shard_sizes": sizes, "cut": 0.0}


def _new(labels: list[Row], record: Row) -> list[Row]:
    same = [name_key(label["name"]) == name_key(name) for label in labels for name in record["names"]]
    same_name = torch.tensor(same, dtype=torch.bool).reshape(len(labels), len(record["names"]))
    again = repeats(as_boxes([label["box"] for label in labels]), as_boxes(record["boxes"]), same_name)
    return list(compress(labels, (~again).tolist()))


def _tell(findings: Findings) -> None:
    for line in findings.warnings:
        console.say(f"warning: {line}")
    console.say_first("skipped", findings.skipped, "more images of train.labels, which fit no photo")
    findings.stop_on_errors()


def _label(annotation: Row, name: str, record: Row, location: str) -> Row | None:
    x, y, width, height = annotation["bbox"]
    box = [max(x, 0), max(y, 0), min(x + width, record["width"]), min(y + height, record["height"])]
    score = 1.0 if annotation.get("score") is None else annotation["score"]
    if not isinstance(score, int | float):
        raise BFDetError(f"{location}: the score of annotation {annotation['id']} is not a number")
    is_box = box[2] > box[0] and box[3] > box[1]
    return {"name": name, "box": box, "score": score, "evidence": EVIDENCE} if is_box else None
