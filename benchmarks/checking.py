"""`bfdet check` beside pycocotools' load on a made-up file shaped like LVIS's training set, and on a bare folder.

    python benchmarks/checking.py FOLDER [--scale 0.2] [--plain 1000,100000]

At scale 1 the file has 100,000 images and 1.3 million polygon masks, and takes 1.1 GB. The photos are hard links to
one small JPEG, so they are in the page cache. Each figure is from a fresh process, with Python's start and imports.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

IMAGES, MASKS_PER_IMAGE, CLASSES, SIZE = 100_000, 13, 1203, (640, 480)
# Gives LVIS's 860 bytes an annotation.
MEAN_POINTS = 48
INDEX = """import sys, bfdet_ray
from bfdet_ray.runtime.run import Run
from bfdet_ray.stages import Stages
with Run(bfdet_ray.load_config(None, sys.argv[1:])) as run:
    Stages(run).index
"""


def make_photos(folder: Path, count: int) -> None:
    folder.mkdir(parents=True)
    Image.new("RGB", SIZE).save(content := io.BytesIO(), "JPEG")
    for number in range(count):
        if number % 50_000 == 0:  # ext4 allows 65,000 links to a file.
            (original := folder / f"{number:012d}.jpg").write_bytes(content.getvalue())
        else:
            (folder / f"{number:012d}.jpg").hardlink_to(original)


def make_file(file: Path, count: int) -> None:
    random = np.random.default_rng(0)
    shapes = []
    for _ in range(1000):
        points = random.uniform(100, 400, (3 + int(random.exponential(MEAN_POINTS - 3)), 2)).round(2)
        box = [*points.min(0), *np.ptp(points, axis=0).round(2)]
        shape = {"area": round(box[2] * box[3] / 2, 2), "segmentation": [points.ravel().tolist()], "bbox": box}
        shapes.append(json.dumps(shape)[1:-1])
    images = [
        {"id": number, "width": SIZE[0], "height": SIZE[1], "license": 4, "date_captured": "2013-11-14 17:02:52"}
        | {"coco_url": f"http://images.cocodataset.org/train2017/{number:012d}.jpg"}
        | {"flickr_url": "http://farm7.staticflickr.com/6116/6255196340_da26cf2c9e_z.jpg"}
        | {"neg_category_ids": random.integers(1, CLASSES, 9).tolist(), "not_exhaustive_category_ids": []}
        for number in range(count)
    ]
    categories = [{"id": n, "name": f"class_{n}", "frequency": "rcf"[n % 3]} for n in range(1, CLASSES + 1)]
    draws = random.integers((count, CLASSES, len(shapes)), size=(count * MASKS_PER_IMAGE, 3))
    with file.open("w") as out:
        out.write(json.dumps({"info": {}, "images": images, "categories": categories})[:-1] + ', "annotations": [')
        for number, (image, category, shape) in enumerate(draws.tolist()):
            ids = f'"id": {number + 1}, "image_id": {image}, "category_id": {category + 1}'
            out.write(f"{', ' * bool(number)}{{{ids}, {shapes[shape]}}}")
        out.write("]}")


def measure(title: str, *arguments: str) -> None:
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    assert process.stderr
    said = process.stderr.read()
    _, status, used = os.wait4(process.pid, 0)
    assert status == 0, said.decode()
    seconds = f"{used.ru_utime + used.ru_stime:6.2f} s CPU {time.monotonic() - start:6.2f} s"
    print(f"{title:<36} {seconds} {used.ru_maxrss / 1024:6.0f} MB", flush=True)


def measure_ours(title: str, folder: Path, *settings: str) -> None:
    shutil.rmtree(folder / "run", ignore_errors=True)
    settings = (*settings, f"output={folder}/run")
    measure(f"check, {title}", "-m", "bfdet_ray", "check", *settings)
    measure("  then the index", "-c", INDEX, *settings)
    shutil.rmtree(folder / "run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scale", type=float, default=1.0, help="0 leaves the annotated set out")
    parser.add_argument("--plain", default="", help="sizes of folders without annotations")
    parser.add_argument("--make", action="store_true", help="only make the data")
    options = parser.parse_args()
    count, sizes = round(IMAGES * options.scale), [int(size) for size in options.plain.split(",") if size]
    file = options.folder / f"{count}.json"
    if options.make:
        for size in {count, *sizes} - {0}:
            if not (options.folder / str(size)).exists():
                make_photos(options.folder / f"{size}/train2017", size)
        if count and not file.exists():
            make_file(file, count)
        return
    # In another process, because a child's peak memory starts from its parent's.
    subprocess.run([sys.executable, *sys.argv, "--make"], check=True)
    if count:
        print(f"{count:,} images, {count * MASKS_PER_IMAGE:,} masks, {file.stat().st_size / 1e6:,.0f} MB")
        # It leaves without freeing its objects, which is no part of loading.
        load = "import os, sys; from pycocotools.coco import COCO; coco = COCO(sys.argv[1]); os._exit(0)"
        measure("pycocotools' load", "-c", load, str(file))
        measure_ours("annotated", options.folder, f"data.images={options.folder}/{count}", f"data.annotations={file}")
    for size in sizes:
        measure_ours(f"{size:,} bare photos", options.folder, f"data.images={options.folder}/{size}")


if __name__ == "__main__":
    main()
