"""`model/`: a detector's own files, and a card with its vocabulary and where it came from."""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import count

from bfdet_ray.config.kinds import is_plugin
from bfdet_ray.data.names import name_key
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.access import check_places
from bfdet_ray.runtime.hub import ModelFiles, pin
from bfdet_ray.runtime.storage import Row

CARD = "bfdet.json"
TRUST_VARIABLE = "BFDET_TRUST_DETECTORS"


def publish_model(source: str, folder: str, card: Row) -> None:
    """The card goes first and comes last, so that a half-replaced model never opens."""
    storage.delete(f"{folder}/{CARD}")
    for name in storage.list_files(folder) if storage.is_folder(folder) else []:
        if ".safetensors" in name:  # Left-over shards of other weights would be loaded with these.
            storage.delete(f"{folder}/{name}")
    storage.copy_folder(source, folder)
    storage.write_json(f"{folder}/{CARD}", card)


def store_category_ids(folder: str, ids: dict[str, int]) -> None:
    storage.write_json(f"{folder}/{CARD}", storage.read_json(f"{folder}/{CARD}") | {"category_ids": ids})


def category_ids(card: Row, names: Iterable[str]) -> dict[str, int]:
    """Each name's id in the labels that the model learnt from. Other names are numbered after those."""
    stored = card.get("category_ids", {})
    numbers = count(max(stored.values(), default=0) + 1)
    return {name: stored[key] if (key := name_key(name)) in stored else next(numbers) for name in names}


def trained_names(card: Row) -> list[str]:
    return [*card["known"], *card["learned"]]


def open_model_folder(source: str) -> tuple[ModelFiles, Row]:
    """`read_model_folder`, for a detector that will run. Anybody may have written the card, so it chooses no code."""
    files, card = read_model_folder(source)
    trusted = [each.strip() for each in os.environ.get(TRUST_VARIABLE, "").split(",")]
    if is_plugin(kind := card["kind"]) and kind not in trusted:
        raise BFDetError(
            f"opening the model {source} would run the plug-in {kind}: if you trust that code, "
            f"set {TRUST_VARIABLE}={kind}, on a cluster for its workers too"
        )
    return files, card


def read_model_folder(source: str) -> tuple[ModelFiles, Row]:
    """The files and the card of a model folder, or of the run folder that holds it."""
    check_places([source])
    for folder in (source, f"{source}/model"):
        if storage.exists(f"{folder}/{CARD}"):
            return pin(folder), storage.read_json(f"{folder}/{CARD}")
    problem = f"has no {CARD}" if storage.exists(source) else "does not exist"
    raise BFDetError(f"the model {source} {problem}: give a run folder or its model/, after `bfdet train`")
