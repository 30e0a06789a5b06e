"""Making a validation set with its predictions, and scoring it."""

import json
from dataclasses import asdict, dataclass
from importlib import import_module

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from hotcoco import mask

from benchmarks.speed.spans import span
from bfdet_ray.data.index import SHARD_SIZE
from bfdet_ray.evaluation.metrics import score_predictions
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.run import Stage

WIDTH, HEIGHT = 640, 480
SHAPES, COPIES, CORNERS = 2_000, 6, 24


@dataclass(frozen=True)
class Case:
    images: int
    classes: int
    objects: int  # The mean for a photo.
    detections: int
    lvis: bool


def shapes(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, pa.Array]:
    """Polygons with their boxes and masks. Each true shape is followed by its displaced copies."""
    angles = np.linspace(0, 2 * np.pi, CORNERS, endpoint=False)
    radii = np.exp(random.uniform(np.log(6), np.log(150), (SHAPES, 1, 1, 1))) * random.uniform(
        0.6, 1.4, (SHAPES, 1, 1, 2)
    )
    outlines = radii * np.stack([np.cos(angles), np.sin(angles)], 1) * random.uniform(0.9, 1.1, (SHAPES, 1, CORNERS, 1))
    shifts = radii * random.normal(0, 0.2, (SHAPES, COPIES, 1, 2)) * (np.arange(COPIES) > 0)[:, None, None]
    points = outlines + shifts + random.uniform(0.1, 0.9, (SHAPES, 1, 1, 2)) * (WIDTH, HEIGHT)
    points = points.clip(0, (WIDTH, HEIGHT)).round(2).reshape(-1, CORNERS, 2)
    polygons = points.reshape(len(points), -1)
    counts = [mask.fr_poly(polygon, HEIGHT, WIDTH)["counts"].decode() for polygon in polygons.tolist()]
    return polygons, np.concatenate([points.min(1), points.max(1)], 1), pa.array(counts)


def write_case(case: Case, folder: str) -> tuple[Stage, Stage]:
    """A third of the detections lie near an object and have its class. The others are anywhere, of any class."""
    random = np.random.default_rng(0)
    polygons, boxes, masks = shapes(random)
    weights = 1 / np.arange(1, case.classes + 1)
    weights /= weights.sum()
    near, far = case.detections // 3, case.detections - case.detections // 3
    shards = [range(start, min(start + SHARD_SIZE, case.images)) for start in range(0, case.images, SHARD_SIZE)]
    for shard, images in enumerate(shards):
        records, chosen, classes, scores = [], [], [], []
        for image in images:
            present, negative = np.split(random.choice(case.classes, 15, replace=False, p=weights) + 1, [4])
            objects = random.integers(SHAPES, size=random.geometric(1 / case.objects)) * COPIES
            kinds = random.choice(present, len(objects))
            truth = [
                {"category_id": kind, "bbox": [x1, y1, x2 - x1, y2 - y1], "area": 0.75 * (x2 - x1) * (y2 - y1)}
                | {"iscrowd": 0, "segmentation": [polygons[shape].tolist()]}
                for shape, kind, (x1, y1, x2, y2) in zip(objects, kinds.tolist(), boxes[objects].tolist(), strict=True)
            ]
            lists = {"neg_category_ids": negative.tolist(), "not_exhaustive_category_ids": present[:1].tolist()}
            texts = {"image_json": json.dumps(lists), "annotations_json": json.dumps(truth)}
            records.append({"image_id": image, "width": WIDTH, "height": HEIGHT, **texts})
            seen = random.integers(len(objects), size=near)
            chosen += [objects[seen] + random.integers(1, COPIES, near), random.integers(len(boxes), size=far)]
            classes += [kinds[seen], random.choice(case.classes, far, p=weights) + 1]
            scores += [random.random(near) ** 3, random.random(far) ** 3 / 2]
        rows, offsets = np.concatenate(chosen), np.arange(len(images) + 1) * case.detections
        columns = {
            "boxes": pa.ListArray.from_arrays(np.arange(len(rows) + 1) * 4, boxes[rows].astype("float32").ravel()),
            "scores": np.concatenate(scores).astype("float32"),
            "classes": np.concatenate(classes),
            "masks": masks.take(rows),
        }
        found = {name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()}
        tables = {"index": pa.Table.from_pylist(records), "found": pa.table({"image_id": list(images), **found})}
        for name, table in tables.items():
            with storage.open_write(storage.shard_path(f"{folder}/{name}", shard)) as file:
                pq.write_table(table, file)
    categories = [
        {"id": n + 1, "name": f"class {n}", "frequency": "fcr"[3 * n // case.classes]} for n in range(case.classes)
    ]
    summary = {"shard_sizes": list(map(len, shards)), "categories": categories, "lvis": case.lvis}
    return Stage("", f"{folder}/index", summary), Stage("", f"{folder}/found", {"masks": True})


def write(folder: str, **case) -> dict:
    """Gives `score` its stages."""
    return dict(zip(("index", "predictions"), map(asdict, write_case(Case(**case), folder)), strict=True))


def score(index: dict, predictions: dict, evaluator: str) -> dict:
    import_module("pandas")  # pyarrow imports it on first use.
    if evaluator == "reference":
        import_module("lvis" if index["summary"]["lvis"] else "pycocotools.cocoeval")
    with span():
        return score_predictions(Stage(**index), Stage(**predictions), ["class 0"], [], evaluator)
