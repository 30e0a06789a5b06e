"""Gathering the boxes of a YOLO or Pascal VOC folder into one COCO dataset."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable

import msgspec

from bfdet_ray.data.coco import Dataset, read_coco
from bfdet_ray.data.folders import LabelFolder, Pairing
from bfdet_ray.data.problems import Findings, first_few
from bfdet_ray.runtime.storage import Row


class Converter:
    def __init__(self, source: str, labels: LabelFolder) -> None:
        self.source, self.findings = source, Findings()
        self.images: list[Row] = []
        self.annotations: list[Row] = []
        self.places: list[str] = []
        if labels.is_divided and labels.part == "train":
            others = " and ".join(sorted(str(part) for part in labels.parts - {"train", None}))
            self.findings.warnings.append(f"{labels.folder} is divided into parts, and training leaves out {others}")

    def add_image(self, name: str, width: int | None, height: int | None) -> None:
        self.images.append({"id": len(self.images) + 1, "file_name": name, "width": width, "height": height})

    def add_box(self, place: str, category: int, box: Iterable[float], **fields: object) -> None:
        """On the image that was added last. `box` is x, y, width, height."""
        ids = {"id": len(self.annotations) + 1, "image_id": len(self.images), "category_id": category}
        self.annotations.append(ids | {"bbox": [round(value, 3) for value in box], **fields})
        self.places.append(place)

    def report_orphans(self, pairing: Pairing, orphans: list[str]) -> None:
        """A label file without a photo is a missing photo, unless its whole folder is of other photos."""
        if not pairing.file_of and not self.images:
            example = f", such as {orphans[0]}," if orphans else ""
            self.findings.errors.append(
                f"no label file of {pairing.labels}{example} has a photo of the same path in {pairing.images}"
            )
            return
        folders = set(map(posixpath.dirname, pairing.file_of.values()))
        elsewhere = [name for name in orphans if posixpath.dirname(name) not in folders]
        missing = [name for name in orphans if posixpath.dirname(name) in folders]
        self.findings.skipped += [f"{pairing.labels}/{name}: no such image in {pairing.images}" for name in missing]
        if elsewhere:
            self.findings.warnings.append(
                f"{pairing.labels}: {len(elsewhere):,} label files have no photo in {pairing.images}, "
                f"and are not used: {first_few(elsewhere)}"
            )

    def dataset(self, names: dict[int, str]) -> Dataset:
        categories = [{"id": number, "name": name} for number, name in names.items()]
        content = {"images": self.images, "annotations": self.annotations, "categories": categories}
        dataset = read_coco(msgspec.json.encode(content), self.source)
        self.findings.add(dataset.findings)
        dataset.findings, dataset.places = self.findings, self.places
        return dataset
