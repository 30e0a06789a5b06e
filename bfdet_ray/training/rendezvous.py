"""Workers on a private cluster meet through a file. torch's TCP store would listen on every interface, and ask
the DNS server for the name of each address that connects."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ray
from ray.train.torch.config import TorchConfig, _setup_torch_process_group, _TorchBackend


@dataclass
class FileRendezvous(TorchConfig):
    """`init_method` is a file:// address, and `backend` must be given."""

    @property
    def backend_cls(self) -> type:
        return _FileBackend


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: FileRendezvous) -> None:
        size = len(worker_group)
        group = {"backend": backend_config.backend, "init_method": backend_config.init_method, "world_size": size}
        start = worker_group.execute_single_async
        ray.get([start(rank, _setup_torch_process_group, world_rank=rank, **group) for rank in range(size)])
