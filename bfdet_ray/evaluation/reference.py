"""The evaluators that papers use: pycocotools, and lvis for an LVIS file. They hold every detection in memory."""

from __future__ import annotations

import io
from contextlib import redirect_stdout
from unittest import mock

import numpy as np

from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.evaluation.batches import Batch, Curves, Kind
from bfdet_ray.runtime.storage import Row


class ReferenceEvaluator:
    def __init__(self, classes: int, kind: Kind, lvis: bool) -> None:
        # lvis insists on a frequency, which only its own summary reads.
        categories = [{"id": number, "frequency": "f"} for number in range(1, classes + 1)]
        self.dataset: Row = {"info": {}, "images": [], "annotations": [], "categories": categories}
        self.results: list[Row] = []
        self.kind, self.lvis = kind, lvis

    def add(self, batch: Batch) -> None:
        self.dataset["images"] += batch.images
        self.dataset["annotations"] += map(dict, batch.truth)  # Copies, because the libraries write in them.
        if self.kind == "segm":
            self.results += batch.mask_results()
        else:
            self.results += [
                {"image_id": int(image), "category_id": int(category), "bbox": box, "score": score}
                for image, *box, score, category in batch.found.tolist()
            ]

    def curves(self, classes: list[int]) -> Curves:
        try:
            with redirect_stdout(io.StringIO()):
                precision, recall = self._lvis() if self.lvis else self._coco()
        except ImportError as error:
            raise BFDetError(f"the reference evaluator does not load: {one_line(error)}") from None
        columns = np.array(classes) - 1
        return precision[:, :, columns], recall[:, columns]

    def _coco(self) -> Curves:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        truth = COCO()
        truth.dataset = self.dataset
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(self.results) if self.results else COCO(), self.kind)
        evaluation.evaluate()
        evaluation.accumulate()
        return evaluation.eval["precision"][..., -1], evaluation.eval["recall"]

    def _lvis(self) -> Curves:
        from lvis import LVIS, LVISEval, LVISResults

        # It fails on an empty list, and leaves out a box that has no area.
        nothing = {"image_id": self.dataset["images"][0]["id"], "category_id": 1, "bbox": [0, 0, 0, 0], "score": 0}
        # It is made to read files: given a list of results, it logs a warning.
        with mock.patch.object(LVIS, "_load_json", side_effect=[self.dataset, self.results or [nothing]]):
            truth = LVIS("annotations")
            evaluation = LVISEval(truth, LVISResults(truth, "results"), self.kind)
        evaluation.evaluate()
        with mock.patch.object(np, "float", float, create=True):  # lvis 0.5.3 uses this alias, which NumPy removed.
            evaluation.accumulate()
        return evaluation.eval["precision"], evaluation.eval["recall"][..., None]
