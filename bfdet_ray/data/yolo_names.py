"""The file that names a YOLO dataset's classes."""

from __future__ import annotations

from collections.abc import Iterable

import yaml

from bfdet_ray.data.names import clean, name_key
from bfdet_ray.data.text import MAX_NAMES_BYTES, read_text
from bfdet_ray.errors import BFDetError, one_line

YAML = (".yaml", ".yml")


def read_classes(file: str) -> tuple[dict[int, str], bool]:
    """The names by number, and whether keypoints follow each box."""
    text = read_text(file, MAX_NAMES_BYTES)
    if not file.lower().endswith(YAML):  # A blank line keeps its number.
        return {number: name for number, line in enumerate(text.splitlines()) if (name := clean(line))}, False
    try:
        settings = yaml.load(text, yaml.BaseLoader)  # A class named `no` stays text.
    except (yaml.YAMLError, RecursionError) as error:
        raise BFDetError(f"{file} is not valid YAML: {one_line(error)}") from None
    given = settings.get("names") if isinstance(settings, dict) else None
    given = {str(number): name for number, name in enumerate(given)} if isinstance(given, list) else given
    if not isinstance(given, dict) or not all(key.isdecimal() and isinstance(given[key], str) for key in given):
        raise BFDetError(f"{file} needs `names`: a list of classes, or class numbers with their names")
    if settings.get("nc", str(len(given))) != str(len(given)):
        raise BFDetError(f"{file} has {len(given)} names, which is not its `nc`")
    return {int(key): clean(name) for key, name in given.items()}, "kpt_shape" in settings


def check_same_classes(file: str, others: Iterable[str]) -> None:
    """labelImg writes a list in each folder, in the order in which that folder's classes were first used."""
    for other in others:
        ours, theirs = ({n: name_key(name) for n, name in read_classes(each)[0].items()} for each in (file, other))
        if differing := [n for n in sorted({*ours, *theirs}) if ours.get(n) != theirs.get(n)]:
            first, second = (repr(each[differing[0]]) if differing[0] in each else "missing" for each in (ours, theirs))
            raise BFDetError(
                f"class {differing[0]} is {first} in {file}, but {second} in {other}: "
                "number the classes alike in every folder, and give each the same list"
            )
