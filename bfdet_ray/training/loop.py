"""The Ray Train job: what the driver starts, and what each worker runs."""

from __future__ import annotations

import math
import os
import time
from contextlib import closing, nullcontext
from dataclasses import dataclass

import ray.train
import torch

from bfdet_ray.runtime import console, storage
from bfdet_ray.runtime.capacity import NOT_LLM
from bfdet_ray.runtime.devices import from_all_workers
from bfdet_ray.runtime.run import Run
from bfdet_ray.runtime.storage import Row
from bfdet_ray.training.attempts import Attempts
from bfdet_ray.training.batches import most_workers
from bfdet_ray.training.checkpoints import Checkpoints
from bfdet_ray.training.job import Job, publish_detector
from bfdet_ray.training.monitor import Monitor, progress_bar
from bfdet_ray.training.rendezvous import rendezvous
from bfdet_ray.training.trainer import Trainer
from bfdet_ray.training.unfinished import in_progress

# The losses that are kept for each step would otherwise grow with the schedule.
MOST_LOSSES = 1000
# Days on spot nodes bring many. `Attempts` stops a run that makes no progress long before this.
MOST_FAILURES = 200
# Taking more workers in goes back to the last checkpoint, so it is not considered often.
REGROW_SECONDS = 300.0


@dataclass(frozen=True)
class Places:
    checkpoints: str
    model: str

    @property
    def progress(self) -> str:
        return f"{self.checkpoints}/progress.json"

    @property
    def summary(self) -> str:
        return f"{self.checkpoints}/summary.json"

    @property
    def attempts(self) -> Attempts:
        return Attempts(f"{self.checkpoints}/attempts")


def train_detector(run: Run, job: Job, places: Places) -> Row:
    """Train, from the last checkpoint if there is one, and write the model."""
    checkpoints = Checkpoints(places.checkpoints)
    with in_progress(run.config, places.checkpoints, job.course.base):
        checkpoints.tidy()
        places.attempts.clear()
        _fit(run, job, places)
        places.attempts.raise_if_fatal()
    checkpoints.tidy()
    summary = storage.read_json(places.summary)
    console.say_first("skipped", summary["skipped"], "more images in training")
    return summary


def _fit(run: Run, job: Job, places: Places) -> None:
    capacity, asked = run.cluster, job.train.workers
    room, groups = capacity.gpus or capacity.cpus, most_workers(job.train, bool(job.weak))
    if (workers := min(asked, room, groups)) < asked:
        reason = f"a step has only {groups} groups" if groups < room else f"the cluster has no room for {asked}"
        console.say(f"training on {workers} workers, as {reason}; the batch is the same")
    threads, steps = capacity.threads_each(workers), job.steps  # The workers get the repeat factors with the job.
    store = storage.worker_environment()
    trainer = Trainer(
        # Not `train_loop_config`, which Ray's controller would unpickle too, with all that the detector imports.
        lambda: _work(job, places, threads, store),
        torch_config=rendezvous(bool(capacity.gpus)),
        # The result does not depend on the number of workers, so training goes on with those that are left.
        scaling_config=ray.train.ScalingConfig(
            num_workers=(1, workers) if workers > 1 else 1,
            elastic_resize_monitor_interval_s=REGROW_SECONDS,
            use_gpu=bool(capacity.gpus),
            resources_per_worker={"CPU": threads},
            label_selector=NOT_LLM,
        ),
        run_config=Checkpoints(places.checkpoints).run_config(MOST_FAILURES),
    )
    with progress_bar(_title(job), steps, places.progress):
        trainer.run("training")


def _title(job: Job) -> str:
    return "base" if job.course.base else "train"


def _work(job: Job, places: Places, threads: int, store: dict[str, str]) -> None:
    os.environ.update(store)
    torch.set_num_threads(threads)
    rank = ray.train.get_context().get_world_rank()
    # The first worker decides for all, since an upload from the last attempt may still be arriving.
    latest = Checkpoints(places.checkpoints).latest() if rank == 0 else None
    goes_on, latest = from_all_workers((rank == 0 and places.attempts.begin(latest), latest))[0]
    if goes_on:
        with places.attempts.recording():
            _train(job, places, latest, rank, threads)


def _train(job: Job, places: Places, latest: str | None, rank: int, threads: int) -> None:
    checkpoints, steps, workers = Checkpoints(places.checkpoints), job.steps, ray.train.get_context().get_world_size()
    learner, batches = job.start(rank, workers)
    start, history = checkpoints.load(latest, learner) if latest else (0, [])
    board = f"{job.config.output}/tensorboard/{_title(job)}"
    monitor = Monitor(places.progress, board, steps, start, job.train.batch_size)
    with closing(batches.stream(start, threads)) as stream, monitor.running() if rank == 0 else nullcontext():
        for step in range(start, steps):
            asked = time.monotonic()
            share, read = next(stream), time.monotonic()
            losses, done = learner.step(step, share), step + 1
            if step % math.ceil(steps / MOST_LOSSES) == 0:
                history.append({"step": done, **losses})
            if rank == 0:
                monitor.record(done, losses, learner.rate, read - asked, time.monotonic() - read)
            if done % job.train.checkpoint_every == 0 or done == steps:
                checkpoints.save(learner, done, history, rank)
    skipped = from_all_workers(batches.boxed.skipped | (batches.weak.skipped if batches.weak else set()))
    if rank == 0:
        learner.finish()
        publish_detector(learner.detector, job.config, job.course, steps, places.model)
        summary = {"steps": steps, "losses": history, "skipped": sorted(set().union(*skipped))}
        storage.write_json(
            places.summary, summary | {"resumed_at": start, "workers": workers, "seconds": monitor.seconds}
        )
