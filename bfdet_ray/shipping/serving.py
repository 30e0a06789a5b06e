"""`bfdet serve detector`: a trained model over HTTP."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from bfdet_ray.config import ClusterConfig, absolute
from bfdet_ray.defaults import DETECTOR_KEY_VARIABLE
from bfdet_ray.detectors import check_installed
from bfdet_ray.errors import BFDetError, last_line
from bfdet_ray.llm import listening
from bfdet_ray.llm.applications import listen, stop
from bfdet_ray.llm.listening import DEFAULT_PORT, LOOPBACK
from bfdet_ray.runtime.cluster import connect
from bfdet_ray.runtime.model_folder import open_model_folder

NAME = "bfdet-detector"
MAX_REQUESTS = 64


@contextmanager
def serve_detector(
    model: str | os.PathLike[str],
    *,
    host: str = LOOPBACK,
    port: int = DEFAULT_PORT,
    replicas: int = 1,
    max_requests: int = MAX_REQUESTS,
    address: str | None = None,
) -> Iterator[str]:
    """Deploy a trained model, in place of an earlier one, and give its base URL on the head node.

    On a running cluster it stays after the block. A private cluster, which is started if there is none, ends with it.
    A key in `BFDET_DETECTOR_API_KEY` is required of every client.
    """
    if not 0 < port < 2**16:
        raise BFDetError(f"{port} is not a port")
    if min(replicas, max_requests) < 1:
        raise BFDetError("the replicas and the most requests must each be 1 or more")
    key_digest = listening.key_digest(host, DETECTOR_KEY_VARIABLE)
    files, card = open_model_folder(absolute(str(model)))
    check_installed(card["kind"])
    with connect(ClusterConfig(address=address)) as capacity:
        from ray import serve
        from ray._common.network_utils import build_address
        from ray.exceptions import RayError

        from bfdet_ray.llm.service import failure
        from bfdet_ray.shipping import service

        if replicas > (room := capacity.gpus or capacity.cpus):
            unit = "GPU" if capacity.gpus else "CPU"
            raise BFDetError(f"{replicas} replicas need a {unit} each, and the cluster has {room}")
        listen(host, port, NAME)
        try:
            serve.run(service.build(files.source, card, capacity, replicas, max_requests, key_digest), name=NAME)
        except (RuntimeError, RayError) as error:
            cause = last_line(RuntimeError(failure(NAME) or error))
            serve.delete(NAME)
            raise BFDetError(f"the detector {files.source} did not start: {cause}") from error
        yield f"http://{build_address(host, port)}"


def stop_detector(address: str | None = None) -> bool:
    """Delete what `serve_detector` left on a running cluster. Says whether there was anything."""
    return stop(NAME, address)
