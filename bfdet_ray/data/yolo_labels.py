"""Reading a YOLO folder: boxes, polygons and oriented boxes, as shares of the upright photo."""

from __future__ import annotations

import posixpath
import re

from globox import BoundingBox

from bfdet_ray.data.coco import Dataset
from bfdet_ray.data.converting import Converter
from bfdet_ray.data.folders import NAME_FILES, LabelFolder, Pairing
from bfdet_ray.data.images import UnreadableImage, upright_size
from bfdet_ray.data.names import clean
from bfdet_ray.data.photos import in_threads
from bfdet_ray.data.problems import first_few
from bfdet_ray.data.source import Source
from bfdet_ray.data.text import read_text
from bfdet_ray.data.yolo_names import read_classes
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime.storage import Row

# A share may be a little outside the photo, but one that is further out is in pixels.
LEAST, MOST = -0.5, 1.5
# What tells a label file from a README or a list of photos.
_LABELS = re.compile(r"\s*(?:\Z|\d[\d.e+]*[ \t]+[-\d.])")


def read_yolo(source: Source, labels: LabelFolder) -> Dataset:
    if not labels.names_file:
        raise BFDetError(f"{labels.folder} has YOLO labels, but no {', '.join(NAME_FILES[:5])} names their classes")
    names, has_keypoints = read_classes(labels.names_file)
    pairing = Pairing(source.images, source.stamps, labels.folder, labels.of_kind(".txt"))
    converter = Converter(str(source.annotations), labels)
    findings = converter.findings
    pairing.report_shared(findings)
    converter.report_orphans(pairing, [name for name in pairing.orphans() if _holds_labels(f"{labels.folder}/{name}")])
    # A photo without a label file has no objects, unless its whole folder is of another set.
    folders = set(map(posixpath.dirname, pairing.file_of)) if labels.backgrounds else set()
    empty = {name for name in source.stamps if name not in pairing.file_of and posixpath.dirname(name) in folders}
    if empty:
        findings.warnings.append(
            f"{labels.folder}: {len(empty):,} photos have no label file, so no objects: {first_few(sorted(empty))}"
        )

    def read(photo: str) -> tuple[tuple[int, int], str] | BFDetError:
        try:
            text = "" if photo in empty else read_text(f"{labels.folder}/{pairing.file_of[photo]}")
            return upright_size(f"{source.images}/{photo}"), text
        except BFDetError as error:
            return error

    photos = [name for name in source.stamps if name in pairing.file_of or name in empty]
    for photo, result in zip(photos, in_threads(read, photos), strict=True):
        if isinstance(result, BFDetError):
            (findings.skipped if isinstance(result, UnreadableImage) else findings.errors).append(str(result))
            continue
        size, text = result
        converter.add_image(photo, *size)
        for number, line in enumerate(text.splitlines(), 1):
            if words := clean(line).split()[: 5 if has_keypoints else None]:
                place = f"{labels.folder}/{pairing.file_of[photo]}, line {number}"
                try:
                    converter.add_box(place, **_object(words, size, names))
                except ValueError as error:
                    findings.errors.append(f"{place}: {error}")
    return converter.dataset(names)


def _object(words: list[str], size: tuple[int, int], names: dict[int, str]) -> Row:
    """globox would take a sixth value for a score, and pixels for shares, so it gets only lines that are sound."""
    try:
        category, *shares = map(float, words)
    except ValueError:
        raise ValueError(f"'{' '.join(words):.60}' is not a class number and numbers with spaces between") from None
    if len(shares) != 4 and (len(shares) < 6 or len(shares) % 2):
        raise ValueError(f"it has {len(words)} values, not a class with a box (5) or with a polygon (7, 9, ...)")
    if category not in names:
        raise ValueError(f"class {words[0]} is not among the {len(names)} names")
    if not all(LEAST <= share <= MOST for share in shares):
        raise ValueError("its values are not shares of the photo's size, from 0 to 1")
    if len(shares) == 4:
        if min(shares[2:]) < 0:
            raise ValueError("its width or height is negative")
        return {"category": int(category), "box": BoundingBox.from_yolo(" ".join(words), image_size=size).ltwh}
    points = [round(share * size[axis % 2], 3) for axis, share in enumerate(shares)]
    xs, ys = points[::2], points[1::2]
    box = BoundingBox(label=words[0], xmin=min(xs), ymin=min(ys), xmax=max(xs), ymax=max(ys))
    return {"category": int(category), "box": box.ltwh, "segmentation": [points]}


def _holds_labels(location: str) -> bool:
    try:
        return bool(_LABELS.match(read_text(location)))
    except BFDetError:
        return False
