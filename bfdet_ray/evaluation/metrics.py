"""COCO's and LVIS's metrics for boxes and masks, over the novel, the known and all classes."""

from __future__ import annotations

import numpy as np

from bfdet_ray.data.names import name_key
from bfdet_ray.errors import BFDetError
from bfdet_ray.evaluation.batches import Curves, Floats, Kind, read_batches, with_true_masks
from bfdet_ray.evaluation.bootstrap import resampled_ap50
from bfdet_ray.evaluation.choice import Evaluator, check_evaluator
from bfdet_ray.evaluation.fast import FastEvaluator
from bfdet_ray.evaluation.reference import ReferenceEvaluator
from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.storage import Row

__all__ = ["check_evaluator", "match_predictions", "resampled_scores", "score_predictions"]

IOU_50, IOU_75 = 0, 5
ANY_SIZE = 0
SIZES = {"small": 1, "medium": 2, "large": 3}


def score_predictions(
    index: Stage, predictions: Stage, known: list[str], novel: list[str], evaluator: Evaluator = "fast"
) -> Row:
    """The metrics of docs/evaluation.md. With no `novel` names, every class that is not known is novel."""
    curves, present, images = match_predictions(index, predictions, evaluator)
    listed = sorted(index.summary["categories"], key=lambda each: each["id"])
    categories = [listed[number - 1] for number in present]
    columns = _columns(categories, known, novel)
    frequencies = [each.get("frequency") for each in categories] if index.summary.get("lvis") else None
    names = {"bbox": "box", "segm": "mask"}
    scores = {names[kind]: _summary(each, columns, frequencies) for kind, each in curves.items()}
    by_class = curves["bbox"][0][IOU_50, :, :, ANY_SIZE].T
    classes = {each["name"]: _mean(curve) for each, curve in zip(categories, by_class, strict=True)}
    return {
        **{key: scores["box"][key] for key in ("novel_ap50", "known_ap50", "ap50")},
        "images": images,
        "class_ap50": {name: value for name, value in classes.items() if value is not None},
        **scores,
    }


def resampled_scores(index: Stage, predictions: Stage, known: list[str], novel: list[str]) -> dict[str, Floats]:
    """Box AP50 on all photos and then on each resample, for those groups of classes that have objects."""
    categories = sorted(index.summary["categories"], key=lambda each: each["id"])
    columns = _columns(categories, known, novel) | {"all": list(range(len(categories)))}
    groups = {group: [column + 1 for column in members] for group, members in columns.items()}
    scores = resampled_ap50(read_batches(index, predictions), len(categories), groups, bool(index.summary.get("lvis")))
    return {group: draws for group, draws in scores.items() if np.isfinite(draws[0])}


def match_predictions(
    index: Stage, predictions: Stage, evaluator: Evaluator
) -> tuple[dict[Kind, Curves], list[int], int]:
    """The unrounded curves, the `numbers` of their classes, and the count of photos.

    A class without an object has no score, and a small set has few of LVIS's, so those are left out.
    """
    lvis, classes = bool(index.summary.get("lvis")), len(index.summary["categories"])
    check_evaluator(evaluator, lvis)
    make = FastEvaluator if evaluator == "fast" else ReferenceEvaluator
    boxes, masks = make(classes, "bbox", lvis), make(classes, "segm", lvis)
    images, has_masks, seen = 0, False, set[int]()
    for batch in read_batches(index, predictions):
        images += len(batch.images)
        seen.update(each["category_id"] for each in batch.truth)
        boxes.add(batch)
        if batch.masks is not None:
            has_masks = has_masks or any("segmentation" in each for each in batch.truth)
            masks.add(with_true_masks(batch, lvis))
    if not images or not classes:
        raise BFDetError(f"there is nothing to score: the validation set has {images} photos and {classes} classes")
    present = sorted(seen) or [1]
    curves: dict[Kind, Curves] = {"bbox": boxes.curves(present)}
    if has_masks:
        curves["segm"] = masks.curves(present)
    return curves, present, images


def _columns(categories: list[Row], known: list[str], novel: list[str]) -> dict[str, list[int]]:
    keys, known_keys = [name_key(each["name"]) for each in categories], set(map(name_key, known))
    groups = {"novel": set(map(name_key, novel)) or set(keys) - known_keys, "known": known_keys}
    return {group: [n for n, key in enumerate(keys) if key in members] for group, members in groups.items()}


def _summary(curves: Curves, groups: dict[str, list[int]], frequencies: list[str | None] | None) -> Row:
    """`groups` holds class columns. `frequencies` has one for each class of an LVIS file, and is None for COCO."""
    precision, recall = curves
    overall = precision[..., ANY_SIZE]
    parts = {"ap": overall, "ap50": overall[IOU_50], "ap75": overall[IOU_75]}
    parts |= {f"ap_{size}": precision[..., column] for size, column in SIZES.items()}
    if frequencies is not None:
        parts |= {f"ap{letter}": overall[..., [each == letter for each in frequencies]] for letter in "rcf"}
    limits = (1, 10, 100) if frequencies is None else (300,)
    parts |= {f"ar{limit}": recall[:, :, ANY_SIZE, column] for column, limit in enumerate(limits)}
    parts |= {f"ar_{size}": recall[:, :, column, -1] for size, column in SIZES.items()}
    for group, columns in groups.items():
        parts |= {f"{group}_ap": overall[..., columns], f"{group}_ap50": overall[IOU_50][:, columns]}
    return {name: _mean(values) for name, values in parts.items()}


def _mean(values: Floats) -> float | None:
    defined = values[values > -1]
    return round(100 * float(defined.mean()), 2) if defined.size else None
