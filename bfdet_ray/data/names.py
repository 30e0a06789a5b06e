"""Class names: when two spellings are one name, and the few words that are built in."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import Any

MAX_NAME_LENGTH = 200
MAX_NAMES = 25_000
# A name that ends so was meant as a file of names.
FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".yaml", ".yml", ".names", ".xlsx")

# The known set for a folder without annotations: things that place a photo in a scene.
EVERYDAY_NAMES = (
    *("person", "car", "truck", "bicycle", "motorcycle", "boat", "train", "bird", "horse", "sheep"),
    *("chair", "table", "bench", "bed", "toilet", "television", "laptop", "refrigerator", "oven"),
    *("bottle", "bowl", "spoon", "book", "suitcase"),
)
# Rivals in Eq. 11. A box that prefers one of them gets no label.
BACKGROUND_WORDS = ("background", "wall", "floor", "ceiling", "ground", "sky", "grass", "water", "road", "shadow")


def clean(name: str) -> str:
    """The name without invisible or doubled characters, in the user's own letter case."""
    visible = name.replace("\ufeff", "").replace("\u200b", "").replace("\0", "")
    return " ".join(unicodedata.normalize("NFC", visible).split())


def name_key(name: str) -> str:
    """What a text encoder reads, and what names are compared by: `Traffic_light ` is `traffic light`."""
    return clean(name.replace("_", " ")).lower()


def split_names(names: Any) -> Any:
    """A list, or text with commas or lines, as distinct clean names. Anything else is left for validation."""
    if isinstance(names, str):
        names = re.split(r"[,\n]", names)
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        return names
    distinct: dict[str, str] = {}
    for name in names:
        if len(name) > MAX_NAME_LENGTH:
            raise ValueError(f"the name '{name[:30]}...' is over {MAX_NAME_LENGTH} characters")
        if name_key(name):
            distinct.setdefault(name_key(name), clean(name))
        if len(distinct) > MAX_NAMES:
            raise ValueError(f"there are more than the limit of {MAX_NAMES:,} names")
    return list(distinct.values())


@cache
def _inflector() -> Any:
    import inflect  # Slow to import, and only discovery needs it.

    return inflect.engine()


@cache
def singular(name: str) -> str:
    """A key that a plural shares with its singular. It is not always a word: `bus` and `buses` give `bu`."""
    key = name_key(name)
    for _ in range(2):  # inflect takes `bus` for a plural too, so both forms are stripped to one stem.
        # inflect raises on stray punctuation, and would make `bra` of `brass`.
        if re.fullmatch(r"\w+(?:[ '-]\w+)*", key) and not key.endswith("ss"):
            key = _inflector().singular_noun(key) or key
    return key


def without(names: Iterable[str], excluded: Iterable[str]) -> list[str]:
    keys = {name_key(name) for name in excluded}
    return [name for name in names if name_key(name) not in keys]
