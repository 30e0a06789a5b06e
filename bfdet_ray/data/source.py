"""The user's photos and annotations as they are now, and which photo a record means."""

from __future__ import annotations

import hashlib
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from bfdet_ray.data.coco import MAX_FILE_BYTES, image_paths
from bfdet_ray.data.folders import LabelFolder, part_of
from bfdet_ray.data.images import is_image_name
from bfdet_ray.data.text import check_size
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.storage import Row


@dataclass(frozen=True)
class Source:
    """A folder of photos, with a COCO file (whose `digest` it is), a folder of `labels`, or neither."""

    images: str
    annotations: str | None
    stamps: dict[str, str]
    digest: str
    labels: LabelFolder | None = None

    @classmethod
    def scan(cls, images: str, annotations: str | None) -> Source:
        if not storage.is_folder(images):
            problem = "is a file, not a folder" if storage.exists(images) else "does not exist"
            raise BFDetError(f"the image folder {images} {problem}")
        labels, digest = LabelFolder.scan(annotations) if annotations else None, hashlib.sha256().hexdigest()
        if annotations and not labels:
            check_size(annotations, MAX_FILE_BYTES)
            digest = storage.digest(annotations)
        stamps = storage.list_files(images)
        for name in [name for name in stamps if not is_image_name(name)]:
            del stamps[name]
        if not stamps:
            raise BFDetError(f"the image folder {images} holds no images")
        return cls(images, annotations, stamps, digest, labels)

    @cached_property
    def key(self) -> str:
        return storage.fingerprint(self.images, self.stamps, vars(self.labels) if self.labels else self.digest)

    def for_validation(self, shares_photos: bool) -> Source:
        labels = self.labels and replace(self.labels, part="val", backgrounds=not shares_photos)
        return replace(self, labels=labels)

    @property
    def has_validation_part(self) -> bool:
        """Whether it is a whole YOLO or VOC dataset, with training and validation photos in folders of their own."""
        wanted = {"train", "val"}
        return bool(self.labels and wanted <= self.labels.parts and wanted <= set(map(part_of, self.stamps)))

    def find(self, image: Row) -> str:
        """The path below the image folder of a COCO image record, or its own path if that fits no photo or several."""
        found = self.candidates(image)
        return found[0] if len(found) == 1 else image_paths(image)[0]

    def candidates(self, image: Row) -> list[str]:
        """The photos that fit a record best. Tools write paths from other folders than the one that is given."""
        paths = image_paths(image)
        if exact := next((path for path in paths if path in self.stamps), None):
            return [exact]
        best: dict[tuple[int, bool, bool], list[str]] = defaultdict(list)
        for wanted in dict.fromkeys(map(spelling, paths)):
            for name in self._by_last_part.get(wanted[-1].casefold(), []):
                held = spelling(name)
                shared = min(len(wanted), len(held))
                if "/".join(wanted[-shared:]).casefold() == "/".join(held[-shared:]).casefold():
                    best[shared, len(held) == shared, wanted[-shared:] == held[-shared:]].append(name)
        return list(dict.fromkeys(best[max(best)])) if best else []

    @cached_property
    def _by_last_part(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in self.stamps:
            names[spelling(name)[-1].casefold()].append(name)
        return names


def spelling(path: str) -> tuple[str, ...]:
    """A path's parts. Windows tools write backslashes, and macOS writes accents as separate characters."""
    parts = unicodedata.normalize("NFC", path).strip().replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", ".")) or ("",)
