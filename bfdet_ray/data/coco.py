"""Reading and writing COCO dataset files. Masks, which are most of a large file, are not parsed."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Annotated, Any, Generic, NotRequired, TypedDict, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct

from bfdet_ray.data.names import MAX_NAME_LENGTH, MAX_NAMES, name_key
from bfdet_ray.data.problems import Findings, first_few
from bfdet_ray.data.text import decoded
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime import seals, storage
from bfdet_ray.runtime.storage import Row

MAX_FILE_BYTES = 4_000_000_000
Id = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
# The bounds also keep out NaN.
Number = Annotated[float, Meta(ge=-1e18, le=1e18)]
Record = TypeVar("Record")
# The fields in which an image lists classes: LVIS's two, and Detic's.
CLASS_LISTS = ("neg_category_ids", "not_exhaustive_category_ids", "pos_category_ids")


class CocoImage(TypedDict):
    id: Id
    file_name: NotRequired[str | None]
    width: NotRequired[int | None]
    height: NotRequired[int | None]
    neg_category_ids: NotRequired[list[Id] | None]
    not_exhaustive_category_ids: NotRequired[list[Id] | None]
    pos_category_ids: NotRequired[list[Id] | None]


class CocoCategory(TypedDict):
    id: Id
    name: Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]


class Annotation(Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[Number, Number, Number, Number]
    id: Id | None = None
    area: Number | None = None
    iscrowd: int | bool | None = None
    segmentation: Raw = Raw()


class Caption(Struct, gc=False):
    image_id: Id
    caption: str


class _File(Struct, Generic[Record]):
    images: list[Any]
    annotations: list[Record] | None = None
    categories: list[Any] | None = None
    licenses: Any = []


@dataclass
class Dataset:
    """The sound records of a file. Fields that are not named above are carried through unchanged."""

    source: str
    images: Sequence[Row]
    annotations: list[Any] = field(default_factory=list)
    categories: list[Row] = field(default_factory=list)
    licenses: Any = field(default_factory=list)
    content: bytes = b'{"images": []}'
    findings: Findings = field(default_factory=Findings)
    # Each annotation's own file and line, if it was converted from a folder.
    places: list[str] | None = None

    def column(self, name: str, kind: type = np.int64) -> np.ndarray:
        return np.fromiter(map(attrgetter(name), self.annotations), kind, len(self.annotations))

    @cached_property
    def image_ids(self) -> np.ndarray:
        return self.column("image_id")

    @cached_property
    def category_ids(self) -> np.ndarray:
        return self.column("category_id")

    @cached_property
    def ids(self) -> np.ndarray:
        """Annotations that have no id get new ones."""
        given = list(map(attrgetter("id"), self.annotations))
        if None in given:
            first = max(each or 0 for each in given) + 1
            given = [first + offset if each is None else each for offset, each in enumerate(given)]
        return np.array(given, np.int64)

    def boxes(self) -> np.ndarray:
        """[N, 4] as x, y, width, height."""
        values = chain.from_iterable(map(attrgetter("bbox"), self.annotations))
        return np.fromiter(values, float, 4 * len(self.annotations)).reshape(-1, 4)

    def place(self, number: int) -> str:
        return self.places[number] if self.places else f"{self.source}: annotation {self.ids[number]}"

    def completed(self, number: int) -> Row:
        """The fields that every annotation is written back with."""
        each = self.annotations[number]
        fields = {"id": int(self.ids[number]), "image_id": each.image_id, "category_id": each.category_id}
        area = each.bbox[2] * each.bbox[3] if each.area is None else each.area
        return fields | {"bbox": each.bbox, "area": area, "iscrowd": int(each.iscrowd or 0)}

    def to_json(self, numbers: Iterable[int]) -> str:
        """These annotations as a JSON list, with all their fields. Masks are copied as text."""
        records = [_FIELDS.decode(self._texts[number]) | self.completed(number) for number in numbers]
        return msgspec.json.encode(records).decode()

    @cached_property
    def _texts(self) -> list[Raw]:
        return msgspec.json.decode(self.content, type=_TextsOnly).annotations


class _TextsOnly(Struct):
    annotations: list[Raw]


_FIELDS = msgspec.json.Decoder(dict[str, Raw])


def read_coco(content: bytes, source: str) -> Dataset:
    """Every fault of a record is in the result's `findings`. Only a file that cannot be read at all raises."""
    dataset = _read(content, source, Annotation, "dataset")
    errors, used = dataset.findings.errors, set(np.unique(dataset.category_ids).tolist())
    errors += _category_errors(dataset, used, "boxes")
    names = [(name_key(each["name"]), f"category {each['id']}") for each in dataset.categories if each["id"] in used]
    errors += _repeats(source, "class name", names)
    ordered = np.sort(dataset.ids)
    repeated = np.flatnonzero(np.isin(dataset.ids, ordered[1:][ordered[1:] == ordered[:-1]]))
    users = [(int(dataset.ids[n]), f"a box on image {dataset.image_ids[n]}") for n in repeated]
    errors += _repeats(source, "annotation id", users)
    for name, ids, records in (
        ("image_id", dataset.image_ids, dataset.images),
        ("category_id", dataset.category_ids, dataset.categories),
    ):
        unlisted = np.flatnonzero(~np.isin(ids, [record["id"] for record in records]))
        errors += _unlisted(source, name, [(int(ids[n]), f"annotation {dataset.ids[n]}") for n in unlisted])
    return dataset


