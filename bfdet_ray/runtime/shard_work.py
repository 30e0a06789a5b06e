"""What a process does with one shard, whether it is Ray's worker or the driver."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from bfdet_ray.data.images import Photo, UnreadableImage, load_photo
from bfdet_ray.runtime import collector, storage
from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.storage import Row

# Each CPU worker holds its own copy of a model, so a large machine gives them more threads and not more copies.
CPU_WORKERS_PER_NODE = 4
Decoded = tuple[list[Row], list[Photo], list[str]]
Work = Callable[[int], Any]


class PhotoWorker(Protocol):
    """Holds models, and turns one shard's photos into a table."""

    def __call__(self, shard: int, records: list[Row], photos: list[Photo]) -> Row: ...


@dataclass
class PhotoWork:
    index: Stage
    make_worker: Callable[[], PhotoWorker]

    @cached_property
    def worker(self) -> PhotoWorker:
        with collector.paused():
            return self.make_worker()

    def __call__(self, shard: int, decoded: Decoded | None = None) -> tuple[Row, list[str]]:
        records, photos, skipped = decoded or decode_shard(self.index, shard)
        return self.worker(shard, records, photos), skipped


def decode_shard(index: Stage, shard: int) -> Decoded:
    records, photos, skipped = [], [], []
    for record in index.rows(shard):
        try:
            photos.append(load_photo(f"{index.summary['images']}/{record['file_name']}"))
            records.append(record)
        except UnreadableImage as error:
            skipped.append(str(error))
    return records, photos, skipped


def perform(work: Work, shard: int, receipts: str | None) -> Any:
    """The receipt comes after the shard's table, so it shows that the table is whole."""
    result = work(shard)
    if not receipts:
        return result
    storage.write_json(f"{receipts}/{receipt(shard)}", {"result": result})
    return json.loads(json.dumps(result))


def receipt(shard: int) -> str:
    return f"part-{shard:06d}.json"
