"""The default evaluator beside pycocotools and lvis, through `score_predictions`, on synthetic validation sets.

    python benchmarks/evaluation.py [CASE ...] [--reference-everywhere]

Each measurement has its own process. The time covers reading the Parquet shards, matching and summarising, but not
imports; the peak memory is the whole process's. `lvis-val` writes about 2 GB of temporary files.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from importlib import import_module

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from hotcoco import mask

from bfdet_ray.data.index import SHARD_SIZE
from bfdet_ray.evaluation.metrics import score_predictions
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.run import Stage

WIDTH, HEIGHT = 640, 480
SHAPES, COPIES, CORNERS = 10_000, 6, 24


@dataclass(frozen=True)
class Case:
    images: int
    classes: int
    objects: int  # The mean for a photo, as in the real validation file.
    detections: int
    lvis: bool
    reference: bool = True


CASES = {
    "coco-small": Case(2_000, 80, 7, 100, lvis=False),
    "lvis-small": Case(1_000, 1203, 12, 300, lvis=True),
    "lvis-val": Case(20_000, 1203, 12, 300, lvis=True, reference=False),
}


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


def measure(index: Stage, predictions: Stage, evaluator: str) -> tuple[dict, float, float, float]:
    """The metrics, wall and CPU seconds, and peak gigabytes."""
    if evaluator == "reference":
        import_module("lvis" if index.summary["lvis"] else "pycocotools.cocoeval")
    wall, cpu = time.perf_counter(), time.process_time()
    metrics = score_predictions(index, predictions, ["class 0"], [], evaluator)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return metrics, time.perf_counter() - wall, time.process_time() - cpu, peak / 1e9


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--reference-everywhere", action="store_true", help="also run lvis at LVIS-val size")
    options = parser.parse_args()
    print("| Case | Scored | Evaluator | Wall s | CPU s | Peak GB | Load | Same metrics |\n" + "|---" * 8 + "|")
    for name in options.cases or CASES:
        case = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            index, predictions = alone(write_case, case, folder)
            for scored, masks in (("boxes", False), ("boxes and masks", True)):
                results = []
                for evaluator in ["fast", "reference"] if case.reference or options.reference_everywhere else ["fast"]:
                    found = replace(predictions, summary={"masks": masks})
                    metrics, wall, cpu, peak = alone(measure, index, found, evaluator)
                    results.append(metrics)
                    same = metrics == results[0] if evaluator == "reference" else ""
                    figures = f"{wall:.2f} | {cpu:.2f} | {peak:.2f} | {os.getloadavg()[0]:.1f} | {same}"
                    print(f"| {name} | {scored} | {evaluator} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
