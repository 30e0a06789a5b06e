"""Ray Train starts the workers again after any failure. This tells a lost node from a fault that will only recur."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch

from bfdet_ray.errors import BFDetError, Diverged, one_line
from bfdet_ray.runtime import storage

MOST_FROM_ONE_CHECKPOINT = 8


@dataclass(frozen=True)
class Attempts:
    folder: str

    def clear(self) -> None:
        storage.delete(self.folder)

    def begin(self, checkpoint: str | None) -> bool:
        """Count a start of the workers. False means that they should end at once."""
        last = self._read("count")
        count = last["count"] + 1 if last and last["checkpoint"] == checkpoint else 1
        if count > MOST_FROM_ONE_CHECKPOINT and not self._read("fatal"):
            cause = self._read("error").get("message", "its workers were killed, perhaps for lack of memory")
            self._write("fatal", {"message": f"{count - 1} starts reached no new checkpoint: {cause}"})
        self._write("count", {"checkpoint": checkpoint, "count": count})
        return not self._read("fatal")

    @contextmanager
    def recording(self) -> Iterator[None]:
        try:
            yield
        except Diverged as error:  # Every worker gets it at the same step, so none is left waiting.
            self._write("fatal", {"message": str(error), "diverged": True})
        except torch.OutOfMemoryError:
            self._write("fatal", {"message": "a GPU ran out of memory: lower group_size or image_size"})
            raise
        except Exception as error:
            with suppress(OSError):  # The store may be what has failed.
                self._write("fatal" if isinstance(error, BFDetError) else "error", {"message": one_line(error)})
            raise

    def raise_if_fatal(self) -> None:
        if fatal := self._read("fatal"):
            raise (Diverged if fatal.get("diverged") else BFDetError)(f"training failed: {fatal['message']}")

    def _read(self, name: str) -> storage.Row:
        file = f"{self.folder}/{name}.json"
        return storage.read_json(file) if storage.exists(file) else {}

    def _write(self, name: str, content: storage.Row) -> None:
        storage.write_json(f"{self.folder}/{name}.json", content)
