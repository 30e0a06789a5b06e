"""The default evaluator: hotcoco, fed one batch at a time so that only the matches stay in memory."""

from __future__ import annotations

from dataclasses import replace

import hotcoco
import numpy as np

from bfdet_ray.evaluation.batches import CLASS, IMAGE, SCORE, Batch, Curves, Kind

LVIS_LIMIT = 300
# Above every size range, which makes hotcoco treat an object as lvis treats one marked `ignore`.
IGNORED_AREA = 2e10


class FastEvaluator:
    def __init__(self, classes: int, kind: Kind, lvis: bool) -> None:
        self.classes, self.kind, self.lvis = classes, kind, lvis
        categories = [{"id": number, "name": str(number)} for number in range(1, classes + 1)]
        self.stream = hotcoco.StreamingEval(categories, kind, lvis_style=lvis)

    def add(self, batch: Batch) -> None:
        if self.lvis:
            batch = self._federated(batch)
        if self.kind == "bbox":
            truth = [{key: each[key] for key in each if key != "segmentation"} for each in batch.truth]
            sized = batch.found[:, 3] * batch.found[:, 4] > 0
            self.stream.update(batch.images, truth, batch.found[sized] if self.lvis else batch.found)
        else:
            found = batch.mask_results()
            if self.lvis and found:
                areas = hotcoco.mask.area([each["segmentation"] for each in found])
                found = [each for each, area in zip(found, areas, strict=True) if area]
            self.stream.update(batch.images, batch.truth, found)

    def curves(self, classes: list[int]) -> Curves:
        evaluation = self.stream.finalize()
        evaluation.params.cat_ids = classes
        evaluation.accumulate()
        assert evaluation.eval is not None
        return evaluation.eval["precision"][..., -1], evaluation.eval["recall"]

    def _federated(self, batch: Batch) -> Batch:
        """What lvis scores: each photo's best detections, of the classes that were checked in it.

        hotcoco has both rules, but most masks need never be parsed. And lvis, unlike hotcoco, leaves out whatever has
        no area, which must come after the limit.
        """
        truth = [each | {"area": IGNORED_AREA} if each["ignore"] else each for each in batch.truth if each["area"] > 0]
        images, classes = batch.found[:, [IMAGE, CLASS]].T.astype(np.int64)
        rows = np.arange(len(images))
        if np.unique_counts(images).counts.max(initial=0) > LVIS_LIMIT:
            order = np.lexsort((-batch.found[:, SCORE], images))
            rows = order[rows - np.searchsorted(images[order], images[order]) < LVIS_LIMIT]
        checked = [(each["image_id"], each["category_id"]) for each in truth]
        checked += [(image["id"], each) for image in batch.images for each in image["neg_category_ids"]]
        stride = self.classes + 1
        wanted = np.isin((images * stride + classes)[rows], [image * stride + each for image, each in checked])
        return replace(batch, truth=truth).take(rows[wanted])
