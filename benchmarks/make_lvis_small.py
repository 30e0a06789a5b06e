"""coco-mini in LVIS v1 form, laid out as `bfdet fetch lvis` does, with OV-COCO's 17 novel classes marked rare.

python benchmarks/make_lvis_small.py DATA_FOLDER OUTPUT [--photos N] [--val-photos N]

DATA_FOLDER holds coco-mini/ and lvis/. Every photo goes to coco/val2017, as some of LVIS's training photos do.
"""

from __future__ import annotations

import argparse
import json
from collections import Counter, defaultdict
from os import PathLike

from bfdet_ray.data.coco import parse_coco
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.storage import Row


def make_lvis_small(
    data: str | PathLike[str], output: str | PathLike[str], photos: int | None = None, val_photos: int | None = None
) -> None:
    """Write every photo, or those of each split with the largest rare and known objects."""
    if any(count is not None and count < 1 for count in (photos, val_photos)):
        raise BFDetError("each split needs at least one photo")
    splits = {
        split: parse_coco(_read(data, f"coco-mini/{name}.json"), name)
        for split, name in (("train", "train_full"), ("val", "val"))
    }
    novel = json.loads(_read(data, "coco-mini/classes.json"))["novel"]
    rare = {category["id"] for category in splits["train"]["categories"] if category["name"] in novel}
    used = {box["category_id"] for dataset in splits.values() for box in dataset["annotations"]}
    classes = {number: category for number, category in _lvis_classes(data).items() if number in used}
    train, val = _chosen(splits["train"], rare, photos), _chosen(splits["val"], rare, val_photos)
    categories = _categories(classes, rare, train)
    for split, dataset in (("train", train), ("val", val)):
        for image in dataset["images"]:
            name = image["file_name"]
            storage.write_bytes(f"{output}/coco/val2017/{name}", _read(data, f"coco-mini/images/{name}"))
        content = _as_lvis(dataset, classes) | {"categories": categories}
        storage.write_bytes(f"{output}/lvis/lvis_v1_{split}.json", json.dumps(content).encode())


def _read(data: str | PathLike[str], name: str) -> bytes:
    if not storage.exists(f"{data}/{name}"):
        raise BFDetError(f"{data}/{name} does not exist: give the folder that holds coco-mini/ and lvis/")
    return storage.read_bytes(f"{data}/{name}")


def _lvis_classes(data: str | PathLike[str]) -> dict[int, Row]:
    """LVIS's category for each COCO category id."""
    by_synset = {entry["synset"]: entry for entry in json.loads(_read(data, "lvis/lvis_v1_categories.json"))}
    # The join was made for v0.5. Version 1 has no hot dog, and sausage is its nearest class.
    by_synset.setdefault("frank.n.02", by_synset["sausage.n.01"])
    joined = json.loads(_read(data, "lvis/coco_to_synset.json"))
    return {entry["coco_cat_id"]: by_synset[entry["synset"]] for entry in joined.values()}


def _chosen(dataset: Row, rare: set[int], count: int | None) -> Row:
    """The photos in which the smaller of the largest rare and the largest known object is largest."""
    largest: dict[tuple[int, bool], float] = defaultdict(float)
    for box in dataset["annotations"]:
        if not box["iscrowd"]:
            key = box["image_id"], box["category_id"] in rare
            largest[key] = max(largest[key], box["area"])

    def share(image: Row) -> float:
        return float(min(largest[image["id"], True], largest[image["id"], False]) / (image["width"] * image["height"]))

    ids = {image["id"] for image in sorted(dataset["images"], key=lambda image: (-share(image), image["id"]))[:count]}
    return dataset | {
        "images": [image for image in dataset["images"] if image["id"] in ids],
        "annotations": [box for box in dataset["annotations"] if box["image_id"] in ids],
    }


def _categories(classes: dict[int, Row], rare: set[int], train: Row) -> list[Row]:
    """The classes with their counts in `train`. Of the known ones that it shows, the upper half are frequent."""
    boxes = [(box["category_id"], box["image_id"]) for box in train["annotations"] if not box["iscrowd"]]
    instances, images = Counter(number for number, _ in boxes), Counter(number for number, _ in set(boxes))
    shown = sorted(images.keys() - rare, key=lambda number: (-images[number], number))
    frequent = shown[: max(1, len(shown) // 2)]
    categories = [
        category
        | {"image_count": images[number], "instance_count": instances[number]}
        | {"frequency": "r" if number in rare else "f" if number in frequent else "c"}
        for number, category in classes.items()
    ]
    return sorted(categories, key=lambda category: category["id"])


def _as_lvis(dataset: Row, classes: dict[int, Row]) -> Row:
    """COCO annotates every class in every photo, so an absent class is a negative. A crowd hides objects."""
    boxed: dict[int, set[int]] = defaultdict(set)
    crowded: dict[int, set[int]] = defaultdict(set)
    annotations: list[Row] = []
    for box in dataset["annotations"]:
        category = classes[box["category_id"]]["id"]
        (crowded if box["iscrowd"] else boxed)[box["image_id"]].add(category)
        if not box["iscrowd"]:
            kept = {field: box[field] for field in ("image_id", "bbox", "area", "segmentation")}
            annotations.append({"id": len(annotations) + 1, "category_id": category, **kept})
    every = {category["id"] for category in classes.values()}
    images = [
        {field: value for field, value in image.items() if field != "file_name"}
        | {
            "coco_url": f"http://images.cocodataset.org/val2017/{image['file_name']}",
            "neg_category_ids": sorted(every - boxed[image["id"]] - crowded[image["id"]]),
            "not_exhaustive_category_ids": sorted(boxed[image["id"]] & crowded[image["id"]]),
        }
        for image in dataset["images"]
    ]
    info = {"description": "coco-mini in LVIS v1 form", "version": "1.0"}
    return {"info": info, "licenses": dataset.get("licenses", []), "images": images, "annotations": annotations}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("output")
    parser.add_argument("--photos", type=int, help="training photos; all if unset")
    parser.add_argument("--val-photos", type=int, help="validation photos; all if unset")
    try:
        make_lvis_small(**vars(parser.parse_args()))
    except BFDetError as error:
        parser.error(str(error))
