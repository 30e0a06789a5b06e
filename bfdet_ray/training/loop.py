"""The Ray Train job: what the driver starts, and what each worker runs."""

from __future__ import annotations

import math
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass

import ray.train
import torch
from ray.train.torch import TorchTrainer

from bfdet_ray.data.index import MOST_NAMED
from bfdet_ray.errors import BFDetError, last_line
from bfdet_ray.runtime import console, storage
from bfdet_ray.runtime.cluster import own_signal_handlers
from bfdet_ray.runtime.devices import from_all_workers
from bfdet_ray.runtime.run import Run
from bfdet_ray.runtime.storage import Row
from bfdet_ray.training.batches import most_workers
from bfdet_ray.training.job import Job, publish_detector
from bfdet_ray.training.rendezvous import FileRendezvous
from bfdet_ray.training.step import Learner

CHECKPOINTS_KEPT = 2
STATE_FILE = "state.pt"
# The losses that are kept for each step would otherwise grow with the schedule.
MOST_LOSSES = 1000
PROGRESS_SECONDS = 1.0


@dataclass(frozen=True)
class Places:
    checkpoints: str
    model: str

    @property
    def progress(self) -> str:
        return f"{self.checkpoints}/progress.json"


def train_detector(run: Run, job: Job, places: Places) -> Row:
    """Train, from the last checkpoint if there is one, and write the model."""
    capacity, asked = run.cluster, job.train.workers
    room, groups = capacity.gpus or capacity.cpus, most_workers(job.train, bool(job.weak))
    if (workers := min(asked, room, groups)) < asked:
        reason = f"a step has only {groups} groups" if groups < room else f"the cluster has no room for {asked}"
        console.say(f"training on {workers} workers, as {reason}; the batch is the same")
    threads, steps = capacity.threads_each(workers), job.steps  # The workers get the repeat factors with the job.
    folder, _, name = places.checkpoints.rpartition("/")
    filesystem, path = storage.resolve(folder)
    trainer = TorchTrainer(
        _work,
        train_loop_config={"job": job, "places": places, "threads": threads},
        torch_config=_rendezvous(bool(capacity.gpus)),
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers, use_gpu=bool(capacity.gpus), resources_per_worker={"CPU": threads}
        ),
        run_config=ray.train.RunConfig(
            name=name,
            storage_path=path,
            storage_filesystem=filesystem,
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=CHECKPOINTS_KEPT),
        ),
    )
    with _progress_bar("base" if job.course.base else "train", steps, places.progress), own_signal_handlers():
        try:
            trainer.fit()
        except SystemExit:  # Ray Train answers Ctrl-C by exiting as if all were well.
            raise KeyboardInterrupt from None
        except ray.train.TrainingFailedError as error:
            raise BFDetError(f"training failed: {last_line(error)}") from error
    summary = storage.read_json(places.progress)
    for line in summary["skipped"][:MOST_NAMED]:
        console.say(f"skipped {line}")
    return {"steps": summary.pop("step"), **summary}


def _rendezvous(gpus: bool) -> FileRendezvous | None:
    if ray.util.get_node_ip_address() != "127.0.0.1":
        return None
    file = f"{tempfile.gettempdir()}/bfdet-rendezvous-{uuid.uuid4().hex}"
    return FileRendezvous(backend="nccl" if gpus else "gloo", init_method=f"file://{file}")


def _work(arguments: Row) -> None:
    job: Job = arguments["job"]
    places, context, steps = arguments["places"], ray.train.get_context(), job.steps
    rank = context.get_world_rank()
    torch.set_num_threads(arguments["threads"])
    learner, batches = job.start(rank, context.get_world_size())
    start, history = _resume(learner)
    shown, seconds = 0.0, {"waiting": 0.0, "stepping": 0.0}
    with closing(batches.stream(start, arguments["threads"])) as stream:
        for step in range(start, steps):
            asked = time.monotonic()
            share, read = next(stream), time.monotonic()
            losses, done = learner.step(step, share), step + 1
            seconds["waiting"] += read - asked
            seconds["stepping"] += time.monotonic() - read
            if step % math.ceil(steps / MOST_LOSSES) == 0:
                history.append({"step": done, **losses})
            if done % job.train.checkpoint_every == 0 or done == steps:
                _checkpoint(learner, done, history, rank)
            if rank == 0 and time.monotonic() > shown + PROGRESS_SECONDS:
                shown = time.monotonic()
                storage.write_json(places.progress, {"step": done, "losses": history[-1:]})
    skipped = from_all_workers(batches.boxed.skipped | (batches.weak.skipped if batches.weak else set()))
    if rank == 0:
        learner.finish()
        publish_detector(learner.detector, job.config, job.course, steps, places.model)
        summary = {"step": steps, "losses": history, "seconds": seconds, "skipped": sorted(set().union(*skipped))}
        storage.write_json(places.progress, summary)


def _checkpoint(learner: Learner, step: int, history: list[Row], rank: int) -> None:
    """The rate and the data follow from the step, so this is all that a resumed run needs."""
    with tempfile.TemporaryDirectory() as local:
        if rank == 0:
            state = {"format_version": storage.FORMAT_VERSION, "step": step, "history": history}
            torch.save(state | learner.state_dict(), f"{local}/{STATE_FILE}")
        ray.train.report({"step": step}, ray.train.Checkpoint.from_directory(local) if rank == 0 else None)


def _resume(learner: Learner) -> tuple[int, list[Row]]:
    if (checkpoint := ray.train.get_checkpoint()) is None:
        return 0, []
    with checkpoint.as_directory() as local:
        state = torch.load(f"{local}/{STATE_FILE}", "cpu", weights_only=True)
    learner.load_state_dict(state)
    return state["step"], state["history"]


@contextmanager
def _progress_bar(title: str, steps: int, file: str) -> Iterator[None]:
    """Follows a file, because `ray.train.report` makes every worker wait for the controller's next poll."""
    finished = threading.Event()

    def follow() -> None:
        last = False
        while not last:
            last = finished.wait(PROGRESS_SECONDS)
            if storage.exists(file):
                progress = storage.read_json(file)
                if progress["losses"]:
                    bar.set_postfix(loss=progress["losses"][-1]["total"], refresh=False)
                bar.update(progress["step"] - bar.n)

    storage.delete(file)
    with console.progress(title, steps, "step") as bar, ThreadPoolExecutor(1) as thread:
        thread.submit(follow)
        try:
            yield
        finally:
            finished.set()
