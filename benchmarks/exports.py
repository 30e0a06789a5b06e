"""Each real tool's export, unedited and on blank photos, through check, label, train and evaluate.

    python -m benchmarks.exports FOLDER

It reads ../shared/data/exports. The detector is tiny and random, so this shows that the files go through, and the
scores mean nothing.
"""

from __future__ import annotations

import contextlib
import io
import json
import sys
import time
from pathlib import Path

from pycocotools.coco import COCO

import bfdet_ray
from bfdet_ray.config import ClusterConfig
from bfdet_ray.runtime.cluster import connect
from tests.data.made import EXPORT_NAMES, EXPORTS, photos_for, settings_in
from tests.tiny import tiny_owl

SETTINGS = "label.vocabulary=rivet label.rivals=false label.min_score=0 detector.proposals=2 train.steps=2"


def run_export(name: str, folder: Path, detector: str) -> str:
    file, start = EXPORTS / f"{name}.json", time.monotonic()
    photos_for(file, folder / "images")
    config = settings_in(folder, f"data.annotations={file}", f"detector.weights={detector}", *SETTINGS.split())
    for command in (bfdet_ray.check, bfdet_ray.label, bfdet_ray.train, bfdet_ray.evaluate):
        result = command(config)
    with contextlib.redirect_stdout(io.StringIO()):
        given, labels = json.loads(file.read_bytes()), COCO(result.labels)
    assert result.metrics and result.metrics["known_ap50"] is not None and not result.skipped
    assert all(labels.imgs[each["id"]]["file_name"] == each["file_name"] for each in given["images"])
    assert all(labels.cats[each["id"]] == each for each in given["categories"])
    assert sum("score" not in each for each in labels.anns.values()) == len(given["annotations"])
    return (
        f"{name}: {result.photos} photos, {len(given['annotations'])} annotations kept, {result.counts['rivet']} "
        f"labels, scored on {result.metrics['images']} held-out photos, {time.monotonic() - start:.0f} s"
    )


def main() -> None:
    folder = Path(sys.argv[1]).absolute()
    detector = tiny_owl(folder / "detector")
    with connect(ClusterConfig(), min_cpus=1):
        for name in sys.argv[2:] or EXPORT_NAMES:
            print(run_export(name, folder / name, detector), flush=True)


if __name__ == "__main__":
    main()
