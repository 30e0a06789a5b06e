"""Settings from YAML files and `key=value` overrides."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from bfdet_ray.config.fields import Section
from bfdet_ray.config.whole import Config
from bfdet_ray.errors import BFDetError, describe, one_line

NULLS = ("null", "Null", "NULL", "~")
MOST_FILES = 16


def settings(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key, with its pydantic field."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from settings(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def load_config(file: str | Path | None = None, overrides: Iterable[str] = ()) -> Config:
    """Settings from `file`, then from `key=value` overrides. Paths are relative to the working directory."""
    values = _file_values([Path(file)]) if file else {}
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not equals:
            raise BFDetError(f"'{override}' is not a setting: write key=value, after the YAML file if there is one")
        values[key] = _parse(text, key) if text.startswith("[") else text
    valid = dict(settings())
    nested: dict[str, Any] = {"data": {}}
    for key, value in values.items():
        if key not in valid:
            nearest = difflib.get_close_matches(key, valid, n=1)
            raise BFDetError(f"unknown setting {key}" + (f"; did you mean {nearest[0]}?" if nearest else ""))
        section, _, name = key.rpartition(".")
        if value not in NULLS:
            (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        raise BFDetError(f"bad setting: {describe(error)}") from None


def _file_values(chain: list[Path]) -> dict[str, Any]:
    """The last file's settings by dotted key, over those of the files that it `extends`."""
    file = chain[-1]
    if file.resolve() in [each.resolve() for each in chain[:-1]] or len(chain) > MOST_FILES:
        raise BFDetError(f"{chain[0]} extends files in a circle, or more than {MOST_FILES} deep, at {file}")
    given = list(_flatten(_parse(_read(file), str(file)) or {}, str(file)))
    if repeated := [key for key, count in Counter(key for key, _ in given).items() if count > 1]:
        raise BFDetError(f"{file}: {repeated[0]} is given twice")
    own = dict(given)
    inherited: dict[str, Any] = {}
    parents = own.pop("extends", [])
    for parent in parents if isinstance(parents, list) else [parents]:
        inherited |= _file_values([*chain, file.parent / Path(str(parent)).expanduser()])
    return inherited | own


def _read(file: str | Path) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise BFDetError(f"cannot read the settings file {file}: {error.strerror}") from None


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar as text for pydantic to type, so that a class named `no` or `007` keeps its name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in mapping if keys.count(key) > 1]:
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
