"""The tensors in another project's `.pth` file, read without running any of its code."""

from __future__ import annotations

import io
import pickle
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime import storage

# What training logs bring into a checkpoint. MMEngine's buffers refer to their own methods through `getattr`.
LOGGED = (
    "mmengine.logging.history_buffer.HistoryBuffer",
    "builtins.getattr",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)


class Checkpoint(NamedTuple):
    source: str
    tensors: dict[str, Tensor]

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.tensors)


class _Skipped:
    """It is built in the place of everything `LOGGED`, so that none of those is imported or called."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_checkpoint(source: str, trust_pickle: bool) -> Checkpoint:
    try:
        content = storage.read_bytes(source)
    except OSError as error:
        raise BFDetError(f"cannot read the checkpoint {source}: {one_line(error)}") from None
    stored = _unpickle(content, source, trust_pickle)
    if isinstance(stored, dict):  # detectron2's and MMEngine's entries. Beside them are the optimiser and the logs.
        stored = stored.get("model", stored.get("state_dict", stored))
    if not isinstance(stored, dict) or not stored:
        raise BFDetError(f"the checkpoint {source} holds no named tensors")
    for name, tensor in stored.items():
        if not (isinstance(name, str) and isinstance(tensor, Tensor)):
            raise BFDetError(f"the checkpoint {source} is not a model's weights: {name} is not a named tensor")
    return Checkpoint(source, dict(stored))


def _unpickle(content: bytes, source: str, trust_pickle: bool) -> Any:
    try:
        with torch.serialization.safe_globals([(_Skipped, name) for name in LOGGED]):
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # Damage raises nearly any type, and only the text tells it from a refusal.
        needed = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
    if not needed:
        raise BFDetError(f"{source} is damaged, or is not a PyTorch checkpoint: download it again")
    if not trust_pickle:
        raise BFDetError(
            f"the checkpoint {source} holds more than tensors ({needed[1]}). detector.trust_pickle=true opens it, "
            "and runs any code that is in it: set that only if you trust where the file came from"
        )
    try:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)
    except Exception as error:  # The file's own code may raise anything.
        raise BFDetError(f"cannot unpickle the checkpoint {source}: {one_line(error)}") from None
