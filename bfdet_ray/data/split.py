"""A validation set for annotations that come without one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from hashlib import blake2b

import numpy as np

# Of fewer, a score would say nothing, and every photo is needed for training.
FEWEST_PHOTOS = 10


def choose_validation(
    names: Sequence[str], known: Iterable[np.ndarray], novel: Iterable[np.ndarray], share: float, seed: int
) -> np.ndarray:
    """Whether each photo is held out. `known` and `novel` have, for each class, the rows of the photos that show it.

    A photo's lot follows from the seed and its own path, so other photos move it only through the two exceptions:
    a known class keeps one photo for training, and a novel class gets one to be scored on.
    """
    known, novel = list(known), list(novel)
    if len(names) < FEWEST_PHOTOS or not share or not (known or novel):
        return np.zeros(len(names), bool)
    hashes = b"".join(blake2b(f"{seed}/{name}".encode(), digest_size=8).digest() for name in names)
    lots = np.frombuffer(hashes, "<u8") / 2**64
    for rows in known:
        lots[rows[lots[rows].argmax()]] = np.inf
    chosen = lots < share
    # The last group is for a draw that holds no object at all.
    for rows in (*novel, np.concatenate([*known, *novel])):
        first = rows[lots[rows].argmin()]
        if lots[first] < np.inf and chosen.sum() < len(names) / 2:
            chosen[first] = chosen[first] or not chosen[rows].any()
    return chosen if any(chosen[rows].any() for rows in (*known, *novel)) else np.zeros(len(names), bool)
