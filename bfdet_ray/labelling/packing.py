"""Tensors to and from the rows of `tables`."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from bfdet_ray.detectors.protocol import Proposals
from bfdet_ray.runtime.storage import Row


def pack(vectors: Tensor) -> bytes:
    return vectors.cpu().numpy().astype("<f2").tobytes()


def unpack(content: bytes, count: int = 1) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, "<f2").astype(np.float32)).reshape(count, -1)


def as_boxes(boxes: list[list[float]]) -> Tensor:
    return torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4)


def pack_proposals(proposals: Proposals) -> Row:
    plain = {name: getattr(proposals, name).tolist() for name in ("boxes", "scale", "bias", "objectness")}
    return plain | {"vectors": pack(proposals.vectors)}


def unpack_proposals(row: Row) -> Proposals:
    numbers = (torch.tensor(row[name]) for name in ("scale", "bias", "objectness"))
    return Proposals(as_boxes(row["boxes"]), unpack(row["vectors"], len(row["boxes"])), *numbers)
