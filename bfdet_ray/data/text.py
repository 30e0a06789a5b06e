"""Small text files as editors save them, within a limit of size."""

from __future__ import annotations

import json

from bfdet_ray.data.names import split_names
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage

MAX_TEXT_BYTES = 16_000_000
MAX_NAMES_BYTES = 1_000_000


def check_size(location: str, limit: int) -> None:
    entry = storage.info(location)
    if not entry.is_file:
        raise BFDetError(f"{location} does not exist, or is a folder")
    if entry.size > limit:
        raise BFDetError(f"{location} is over the limit of {limit // 10**6:,} MB for such a file")


def decoded(content: bytes, source: str) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark. Other encodings cannot be told apart."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BFDetError(f"{source}, line {line}, is not UTF-8 text: save the file as UTF-8") from None


def read_text(location: str, limit: int = MAX_TEXT_BYTES) -> str:
    check_size(location, limit)
    return decoded(storage.read_bytes(location), location)


def read_names(location: str) -> list[str]:
    """One name on each line, or one line of names with commas. A line that starts with `# ` is a comment."""
    numbered = enumerate(read_text(location, MAX_NAMES_BYTES).splitlines(), 1)
    lines = {number: text for number, line in numbered if (text := line.strip(", \t")) and not text.startswith("# ")}
    for number, line in lines.items():
        if ("," in line and len(lines) > 1) or ";" in line or "\t" in line:
            raise BFDetError(f"{location}, line {number}: '{line:.60}' looks like several columns: put one name a line")
    try:
        names: list[str] = split_names("\n".join(lines.values()))
    except ValueError as error:
        raise BFDetError(f"{location}: {error}") from None
    if not names:
        raise BFDetError(f"{location} lists no names")
    return names
