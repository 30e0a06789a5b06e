"""`bfdet fetch`: the official COCO and LVIS files, laid out where the shipped configs look."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Literal

from bfdet_ray.config import absolute
from bfdet_ray.data.archives import DATASETS, Archive, is_in_place, present_files, unpack
from bfdet_ray.defaults import DEFAULT_ROOT
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.access import check_places

# Unpacked bytes for each byte of an archive, rounded up.
PHOTO_GROWTH, JSON_GROWTH = 1.05, 4


def fetch(
    dataset: Literal["coco", "lvis"], root: str | os.PathLike[str] = DEFAULT_ROOT, mirror: str | None = None
) -> str:
    """Download, check and unpack what is missing under `root`, and return `root` in full.

    `mirror` is a base URL that holds archives with the official file names.
    """
    from filelock import FileLock, Timeout  # Here, so that the other commands do not wait for it.

    if dataset not in DATASETS:
        raise BFDetError(f"there is no dataset {dataset!r} to fetch: choose {' or '.join(DATASETS)}")
    if mirror is not None and not mirror.lower().startswith(("http://", "https://")):
        raise BFDetError("the mirror must be a URL that starts with http:// or https://")
    location = absolute(os.fspath(root))
    check_places(written=[location])
    try:
        if "://" in location:
            # A download is resumed by appending, which an object store cannot do.
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            downloads = cache / "bfdet" / "downloads" / storage.fingerprint(location)
        else:
            downloads = Path(location) / ".downloads"
        if not _missing(DATASETS[dataset], location):
            return location
        downloads.mkdir(parents=True, exist_ok=True)
        with FileLock(downloads / "lock", timeout=0):
            _fetch(_missing(DATASETS[dataset], location), location, downloads, mirror)
    except Timeout:
        raise BFDetError(f"another fetch into {location} is running") from None
    except OSError as error:
        raise BFDetError(f"cannot fetch into {location}: {one_line(error)}") from None
    return location


def _missing(archives: tuple[Archive, ...], root: str) -> dict[Archive, dict[str, int]]:
    """The archives that are still needed, each with those of its files that are there."""
    present = {archive: present_files(archive, root) for archive in archives}
    return {archive: files for archive, files in present.items() if not is_in_place(archive, root, files)}


def _fetch(missing: dict[Archive, dict[str, int]], root: str, downloads: Path, mirror: str | None) -> None:
    from bfdet_ray.data.download import download, held_bytes, remote_size  # It imports requests.

    urls = {archive: f"{mirror.rstrip('/')}/{archive.name}" if mirror else archive.url for archive in missing}
    # Every archive is asked for first, so that a missing one is not found after hours.
    used = needed = 0.0
    for archive, present in missing.items():
        file = downloads / archive.name
        size = held_bytes(file) if file.exists() else remote_size(urls[archive]) or (0 if mirror else archive.size)
        if "://" not in root:
            used += max(0, size * (JSON_GROWTH if archive.files else PHOTO_GROWTH) - sum(present.values()))
        # Each archive is deleted before the next one arrives.
        used -= held_bytes(file)
        needed = max(needed, used + size)
    if needed > (free := shutil.disk_usage(downloads).free):
        raise BFDetError(
            f"fetching needs {needed / 1e9:.1f} GB more in {downloads.parent}, which has {free / 1e9:.1f} GB free"
        )
    for archive, present in missing.items():
        file = downloads / archive.name
        if not file.exists():
            download(urls[archive], file)
        unpack(archive, file, root, present, official=not mirror)
