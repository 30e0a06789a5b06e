"""The order in which photos are seen, with repeat-factor sampling. It follows from the seed and the epoch alone."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np

# Photos are shuffled within this many shuffled shards, so a worker holds only their tables.
WINDOW = 32


def repeat_factor(names: Iterable[str], shares: Mapping[str, float], threshold: float) -> float:
    """How often in an epoch a photo comes, from the share of the photos that its rarest class is in."""
    return max([1.0, *(math.sqrt(threshold / shares[name]) for name in names)])


def epoch_length(factors: list[np.ndarray]) -> int:
    return round(sum(each.sum() for each in factors))


def epoch_order(factors: list[np.ndarray], seed: int, epoch: int) -> np.ndarray:
    """(shard, row) pairs [epoch_length, 2]. Each comes as often as its factor says, rounded up or down at random."""
    random, wanted, length = np.random.default_rng([seed, epoch]), np.concatenate(factors), epoch_length(factors)
    counts = np.floor(wanted).astype(int)
    if missing := length - counts.sum():
        # One comb over the fractions rounds each up with just its own chance, and keeps every epoch equally long.
        edges = np.cumsum(wanted - counts)
        np.add.at(counts, np.searchsorted(edges, (np.arange(missing) + random.random()) * edges[-1] / missing), 1)
    # A photo's repeats go into separate visits to its shard, so that they are spread over the epoch.
    visits = [
        [(shard, row) for row in np.flatnonzero(rows > repeat)]
        for shard, rows in enumerate(np.split(counts, np.cumsum([len(each) for each in factors])[:-1]))
        for repeat in range(rows.max(initial=0))
    ]
    order = random.permutation(len(visits))
    windows = (order[start : start + WINDOW] for start in range(0, len(order), WINDOW))
    return np.concatenate([random.permutation([pair for visit in each for pair in visits[visit]]) for each in windows])
