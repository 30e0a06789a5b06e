"""Shards on a cluster, through Ray Data. Workers read and write the tables; only small summaries reach the driver."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, TypeVar

import ray
import ray.data
from ray.exceptions import RayError

from bfdet_ray.errors import BFDetError, last_line
from bfdet_ray.runtime import collector, storage
from bfdet_ray.runtime.capacity import NOT_LLM, Capacity
from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.shard_work import CPU_WORKERS_PER_NODE, PhotoWork, Work, decode_shard, perform
from bfdet_ray.runtime.storage import Row

DECODER_CPUS, DECODERS_PER_GPU = 0.5, 8
Result = TypeVar("Result")


def spread(
    capacity: Capacity, title: str, index: Stage, work: Work, receipts: str | None, shards: list[int]
) -> Iterator[tuple[int, Any]]:
    """Each of the `shards` with its result, in any order. Photos go to the GPUs, if there are any."""
    if isinstance(work, PhotoWork) and capacity.gpus:
        dataset = _on_gpus(capacity, work, receipts, shards)
    else:
        dataset = _on_cpus(capacity, index, work, receipts, shards)
    with _worker_errors(title):
        for row in dataset.iter_rows():
            if isinstance(result := pickle.loads(row["result"]), BFDetError):
                raise result
            yield int(row["id"]), result


def once(capacity: Capacity, title: str, work: Callable[[], Result]) -> Result:
    with _worker_errors(title):
        return ray.get(ray.remote(label_selector=NOT_LLM)(_run_once).remote(work, _Setting(capacity.cpus_per_node)))


def _on_gpus(capacity: Capacity, work: PhotoWork, receipts: str | None, shards: list[int]) -> ray.data.Dataset:
    actors = min(capacity.gpus, len(shards))
    setting, decoders = _Setting(1, receipts), ray.data.TaskPoolStrategy(size=DECODERS_PER_GPU * actors)
    decoded = _numbers(shards).map(partial(_decode, setting, work.index), num_cpus=DECODER_CPUS, compute=decoders)
    # It starts with the first node that is ready, and goes on with those that are left.
    pool = ray.data.ActorPoolStrategy(min_size=1, max_size=actors, initial_size=actors, max_tasks_in_flight_per_actor=2)
    return decoded.map(_PhotoActor, fn_constructor_args=(work, setting), compute=pool, num_gpus=1, num_cpus=1)


def _on_cpus(capacity: Capacity, index: Stage, work: Work, receipts: str | None, shards: list[int]) -> ray.data.Dataset:
    """As tasks, whose processes Ray reuses from stage to stage, so that each imports torch once."""
    # From all the shards, so that a resumed stage keeps its threads: they affect rounding.
    count = len(index.summary["shard_sizes"])
    threads = max(1, capacity.cpus_per_node // min(CPU_WORKERS_PER_NODE, count))
    pool = ray.data.TaskPoolStrategy(size=min(count, capacity.cpus // threads))
    task = partial(_run_task, ray.put(work), _Setting(threads, receipts))
    return _numbers(shards).map(task, num_cpus=threads, compute=pool)


def _numbers(shards: list[int]) -> ray.data.Dataset:
    numbers = ray.data.from_items([{"id": shard} for shard in shards], override_num_blocks=len(shards))
    # The dataset's own copy, so that the caller's other datasets keep their settings.
    numbers.context.enable_progress_bars = False
    numbers.context.execution_options.label_selector = NOT_LLM
    return numbers


@contextmanager
def _worker_errors(title: str) -> Iterator[None]:
    try:
        yield
    except RayError as error:
        if isinstance(cause := getattr(error, "cause", None), BFDetError):
            raise cause from None
        raise BFDetError(f"{title} failed on a worker: {last_line(error)}") from error


@dataclass(frozen=True)
class _Setting:
    """What a worker takes from the driver."""

    threads: int
    receipts: str | None = None
    store: dict[str, str] = field(default_factory=storage.worker_environment)

    def enter(self) -> None:
        with collector.paused():
            import torch  # Decoding tasks share this module, and start faster without torch.

        os.environ.update(self.store)
        torch.set_num_threads(self.threads)

    def perform(self, shard: int, work: Work) -> Row:
        try:
            result = perform(work, shard, self.receipts)
        except BFDetError as error:  # Passed on as a result: Ray would bury it in a traceback.
            result = error
        return {"id": shard, "result": pickle.dumps(result)}


def _run_once(work: Callable[[], Result], setting: _Setting) -> Result:
    setting.enter()
    return work()


def _run_task(work: ray.ObjectRef, setting: _Setting, row: Row) -> Row:
    setting.enter()
    return setting.perform(int(row["id"]), _held(work))


@lru_cache(maxsize=1)
def _held(work: ray.ObjectRef) -> Work:
    """A process keeps a stage's work, with any model in it, until it gets the next stage's."""
    with collector.paused():
        return ray.get(work)


def _decode(setting: _Setting, index: Stage, row: Row) -> Row:
    os.environ.update(setting.store)
    return {"id": row["id"], "shard": pickle.dumps(decode_shard(index, int(row["id"])))}


class _PhotoActor:
    """Unlike a task's process, an actor gives its GPU's memory back when the stage ends."""

    def __init__(self, work: PhotoWork, setting: _Setting) -> None:
        setting.enter()
        self.work, self.setting = work, setting

    def __call__(self, row: Row) -> Row:
        return self.setting.perform(int(row["id"]), partial(self.work, decoded=pickle.loads(row["shard"])))
