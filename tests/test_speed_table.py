"""What keeps a long benchmark's figures safe and honest. The rows themselves take too long for a test."""

import psutil
import pytest

from benchmarks.speed.bench import Bench
from benchmarks.speed.table import Line
from benchmarks.speed.tracing import Figure, Trace

LEAVES_A_CHILD = """
import subprocess, sys, time
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid, flush=True)
time.sleep(600)
"""


def test_a_failure_is_noted_and_only_it_is_tried_again(tmp_path):
    calls = tmp_path / "calls"
    for _ in range(2):
        bench = Bench(tmp_path, tmp_path)
        for status in (3, 0):
            with bench.attempt("row"):
                bench.python(f"exit-{status}", "-c", f"open('{calls}', 'a').write('{status}'); exit({status})")
        assert bench.failures == ["row (exit-3 ended with status 3)"]
    assert calls.read_text() == "303"


def test_a_command_that_hangs_is_ended_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.speed.bench.PATIENCE", 2)
    with pytest.raises(TimeoutError):
        Bench(tmp_path, tmp_path).python("hang", "-c", LEAVES_A_CHILD)
    children = [int(each) for each in (tmp_path / "logs/hang.log").read_text().split()]
    _, alive = psutil.wait_procs([each for each in psutil.process_iter() if each.pid in children], 1)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


def test_a_loop_is_projected_from_its_items_after_the_first():
    loop = Trace(seconds=20, memory=[(0, 0), (11, 1), (17, 2)], spans=[(10, 15), (15, 17), (17, 19)])
    assert loop.whole_loop(1) == Figure(16, 1)
    assert loop.whole_loop(13) == Figure(40, 2, projected=True)
    assert loop.steady(10) == Figure(20, 2, projected=True)


@pytest.mark.parametrize(("sound", "verdict"), [(True, "2x: **missed** / met"), (False, "2x: **missed** / **missed**")])
def test_a_goal_needs_both_the_speed_and_the_results(sound, verdict):
    ours, theirs = [Figure(2, 1), Figure(10, 1)], [Figure(3, 1), Figure(30, 1)]
    assert verdict in Line("row", "", ours, 2, "loop", theirs, sound=sound).cells()
