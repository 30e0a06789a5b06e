"""Settings from YAML files and `key=value` overrides."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import yaml
from pydantic import ValidationError

from bfdet_ray.config.fields import Section, absolute, joined
from bfdet_ray.config.whole import Config
from bfdet_ray.errors import BFDetError, describe, one_line

NULLS = ("null", "Null", "NULL", "~")
MOST_FILES = 16
MOST_UNKNOWN = 20
MAX_FILE_BYTES = 2_000_000
# They may name a .txt file. It is read here and not by the type, which also checks the names in HTTP requests.
NAME_LISTS = ("label.vocabulary", "label.scenes", "data.known", "data.novel", "data.ignored")


def settings(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key, with its pydantic field."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from settings(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def load_config(file: str | Path | None = None, overrides: Iterable[str] = ()) -> Config:
    """Settings from `file`, then from `key=value` overrides. Paths are relative to the working directory."""
    values = _file_values([str(file)]) if file else {}
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not equals:
            raise BFDetError(f"'{override}' is not a setting: write key=value, after the YAML file if there is one")
        values[key] = _parse(text, key) if text.startswith("[") else text
    valid = dict(settings())
    if unknown := [_unknown(key, valid) for key in islice((key for key in values if key not in valid), MOST_UNKNOWN)]:
        raise BFDetError(" ".join(unknown))
    if deep := [key for key, value in values.items() if not _is_flat(value)]:
        raise BFDetError(f"bad setting: {deep[0]} must be a value or a list of values")
    nested: dict[str, Any] = {"data": {}}
    for key, value in values.items():
        if key in NAME_LISTS and isinstance(value, str) and value.lower().endswith(".txt"):
            value = _names_in(key, value, values.get("data.root"))
        section, _, name = key.rpartition(".")
        if value not in NULLS:
            (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        raise BFDetError(f"bad setting: {describe(error)}") from None


def _unknown(key: str, valid: Iterable[str]) -> str:
    """A key that only lacks its section, or has the wrong one, is nearest to the key with the same last part."""
    named = [each for each in valid if each.rpartition(".")[2] == key.rpartition(".")[2]]
    nearest = difflib.get_close_matches(key, named, 1, 0) or difflib.get_close_matches(key, valid, 1)
    return f"unknown setting {key}" + (f"; did you mean {nearest[0]}?" if nearest else ".")


def _is_flat(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(each, str) for each in value))


def _names_in(key: str, file: str, root: Any) -> list[str]:
    from bfdet_ray.data.text import read_names

    is_below_root = key.startswith("data.") and root and root not in NULLS
    try:
        return read_names(absolute(joined(str(root), file) if is_below_root else file))
    except BFDetError as error:
        raise BFDetError(f"{key}: {error}") from None


def _file_values(chain: list[str]) -> dict[str, Any]:
    """The last file's settings by dotted key, over those of the files that it `extends`."""
    file = chain[-1]
    if absolute(file) in map(absolute, chain[:-1]) or len(chain) > MOST_FILES:
        raise BFDetError(f"{chain[0]} extends files in a circle, or more than {MOST_FILES} deep, at {file}")
    given = list(_flatten(_parse(_read(file), file) or {}, file))
    if repeated := [key for key, count in Counter(key for key, _ in given).items() if count > 1]:
        raise BFDetError(f"{file}: {repeated[0]} is given twice")
    own = dict(given)
    inherited: dict[str, Any] = {}
    parents = own.pop("extends", [])
    if not _is_flat(parents):
        raise BFDetError(f"{file}: extends must be a file or a list of files")
    for parent in parents if isinstance(parents, list) else [parents]:
        inherited |= _file_values([*chain, _beside(file, parent)])
    return inherited | own


def _beside(file: str, other: str) -> str:
    if "://" in file or "://" in other:
        return joined(file.rpartition("/")[0], other)
    return str(Path(file).parent / Path(other).expanduser())


def _open(file: str) -> BinaryIO:
    """A local file does without pyarrow, so that a wrong setting is named at once."""
    if "://" not in file:
        return Path(file).expanduser().open("rb")
    from bfdet_ray.runtime import access, storage

    access.check_places([file])
    return storage.open_read(file)


def _read(file: str) -> bytes:
    try:
        with _open(file) as opened:
            content = opened.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BFDetError(f"cannot read the settings file {file}: {error.strerror or one_line(error)}") from None
    if len(content) > MAX_FILE_BYTES:
        raise BFDetError(f"the settings file {file} is over the limit of {MAX_FILE_BYTES // 10**6} MB")
    return content


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar as text for pydantic to type, so that a class named `no` or `007` keeps its name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if repeated := [key for key, count in Counter(key.value for key, _ in node.value).items() if count > 1]:
            raise yaml.YAMLError(f"{repeated[0]} is given twice")
        return mapping


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise BFDetError(f"{source} is not valid YAML: {one_line(error)}") from None


def _flatten(tree: Any, source: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, dict):
        raise BFDetError(f"{source} must hold `key: value` settings")
    for key, value in tree.items():
        if isinstance(value, dict) and not prefix:
            yield from _flatten(value, source, f"{key}.")
        elif value != "" and (prefix or value not in NULLS or "." in key):  # An empty key or section says nothing.
            yield prefix + key, value
