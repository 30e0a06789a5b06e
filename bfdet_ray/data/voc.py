"""Reading a Pascal VOC folder."""

from __future__ import annotations

import math
from xml.etree import ElementTree

from globox import BoundingBox, ParsingError

from bfdet_ray.data.coco import Dataset
from bfdet_ray.data.converting import Converter
from bfdet_ray.data.folders import LabelFolder, Pairing
from bfdet_ray.data.names import clean, name_key
from bfdet_ray.data.photos import in_threads
from bfdet_ray.data.problems import first_few
from bfdet_ray.data.source import Source
from bfdet_ray.data.text import MAX_TEXT_BYTES, check_size
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime import storage


def read_voc(source: Source, labels: LabelFolder) -> Dataset:
    """Classes are numbered from 1 by name. A `difficult` object becomes a crowd, which is neither taught nor missed."""
    pairing = Pairing(source.images, source.stamps, labels.folder, labels.of_kind(".xml"))
    converter, photo_of = (
        Converter(str(source.annotations), labels),
        {file: name for name, file in pairing.file_of.items()},
    )
    errors = converter.findings.errors
    orphans: list[str] = []
    # By key, the order in which a class was met, and its first spelling.
    names: dict[str, tuple[int, str]] = {}
    pairing.report_shared(converter.findings)
    as_yolo = Pairing(source.images, source.stamps, labels.folder, labels.of_kind(".txt")).file_of
    if mixed := [file for photo, file in as_yolo.items() if photo not in pairing.file_of]:
        errors.append(f"{labels.folder} mixes Pascal VOC files with YOLO's, such as {first_few(mixed)}: keep one kind")
    locations = [f"{labels.folder}/{file}" for file in pairing.files]
    for file, location, root in zip(pairing.files, locations, in_threads(_parse, locations), strict=True):
        if isinstance(root, str):
            errors.append(root)
            continue
        photo = photo_of.get(file)
        # The name inside a file is stale once a photo is renamed or a file copied, so it is only the second choice.
        if not photo:
            photo = source.find({"file_name": root.findtext("filename", "").strip() or file})
            if photo not in source.stamps or photo in pairing.file_of:
                orphans.append(file)
                continue
        try:
            converter.add_image(photo, *(_side(root, side) for side in ("width", "height")))
        except (ValueError, OverflowError):
            errors.append(f"{location}: its size is not a pair of numbers")
            continue
        for number, node in enumerate(root.findall("object"), 1):
            place = f"{location}, object {number}"
            if not (box := _box(node)):
                errors.append(f"{place}: it needs a name, and a bndbox with numbers xmin <= xmax and ymin <= ymax")
                continue
            category, _ = names.setdefault(name_key(box.label), (len(names), clean(box.label)))
            is_difficult = node.findtext("difficult", "").strip().lower() in ("1", "true")
            converter.add_box(place, category, box.ltwh, iscrowd=int(is_difficult))
    converter.report_orphans(pairing, orphans)
    ids = {names[key][0]: number for number, key in enumerate(sorted(names), 1)}
    for annotation in converter.annotations:
        annotation["category_id"] = ids[annotation["category_id"]]
    return converter.dataset({ids[first]: name for _, (first, name) in sorted(names.items())})


def _parse(location: str) -> ElementTree.Element | str:
    """The root, or what is wrong. Expat fetches no entity, and refuses those that expand without measure."""
    try:
        check_size(location, MAX_TEXT_BYTES)
        root = ElementTree.fromstring(storage.read_bytes(location).lstrip())
    except BFDetError as error:
        return str(error)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        return f"{location} is not valid XML in UTF-8 or a declared encoding: {one_line(error)}"
    return root if root.tag == "annotation" else f"{location} is not Pascal VOC: it starts with <{root.tag}>"


def _side(root: ElementTree.Element, side: str) -> int | None:
    return int(float(root.findtext(f"size/{side}", "").strip() or 0)) or None


def _box(node: ElementTree.Element) -> BoundingBox | None:
    try:
        box = BoundingBox.from_xml(node)
    except (ParsingError, ValueError, AssertionError):
        return None
    return box if name_key(box.label) and all(map(math.isfinite, box.ltwh)) else None
