"""Work on each shard of an index, resumed from receipts. Ray Data does it, unless starting that would take longer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from traceback import format_exc
from typing import Any, TypeVar

from bfdet_ray.config.kinds import is_plugin
from bfdet_ray.data.index import report_skipped
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime import console, storage
from bfdet_ray.runtime.cluster import MOST_WITHOUT_RAY
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.shard_work import PhotoWork, PhotoWorker, Work, perform, receipt
from bfdet_ray.runtime.storage import Row

# A stage that opens no photo does this many times as many without Ray.
TABLES_FACTOR = 10
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
Result = TypeVar("Result")


def map_photos(
    run: Run, title: str, index: Stage, make_worker: Callable[[], PhotoWorker], folder: str, others: int = 0
) -> tuple[list[Row], list[str]]:
    """Decode each shard and give it to a worker, on a GPU if there are any. It resumes from the receipts in `folder`.

    Returns each shard's summary, and a line for each photo that could not be read. `others` is how many more photos
    the dataset has, which count towards `data.max_unreadable`.
    """
    results = dict(_results(run, title, index, PhotoWork(index, make_worker), folder, MOST_WITHOUT_RAY))
    skipped = sorted(line for _, lines in results.values() for line in lines)
    earlier = len(index.summary["skipped"])
    total = sum(index.summary["shard_sizes"]) + others + earlier
    try:
        report_skipped(skipped, total, run.config.data.max_unreadable, earlier)
    except BFDetError:  # The fault may pass, so a rerun tries those shards again.
        for shard in (shard for shard, (_, lines) in results.items() if lines):
            storage.delete(f"{folder}/{receipt(shard)}")
        raise
    return [summary for summary, _ in results.values()], skipped


def map_shards(run: Run, title: str, index: Stage, work: Work, folder: str | None) -> Iterator[Any]:
    """`work(shard)` on CPUs. Results come in any order.

    With a `folder` to keep them in, they come as JSON gives them back, and a rerun does only the shards that are left.
    """
    return (result for _, result in _results(run, title, index, work, folder, TABLES_FACTOR * MOST_WITHOUT_RAY))


def on_worker(run: Run, title: str, work: Callable[[], Result]) -> Result:
    """`work()` where a model may be loaded, which a shared cluster's driver has no room for."""
    if _can_work_here(run):
        with _as_a_worker(run, title):
            return work()
    capacity = run.cluster
    from bfdet_ray.runtime import ray_data

    return ray_data.once(capacity, title, work)


def _results(
    run: Run, title: str, index: Stage, work: Work, folder: str | None, most_here: int
) -> Iterator[tuple[int, Any]]:
    """Each shard with its result."""
    sizes = index.summary["shard_sizes"]
    present = storage.list_files(folder) if folder and storage.is_folder(folder) else {}
    left = [shard for shard in range(len(sizes)) if receipt(shard) not in present]
    with ThreadPoolExecutor(16) as threads:
        earlier = [shard for shard in range(len(sizes)) if receipt(shard) in present]
        receipts = threads.map(storage.read_json, [f"{folder}/{receipt(shard)}" for shard in earlier])
        yield from zip(earlier, (each["result"] for each in receipts), strict=True)
    if not left:
        return
    # By all the photos, so that a resumed stage runs where it began, and rounds alike.
    if sum(sizes) <= most_here and _can_work_here(run):
        results = _here(run, title, work, folder, left)
    else:
        capacity = run.cluster
        from bfdet_ray.runtime import ray_data

        results = ray_data.spread(capacity, title, index, work, folder, left)
    with console.progress(title, sum(sizes[shard] for shard in left), "photo") as bar:
        for shard, result in results:
            bar.update(sizes[shard])
            yield shard, result


def _can_work_here(run: Run) -> bool:
    """Not with a GPU, whose memory this process would keep, nor with a plug-in, whose old code it would keep."""
    if not run.is_private or run.config.cluster.gpus or is_plugin(run.config.detector.kind):
        return False
    import torch

    return not torch.cuda.is_available()


def _here(run: Run, title: str, work: Work, folder: str | None, shards: list[int]) -> Iterator[tuple[int, Any]]:
    with _as_a_worker(run, title):
        for shard in shards:
            yield shard, perform(work, shard, folder)


@contextmanager
def _within_quota() -> Iterator[None]:
    """Ray counts a container's share of the CPUs, but torch would start a thread for each of the host's."""
    import torch

    before = torch.get_num_threads()
    quota, period = CPU_QUOTA.read_text().split() if CPU_QUOTA.exists() else ("max", "")
    if quota != "max":
        torch.set_num_threads(min(before, max(1, int(quota) // int(period))))
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _as_a_worker(run: Run, title: str) -> Iterator[None]:
    """With a worker's share of the CPUs, and its failure in one line."""
    try:
        with _within_quota():
            yield
    except (BFDetError, OSError):
        raise
    except Exception as error:
        storage.write_bytes(file := f"{run.folder}/logs/traceback.txt", format_exc().encode(errors="replace"))
        raise BFDetError(f"{title} failed: {type(error).__name__}: {one_line(error)} (see {file})") from error
