"""Any number of distinct photos with their boxes, from coco-mini's validation split, on which nothing is tuned.

Those that hold a novel object come first. When the split runs out, its photos come again, mirrored or cropped.
"""

import json
import random
import shutil
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageOps

from benchmarks.labelling import write_given
from benchmarks.speed.bench import Bench

# Each round of variants loses this many more pixels at the left and the top.
CROP = 3


@dataclass(frozen=True)
class Photos:
    bench: Bench
    folder: Path

    @property
    def images(self) -> Path:
        return self.folder / "images"

    @property
    def truth(self) -> Path:
        return self.folder / "truth.json"

    @property
    def known(self) -> Path:
        """The annotations that the product may see."""
        return self.folder / "known.json"

    def fill(self, count: int, with_known: bool = False) -> None:
        """Hold just the first `count` photos. Those that are there already stay untouched."""
        whole, classes = json.loads((self.bench.coco_mini / "val.json").read_bytes()), self.bench.classes
        originals = _ordered(whole, classes, with_known)
        self.images.mkdir(parents=True, exist_ok=True)
        images, annotations = [], []
        for number in range(count):
            variant, (record, objects) = number // len(originals), originals[number % len(originals)]
            source = self.bench.coco_mini / "images" / record["file_name"]
            if not (file := self.images / f"{source.stem}-{variant}.jpg").exists():
                _write(source, variant, partial := self.folder / "partial.jpg")
                partial.rename(file)
            size = {side: record[side] - CROP * variant for side in ("width", "height")}
            images.append({"id": number + 1, "file_name": file.name, **size})
            moved = (_moved(each, variant, record["width"]) for each in objects)
            annotations += [each | {"image_id": number + 1} for each in moved if min(each["bbox"][2:]) > 0]
        for file in set(self.images.iterdir()) - {self.images / each["file_name"] for each in images}:
            file.unlink()
        truth = whole | {"images": images, "annotations": [a | {"id": n} for n, a in enumerate(annotations, 1)]}
        self.truth.write_text(json.dumps(truth))
        write_given(truth, classes["known"], classes["novel"], True, self.known)

    @property
    def labels(self) -> Path:
        """A baseline's."""
        return self.folder / "labels.json"


def _ordered(whole: dict, classes: dict[str, list[str]], with_known: bool) -> list[tuple[dict, list[dict]]]:
    names, objects = {each["id"]: each["name"] for each in whole["categories"]}, defaultdict(list)
    for each in whole["annotations"]:
        objects[each["image_id"]].append(each)

    def holds(record: dict, group: str) -> bool:
        return any(names[a["category_id"]] in classes[group] and not a["iscrowd"] for a in objects[record["id"]])

    records = [each for each in whole["images"] if not with_known or holds(each, "known")]
    random.Random(0).shuffle(records)  # So that photos which are added later have names among the others.
    return [(each, objects[each["id"]]) for each in sorted(records, key=lambda each: not holds(each, "novel"))]


def _write(source: Path, variant: int, file: Path) -> None:
    if not variant:
        shutil.copyfile(source, file)
        return
    with Image.open(source) as image:
        turned = ImageOps.mirror(image) if variant % 2 else image
        turned.crop((CROP * variant, CROP * variant, *image.size)).save(file, quality=85)


def _moved(annotation: dict, variant: int, width: int) -> dict:
    """A variant's objects have boxes alone."""
    if not variant:
        return annotation
    x, y, across, down = annotation["bbox"]
    x, y = (width - x - across if variant % 2 else x) - CROP * variant, y - CROP * variant
    return annotation | {"bbox": [max(x, 0), max(y, 0), across + min(x, 0), down + min(y, 0)], "segmentation": []}
