"""Ray Data over the shards of an index. Workers read and write the tables; only small summaries reach the driver."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol, TypeVar

import ray
import ray.data
from ray.exceptions import RayError

from bfdet_ray.data.images import Photo, UnreadableImage, load_photo
from bfdet_ray.data.index import report_skipped
from bfdet_ray.errors import BFDetError, last_line
from bfdet_ray.runtime import console
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.storage import Row

# Each CPU worker holds its own copy of a model, so a large machine gives them more threads and not more copies.
CPU_WORKERS_PER_NODE = 4
DECODER_CPUS = 0.5
Result = TypeVar("Result")


class PhotoWorker(Protocol):
    """Holds models, and turns one shard's photos into a table."""

    def __call__(self, shard: int, records: list[Row], photos: list[Photo]) -> Row: ...


def map_photos(
    run: Run, title: str, index: Stage, make_worker: Callable[[], PhotoWorker]
) -> tuple[list[Row], list[str]]:
    """Decode on CPUs, then run a pool of actors, on GPUs if there are any.

    Returns each shard's summary, and a line for each photo that could not be read.
    """
    capacity, shards = run.cluster, len(index.summary["shard_sizes"])
    if capacity.gpus:
        actors, threads, resources = min(capacity.gpus, shards), 1, {"num_gpus": 1.0, "num_cpus": 1.0}
        decoders = 8 * actors
    else:
        actors, threads = _cpu_pool(run, shards)
        decoders, resources = actors, {"num_cpus": threads - DECODER_CPUS}
    decoded = _shard_numbers(index).map(
        partial(_decode, index), num_cpus=DECODER_CPUS, compute=ray.data.TaskPoolStrategy(size=decoders)
    )
    pool = ray.data.ActorPoolStrategy(size=actors, max_tasks_in_flight_per_actor=2)
    done = decoded.map(_PhotoActor, fn_constructor_args=(make_worker, threads), compute=pool, **resources)
    results = list(_results(title, index, done))
    skipped, earlier = sorted(line for _, lines in results for line in lines), len(index.summary["skipped"])
    report_skipped(skipped, sum(index.summary["shard_sizes"]) + earlier, run.config.data.max_unreadable, earlier)
    return [summary for summary, _ in results], skipped


def map_shards(run: Run, title: str, index: Stage, work: Callable[[int], Result]) -> Iterator[Result]:
    """`work(shard)` on CPU tasks, whose processes Ray reuses from stage to stage. Results come in any order."""
    tasks, threads = _cpu_pool(run, len(index.summary["shard_sizes"]))
    done = _shard_numbers(index).map(
        partial(_run_task, ray.put(work), threads), num_cpus=threads, compute=ray.data.TaskPoolStrategy(size=tasks)
    )
    return _results(title, index, done)


def on_worker(run: Run, title: str, work: Callable[[], Result]) -> Result:
    """`work()` on a worker, so that the driver loads no model."""
    threads = run.cluster.cpus_per_node
    with _worker_errors(title):
        return ray.get(ray.remote(_run_once).remote(work, threads))


def _cpu_pool(run: Run, shards: int) -> tuple[int, int]:
    """How many workers, and how many threads each."""
    capacity = run.cluster
    threads = max(1, capacity.cpus_per_node // min(CPU_WORKERS_PER_NODE, shards))
    return min(shards, capacity.cpus // threads), threads


def _shard_numbers(index: Stage) -> ray.data.Dataset:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    shards = len(index.summary["shard_sizes"])
    return ray.data.from_items([{"id": shard} for shard in range(shards)], override_num_blocks=shards)


def _results(title: str, index: Stage, done: ray.data.Dataset) -> Iterator[Any]:
    sizes = index.summary["shard_sizes"]
    with console.progress(title, sum(sizes), "photo") as bar, _worker_errors(title):
        for row in done.iter_rows():
            result = pickle.loads(row["result"])
            if isinstance(result, BFDetError):
                raise result
            bar.update(sizes[row["id"]])
            yield result


@contextmanager
def _worker_errors(title: str) -> Iterator[None]:
    try:
        yield
    except RayError as error:
        if isinstance(cause := getattr(error, "cause", None), BFDetError):
            raise cause from None
        raise BFDetError(f"{title} failed on a worker: {last_line(error)}") from error


def _run_once(work: Callable[[], Result], threads: int) -> Result:
    _use_threads(threads)
    return work()


def _decode(index: Stage, row: Row) -> Row:
    records, photos, skipped = [], [], []
    for record in index.rows(row["id"]):
        try:
            photos.append(load_photo(f"{index.summary['images']}/{record['file_name']}"))
            records.append(record)
        except UnreadableImage as error:
            skipped.append(str(error))
    return {"id": row["id"], "shard": pickle.dumps((records, photos, skipped))}


def _run_task(work: ray.ObjectRef, threads: int, row: Row) -> Row:
    _use_threads(threads)
    return {"id": row["id"], "result": pickle.dumps(ray.get(work)(int(row["id"])))}


class _PhotoActor:
    def __init__(self, make_worker: Callable[[], PhotoWorker], threads: int) -> None:
        _use_threads(threads)
        self.worker: PhotoWorker | BFDetError
        try:
            self.worker = make_worker()
        except BFDetError as error:  # Passed on as a result: Ray would bury it in an actor's death.
            self.worker = error

    def __call__(self, row: Row) -> Row:
        if isinstance(self.worker, BFDetError):
            return {"id": row["id"], "result": pickle.dumps(self.worker)}
        records, photos, skipped = pickle.loads(row["shard"])
        return {"id": row["id"], "result": pickle.dumps((self.worker(int(row["id"]), records, photos), skipped))}


def _use_threads(threads: int) -> None:
    import torch  # Decoding tasks share this module, and start faster without torch.

    torch.set_num_threads(threads)
