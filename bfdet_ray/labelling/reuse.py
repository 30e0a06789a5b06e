"""The regions table, from the rows that earlier stages already have and a pass over the other photos.

A row depends only on its photo, that photo's annotations and the settings. Each finished stage leaves a catalogue of
its photos in a folder that stands for the settings. The driver holds a few numbers for each photo, and no row.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from bfdet_ray.data.contents import SHARD_SIZE
from bfdet_ray.labelling.tables import REGIONS
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.run import MARKER, Run, Stage
from bfdet_ray.runtime.shard_work import CPU_WORKERS_PER_NODE, PhotoWorker
from bfdet_ray.runtime.shards import map_photos, map_shards
from bfdet_ray.runtime.storage import Row

DECIDING = ["file_name", "stamp", "boxes", "names"]
CATALOGUE = pa.schema({"key": pa.uint64(), "shard": pa.int64(), "image_id": pa.int64()})
# For each photo of the index: its key and id, and the folder, shard and id under which its row is now.
PLAN = np.dtype([("key", "u8"), ("id", "i8"), ("folder", "i4"), ("shard", "i4"), ("stored_id", "i8")])
NEW = 0  # The folder of the rows that are still to be made.


def gather_regions(
    run: Run, index: Stage, catalogues: str, worker: Callable[[str], Callable[[], PhotoWorker]], folder: str, work: str
) -> Row:
    """`worker(place)` says how to make a `RegionWorker` that writes to that place, which is in the folder `work`."""
    plan = _photos(index)
    earlier = _find_rows(plan, catalogues, folder.rpartition("/")[0])
    missing, skipped = np.flatnonzero(plan["folder"] == NEW), list[str]()
    # The receipts of an interrupted pass count only for the same photos.
    place = f"{work}/{storage.fingerprint(missing.tolist())}"
    if len(missing):
        new = _Selected.of(index, missing)
        for shard, positions in enumerate(new.shards):
            plan["shard"][positions] = shard
        _, skipped = map_photos(run, "regions", new, worker(place), place, others=len(plan) - len(missing))

    sizes, contexts, has_row = list(index.summary["shard_sizes"]), set[tuple[str, ...]](), np.zeros(len(plan), bool)
    assemble = partial(_assemble, plan, [place, *earlier], folder)
    for shard, rows, found in map_shards(run, "gather", index, assemble, None):
        sizes[shard] = len(rows)
        has_row[[shard * SHARD_SIZE + row for row in rows]] = True
        contexts.update(map(tuple, found))
    columns = [plan["key"][has_row], np.flatnonzero(has_row) // SHARD_SIZE, plan["id"][has_row]]
    storage.write_table(f"{catalogues}/{folder.rpartition('/')[2]}.parquet", pa.table(columns, schema=CATALOGUE))
    return {"shard_sizes": sizes, "contexts": sorted(contexts), "skipped": skipped}


@dataclass(frozen=True)
class _Selected(Stage):
    """Some of an index's photos, in `shards` of their own: each lists its photos' positions."""

    shards: list[np.ndarray] = field(default_factory=list)

    @classmethod
    def of(cls, index: Stage, positions: np.ndarray) -> _Selected:
        count = math.ceil(len(positions) / SHARD_SIZE)
        if count > 1:  # Equal shares, so that no worker is left to finish alone.
            count += -count % CPU_WORKERS_PER_NODE
        shards = np.array_split(positions, count)
        return cls(index.key, index.folder, index.summary | {"shard_sizes": list(map(len, shards))}, shards=shards)

    def rows(self, shard: int, columns: list[str] | None = None) -> list[Row]:
        positions, read = self.shards[shard], super().rows
        stored = {each: read(each, columns) for each in np.unique(positions // SHARD_SIZE).tolist()}
        return [stored[each // SHARD_SIZE][each % SHARD_SIZE] for each in positions.tolist()]


def _photos(index: Stage) -> np.ndarray:
    """A plan in which every photo is new."""

    def read(shard: int) -> np.ndarray:
        records = index.rows(shard, ["image_id", *DECIDING])
        keys = (int(storage.fingerprint(*(record[name] for name in DECIDING)), 16) for record in records)
        ids = (record["image_id"] for record in records)
        return np.array([(key, own, NEW, 0, own) for key, own in zip(keys, ids, strict=True)], PLAN)

    with ThreadPoolExecutor(16) as threads:
        return np.concatenate(list(threads.map(read, range(len(index.summary["shard_sizes"])))))


def _find_rows(plan: np.ndarray, catalogues: str, stages: str) -> list[str]:
    """Point the plan at the rows of finished stages, and return the folders that it numbers from 1."""
    names = storage.list_files(catalogues) if storage.is_folder(catalogues) else {}
    locations = [f"{catalogues}/{name}" for name in names if name.endswith(".parquet")]
    folders: list[str] = []
    # The largest first, so that a shard is gathered from few files.
    for location in sorted(locations, key=lambda each: -storage.info(each).size):
        folder = f"{stages}/{location.rpartition('/')[2].removesuffix('.parquet')}"
        if not storage.exists(f"{folder}/{MARKER}"):
            continue
        if not len(missing := np.flatnonzero(plan["folder"] == NEW)):
            break
        keys, shards, ids = (column.to_numpy() for column in storage.read_table(location).columns)
        _, ours, theirs = np.intersect1d(plan["key"][missing], keys, return_indices=True)
        folders.append(folder)
        for name, values in (("folder", len(folders)), ("shard", shards[theirs]), ("stored_id", ids[theirs])):
            plan[name][missing[ours]] = values
    return folders


def _assemble(plan: np.ndarray, folders: list[str], folder: str, shard: int) -> tuple[int, list[int], list[list[str]]]:
    """Write one shard. Returns it, which of its photos have a row, and their regions' distinct contexts."""
    photos = plan[shard * SHARD_SIZE : (shard + 1) * SHARD_SIZE]
    stored: dict[tuple[int, int], pa.Table] = {}
    for source, part in set(photos[["folder", "shard"]].tolist()):
        table = storage.read_table(storage.shard_path(folders[source], part))
        stored |= {(source, own): table.slice(row, 1) for row, own in enumerate(table["image_id"].to_pylist())}
    wanted = photos[["folder", "stored_id"]].tolist()
    rows = [row for row, each in enumerate(wanted) if each in stored]
    table = pa.concat_tables([stored[wanted[row]] for row in rows]) if rows else REGIONS.empty_table()
    table = table.set_column(0, "image_id", pa.array(photos["id"][rows]))
    storage.write_table(storage.shard_path(folder, shard), table)
    contexts = {tuple(region["context"]) for regions in table["regions"].to_pylist() for region in regions}
    return shard, rows, [list(context) for context in sorted(contexts)]
