import numpy as np
import pytest

from bfdet_ray.data.split import choose_validation


@pytest.mark.parametrize("seed", range(30))
def test_known_classes_stay_trainable_and_novel_ones_scorable(seed):
    random = np.random.default_rng(seed)
    count = int(random.integers(10, 60))
    known, novel = ([random.choice(count, random.integers(1, 4), replace=False) for _ in range(n)] for n in (4, 2))
    chosen = choose_validation([f"{number}.jpg" for number in range(count)], known, novel, 0.1, seed)
    assert not any(chosen[rows].all() for rows in known) and chosen.sum() <= count / 2 + 1
    assert all(chosen[rows].any() for rows in novel if set(rows) - set(np.concatenate(known)))


def test_the_share_holds_and_a_photos_lot_is_its_own():
    names = [f"{number}.jpg" for number in range(2000)]
    chosen = choose_validation(names, [np.arange(2000)], [], 0.2, 0)
    assert 0.17 < chosen.mean() < 0.23
    assert (choose_validation(names[::-2], [np.arange(1000)], [], 0.2, 0) == chosen[::-2]).all()
