"""The trained detector's detections on the validation photos, through Ray Data."""

from __future__ import annotations

from functools import partial

import pyarrow as pa
import torch

from bfdet_ray.config import Config
from bfdet_ray.data.images import Photo
from bfdet_ray.detectors import load_detector
from bfdet_ray.detectors.detecting import Wanted, detect_photos
from bfdet_ray.detectors.features import FeatureCache
from bfdet_ray.labelling.tables import BOX, FLOATS
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.hub import ModelFiles
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.shards import map_photos
from bfdet_ray.runtime.storage import Row

SCHEMA = pa.schema(
    {
        "image_id": pa.int64(),
        "boxes": pa.list_(BOX),
        "scores": FLOATS,
        "classes": pa.list_(pa.int64()),
        "masks": pa.list_(pa.string()),
    }
)


def predict_index(
    run: Run, index: Stage, model: ModelFiles, known: list[str], cache: FeatureCache | None, folder: str
) -> Row:
    worker = partial(PredictionWorker, run.config, index.summary["categories"], model, known, cache, folder)
    _, skipped = map_photos(run, "evaluate", index, worker, folder)
    return {"skipped": skipped, "masks": run.config.detector.masks}


class PredictionWorker:
    """It embeds the validation file's own names, with no aliases."""

    def __init__(
        self,
        config: Config,
        categories: list[Row],
        model: ModelFiles,
        known: list[str],
        cache: FeatureCache | None,
        folder: str,
    ) -> None:
        self.detector = load_detector(config.detector.kind, model.folder, config.precision)
        self.detector.merges = config.detector.merge
        self.names = self.detector.vocabulary([category["name"] for category in categories], known)
        self.ids = torch.tensor([category["id"] for category in categories])
        self.settings, self.cache, self.folder = config.detector, cache, folder

    @torch.no_grad()
    def __call__(self, shard: int, records: list[Row], photos: list[Photo]) -> Row:
        wanted, rows = [Wanted(self.names, self.settings.detections)] * len(photos), []
        found = detect_photos(self.detector, photos, wanted, self.settings.batch_size, self.cache, records)
        for record, (boxes, scores, columns, masks) in zip(records, found, strict=True):
            detections = {"boxes": boxes.tolist(), "scores": scores.tolist(), "classes": self.ids[columns].tolist()}
            rows.append({"image_id": record["image_id"], **detections, "masks": masks})
        storage.write_rows(storage.shard_path(self.folder, shard), rows, SCHEMA)
        return {}
