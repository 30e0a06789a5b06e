"""Ray Data over the shards of an index. Workers read and write the tables; only small summaries reach the driver."""

from __future__ import annotations

import json
import os
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any, Protocol, TypeVar

import ray
import ray.data
from ray.exceptions import RayError

from bfdet_ray.data.images import Photo, UnreadableImage, load_photo
from bfdet_ray.data.index import report_skipped
from bfdet_ray.errors import BFDetError, last_line
from bfdet_ray.runtime import collector, console, storage
from bfdet_ray.runtime.capacity import NOT_LLM
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.storage import Row

# Each CPU worker holds its own copy of a model, so a large machine gives them more threads and not more copies.
CPU_WORKERS_PER_NODE = 4
DECODER_CPUS, DECODERS_PER_GPU = 0.5, 8
Decoded = tuple[list[Row], list[Photo], list[str]]
Result = TypeVar("Result")


class PhotoWorker(Protocol):
    """Holds models, and turns one shard's photos into a table."""

    def __call__(self, shard: int, records: list[Row], photos: list[Photo]) -> Row: ...


def map_photos(
    run: Run, title: str, index: Stage, make_worker: Callable[[], PhotoWorker], folder: str, others: int = 0
) -> tuple[list[Row], list[str]]:
    """Decode each shard and give it to a worker, on a GPU if there are any. It resumes from the receipts in `folder`.

    Returns each shard's summary, and a line for each photo that could not be read. `others` is how many more photos
    the dataset has, which count towards `data.max_unreadable`.
    """
    work = _PhotoWork(index, make_worker)

    def start(shards: list[int]) -> ray.data.Dataset:
        if not (actors := min(run.cluster.gpus, len(shards))):
            return _on_cpus(run, index, work, folder, shards)
        setting, decoders = _Setting(1, folder), ray.data.TaskPoolStrategy(size=DECODERS_PER_GPU * actors)
        decoded = _numbers(shards).map(partial(_decode, setting, index), num_cpus=DECODER_CPUS, compute=decoders)
        # It starts with the first node that is ready, and goes on with those that are left.
        pool = ray.data.ActorPoolStrategy(
            min_size=1, max_size=actors, initial_size=actors, max_tasks_in_flight_per_actor=2
        )
        return decoded.map(_PhotoActor, fn_constructor_args=(work, setting), compute=pool, num_gpus=1, num_cpus=1)

    results = dict(_results(title, index, folder, start))
    skipped = sorted(line for _, lines in results.values() for line in lines)
    earlier = len(index.summary["skipped"])
    total = sum(index.summary["shard_sizes"]) + others + earlier
    try:
        report_skipped(skipped, total, run.config.data.max_unreadable, earlier)
    except BFDetError:  # The fault may pass, so a rerun tries those shards again.
        for shard in (shard for shard, (_, lines) in results.items() if lines):
            storage.delete(f"{folder}/{_receipt(shard)}")
        raise
    return [summary for summary, _ in results.values()], skipped


def map_shards(run: Run, title: str, index: Stage, work: Callable[[int], Any], folder: str | None) -> Iterator[Any]:
    """`work(shard)` on CPU tasks. Results come in any order.

    With a `folder` to keep them in, they come as JSON gives them back, and a rerun does only the shards that are left.
    """
    return (result for _, result in _results(title, index, folder, partial(_on_cpus, run, index, work, folder)))


def on_worker(run: Run, title: str, work: Callable[[], Result]) -> Result:
    """`work()` on a worker, so that the driver loads no model."""
    threads = run.cluster.cpus_per_node
    with _worker_errors(title):
        return ray.get(ray.remote(label_selector=NOT_LLM)(_run_once).remote(work, _Setting(threads)))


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

    def perform(self, shard: int, work: Callable[[int], Any]) -> Row:
        """The receipt comes after the shard's table, so it shows that the table is whole."""
        try:
            result = work(shard)
        except BFDetError as error:  # Passed on as a result: Ray would bury it in a traceback.
            return {"id": shard, "result": pickle.dumps(error)}
        if self.receipts:
            storage.write_json(f"{self.receipts}/{_receipt(shard)}", {"result": result})
            result = json.loads(json.dumps(result))
        return {"id": shard, "result": pickle.dumps(result)}


def _receipt(shard: int) -> str:
    return f"part-{shard:06d}.json"