def parse_coco(content: bytes, source: str) -> Row:
    """A COCO dataset whose ids are distinct and refer to something. Every annotation has an id, area and iscrowd."""
    dataset = read_coco(content, source)
    dataset.findings.stop_on_errors()
    whole: Row = json.loads(dataset.content)
    annotations = [each | dataset.completed(number) for number, each in enumerate(whole.get("annotations") or [])]
    return whole | {"images": dataset.images, "annotations": annotations, "categories": dataset.categories}


def parse_captions(content: bytes, source: str) -> Row:
    """A COCO captions file whose captions all belong to a listed image."""
    dataset = _read(content, source, Caption, "captions")
    listed = {image["id"] for image in dataset.images}
    users = [
        (each.image_id, f"caption {n}") for n, each in enumerate(dataset.annotations) if each.image_id not in listed
    ]
    dataset.findings.errors += _unlisted(source, "image_id", users)
    dataset.findings.stop_on_errors()
    return {"images": dataset.images, "annotations": msgspec.to_builtins(dataset.annotations)}


def parse_image_labels(content: bytes, source: str) -> Row:
    """A COCO file in Detic's form, whose images name their classes in `pos_category_ids`."""
    dataset = _read(content, source, Raw, "image labels")
    labels = [(label, image["id"]) for image in dataset.images for label in image.get("pos_category_ids") or []]
    errors, listed = dataset.findings.errors, {category["id"] for category in dataset.categories}
    if not labels:
        errors.append(f"{source} has no image labels: none of its images has pos_category_ids")
    errors += _category_errors(dataset, {label for label, _ in labels}, "images")
    errors += _unlisted(source, "category_id", [(label, f"image {n}") for label, n in labels if label not in listed])
    dataset.findings.stop_on_errors()
    return {"images": dataset.images, "categories": dataset.categories}


def image_paths(image: Row) -> list[str]:
    """Where the photo may be, below the image folder. LVIS v1 gives only a URL, which ends `train2017/x.jpg`."""
    url = image.get("coco_url")
    parts = url.rsplit("/", 2) if isinstance(url, str) else [""]
    return [path for path in (image.get("file_name"), "/".join(parts[-2:]), parts[-1]) if path]


def _read(content: bytes, source: str, form: Any, what: str) -> Dataset:
    """A file with annotations of the given form, whose images each have their own id and name."""
    if not content.isascii() or b"\0" in content[:4]:
        content = decoded(content, source).encode()
    findings = Findings()
    try:
        try:
            file = _decode(content, source, form, findings)
        except msgspec.DecodeError as error:
            if "truncated" in str(error) or not re.search(rb"NaN|Infinity|\\u[dD][89a-fA-F]", content):
                raise
            # Python's json writes NaN, and tools that cut text leave half an emoji. Neither is JSON.
            loose = json.loads(content, parse_constant=lambda _: None)
            content = json.dumps(loose, ensure_ascii=False).encode(errors="ignore")
            file = _decode(content, source, form, findings)
    except msgspec.ValidationError as error:
        raise BFDetError(f"{source} is not a COCO {what} file: {_plain(error)}") from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise BFDetError(f"{source} is not valid JSON: {one_line(error)}") from None
    if len(file.categories or []) > MAX_NAMES:
        raise BFDetError(f"{source} has more than the limit of {MAX_NAMES:,} categories")
    images, paths = [], []
    for image in _sound(file.images, CocoImage, f"{source}: images", findings):
        if own := image_paths(image):
            images.append(image)
            paths.append(own[0])
        else:
            findings.errors.append(f"{source}: image {image['id']} has neither a file_name nor a coco_url")
    findings.errors += _repeats(source, "image id", zip((image["id"] for image in images), paths, strict=True))
    findings.errors += _repeats(source, "file name", zip(paths, (f"image {i['id']}" for i in images), strict=True))
    categories = list(_sound(file.categories or [], CocoCategory, f"{source}: categories", findings))
    return Dataset(source, images, file.annotations or [], categories, file.licenses, content, findings)


