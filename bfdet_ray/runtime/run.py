"""A run folder, and stages that are done once for each set of inputs."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Self

import pyarrow as pa
import yaml

from bfdet_ray.config import Config
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import console, lease, storage
from bfdet_ray.runtime.cluster import Capacity, connect, is_private
from bfdet_ray.runtime.storage import Row

MARKER, RUN_FILE = "_DONE.json", "run.json"
# Raise it when the code gives other results for the same settings, so that no run folder serves the old ones.
REVISION = 5
OWNED = (
    "config.yaml",
    "labels",
    "model",
    "metrics.json",
    "report.html",
    "checkpoints",
    "stages",
    "cache",
    "logs",
    "tensorboard",
    "ablations",
)


@dataclass(frozen=True)
class Stage:
    """A finished stage. Its tables are split into the same shards as the index, so stages join by shard number."""

    key: str
    folder: str
    summary: Row
    seconds: float = 0.0

    def table(self, shard: int, columns: list[str] | None = None) -> pa.Table:
        return storage.read_table(storage.shard_path(self.folder, shard), columns)

    def rows(self, shard: int, columns: list[str] | None = None) -> list[Row]:
        return storage.read_rows(storage.shard_path(self.folder, shard), columns)

    def by_image(self, shard: int, columns: list[str] | None = None) -> dict[int, Row]:
        return {row["image_id"]: row for row in self.rows(shard, columns and ["image_id", *columns])}


class Run:
    """Starts Ray only when a stage needs it, and stops it on leaving the `with` block."""

    def __init__(self, config: Config, within: Run | None = None) -> None:
        """A run `within` another uses that one's cluster and cache."""
        self.config, self._outer = config, within
        self.folder = config.output
        # Backbone features and the LLM's answers.
        self.cache: str = within.cache if within else f"{config.stages or self.folder}/cache"
        self.is_private: bool = within.is_private if within else is_private(config.cluster)
        self.log: str | None = None
        # The latest stage of each name that this command has made or found.
        self.done: dict[str, Stage] = {}
        self._exits, self._claimed = ExitStack(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._exits.__exit__(kind, error, traceback)
        if error is not None and self.log:
            error.add_note(f"Ray's log: {self.log}")

    @cached_property
    def cluster(self) -> Capacity:
        if self._outer:
            return self._outer.cluster
        self.log = f"{self.folder}/logs/ray-{time.strftime('%Y%m%d-%H%M%S')}.log"
        local = self.log
        if "://" in self.log:  # Object stores cannot be appended to.
            local = self._exits.enter_context(tempfile.TemporaryDirectory()) + "/ray.log"
            self._exits.callback(lambda log: storage.write_bytes(log, Path(local).read_bytes()), self.log)
        Path(local).parent.mkdir(parents=True, exist_ok=True)
        self._exits.enter_context(console.divert_output(self._exits.enter_context(Path(local).open("ab"))))  # noqa: SIM115
        workers = max(self.config.train.workers, self.config.base.workers)
        capacity = self._exits.enter_context(connect(self.config.cluster, min_cpus=workers))
        from bfdet_ray.runtime.nodes import check_local_paths

        check_local_paths(self.config)
        return capacity

    def claim_folder(self) -> None:
        """Refuse a folder in which a run would overwrite somebody's files, or that another run is using."""
        if self._claimed:
            return
        if storage.exists(self.folder) and not storage.is_folder(self.folder):
            raise BFDetError(f"output {self.folder} is a file, not a folder")
        if storage.exists(f"{self.folder}/{RUN_FILE}"):
            storage.read_json(f"{self.folder}/{RUN_FILE}")
        elif taken := [name for name in OWNED if storage.exists(f"{self.folder}/{name}")]:
            raise BFDetError(f"output {self.folder} is not a run folder, and a run would overwrite its {taken[0]}")
        else:
            storage.write_json(f"{self.folder}/{RUN_FILE}", {})
        self._exits.enter_context(lease.held(self.folder))
        self._claimed = True

    def save_config(self) -> None:
        settings = yaml.safe_dump(self.config.model_dump(), sort_keys=False, allow_unicode=True)
        storage.write_bytes(f"{self.folder}/config.yaml", settings.encode())

    def stage(self, name: str, inputs: list[object], build: Callable[[str], Row], publishes: str = "") -> Stage:
        """Call `build(folder)` unless it has already finished for these `inputs`: earlier stages and settings.

        A stage that `publishes` a file, such as `labels/coco.json`, keeps only its latest result, in that folder.
        """
        if not (done := self.finished(name, inputs, publishes)):
            key, folder = self._place(name, inputs, publishes)
            # Another run may share the stages, and be making this very one.
            with nullcontext() if publishes else lease.held(folder, wait=True):
                done = self.finished(name, inputs, publishes) or self._build(key, folder, build)
        self.done[name] = done
        return done

    def _build(self, key: str, folder: str, build: Callable[[str], Row]) -> Stage:
        marker = f"{folder}/{MARKER}"
        storage.delete(marker)
        start = time.monotonic()
        summary = build(folder)
        storage.write_json(marker, {"key": key, "seconds": round(time.monotonic() - start, 1), "summary": summary})
        # Read back, so that a first run and a rerun see exactly the same values.
        return Stage(folder=folder, **storage.read_json(marker))

    def finished(self, name: str, inputs: list[object], publishes: str = "") -> Stage | None:
        key, folder = self._place(name, inputs, publishes)
        if not storage.exists(f"{folder}/{MARKER}") or (publishes and not storage.exists(f"{self.folder}/{publishes}")):
            return None
        done = storage.read_json(f"{folder}/{MARKER}")
        return Stage(folder=folder, **done) if done["key"] == key else None

    def key(self, name: str, inputs: list[object]) -> str:
        return storage.fingerprint(name, REVISION, [part.key if isinstance(part, Stage) else part for part in inputs])

    def _place(self, name: str, inputs: list[object], publishes: str) -> tuple[str, str]:
        key = self.key(name, inputs)
        if publishes:
            return key, f"{self.folder}/{publishes.rpartition('/')[0]}"
        return key, f"{self.config.stages or f'{self.folder}/stages'}/{name}-{key}"
