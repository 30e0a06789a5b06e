"""A folder with one label file for each photo, as in YOLO and Pascal VOC: which file belongs to which photo."""

from __future__ import annotations

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from bfdet_ray.data.problems import Findings, first_few
from bfdet_ray.data.yolo_names import YAML, check_same_classes
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage

NAME_FILES = ("data.yaml", "dataset.yaml", "data.yml", "classes.txt", "obj.names", "classes.names", "_darknet.labels")
# They say what a folder holds, and not which photo is meant.
CONTAINERS = {"images", "labels", "jpegimages", "annotations", "obj_train_data"}
_PART = re.compile(r"(?:^|/)(?:obj_)?(train|val|test)(?:ing|id|idation)?(?:\d*|_data)/", re.IGNORECASE)


@dataclass(frozen=True)
class LabelFolder:
    """With `backgrounds`, a YOLO photo that has no label file is used, as one without objects."""

    folder: str
    files: dict[str, str]
    names_file: str | None
    names_stamp: dict[str, str]
    part: str = "train"
    backgrounds: bool = True

    @classmethod
    def scan(cls, location: str) -> LabelFolder | None:
        """`location` is the folder or its data.yaml. Anything else gives None."""
        is_yaml = location.lower().endswith(YAML) and storage.exists(location)
        if not is_yaml and not storage.is_folder(location):
            return None
        folder = posixpath.dirname(location) if is_yaml else location
        listed = {name: stamp for name, stamp in storage.list_files(folder).items() if "/." not in f"/{name}"}
        files = {name: stamp for name, stamp in listed.items() if name.lower().endswith((".txt", ".xml"))}
        if not any(_is_label(name) for name in files):
            others = [f"{folder}/{name}" for name in listed if name.lower().endswith(".json")]
            advice = f": for COCO, give the file, such as {others[0]}" if others else ""
            raise BFDetError(f"{folder} holds no YOLO (.txt) or Pascal VOC (.xml) labels{advice}")
        names_file = location if is_yaml else _names_file(folder, listed)
        labels = cls(folder, files, names_file, storage.stamps(names_file))
        if names_file and not labels.is_voc:
            check_same_classes(names_file, _other_names_files(labels, listed))
        return labels

    @property
    def is_voc(self) -> bool:
        return any(name.lower().endswith(".xml") for name in self.files)

    @property
    def parts(self) -> set[str | None]:
        return set(map(part_of, self.files))

    def of_kind(self, suffix: str) -> list[str]:
        """The label files. Of a whole dataset, only those of one part, so that no test photo is trained on."""
        names = [name for name in self.files if name.lower().endswith(suffix) and _is_label(name)]
        return [name for name in names if (part_of(name) or "train") == self.part] if self.is_divided else names

    @property
    def is_divided(self) -> bool:
        parts = self.parts - {None}
        return self.part in parts and len(parts) > 1


@dataclass(frozen=True)
class Pairing:
    """Photos, below the folder `images`, and label files, below `labels`."""

    images: str
    photos: Iterable[str]
    labels: str
    files: list[str]

    @cached_property
    def file_of(self) -> dict[str, str]:
        """Each photo's label file. One rule serves the whole folder, so a missing file never borrows another's."""
        rules: list[Callable[[str, str], str]] = [
            lambda folder, name: _bare(f"{folder}/{name}"),
            lambda _, name: _stem(name),
            lambda _, name: _bare(name),
        ]
        pairs = [self._paired(rule) for rule in rules]
        # Where labels lie beside their photos, or in the `labels` beside `images`, nothing else can be meant.
        return pairs[0] or max(pairs, key=len)

    def orphans(self) -> list[str]:
        used = set(self.file_of.values())
        return [name for name in self.files if name not in used]

    def report_shared(self, findings: Findings) -> None:
        photos = defaultdict(list)
        for photo, file in self.file_of.items():
            photos[file].append(photo)
        findings.errors += [
            f"{self.labels}/{file} fits several photos, {first_few(names)}: rename or remove all but one"
            for file, names in photos.items()
            if len(names) > 1
        ]

    def _paired(self, rule: Callable[[str, str], str]) -> dict[str, str]:
        files, folded = defaultdict(list), defaultdict(list)
        for name in self.files:
            files[rule(self.labels, name)].append(name)
            folded[rule(self.labels, name).casefold()].append(name)
        keys = {photo: rule(self.images, photo) for photo in self.photos}
        taken = set(keys.values())
        pairs = {}
        for photo, key in keys.items():
            fitting = files.get(key) or [f for f in folded.get(key.casefold(), []) if rule(self.labels, f) not in taken]
            if len(fitting) == 1:
                pairs[photo] = fitting[0]
        return pairs


def part_of(name: str) -> str | None:
    """`train`, `val` or `test`, if a folder in the path is named so."""
    return match[1].lower() if (match := _PART.search(name)) else None


def _is_label(name: str) -> bool:
    return posixpath.basename(name).lower() not in NAME_FILES


def _stem(name: str) -> str:
    return unicodedata.normalize("NFC", posixpath.splitext(name)[0])


def _bare(name: str) -> str:
    *folders, last = _stem(name).split("/")
    return "/".join([*(folder for folder in folders if folder.lower() not in CONTAINERS), last])


def _usual_names_files(listed: Iterable[str]) -> list[str]:
    """The preferred kinds come first."""
    return [name for wanted in NAME_FILES for name in listed if posixpath.basename(name).lower() == wanted]


def _other_names_files(labels: LabelFolder, listed: Iterable[str]) -> list[str]:
    """One from each other folder that has label files in it or below."""
    by_folder = {posixpath.dirname(name): name for name in reversed(_usual_names_files(listed))}
    used = {posixpath.dirname(name) + "/" for name in labels.files if _is_label(name)}
    held = (name for own, name in by_folder.items() if any(each.startswith(f"{own}/") for each in used))
    files = sorted(f"{labels.folder}/{name}" for name in held)
    return [file for file in files if posixpath.dirname(file) != posixpath.dirname(str(labels.names_file))]


def _names_file(folder: str, listed: Iterable[str]) -> str | None:
    """The nearest: in the folder, below it, or in one of the two above it, where `labels/train` has it."""
    if usual := _usual_names_files(listed):
        return f"{folder}/{min(usual, key=lambda name: name.count('/'))}"
    if others := [name for name in listed if "/" not in name and name.endswith((*YAML, ".names"))]:
        return f"{folder}/{others[0]}" if len(others) == 1 else None
    parent = posixpath.dirname(folder)
    above = [place for place in (parent, posixpath.dirname(parent)) if not place.endswith(":")]
    return next(filter(storage.exists, (f"{place}/{name}" for place in above for name in NAME_FILES)), None)