def _decode(content: bytes, source: str, form: Any, findings: Findings) -> _File[Any]:
    """In one pass, or else record by record, to name every bad one."""
    try:
        return msgspec.json.decode(content, type=_File[form], strict=False)
    except msgspec.ValidationError:
        file: _File[Any] = msgspec.json.decode(content, type=_File[Raw])
    texts, file.annotations, decoder = file.annotations or [], [], msgspec.json.Decoder(form, strict=False)
    for number, text in enumerate(texts):
        try:
            file.annotations.append(decoder.decode(text))
        except msgspec.ValidationError as error:
            findings.errors.append(_fault(f"{source}: annotations[{number}]", error))
    return file


def _sound(records: list[Any], form: Any, where: str, findings: Findings) -> Iterator[Row]:
    for number, record in enumerate(records):
        try:
            typed = msgspec.convert(record, form, strict=False)
        except msgspec.ValidationError as error:
            findings.errors.append(_fault(f"{where}[{number}]", error))
        else:
            record.update(typed)
            yield record


def _fault(where: str, error: Exception) -> str:
    problem, _, path = _plain(error).partition(" - at $")
    return f"{where}{path}: {problem}"


def _plain(error: Exception) -> str:
    return str(error).replace("`", "")


def _category_errors(dataset: Dataset, used: set[int], uses: str) -> list[str]:
    source, categories = dataset.source, dataset.categories
    nameless = [each["id"] for each in categories if each["id"] in used and not name_key(each["name"])]
    repeats = _repeats(source, "category id", [(each["id"], repr(each["name"])) for each in categories])
    return [*repeats, *(f"{source}: category {number} has {uses} but no name" for number in nameless)]


def _repeats(source: str, what: str, uses: Iterable[tuple[Hashable, str]]) -> list[str]:
    """`uses` are values, each with the record that has it."""
    first: dict[Hashable, str] = {}
    again = defaultdict(list)
    for value, record in uses:
        if value in first:
            again[value].append(record)
        else:
            first[value] = record
    return [
        f"{source}: the {what} {value!r} is used more than once, by {first_few([first[value], *records])}"
        for value, records in again.items()
    ]


def _unlisted(source: str, what: str, uses: Iterable[tuple[int, str]]) -> list[str]:
    users = defaultdict(list)
    for value, record in uses:
        users[value].append(record)
    return [
        f"{source}: {what} {value}, which the file does not list, is used by {first_few(records)}"
        for value, records in users.items()
    ]


def scored_annotation(number: int, image_id: int, category_id: int, box: Sequence[float], score: float) -> Row:
    """A COCO annotation for a box (x1, y1, x2, y2) that a model found."""
    x1, y1, x2, y2 = (round(edge, 2) for edge in box)
    width, height = round(x2 - x1, 2), round(y2 - y1, 2)
    return {
        "id": number,
        "image_id": image_id,
        "category_id": category_id,
        "bbox": [x1, y1, width, height],
        "area": round(width * height, 2),
        "iscrowd": 0,
        "score": round(score, 5),
    }


def write_coco(location: str, header: Row, images: Iterable[Row], annotations: Iterable[Row]) -> None:
    """Streams the two long lists, so that a large dataset is never held whole."""
    info = {**header.get("info", {}), "format_version": storage.FORMAT_VERSION}

    def parts() -> Iterator[str]:
        yield json.dumps({**header, "info": info})[:-1]
        for name, records in (("images", images), ("annotations", annotations)):
            yield f',\n"{name}": ['
            for number, record in enumerate(records):
                yield (",\n" if number else "\n") + json.dumps(record)
            yield "\n]"

    seals.write_sealed(location, map(str.encode, parts()), seals.JSON)
