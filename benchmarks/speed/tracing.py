"""A command's wall time, and the memory of all its processes as it runs."""

import os
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import psutil

ROOT = Path(__file__).parents[2]
# Reading PSS walks every page, so the sampler rests this many times as long as it has worked.
REST, SHORTEST_REST = 40, 0.02
RAY_PROCESSES = {"gcs_server", "raylet"}


class Figure(NamedTuple):
    seconds: float
    gigabytes: float
    projected: bool = False


@dataclass
class Trace:
    """Times count from the command's start. A program's first span is its warm-up."""

    seconds: float = 0.0
    memory: list[tuple[float, float]] = field(default_factory=list)  # When, and the PSS in gigabytes.
    cluster: bool = False
    spans: list[tuple[float, float]] = field(default_factory=list)
    value: Any = None

    def whole(self) -> Figure:
        return Figure(self.seconds, self._peak(0, self.seconds))

    def span(self, number: int) -> Figure:
        start, end = self.spans[number]
        return Figure(end - start, self._peak(start, end))

    def halves(self) -> tuple["Trace", "Trace"]:
        """Of a program that runs two loops of one length."""
        middle = len(self.spans) // 2
        return replace(self, spans=self.spans[:middle]), replace(self, spans=self.spans[middle:])

    def steady(self, count: int) -> Figure:
        """A loop's time for `count` items after its warm-up. Those that it did not do take its mean."""
        done = self.spans[1 : 1 + count]
        return Figure(count * _mean(done), self._peak(done[0][0], done[-1][1]), len(done) < count)

    def whole_loop(self, count: int) -> Figure:
        """A loop's command with `count` items: less those that it did beyond them, or with more at its mean."""
        beyond, lacking = self.spans[count:], max(0, count - len(self.spans))
        seconds = self.seconds - sum(end - start for start, end in beyond) + lacking * _mean(self.spans[1:])
        return Figure(seconds, self._peak(0, beyond[0][0] if beyond else self.seconds), bool(lacking))

    def _peak(self, start: float, end: float) -> float:
        """A stretch that holds no sample takes the last one before it."""
        earlier = [(when, size) for when, size in self.memory if when <= end]
        return max((size for when, size in earlier if when >= start), default=earlier[-1][1])


def _mean(spans: list[tuple[float, float]]) -> float:
    return fmean(end - start for start, end in spans)


def trace(command: list[str], log: Path, environment: dict[str, str], status: int, limit: float) -> tuple[Trace, float]:
    """Also gives the clock at its start. It is ended after `limit` seconds, and leaves no process behind."""
    found, ended, started = Trace(memory=[(0.0, 0.0)]), threading.Event(), set()

    def family() -> list[psutil.Process]:
        with suppress(psutil.Error):
            started.update(now := [process, *process.children(recursive=True)])
            return now
        return []

    def end_all() -> None:
        for each in {*family(), *started}:
            with suppress(psutil.Error):
                each.kill()

    def sample() -> None:
        rest = SHORTEST_REST
        while not ended.wait(rest):
            before, total = time.thread_time(), 0
            for each in family():
                with suppress(psutil.Error):
                    found.cluster |= each.name() in RAY_PROCESSES
                    total += each.memory_full_info().pss
            found.memory.append((round(time.monotonic() - start, 3), round(total / 1e9, 3)))
            rest = max(SHORTEST_REST, REST * (time.thread_time() - before))
            if time.monotonic() - start > limit:
                end_all()

    # With RAY_ADDRESS, the work would go to a cluster whose memory is not seen.
    variables = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    variables |= {"PYTHONPATH": str(ROOT), **environment}
    with log.open("wb") as output:
        start = time.monotonic()
        running = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=output, stderr=output)
        process = psutil.Process(running.pid)
        (sampler := threading.Thread(target=sample)).start()
        try:
            running.wait()
            found.seconds = time.monotonic() - start
        finally:
            ended.set()
            sampler.join()
            end_all()
    if running.returncode == status:
        return found, start
    if found.seconds > limit:
        raise TimeoutError(f"{log.stem} was ended after {found.seconds:.0f} s")
    said = log.read_text(errors="replace")[-1500:]
    raise RuntimeError(f"{log.stem} ended with status {running.returncode}\n{log} ends:\n{said}")
