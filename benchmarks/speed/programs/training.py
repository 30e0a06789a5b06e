"""Training loops on the product's own jobs. A strict detector starts untrained, which costs the same."""

import gc
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import cache

import torch

from benchmarks.speed.spans import span, timed
from bfdet_ray import load_config
from bfdet_ray.detectors import load_detector
from bfdet_ray.runtime.run import Run
from bfdet_ray.stages import Stages

PLAIN = ["train.bfdet_weight=0", "train.cache_gb=0"]
PRECISIONS = "float32", "mixed"


def ours(runs: list[list[str]], scratch: str) -> str:
    """A span for a step of warm-up, and for each run. They share a detector, and no features."""
    opened = []
    for settings in ([*runs[0], "train.steps=1"], *runs):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            job = _job(settings, folder, opened[0] if opened else None)
            opened.append(job.open_detector)
            learner, batches = job.start()
            with closing(batches.stream(0, torch.get_num_threads())) as stream, span():
                for step in range(job.steps):
                    _check(learner.step(step, next(stream)))
            del learner  # Its optimiser's state would count towards the next run's memory.
    return torch.__version__


def bare(settings: list[str], scratch: str) -> None:
    """The same network and losses, with the backbone run in every step."""
    for precision in PRECISIONS:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            job = _job([*settings, *PLAIN, f"precision={precision}"], folder)
            learner, batches = job.start()
            shares = [batches.share(step) for step in range(job.steps)]
            for step, share in timed(enumerate(shares)):
                _check(learner.step(step, share))


def stock(settings: list[str], scratch: str) -> None:
    from benchmarks.speed.programs.stock_detectron import stock_input, stock_step

    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        job = _job([*settings, *PLAIN], folder)
        learner, batches = job.start()
        step = stock_step(learner.detector, len(job.course.known))
        shares = (batches.share(number) for number in range(job.steps))
        inputs = [[stock_input(sample) for batch in share for sample in batch.samples] for share in shares]
        del job, learner, batches  # Our network must not count towards the baseline's memory.
        gc.collect()
        for precision in PRECISIONS:
            for each in timed(inputs):
                step(each, precision)


def _job(settings: list[str], folder: str, open_detector: Callable | None = None):
    config = load_config(None, [*settings, f"output={folder}/run"])
    with Run(config) as run:
        stages = Stages(run)

        def new_detector():
            if config.detector.is_strict:
                return stages.origin.build()
            return load_detector(config.detector.kind, stages.weights.folder, config.precision)

        return stages.job(open_detector or cache(new_detector))


def _check(losses: dict[str, float]) -> None:
    assert "total" in losses, "a step was skipped, so its time means nothing"
