"""COCO's AP50, for each class and for the novel, known and all classes."""

from __future__ import annotations

import json
from collections.abc import Iterable
from statistics import fmean

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from bfdet_ray.data.coco import scored_annotation
from bfdet_ray.data.names import name_key
from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.storage import Row


def score_predictions(index: Stage, predictions: Stage, known: list[str], novel: list[str]) -> Row:
    """With no `novel` names, every class that is not known is novel."""
    images, truth, found = [], [], []
    for shard in range(len(index.summary["shard_sizes"])):
        records = index.by_image(shard, ["annotations_json"])
        for row in predictions.rows(shard):
            images.append(row["image_id"])
            truth += json.loads(records[row["image_id"]]["annotations_json"])
            for box, score, category in zip(row["boxes"], row["scores"], row["classes"], strict=True):
                found.append(scored_annotation(0, row["image_id"], category, box, score))
    by_id = class_ap50(truth, found)
    classes = {each["name"]: by_id[each["id"]] for each in index.summary["categories"] if each["id"] in by_id}

    def mean(names: Iterable[str]) -> float | None:
        keys = {name_key(name) for name in names}
        values = [value for name, value in classes.items() if name_key(name) in keys]
        return round(fmean(values), 2) if values else None

    return {
        "novel_ap50": mean(novel or set(map(name_key, classes)) - set(map(name_key, known))),
        "known_ap50": mean(known),
        "ap50": mean(classes),
        "images": len(images),
        "class_ap50": {name: round(value, 2) for name, value in classes.items()},
    }


def class_ap50(truth: list[Row], found: list[Row]) -> dict[int, float]:
    """AP50 from 0 to 100 by category id, for the categories that have a true box that is not a crowd."""
    categories = sorted({each["category_id"] for each in truth if not each["iscrowd"]})
    images = {image: number for number, image in enumerate({each["image_id"] for each in truth + found}, 1)}

    def dataset(annotations: list[Row]) -> COCO:
        # Renumbered, because COCO's evaluators read an id of 0 as "no match".
        plain = [
            {key: each[key] for key in ("category_id", "iscrowd", "score") if key in each}
            | {"id": number, "image_id": images[each["image_id"]], "bbox": list(each["bbox"]), "area": 1}
            for number, each in enumerate(annotations, 1)
        ]
        listed = {"images": images.values(), "categories": categories}
        return COCO({"annotations": plain, **{key: [{"id": each} for each in ids] for key, ids in listed.items()}})

    if not categories or not found:
        return dict.fromkeys(categories, 0.0)
    evaluation = COCOeval_faster(dataset(truth), dataset(found), "bbox")
    evaluation.params.iouThrs, evaluation.params.maxDets = np.array([0.5]), [100]
    evaluation.params.areaRng, evaluation.params.areaRngLbl = evaluation.params.areaRng[:1], ["all"]
    evaluation.evaluate()
    evaluation.accumulate()
    return dict(zip(categories, (100 * evaluation.eval["precision"][0, :, :, 0, 0].mean(0)).tolist(), strict=True))
