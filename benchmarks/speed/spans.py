"""How a program marks the parts of itself that are timed. The clock is the same in every process."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

SPANS: list[tuple[float, float]] = []


@contextmanager
def span() -> Iterator[None]:
    start = time.monotonic()
    yield
    SPANS.append((start, time.monotonic()))


def timed(items: Iterable) -> Iterator:
    """A span for what a loop does with each item. Making the item is not timed."""
    for item in items:
        with span():
            yield item
