from collections import Counter

import numpy as np
import pytest

from bfdet_ray.training.order import epoch_length, epoch_order, repeat_factor


@pytest.mark.parametrize("seed", range(5))
def test_an_epoch_holds_every_photo_once_in_an_order_that_follows_seed_and_epoch(seed):
    sizes = [32, *np.random.default_rng(seed).integers(0, 33, 20 * seed).tolist()]
    factors = [np.ones(size) for size in sizes]
    order = epoch_order(factors, seed, 0).tolist()
    assert sorted(order) == [[shard, row] for shard, size in enumerate(sizes) for row in range(size)]
    assert order == epoch_order(factors, seed, 0).tolist()
    assert order not in (epoch_order(factors, seed, 1).tolist(), epoch_order(factors, seed + 1, 0).tolist())


def test_the_rarest_class_sets_a_photos_repeat_factor():
    shares = {"person": 0.5, "kettle": 0.00025, "harp": 0.00001}
    found = [
        repeat_factor(names, shares, 0.001) for names in ([], ["person"], ["person", "kettle"], ["kettle", "harp"])
    ]
    assert found == pytest.approx([1, 1, 2, 10])


@pytest.mark.parametrize("seed", range(3))
def test_each_photo_comes_as_often_as_its_factor_says_in_epochs_of_one_length(seed):
    random, epochs = np.random.default_rng(seed), 300
    factors = [np.maximum(1, random.uniform(0, 4, size)) for size in (32, 0, 7, 32)]
    counts = Counter()
    for epoch in range(epochs):
        own = Counter(map(tuple, epoch_order(factors, seed, epoch).tolist()))
        assert own.total() == epoch_length(factors)
        assert all(abs(count - factors[shard][row]) < 1.02 for (shard, row), count in own.items())
        counts += own
    assert [counts[pair] / epochs for pair in sorted(counts)] == pytest.approx(np.concatenate(factors), abs=0.12)
