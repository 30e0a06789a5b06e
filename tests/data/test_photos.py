import threading

import pytest

from bfdet_ray.data import photos


@pytest.mark.parametrize(("slack", "here"), [(1e9, 2500), (-1, 3)], ids=["quick", "slow"])
def test_only_slow_work_goes_to_threads_and_the_order_stays(monkeypatch, slack, here):
    monkeypatch.setattr(photos, "SLACK_SECONDS", slack)
    numbers, threads = zip(*photos.in_threads(lambda n: (n, threading.get_ident()), range(2500)), strict=True)
    assert numbers == tuple(range(2500)) and threads.count(threading.get_ident()) == here
