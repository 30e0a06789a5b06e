"""A file that ends with the digest of its own bytes shows that bfdet wrote it, and that nobody has changed it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from bfdet_ray.runtime import console, storage

# What stands before and after the digest: the last key of a JSON object, or one more of ONNX's `metadata_props`.
JSON = b',\n"bfdet_sha256": "', b'"}\n'
ONNX = b"\x72\x50\x0a\x0cbfdet_sha256\x12\x40", b""
DIGITS = 64


def write_sealed(location: str, parts: Iterable[bytes], seal: tuple[bytes, bytes]) -> None:
    digest = hashlib.sha256()
    with storage.open_write(location) as file:
        for part in parts:
            digest.update(part)
            file.write(part)
        file.write(digest.hexdigest().encode().join(seal))


def is_replaceable(location: str) -> bool:
    """Whether it is missing, empty, or as `write_sealed` left it."""
    if not (size := storage.info(location).size):
        return True
    for before, after in (JSON, ONNX):
        if (start := size - len(before) - DIGITS - len(after)) < 0:
            continue
        with storage.open_read(location) as file:
            tail = file.read_at(size - start, start)
        if tail.startswith(before):
            return bool(tail == before + storage.digest(location, start).encode() + after)
    return False


def keep_edited_labels(location: str, run: str) -> None:
    """Before `location` is replaced. The copy is outside `labels/`, so that `train.labels` may name it."""
    if not is_replaceable(location):
        kept = f"{run}/edited-labels-{storage.digest(location)[:8]}.json"
        storage.copy_file(location, kept)
        console.say(f"{location} may have been edited, so it is kept as {kept}; train.labels can train on that")