def _cpu_pool(run: Run, index: Stage) -> tuple[int, int]:
    """How many workers, and how many threads each. A resumed stage keeps its threads, since they affect rounding."""
    capacity, shards = run.cluster, len(index.summary["shard_sizes"])
    threads = max(1, capacity.cpus_per_node // min(CPU_WORKERS_PER_NODE, shards))
    return min(shards, capacity.cpus // threads), threads


def _on_cpus(
    run: Run, index: Stage, work: Callable[[int], Any], folder: str | None, shards: list[int]
) -> ray.data.Dataset:
    """As tasks, whose processes Ray reuses from stage to stage, so that each imports torch once."""
    tasks, threads = _cpu_pool(run, index)
    task = partial(_run_task, ray.put(work), _Setting(threads, folder))
    return _numbers(shards).map(task, num_cpus=threads, compute=ray.data.TaskPoolStrategy(size=tasks))


def _numbers(shards: list[int]) -> ray.data.Dataset:
    numbers = ray.data.from_items([{"id": shard} for shard in shards], override_num_blocks=len(shards))
    # The dataset's own copy, so that the caller's other datasets keep their settings.
    numbers.context.enable_progress_bars = False
    numbers.context.execution_options.label_selector = NOT_LLM
    return numbers


def _results(
    title: str, index: Stage, folder: str | None, start: Callable[[list[int]], ray.data.Dataset]
) -> Iterator[tuple[int, Any]]:
    """Each shard with its result."""
    sizes = index.summary["shard_sizes"]
    present = storage.list_files(folder) if folder and storage.is_folder(folder) else {}
    left = [shard for shard in range(len(sizes)) if _receipt(shard) not in present]
    with ThreadPoolExecutor(16) as threads:
        earlier = [shard for shard in range(len(sizes)) if _receipt(shard) in present]
        receipts = threads.map(storage.read_json, [f"{folder}/{_receipt(shard)}" for shard in earlier])
        yield from zip(earlier, (receipt["result"] for receipt in receipts), strict=True)
    if not left:
        return
    rows = start(left).iter_rows()
    with console.progress(title, sum(sizes[shard] for shard in left), "photo") as bar, _worker_errors(title):
        for row in rows:
            result = pickle.loads(row["result"])
            if isinstance(result, BFDetError):
                raise result
            bar.update(sizes[row["id"]])
            yield int(row["id"]), result


@contextmanager
def _worker_errors(title: str) -> Iterator[None]:
    try:
        yield
    except RayError as error:
        if isinstance(cause := getattr(error, "cause", None), BFDetError):
            raise cause from None
        raise BFDetError(f"{title} failed on a worker: {last_line(error)}") from error


def _run_once(work: Callable[[], Result], setting: _Setting) -> Result:
    setting.enter()
    return work()


def _run_task(work: ray.ObjectRef, setting: _Setting, row: Row) -> Row:
    setting.enter()
    return setting.perform(int(row["id"]), _held(work))


@lru_cache(maxsize=1)
def _held(work: ray.ObjectRef) -> Callable[[int], Any]:
    """A process keeps a stage's work, with any model in it, until it gets the next stage's."""
    with collector.paused():
        return ray.get(work)


def _read_photos(index: Stage, shard: int) -> Decoded:
    records, photos, skipped = [], [], []
    for record in index.rows(shard):
        try:
            photos.append(load_photo(f"{index.summary['images']}/{record['file_name']}"))
            records.append(record)
        except UnreadableImage as error:
            skipped.append(str(error))
    return records, photos, skipped


def _decode(setting: _Setting, index: Stage, row: Row) -> Row:
    os.environ.update(setting.store)
    return {"id": row["id"], "shard": pickle.dumps(_read_photos(index, int(row["id"])))}


@dataclass
class _PhotoWork:
    index: Stage
    make_worker: Callable[[], PhotoWorker]

    @cached_property
    def worker(self) -> PhotoWorker:
        with collector.paused():
            return self.make_worker()

    def __call__(self, shard: int, decoded: Decoded | None = None) -> tuple[Row, list[str]]:
        records, photos, skipped = decoded or _read_photos(self.index, shard)
        return self.worker(shard, records, photos), skipped


class _PhotoActor:
    """Unlike a task's process, an actor gives its GPU's memory back when the stage ends."""

    def __init__(self, work: _PhotoWork, setting: _Setting) -> None:
        setting.enter()
        self.work, self.setting = work, setting

    def __call__(self, row: Row) -> Row:
        return self.setting.perform(int(row["id"]), partial(self.work, decoded=pickle.loads(row["shard"])))
