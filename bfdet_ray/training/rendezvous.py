"""Workers on a private cluster meet through a file. torch's TCP store would listen on every interface, and ask
the DNS server for the name of each address that connects."""

from __future__ import annotations

import tempfile
import uuid
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.torch.config import TorchConfig, _setup_torch_process_group, _TorchBackend


def rendezvous(gpus: bool) -> FileRendezvous | None:
    """None leaves it to Ray."""
    is_private = ray.util.get_node_ip_address() == "127.0.0.1"
    return FileRendezvous(backend="nccl" if gpus else "gloo") if is_private else None


@dataclass
class FileRendezvous(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _FileBackend


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: FileRendezvous) -> None:
        size = len(worker_group)
        file = f"{tempfile.gettempdir()}/bfdet-rendezvous-{uuid.uuid4().hex}"  # A new one for each start.
        group = {"backend": backend_config.backend, "init_method": f"file://{file}", "world_size": size}
        group["timeout_s"] = backend_config.timeout_s
        start = worker_group.execute_single_async
        ray.get([start(rank, _setup_torch_process_group, world_rank=rank, **group) for rank in range(size)])
