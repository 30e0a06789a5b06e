"""Training photos that are validation photos too."""

from __future__ import annotations

import posixpath
from collections import defaultdict

from bfdet_ray.data.checking import read_photos
from bfdet_ray.data.photos import each_photo, in_threads
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.storage import Row


def find_overlap(images: str, checked: str, val_images: str, val_checked: str) -> Row:
    """`shared` has the id and path of each photo that is in both sets: one file, or a copy under the same name."""
    alike = defaultdict(list)
    for photo in each_photo(read_photos(val_checked)):
        alike[_likeness(photo)].append(f"{val_images}/{photo['file_name']}")

    def is_shared(photo: Row) -> bool:
        location, others = f"{images}/{photo['file_name']}", alike[_likeness(photo)]
        return location in others or storage.read_bytes(location) in map(storage.read_bytes, others)

    suspects = [photo for photo in each_photo(read_photos(checked)) if _likeness(photo) in alike]
    found = zip(suspects, in_threads(is_shared, suspects), strict=True)
    return {"shared": [[photo["image_id"], photo["file_name"]] for photo, shared in found if shared]}


def _likeness(photo: Row) -> tuple[str, str]:
    """Its name, and its size in bytes."""
    return posixpath.basename(photo["file_name"]), photo["stamp"].partition("-")[0]
