"""The torch device of this process, its precision, and the other workers of its process group."""

from __future__ import annotations

import sys
from typing import Any, TypeVar

import torch
from torch import distributed

Value = TypeVar("Value")


def best_device() -> torch.device:
    """A GPU if there is one. Ray does not hide them from a worker that was given none, so that is checked here."""
    ray = sys.modules.get("ray")
    in_worker = ray and ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE
    if ray and in_worker and not ray.get_gpu_ids():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def has_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32, so only hardware support counts."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def autocast(device: torch.device, precision: str) -> torch.autocast:
    if precision == "mixed" and has_bfloat16(device):
        return torch.autocast(device.type, torch.bfloat16)
    return torch.autocast(device.type, enabled=False)


def workers() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def from_all_workers(value: Value) -> list[Value]:
    """Every worker's `value`, by rank. They must all call it."""
    values: list[Any] = [value] * workers()
    if workers() > 1:
        distributed.all_gather_object(values, value)
    return values
