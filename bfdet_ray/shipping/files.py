"""The image files that `predict` reads, and the names of those that it draws."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from bfdet_ray.data.images import is_image_name
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage

DRAWING_SUFFIX = ".boxes.jpg"


class ImageFile(NamedTuple):
    name: str
    location: str
    stamp: str

    @property
    def store(self) -> str:
        """What comes before the slash that starts its path: nothing on a disk, and `s3:/` on S3."""
        return "" if self.location.startswith("/") else f"{self.location.partition('/')[0]}/"


def find_images(places: Sequence[str]) -> list[ImageFile]:
    """An image's name is its path below the folder given, or its whole path if two would clash."""
    files: dict[str, ImageFile] = {}
    for place in places:
        if storage.is_folder(place):
            listed = ((name, stamp) for name, stamp in storage.list_files(place).items() if is_image_name(name))
            own = [ImageFile(name, f"{place}/{name}", stamp) for name, stamp in listed if not is_drawing(name)]
        elif storage.exists(place):
            own = [ImageFile(PurePosixPath(place).name, place, storage.stamps(place)[""])]
        else:
            raise BFDetError(f"{place} does not exist")
        files |= {file.location: file for file in own}
    if not files:
        raise BFDetError(f"there are no images in {', '.join(places)}")
    uses = Counter(file.name for file in files.values())
    return [file if uses[file.name] == 1 else file._replace(name=file.location) for file in files.values()]


def drawing_path(folder: str, name: str) -> str:
    """The photo's own suffix stays in the name, so `a.jpg` and `a.png` differ and no photo is overwritten."""
    parts = [part for part in PurePosixPath(name).parts if part not in ("/", "..")]
    return f"{folder}/{'/'.join(parts)}{DRAWING_SUFFIX}"


def is_drawing(name: str) -> bool:
    return name.endswith(DRAWING_SUFFIX) and is_image_name(name.removesuffix(DRAWING_SUFFIX))
