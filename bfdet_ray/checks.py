"""Settings that are valid alone, but wrong for this data."""

from __future__ import annotations

import difflib
import os

from bfdet_ray.config import Config
from bfdet_ray.data.names import name_key
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime.storage import Row

MISSPELT = 0.8


def check_locations(config: Config) -> None:
    """A run must not replace its own input."""
    for key, source, folder in (
        ("detector.weights", config.detector.weights, "model"),
        ("data.annotations", config.data.annotations, "labels"),
        ("data.val_annotations", config.data.val_annotations, "labels"),
    ):
        if source and f"{os.path.realpath(source)}/".startswith(f"{os.path.realpath(f'{config.output}/{folder}')}/"):
            raise BFDetError(f"{key} is in this run's own {folder}/, which it would overwrite: set another output")


def check_classes(config: Config, train: Row, val: Row | None) -> None:
    """A misspelt novel class would be trained on, or left out of the novel score, and nothing would show it."""
    if val and not val["annotated"]:
        raise BFDetError(f"{config.data.val_annotations} has no boxes to score against")
    listed = {*train["listed"], *(val["listed"] if val else [])}
    held_out = {name_key(name) for name in config.data.novel}
    for name in sorted(held_out - listed):
        if nearest := difflib.get_close_matches(name, listed - held_out, n=1, cutoff=MISSPELT):
            raise BFDetError(f"data.novel has '{name}', which no annotation file lists; did you mean '{nearest[0]}'?")
        if val:
            raise BFDetError(f"data.novel has '{name}', which no annotation file lists, so it cannot be scored")
