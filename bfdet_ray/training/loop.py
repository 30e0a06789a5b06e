"""The Ray Train job: what the driver starts, and what each worker runs."""

from __future__ import annotations

import math
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import ray.train
import torch
from ray.train.torch import TorchTrainer

from bfdet_ray.config import Config
from bfdet_ray.data.names import without
from bfdet_ray.detectors import load_detector
from bfdet_ray.detectors.features import FeatureCache
from bfdet_ray.errors import BFDetError, last_line
from bfdet_ray.runtime import console, storage
from bfdet_ray.runtime.cluster import own_signal_handlers
from bfdet_ray.runtime.hub import ModelFiles
from bfdet_ray.runtime.model_folder import publish_model
from bfdet_ray.runtime.run import Run
from bfdet_ray.runtime.storage import Row
from bfdet_ray.training.rendezvous import FileRendezvous
from bfdet_ray.training.samples import Samples, TrainingPhotos
from bfdet_ray.training.step import Learner, Sample

CHECKPOINTS_KEPT = 2
STATE_FILE = "state.pt"
# The losses that are kept for each step would otherwise grow with the schedule.
MOST_LOSSES = 1000
PROGRESS_SECONDS = 1.0


@dataclass(frozen=True)
class Job:
    config: Config
    photos: TrainingPhotos
    known: list[str]
    found: list[str]
    weights: ModelFiles
    cache: FeatureCache | None
    key: str
    folder: str

    @property
    def steps(self) -> int:
        train, photos = self.config.train, sum(self.photos.shard_sizes)
        return math.ceil(train.epochs * photos / train.batch_size) if train.steps is None else train.steps

    @property
    def learned(self) -> list[str]:
        """Eq. 14's C is the known names and these. The control has none."""
        return sorted(without(self.found, self.known)) if self.config.train.bfdet_weight else []

    @property
    def progress_file(self) -> str:
        return f"{self.config.output}/checkpoints/{self.key}/progress.json"


def train_detector(run: Run, job: Job) -> Row:
    """Train, from the last checkpoint of the same inputs if there is one, and write the model to `job.folder`."""
    capacity, asked = run.cluster, run.config.train.workers
    if (workers := min(asked, capacity.gpus or capacity.cpus)) < asked:
        console.say(f"training on {workers} workers, as the cluster has no room for {asked}; the batch is the same")
    threads = capacity.threads_each(workers)
    filesystem, path = storage.resolve(f"{run.folder}/checkpoints")
    trainer = TorchTrainer(
        _work,
        train_loop_config={"job": job, "threads": threads},
        torch_config=_rendezvous(bool(capacity.gpus)),
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers, use_gpu=bool(capacity.gpus), resources_per_worker={"CPU": threads}
        ),
        run_config=ray.train.RunConfig(
            name=job.key,
            storage_path=path,
            storage_filesystem=filesystem,
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=CHECKPOINTS_KEPT),
        ),
    )
    with _progress_bar(job), own_signal_handlers():
        try:
            trainer.fit()
        except SystemExit:  # Ray Train answers Ctrl-C by exiting as if all were well.
            raise KeyboardInterrupt from None
        except ray.train.TrainingFailedError as error:
            raise BFDetError(f"training failed: {last_line(error)}") from error
    return {"steps": job.steps, "losses": storage.read_json(job.progress_file)["losses"]}


def _rendezvous(gpus: bool) -> FileRendezvous | None:
    if ray.util.get_node_ip_address() != "127.0.0.1":
        return None
    file = f"{tempfile.gettempdir()}/bfdet-rendezvous-{uuid.uuid4().hex}"
    return FileRendezvous(backend="nccl" if gpus else "gloo", init_method=f"file://{file}")


def _work(arguments: Row) -> None:
    job: Job = arguments["job"]
    config, context = job.config, ray.train.get_context()
    rank, workers, size = context.get_world_rank(), context.get_world_size(), config.train.batch_size
    torch.set_num_threads(arguments["threads"])
    detector = load_detector(config.detector.kind, job.weights.folder, config.precision)
    names, known = job.known + job.learned, len(job.known)
    samples = Samples(config, job.photos, names, known, detector, job.cache)
    learner = Learner(detector, names, known, bool(job.photos.index.summary["annotated"]), config.train, job.steps)
    start, history = _resume(learner)

    def share(step: int) -> list[Sample]:
        return [samples[position] for position in range(step * size + rank, (step + 1) * size, workers)]

    shown = 0.0
    with ThreadPoolExecutor(1) as loader:
        upcoming = loader.submit(share, start)
        for step in range(start, job.steps):
            batch, upcoming = upcoming.result(), loader.submit(share, step + 1)
            losses, done = learner.step(step, batch), step + 1
            if step % math.ceil(job.steps / MOST_LOSSES) == 0:
                history.append({"step": done, **losses})
            if done % config.train.checkpoint_every == 0 or done == job.steps:
                _checkpoint(learner, done, history, rank)
            if rank == 0 and time.monotonic() > shown + PROGRESS_SECONDS:
                shown = time.monotonic()
                storage.write_json(job.progress_file, {"step": done, "losses": history[-1:]})
    if rank == 0:
        learner.finish()
        card = {"kind": config.detector.kind, "precision": config.precision, "steps": job.steps, **config.provenance}
        with tempfile.TemporaryDirectory() as local:
            detector.save(local)
            publish_model(local, job.folder, card | {"known": job.known, "learned": job.learned})
        storage.write_json(job.progress_file, {"step": job.steps, "losses": history})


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
def _progress_bar(job: Job) -> Iterator[None]:
    """Follows a file, because `ray.train.report` makes every worker wait for the controller's next poll."""
    finished = threading.Event()

    def follow() -> None:
        last = False
        while not last:
            last = finished.wait(PROGRESS_SECONDS)
            if storage.exists(job.progress_file):
                progress = storage.read_json(job.progress_file)
                if progress["losses"]:
                    bar.set_postfix(loss=progress["losses"][-1]["total"], refresh=False)
                bar.update(progress["step"] - bar.n)

    storage.delete(job.progress_file)
    with console.progress("train", job.steps, "step") as bar, ThreadPoolExecutor(1) as thread:
        thread.submit(follow)
        try:
            yield
        finally:
            finished.set()
