"""The index of photos that have captions or image labels instead of boxes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Set
from typing import Literal

import pyarrow as pa

from bfdet_ray.data.coco import parse_captions, parse_image_labels
from bfdet_ray.data.index import PHOTO_COLUMNS, report_skipped, write_shards
from bfdet_ray.data.names import clean, name_key, split_names
from bfdet_ray.data.nouns import NounFinder, derive_nouns, read_nouns
from bfdet_ray.data.photos import each_photo, readable_photos
from bfdet_ray.data.problems import Findings
from bfdet_ray.data.source import Source
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.storage import Row

SCHEMA = pa.schema({**PHOTO_COLUMNS, "captions": pa.list_(pa.string()), "labels": pa.list_(pa.string())})


def build_weak_index(
    source: Source,
    kind: Literal["captions", "image_labels"],
    nouns: str | None,
    excluded: Set[str],
    max_unreadable: float,
    folder: str,
) -> Row:
    """Write the shards, leaving out the photos at the `excluded` locations. A caption's labels are its nouns."""
    location = source.annotations
    if not location:
        raise BFDetError(f"data.{kind} is not set")
    dataset = (parse_captions if kind == "captions" else parse_image_labels)(storage.read_bytes(location), location)
    images = [image for image in dataset["images"] if f"{source.images}/{source.find(image)}" not in excluded]
    texts, vocabulary = _captioned(dataset, images, nouns) if kind == "captions" else _labelled(dataset, images)
    if not texts:
        raise BFDetError(f"{location} has no {kind.replace('_', ' ')} for any photo outside the validation set")
    if not any(text["labels"] for text in texts.values()):
        if nouns:
            raise BFDetError(f"no caption in {location} has a noun of {nouns}, which must hold one on each line")
        raise BFDetError(f"no English nouns were found in {location}: list the nouns in data.caption_nouns")
    findings, wanted = Findings(), [image for image in images if image["id"] in texts]
    photos = readable_photos(source, wanted, findings)
    report_skipped(findings.skipped, len(wanted), max_unreadable)
    used = {name for image in photos["image_id"].to_pylist() for name in texts[image]["labels"]}
    return {
        "images": source.images,
        "shard_sizes": write_shards((photo | texts[photo["image_id"]] for photo in each_photo(photos)), SCHEMA, folder),
        "skipped": findings.skipped,
        "names": [name for name in vocabulary if name in used],
    }


def _captioned(dataset: Row, images: list[Row], nouns: str | None) -> tuple[dict[int, Row], list[str]]:
    """The text columns by image id, and the nouns."""
    ids = {image["id"] for image in images}
    captions = defaultdict(list)
    for annotation in dataset["annotations"]:
        if annotation["image_id"] in ids and (caption := clean(annotation["caption"])):
            captions[annotation["image_id"]].append(caption)
    vocabulary = read_nouns(nouns) if nouns else derive_nouns([text for texts in captions.values() for text in texts])
    finder = NounFinder(vocabulary)
    return {
        number: {"captions": texts, "labels": list(dict.fromkeys(noun for text in texts for noun in finder.find(text)))}
        for number, texts in captions.items()
    }, vocabulary


def _labelled(dataset: Row, images: list[Row]) -> tuple[dict[int, Row], list[str]]:
    """The text columns by image id, and the classes. Classes with one name, such as ImageNet's cranes, are merged."""
    vocabulary: list[str] = split_names([category["name"] for category in dataset["categories"]])
    spelling = {name_key(name): name for name in vocabulary}
    names = {category["id"]: spelling.get(name_key(category["name"])) for category in dataset["categories"]}
    return {
        image["id"]: {"captions": [], "labels": list(dict.fromkeys(names[number] for number in numbers))}
        for image in images
        if (numbers := image.get("pos_category_ids"))
    }, vocabulary
