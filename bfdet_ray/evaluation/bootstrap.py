"""AP50 over resampled photos, for intervals. Runs that are scored on the same draws can be compared in pairs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import hotcoco
import numpy as np

from bfdet_ray.evaluation.batches import Batch, Floats

RESAMPLES = 1000
RECALLS = np.linspace(0, 1, 101)


class Estimate(NamedTuple):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, draws: Floats) -> Estimate:
        """From the value on all photos, followed by those on the resamples."""
        return cls(*(round(float(each), 2) for each in (draws[0], *np.nanpercentile(draws[1:], [2.5, 97.5]))))


def resampled_ap50(
    batches: Iterable[Batch], classes: int, groups: Mapping[str, Sequence[int]], lvis: bool = False
) -> dict[str, Floats]:
    """For each group of class numbers: its AP50 on all photos, then on each resample. The boxes are matched once."""
    cells: dict[int, list[dict]] = {number: [] for number in range(1, classes + 1)}
    images = []
    for batch in batches:
        images += [image["id"] for image in batch.images]
        for cell in _matches(batch, classes, lvis):
            cells[cell["category_id"]].append(cell)
    counts = np.random.default_rng(0).multinomial(len(images), np.full(len(images), 1 / len(images)), RESAMPLES)
    weights = dict(zip(sorted(images), np.vstack([np.ones(len(images)), counts]).T.astype(np.float32), strict=True))
    by_class = {number: _class_ap50(own, weights) for number, own in cells.items()}
    nothing = np.full(RESAMPLES + 1, np.nan)
    return {
        name: np.ma.masked_invalid([nothing, *(by_class[number] for number in members)]).mean(0).filled(np.nan)
        for name, members in groups.items()
    }


def _matches(batch: Batch, classes: int, lvis: bool) -> list[dict]:
    """COCO's `evalImgs` for objects of any size: each photo's matches for each class."""
    objects = [{key: each[key] for key in each if key != "segmentation"} for each in batch.truth]
    categories = [{"id": number, "name": str(number)} for number in range(1, classes + 1)]
    truth = hotcoco.COCO({"images": batch.images, "categories": categories, "annotations": objects})
    evaluation = hotcoco.COCOeval(truth, truth.loadRes(batch.found), "bbox", lvis_style=lvis)
    evaluation.evaluate()
    return [cell for cell in evaluation.eval_imgs if cell and cell["aRng"][0] == 0 and cell["aRng"][1] > 96**2]


def _class_ap50(cells: list[dict], weights: dict[int, np.ndarray]) -> Floats:
    """COCO's AP, where each photo counts as often as it was drawn. It is NaN where no object was."""
    objects, found = np.zeros(RESAMPLES + 1), []
    for cell in cells:
        objects += weights[cell["image_id"]] * sum(not each for each in cell["gtIgnore"])
        boxes = zip(cell["dtScores"], cell["dtMatches"][0], cell["dtIgnore"][0], strict=True)
        found += [(-score, cell["image_id"], bool(match)) for score, match, ignored in boxes if not ignored]
    found.sort(key=lambda each: each[:2])
    # Precision peaks at the right boxes, so only their rows are kept.
    given, right, rights, precisions = np.zeros(RESAMPLES + 1), np.zeros(RESAMPLES + 1), [], []
    for _, image, is_right in found:
        given += weights[image]
        if is_right:
            rights.append(right := right + weights[image])
            precisions.append(right / given.clip(1))
    best = np.maximum.accumulate(np.array([*precisions, 0 * given])[::-1])[::-1]
    recalls = np.array([*rights, np.inf + given]) / objects.clip(1)
    means = [own[np.searchsorted(recall, RECALLS)].mean() for own, recall in zip(best.T, recalls.T, strict=True)]
    return np.where(objects > 0, 100 * np.array(means), np.nan)
