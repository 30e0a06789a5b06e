"""Time, memory and size of the report and of a review, on a synthetic run of a million labels.

    python -m benchmarks.report [--photos 50000] [--labels 20] [--names 1200]

Each measurement has its own process. The photos are scikit-image's, at COCO's size. With chromium on the PATH, the
page is opened and filtered too.
"""

import argparse
import json
import multiprocessing
import random
import resource
import shutil
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from importlib.resources import files
from itertools import accumulate
from pathlib import Path

from PIL import Image

from bfdet_ray.labelling.review import apply_review
from bfdet_ray.sample_run import PHOTOS
from tests.reporting.stored import HEIGHT, KNOWN, WIDTH, label, report, store


def make_run(folder, photos, labels, names):
    draw, counts = random.Random(0), Counter()
    pool, weights = [f"name {n}" for n in range(names)], list(accumulate(1 / (n + 1) for n in range(names)))
    (folder / "photos").mkdir()
    for name in PHOTOS:
        Image.open(files("skimage") / "data" / name).convert("RGB").resize((640, 480)).save(folder / f"{name}.jpg")

    def one(name):
        x, y = draw.uniform(0, WIDTH - 100), draw.uniform(0, HEIGHT - 100)
        why = {"name": name, "file_name": "0.jpg", "region": [0, 0, WIDTH, HEIGHT], "context": ["person"]}
        why |= {"scene": "street", "scene_score": 0.9, "object_score": 0.8}
        rivals = [{"name": other, "score": 0.05} for other in pool[:3]]
        evidence = {"name_from": "another image", "suggestion": why, "rivals": rivals}
        return label(name, (x, y, x + 100, y + 100), draw.uniform(0.21, 1), **evidence)

    def each_photo():
        for number in range(photos):
            (folder / f"photos/{number}.jpg").symlink_to(folder / f"{PHOTOS[number % len(PHOTOS)]}.jpg")
            counts.update(own := draw.choices(pool, cum_weights=weights, k=labels))
            yield f"{number}.jpg", [one(name) for name in own]

    return *store(folder, each_photo()), dict(counts.most_common())


def timed(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(title, *call):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        print("{}: {:.1f} s of CPU, {:.0f} MB at peak".format(title, *process.submit(timed, *call).result()))


def browse(page_file, chromium):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        steps = {"open": lambda: page.goto(page_file.as_uri()), "filter": lambda: page.fill("#name-filter", "name 1")}
        for title, step in steps.items():
            start = time.monotonic()
            step()
            page.evaluate("new Promise(requestAnimationFrame)")
            print(f"{title}: {time.monotonic() - start:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"photos": 50_000, "labels": 20, "names": 1200}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        index, matches, counts = make_run(folder, **vars(parser.parse_args()))
        print(f"{sum(counts.values()):,} labels")
        measure("report", report, folder, index, matches, None, counts)
        print(f"report.html: {(folder / 'report.html').stat().st_size / 1e6:.1f} MB")
        if chromium := shutil.which("chromium"):
            browse(folder / "report.html", chromium)
        (folder / "review.json").write_text(json.dumps({"rejected_names": ["name 0"], "renamed": {"name 1": "name 2"}}))
        measure("review", apply_review, f"{folder}/review.json", index, matches, KNOWN, f"{folder}/reviewed")


if __name__ == "__main__":
    main()
