"""Feeding a device from JPEG files, and timing what it does with them."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.spans import SPANS, timed
from bfdet_ray.data.images import load_photo

WARM_UP = 2


class Rate(NamedTuple):
    images: float  # A second.
    operations: float  # For an image, in its matrix products and convolutions.


@dataclass(frozen=True)
class Timer:
    files: list[Path]
    batches: int
    looped: int  # Photos for a baseline's loop.
    decoders: int

    def batched(self, detector, size: int, work: Callable[[list[Tensor]], object]) -> Rate:
        """`work` gets batches that are on the device, while threads decode and copy the next ones."""
        batches = self._fed(detector, size, 1 + WARM_UP + self.batches)
        with FlopCounterMode(display=False) as counter:
            work(next(batches))
        for pixels in islice(batches, WARM_UP):
            work(pixels)
        start = _clock(detector.device)
        for pixels in batches:
            work(pixels)
        return Rate(size * self.batches / (_clock(detector.device) - start), counter.get_total_flops() / size)

    def loop(self, label: Callable[[Path, Iterator[dict]], object]) -> float:
        """Images a second of a loop that takes each photo's results off the device before it opens the next."""
        records = [{"id": 0, "file_name": file.name} for file in islice(cycle(self.files), WARM_UP + self.looped)]
        label(self.files[0].parent, timed(records))
        return self.looped / sum(end - start for start, end in SPANS[-self.looped :])

    def _fed(self, detector, size: int, count: int) -> Iterator[list[Tensor]]:
        device, files = detector.device, cycle(self.files)
        copying = torch.cuda.Stream(device) if device.type == "cuda" else None

        def decode(file: Path) -> Tensor:
            return detector.preprocess(load_photo(str(file)).image)

        def fetch(chosen: list[Path]) -> list[Tensor]:
            pixels = torch.stack(list(decoders.map(decode, chosen)))
            if copying is not None:
                with torch.cuda.stream(copying):
                    pixels = pixels.pin_memory().to(device, non_blocking=True)
                copying.synchronize()
                pixels.record_stream(torch.cuda.default_stream(device))
            return list(pixels)

        # The queue is as full when the clock stops as when it starts, so the time holds every batch's decoding.
        with ThreadPoolExecutor(self.decoders) as decoders, ThreadPoolExecutor(2) as ahead:
            queue = deque(ahead.submit(fetch, list(islice(files, size))) for _ in range(2))
            for _ in range(count):
                pixels = queue.popleft().result()
                queue.append(ahead.submit(fetch, list(islice(files, size))))
                yield pixels


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
