"""A training run's checkpoints, through Ray Train. Each is one file, which appears whole or not at all."""

from __future__ import annotations

import io
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import PurePosixPath

import ray.train
import torch

from bfdet_ray.runtime import storage
from bfdet_ray.runtime.storage import Row
from bfdet_ray.training.step import Learner
from bfdet_ray.training.unfinished import STATE_FILE, whole_checkpoints

KEPT = 2
RAY_LIST = "checkpoint_manager_snapshot.json"


@dataclass(frozen=True)
class Checkpoints:
    folder: str

    def run_config(self, failures: int) -> ray.train.RunConfig:
        parent, _, name = self.folder.rpartition("/")
        filesystem, path = storage.resolve(parent)
        return ray.train.RunConfig(
            name=name,
            storage_path=path,
            storage_filesystem=filesystem,
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=KEPT),
            failure_config=ray.train.FailureConfig(max_failures=failures),
        )

    def save(self, learner: Learner, step: int, history: list[Row], rank: int) -> None:
        """The rate, the data and every random draw follow from the step, so this is all that a resumed run needs.

        Only the copy to a local disk holds training up.
        """
        checkpoint = None
        if rank == 0:
            state = {"format_version": storage.FORMAT_VERSION, "step": step, "history": history}
            checkpoint = ray.train.Checkpoint.from_directory(tempfile.mkdtemp(prefix="bfdet-checkpoint-"))
            torch.save(state | learner.state_dict(), f"{checkpoint.path}/{STATE_FILE}")
        ray.train.report(
            {"step": step},
            checkpoint,
            # Ray's own names are the worker's local time, which can go back. These sort after any of them.
            # A restart may save a step twice.
            checkpoint_dir_name=f"checkpoint_step_{step:09d}_{uuid.uuid4().hex[:8]}",
            checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC,
            delete_local_checkpoint_after_upload=True,
            checkpoint_upload_fn=self._upload,
        )

    def latest(self) -> str | None:
        """It may be newer than the last that Ray has listed."""
        return max(whole_checkpoints(self.folder), default=None)

    def load(self, name: str, learner: Learner) -> tuple[int, list[Row]]:
        file = f"{self.folder}/{name}/{STATE_FILE}"
        state = torch.load(io.BytesIO(storage.read_bytes(file)), "cpu", weights_only=True)
        storage.check_version(file, state["format_version"])
        learner.load_state_dict(state)
        return state["step"], state["history"]

    def tidy(self) -> None:
        """While no worker runs: keep the newest whole checkpoints, and drop Ray's list, which a kill can tear."""
        kept = sorted(whole_checkpoints(self.folder))[-KEPT:]
        for name in storage.list_files(self.folder) if storage.is_folder(self.folder) else []:
            top = PurePosixPath(name).parts[0]
            if top == RAY_LIST or (top.startswith("checkpoint_") and top not in kept):
                storage.delete(f"{self.folder}/{top}")

    def _upload(self, checkpoint: ray.train.Checkpoint, name: str) -> ray.train.Checkpoint:
        storage.copy_folder(checkpoint.path, f"{self.folder}/{name}")
        filesystem, path = storage.resolve(f"{self.folder}/{name}")
        return ray.train.Checkpoint(path, filesystem)
