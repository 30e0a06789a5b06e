"""ViLD's teacher: CLIP's vector for each of a photo's best proposals, in a table with the index's shards."""

from __future__ import annotations

from collections import defaultdict
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import torch
from torch.nn import functional as F
from torchvision.transforms.v2.functional import pil_to_tensor

from bfdet_ray.config import Config
from bfdet_ray.data.images import Photo
from bfdet_ray.detectors import load_detector
from bfdet_ray.detectors.blueprint import read_blueprint
from bfdet_ray.detectors.features import feature_batches
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.labelling.packing import pack
from bfdet_ray.labelling.tables import BOX, VECTORS
from bfdet_ray.method.regions import expand
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.hub import ModelFiles
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.storage import Row

SCHEMA = pa.schema({"image_id": pa.int64(), "teacher_boxes": pa.list_(BOX), "teacher_vectors": VECTORS})
PROPOSALS, CROPS = 300, (1.0, 1.5)


def derive_teacher(run: Run, index: Stage, weights: ModelFiles, clip: ModelFiles, folder: str) -> Row:
    from bfdet_ray.runtime.shards import map_photos

    map_photos(run, "teacher", index, partial(TeacherWorker, run.config, weights, clip, folder), folder)
    return {}


class TeacherWorker:
    def __init__(self, config: Config, weights: ModelFiles, clip: ModelFiles, folder: str) -> None:
        from bfdet_ray.vlm.clip import Clip

        self.detector = load_detector(config.detector.kind, weights.folder, config.precision)
        self.clip, self.most = Clip(clip.folder, config.precision), read_blueprint(weights.folder).scaled(PROPOSALS)
        self.batch_size, self.folder = config.detector.batch_size, folder

    @torch.no_grad()
    def __call__(self, shard: int, records: list[Row], photos: list[Photo]) -> Row:
        rows = []
        for part, features in feature_batches(self.detector, None, records, photos, self.batch_size):
            found = self.detector.propose(features, [photo.size for photo in photos[part]], self.most)
            for record, photo, proposals in zip(records[part], photos[part], found, strict=True):
                pixels, boxes = pil_to_tensor(photo.image), proposals.boxes.cpu()
                grown = torch.cat([expand(boxes, factor) for factor in CROPS]) * torch.tensor(photo.zoom)
                vectors = self.clip.embed_crops([self.clip.crop(pixels, box) for box in grown])
                rows.append(_row(record["image_id"], boxes.tolist(), vectors.unflatten(0, (len(CROPS), -1)).sum(0)))
        storage.write_rows(storage.shard_path(self.folder, shard), rows, SCHEMA)
        return {}


def import_teacher(location: str, index: Stage, width: int, folder: str) -> Row:
    """Regroup the user's table. Memory stays flat if its rows are in the order of the annotation file."""
    sizes = index.summary["shard_sizes"]
    shards = {row["image_id"]: shard for shard in range(len(sizes)) for row in index.rows(shard, ["image_id"])}
    pending: defaultdict[int, list[Row]] = defaultdict(list)
    filesystem, path = storage.resolve(location)
    try:
        table = pyarrow.dataset.dataset(path, filesystem=filesystem, format="parquet")
        for batch in table.to_batches(["image_id", "boxes", "vectors"], batch_size=8, batch_readahead=1):
            for row in batch.to_pylist():
                if (shard := shards.pop(row["image_id"], None)) is None:
                    continue
                pending[shard].append(_checked(row, width, location))
                if len(pending[shard]) == sizes[shard]:
                    storage.write_rows(storage.shard_path(folder, shard), pending.pop(shard), SCHEMA)
    except (pa.ArrowException, OSError) as error:
        raise BFDetError(f"{location} is not Parquet with image_id, boxes and vectors: {one_line(error)}") from None
    if shards:
        raise BFDetError(f"{location} has no row for {len(shards)} photos, such as image_id {min(shards)}")
    return {}


def _checked(row: Row, width: int, location: str) -> Row:
    try:
        boxes = np.array(row["boxes"], np.float32).reshape(len(row["boxes"]), 4)
        vectors = np.array(row["vectors"], np.float32).reshape(len(boxes), width)
        is_valid = all(each.all() for each in (np.isfinite(vectors), np.isfinite(boxes), boxes[:, 2:] > boxes[:, :2]))
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise BFDetError(
            f"{location}: image_id {row['image_id']} needs x1, y1, x2, y2 and {width} numbers for each box"
        )
    return _row(row["image_id"], boxes.tolist(), torch.from_numpy(vectors))


def _row(image_id: int, boxes: list[list[float]], vectors: torch.Tensor) -> Row:
    return {"image_id": image_id, "teacher_boxes": boxes, "teacher_vectors": pack(F.normalize(vectors, dim=-1))}
