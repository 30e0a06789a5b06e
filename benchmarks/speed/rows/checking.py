"""`bfdet check` on a made-up file shaped like LVIS's training set, and on a bare folder. Both are whole commands.

The photos are hard links to one small JPEG, so they are in the page cache.
"""

import io
import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.speed.bench import BFDET
from benchmarks.speed.table import Line, sized

ANNOTATED, BARE = 2_000, 10_000
MASKS_PER_IMAGE, CLASSES, SIZE = 13, 1203, (640, 480)
# Gives LVIS's 860 bytes an annotation.
MEAN_POINTS = 48
# It leaves without freeing its objects, which is no part of loading.
LOAD = "import os, sys; from pycocotools.coco import COCO; coco = COCO(sys.argv[1]); os._exit(0)"


def lines(bench):
    sizes, ours, theirs = bench.sizes(ANNOTATED), [], []
    for count in sizes:
        file = bench.output / f"lvis-{count}.json"
        ours.append(check(bench, count, file))
        theirs.append(bench.python(f"pycocotools' load, {count}", "-c", LOAD, file).whole())
    note = f"a made-up LVIS file with {MASKS_PER_IMAGE} masks a photo. Only ours also opens each photo."
    yield Line("Check a dataset", sized(sizes, "photos"), ours, 3, "pycocotools' load", theirs, note)
    sizes = bench.sizes(BARE)
    yield Line("Check a bare folder", sized(sizes, "photos"), [check(bench, count) for count in sizes])


def check(bench, count: int, file: Path | None = None):
    folder = bench.output / f"check-{'annotated' if file else 'bare'}-{count}"

    def prepare() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        make_photos(folder / "images/train2017", count)
        if file:
            make_file(file, count)

    settings = [f"output={folder}/run", f"data.images={folder}/images", *[f"data.annotations={file}"] * bool(file)]
    return bench.python(folder.name, *BFDET, "check", *settings, prepare=prepare).whole()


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
