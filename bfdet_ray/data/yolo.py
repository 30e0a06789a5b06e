"""Writing labels as a YOLO dataset, laid out as Ultralytics reads it."""

from __future__ import annotations

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import PurePosixPath

import yaml

from bfdet_ray.data.coco import parse_coco
from bfdet_ray.data.images import upright_size
from bfdet_ray.data.photos import in_threads, size_problem
from bfdet_ray.data.problems import Findings
from bfdet_ray.data.source import Source
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.storage import Row

PHOTOS, LABELS, SETTINGS, RECEIPT = "images/train", "labels/train", "data.yaml", ".bfdet-export.json"


def write_yolo(coco_file: str, images: str, folder: str) -> None:
    """Copy the photos, with a label file for each. Classes are numbered from 0 in the order of their ids.

    YOLO has no crowds and no scores, so crowds are left out, and boxes are clipped to their photos.
    """
    dataset, source = parse_coco(storage.read_bytes(coco_file), coco_file), Source.scan(images, None)
    source = replace(source, annotations=coco_file)
    names = [source.find(image) for image in dataset["images"]]
    if missing := [name for name in names if name not in source.stamps]:
        raise BFDetError(f"{len(missing)} photos of {coco_file} are not in {images}, such as {missing[0]}")
    if f"{folder}/".startswith(f"{images}/") or f"{images}/".startswith(f"{folder}/"):
        raise BFDetError(f"the export {folder} and the photos {images} must not be inside one another")
    sizes = list(in_threads(upright_size, (f"{images}/{name}" for name in names)))
    problems = (size_problem(source, *photo) for photo in zip(dataset["images"], names, sizes, strict=True))
    Findings(list(filter(None, problems))).stop_on_errors()
    _clear(folder)
    categories = sorted(dataset["categories"], key=lambda category: category["id"])
    classes = {category["id"]: number for number, category in enumerate(categories)}
    boxes = defaultdict(list)
    for annotation in dataset["annotations"]:
        if not annotation["iscrowd"]:
            boxes[annotation["image_id"]].append(annotation)

    def write(image: Row, name: str, stem: str, size: tuple[int, int]) -> None:
        lines = (_line(classes[each["category_id"]], each["bbox"], size) for each in boxes.get(image["id"], []))
        storage.write_bytes(f"{folder}/{LABELS}/{stem}.txt", "".join(lines).encode())
        copy = f"{folder}/{PHOTOS}/{stem}{PurePosixPath(name).suffix}"
        storage.write_bytes(copy, storage.read_bytes(f"{images}/{name}"))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(write, dataset["images"], names, _stems(names), sizes))
    # Ultralytics insists on `val`. With no `path`, the dataset can be moved.
    settings: Row = {"format_version": storage.FORMAT_VERSION, "train": PHOTOS, "val": PHOTOS}
    settings["names"] = {number: category["name"] for number, category in enumerate(categories)}
    storage.write_bytes(f"{folder}/{SETTINGS}", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())
    storage.write_json(f"{folder}/{RECEIPT}", {"contents": _contents(folder)})


def _line(number: int, box: list[float], size: tuple[int, int]) -> str:
    x, y, width, height = box
    x1, x2 = (min(max(edge / size[0], 0), 1) for edge in (x, x + width))
    y1, y2 = (min(max(edge / size[1], 0), 1) for edge in (y, y + height))
    if x2 <= x1 or y2 <= y1:
        return ""
    return f"{number} {(x1 + x2) / 2:.8f} {(y1 + y2) / 2:.8f} {x2 - x1:.8f} {y2 - y1:.8f}\n"


def _stems(names: list[str]) -> list[str]:
    """Where each photo goes, less its suffix. `a.jpg` and `a.png` would share a label file, so one is renamed."""
    stems, taken = [], set()
    for name in names:
        path = PurePosixPath(name)
        # Ultralytics finds a label by replacing the last folder named `images`.
        stem = "/".join([*("images_" if part == "images" else part for part in path.parent.parts), path.stem])
        while stem.casefold() in taken:
            stem += f"_{path.suffix[1:]}"
        taken.add(stem.casefold())
        stems.append(stem)
    return stems


def _clear(folder: str) -> None:
    """An earlier export is replaced, unless somebody has edited it."""
    receipt = f"{folder}/{RECEIPT}"
    if storage.exists(receipt):
        if storage.read_json(receipt)["contents"] not in (None, _contents(folder)):
            raise BFDetError(f"{folder} has been edited since it was exported: export to another folder")
    elif storage.exists(folder) and (not storage.is_folder(folder) or storage.list_files(folder)):
        raise BFDetError(f"{folder} is not an empty folder: export to another")
    storage.write_json(receipt, {"contents": None})
    for name in (SETTINGS, PHOTOS, LABELS):
        storage.delete(f"{folder}/{name}")


def _contents(folder: str) -> str:
    return storage.fingerprint([storage.stamps(f"{folder}/{name}") for name in (SETTINGS, PHOTOS, LABELS)])
