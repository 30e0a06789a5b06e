"""The official COCO and LVIS archives: what each holds, whether it is in place, and unpacking it."""

from __future__ import annotations

import hashlib
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from shutil import copyfileobj
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime import console, storage


@dataclass(frozen=True)
class Archive:
    """A zip that is unpacked into `folder`: either the named `files`, or a folder of `photos` with its own name."""

    url: str
    size: int
    sha256: str
    folder: str
    files: tuple[str, ...] = ()
    photos: int = 0

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return self.name.removesuffix(".zip")

    def wants(self, member: str) -> bool:
        return member in self.files if self.files else bool(re.fullmatch(rf"{self.stem}/\w[\w.-]*\.jpg", member))


# The sizes and checksums are those that TensorFlow Datasets records.
TRAIN_PHOTOS = Archive(
    "http://images.cocodataset.org/zips/train2017.zip",
    19_336_861_798,
    "69a8bb58ea5f8f99d24875f21416de2e9ded3178e903f1f7603e283b9e06d929",
    "coco",
    photos=118_287,
)
VAL_PHOTOS = Archive(
    "http://images.cocodataset.org/zips/val2017.zip",
    815_585_330,
    "4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05",
    "coco",
    photos=5_000,
)
COCO_ANNOTATIONS = Archive(
    "http://images.cocodataset.org/annotations/annotations_trainval2017.zip",
    252_907_541,
    "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
    "coco",
    tuple(f"annotations/{kind}_{split}2017.json" for kind in ("instances", "captions") for split in ("train", "val")),
)
LVIS_TRAIN = Archive(
    "https://dl.fbaipublicfiles.com/LVIS/lvis_v1_train.json.zip",
    350_264_821,
    "334a4caa374030a7817cf050364525e910f7960f9b6968cef47cffbf3893f8ba",
    "lvis",
    ("lvis_v1_train.json",),
)
LVIS_VAL = Archive(
    "https://dl.fbaipublicfiles.com/LVIS/lvis_v1_val.json.zip",
    64_026_968,
    "5cae9a3c79aadb667550c2b5dcf7f4d86e059a41ec91ef690225b667e28e9ba5",
    "lvis",
    ("lvis_v1_val.json",),
)
# The small ones come first, so that a fault shows early.
DATASETS = {
    "coco": (COCO_ANNOTATIONS, VAL_PHOTOS, TRAIN_PHOTOS),
    "lvis": (LVIS_VAL, LVIS_TRAIN, VAL_PHOTOS, TRAIN_PHOTOS),
}


def present_files(archive: Archive, root: str) -> dict[str, int]:
    """The size of each of the archive's files that is under `root` already."""
    folder = f"{root}/{archive.folder}"
    if archive.files:
        entries = {name: storage.info(f"{folder}/{name}") for name in archive.files}
        return {name: entry.size for name, entry in entries.items() if entry.is_file}
    if not storage.is_folder(f"{folder}/{archive.stem}"):
        return {}
    stamps = {f"{archive.stem}/{name}": stamp for name, stamp in storage.list_files(f"{folder}/{archive.stem}").items()}
    return {name: int(stamp.partition("-")[0]) for name, stamp in stamps.items() if archive.wants(name)}


def is_in_place(archive: Archive, root: str, present: dict[str, int]) -> bool:
    """Files that the user laid out have no receipt, and count when they are all there."""
    if storage.exists(_receipt(archive, root)):
        return bool(storage.read_json(_receipt(archive, root))["sizes"].items() <= present.items())
    return sum(size > 0 for size in present.values()) >= (archive.photos or len(archive.files))


def unpack(archive: Archive, file: Path, root: str, present: dict[str, int], official: bool) -> None:
    """Write the files that are not `present`, each checked by its CRC. A bad archive is deleted."""
    try:
        # A mirror may hold another cut of the data, but one of the official length must be the official file.
        if official or file.stat().st_size == archive.size:
            with file.open("rb") as content:
                if hashlib.file_digest(content, "sha256").hexdigest() != archive.sha256:
                    raise BadZipFile("its SHA-256 is not the published one")
        with file.open("rb") as content, ZipFile(content) as zipped:
            members = _members(archive, zipped)
            sizes = {member.filename: member.file_size for member in members}
            # Written first, so that a rerun knows what an interrupted one left undone.
            storage.write_json(_receipt(archive, root), {"sizes": sizes})
            missing = [member for member in members if present.get(member.filename) != member.file_size]
            _extract(zipped, missing, f"{root}/{archive.folder}")
    # zipfile raises RuntimeError for encryption and other features that it lacks.
    except (BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeDecodeError) as error:
        file.unlink()
        storage.delete(_receipt(archive, root))
        raise BFDetError(
            f"{archive.name} is damaged or is not the right file: {one_line(error) or 'it ends early'}. "
            "It was deleted, and a rerun downloads it again"
        ) from None
    file.unlink()


def _members(archive: Archive, zipped: ZipFile) -> list[ZipInfo]:
    for member in zipped.infolist():
        path = PureWindowsPath(member.filename)  # It splits at either kind of slash.
        if path.anchor or ".." in path.parts:
            raise BadZipFile(f"the path {member.filename!r} leads out of the folder")
        if member.header_offset < 0 or member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise BadZipFile(f"{member.filename!r} is misplaced, or compressed otherwise than by deflate")
    members = {member.filename: member for member in zipped.infolist() if archive.wants(member.filename)}
    if lacking := [name for name in archive.files if name not in members]:
        raise BadZipFile(f"it lacks {', '.join(lacking)}")
    if not members:
        raise BadZipFile(f"it lacks {archive.stem}/*.jpg")
    return list(members.values())


def _extract(zipped: ZipFile, members: list[ZipInfo], folder: str) -> None:
    def write(member: ZipInfo) -> None:
        with zipped.open(member) as reader, storage.open_write(f"{folder}/{member.filename}") as writer:
            copyfileobj(reader, writer, 2**22)

    # An object store takes far longer to answer than to take a photo.
    with ThreadPoolExecutor(8) as threads, console.progress("unpacking", len(members), "file") as bar:
        for _ in threads.map(write, members):
            bar.update()


def _receipt(archive: Archive, root: str) -> str:
    return f"{root}/.fetched/{archive.name}.json"
