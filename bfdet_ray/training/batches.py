"""A step's images, in groups that are the same on any number of workers."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from bfdet_ray.config import TrainConfig
from bfdet_ray.detectors.lessons import Group
from bfdet_ray.training.samples import BoxSamples, WeakSamples
from bfdet_ray.training.step import Batch


def most_workers(train: TrainConfig, weak: bool) -> int:
    """Every worker needs a group."""
    return math.ceil(train.batch_size / (train.group_size or 1)) * (1 + weak)


@dataclass(frozen=True)
class Batches:
    """Every step has `batch_size` images with boxes and `weak_ratio` times as many weak ones, in as many groups."""

    train: TrainConfig
    seed: int
    boxed: BoxSamples
    weak: WeakSamples | None = None
    rank: int = 0
    workers: int = 1

    def share(self, step: int, spread: Callable = map) -> list[Batch]:
        """This worker's groups of one step. `spread` maps the reading of samples."""
        train = self.train
        count = math.ceil(train.batch_size / train.group_size) if train.group_size else self.workers
        sizes = {self.boxed: train.batch_size} | ({self.weak: train.batch_size * train.weak_ratio} if self.weak else {})
        steps = {samples: np.arange(step * size, (step + 1) * size) for samples, size in sizes.items()}
        groups = [(samples, part.tolist()) for samples in steps for part in np.array_split(steps[samples], count)]
        captions: tuple[str, ...] = ()
        if self.weak:
            captions = sum(map(self.weak.first_caption, steps[self.weak].tolist()), ())
        own = list(enumerate(groups))[self.rank :: self.workers]
        reading = [spread(samples.__getitem__, positions) for _, (samples, positions) in own]
        batches = []
        for (number, (samples, _)), read in zip(own, map(list, reading), strict=True):
            targets = [sample.targets for sample in read]
            group = Group(targets, number, len(read) / sizes[samples], samples is self.weak, captions)
            batches.append(Batch(read, group, int(np.random.default_rng([self.seed, step, number]).integers(2**62))))
        return batches

    def stream(self, start: int, threads: int) -> Generator[list[Batch], None, None]:
        """Each step's share from `start` on. The next is read while the caller trains."""
        with ThreadPoolExecutor(threads) as readers, ThreadPoolExecutor(1) as ahead:
            upcoming, step = ahead.submit(self.share, start, readers.map), start
            while True:
                step += 1
                current, upcoming = upcoming.result(), ahead.submit(self.share, step, readers.map)
                yield current
