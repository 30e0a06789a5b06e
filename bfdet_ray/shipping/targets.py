"""Where a command's results go."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime import s3, seals, storage
from bfdet_ray.runtime.access import check_places

Place = str | os.PathLike[str]


def check_file(location: str, suffix: str, copy_of: str | None = None) -> None:
    """Only a file that bfdet wrote, and that nobody has changed, is replaced. So is one that equals `copy_of`."""
    if storage.is_folder(location) or not location.lower().endswith(suffix):
        raise BFDetError(f"the output {location} must be a {suffix} file")
    check_folder(location.rpartition("/")[0] or "/")
    if not (seals.is_replaceable(location) or (copy_of and storage.digest(copy_of) == storage.digest(location))):
        raise BFDetError(f"{location} has been edited, or was not written by bfdet: delete it, or give another output")


def check_folder(folder: str) -> None:
    """Whether files can be made in it, asked before the work that fills them."""
    if s3.is_s3(folder):
        check_places(written=[folder])
        return
    if storage.exists(folder) and not storage.is_folder(folder):
        raise BFDetError(f"the output folder {folder} is a file")
    with writing(folder):
        storage.write_bytes(probe := f"{folder}/.access-{os.getpid()}", b"x")
        storage.delete(probe)


@contextmanager
def writing(place: str) -> Iterator[None]:
    """Arrow's message would name a temporary file, or none."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else one_line(error)
        raise BFDetError(f"cannot write to {place}: {cause}") from None
