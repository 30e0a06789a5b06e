"""What a training run shows of itself: a progress file for the driver's bar, and TensorBoard's scalars."""

from __future__ import annotations

import math
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from tensorboardX import SummaryWriter

from bfdet_ray.runtime import console, storage
from bfdet_ray.runtime.storage import Row

PROGRESS_SECONDS, UPLOAD_SECONDS = 1.0, 30.0
# TensorBoard gets the means over this many stretches of the run at most.
MOST_POINTS = 5000


class Monitor:
    """On the first worker. A thread does the writing, so that a slow store holds no step up."""

    def __init__(self, progress: str, board: str, steps: int, start: int, images: int) -> None:
        self.progress, self.board, self.images = progress, board, images
        self.every, self.steps = math.ceil(steps / MOST_POINTS), steps
        self.latest: Row = {"step": start, "losses": []}
        self.seconds = {"waiting": 0.0, "stepping": 0.0}
        self._stretch: list[dict[str, float]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        with tempfile.TemporaryDirectory() as local:
            # What an earlier attempt logged after its last checkpoint is hidden.
            self._writer = SummaryWriter(local, purge_step=self.latest["step"] + 1, flush_secs=5)
            upload = partial(storage.copy_folder, local, self.board)
            with repeating(PROGRESS_SECONDS, self._tell), repeating(UPLOAD_SECONDS, upload):
                try:
                    yield
                finally:
                    self._writer.close()

    def record(self, step: int, losses: dict[str, float], rate: float, waiting: float, stepping: float) -> None:
        self.latest = {"step": step, "losses": [losses]}
        self.seconds["waiting"] += waiting
        self.seconds["stepping"] += stepping
        self._stretch.append(
            {f"loss/{name}": loss for name, loss in losses.items()} | {"wait": waiting, "all": waiting + stepping}
        )
        if step % self.every and step < self.steps:
            return
        sums: Any = Counter()
        for each in self._stretch:
            sums.update(each)
        count, waited, spent = len(self._stretch), sums.pop("wait"), sums.pop("all")
        scalars = {name: total / count for name, total in sums.items()}
        scalars |= {"rate": rate, "images_per_second": count * self.images / spent, "data_wait_share": waited / spent}
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)
        self._stretch = []

    def _tell(self) -> None:
        storage.write_json(self.progress, self.latest)


@contextmanager
def repeating(seconds: float, action: Any) -> Iterator[None]:
    """Call `action` on a thread every so often, and once more at the end. It may fail while the store is down."""
    finished = threading.Event()

    def repeat() -> None:
        last = False
        while not last:
            last = finished.wait(seconds)
            with suppress(OSError):
                action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


@contextmanager
def progress_bar(title: str, steps: int, file: str) -> Iterator[None]:
    """On the driver. It follows a file, because `ray.train.report` would make every worker wait."""

    def follow() -> None:
        if not storage.exists(file):
            return
        progress = storage.read_json(file)
        if not progress["losses"] or not bar.n:  # A start or a restart, from which the time left is estimated.
            bar.initial = bar.n = bar.last_print_n = progress["step"]
            bar.start_t = bar.last_print_t = time.time()  # With an earlier print, tqdm would not end its line.
        if progress["losses"]:
            bar.set_postfix(loss=progress["losses"][-1].get("total"), refresh=False)
        bar.update(progress["step"] - bar.n)

    storage.delete(file)
    with console.progress(title, steps, "step") as bar, repeating(PROGRESS_SECONDS, follow):
        yield
