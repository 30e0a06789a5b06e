"""Checks that run on the cluster's own nodes, and name the one that fails."""

from __future__ import annotations

import socket
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from bfdet_ray.config import Config
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.capacity import NOT_LLM

Options = dict[str, Any]


def check_local_paths(config: Config) -> None:
    """Refuse local paths that the workers do not see. A run that is all on S3, or on one node, asks no worker."""
    paths = local_paths(config)
    if not paths or not (places := _other_nodes()):
        return
    # A node's own disk may hold a folder of the same name, but not this file.
    probes = {key: f"{paths[key]}/.shared-{uuid.uuid4().hex}" for key in ("output", "stages") if key in paths}
    try:
        for probe in probes.values():
            storage.write_bytes(probe, b"")
        present = {key: path for key, path in (paths | probes).items() if storage.exists(path)}
        on_each("storage", partial(_see, present), places)
    finally:
        for probe in probes.values():
            storage.delete(probe)


def local_paths(config: Config) -> dict[str, str]:
    """The settings that workers open. The driver alone reads annotations and lists of names."""
    places = {"output": config.output, "stages": config.stages, **config.model_sources}
    places |= {f"data.{key}": getattr(config.data, key) for key in ("images", "val_images", "weak_images")}
    return {key: place for key, place in places.items() if place and place.startswith("/")}


def on_node(node: dict[str, Any]) -> Options:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)}


def on_each(title: str, check: Callable[[], str], places: list[Options]) -> list[str]:
    task = ray.remote(max_retries=0)(naming_the_node)
    try:
        return list(ray.get([task.options(**each).remote(title, check) for each in places]))
    except RayError as error:
        if isinstance(cause := getattr(error, "cause", None), BFDetError):
            raise cause from None
        raise BFDetError(f"the {title} check lost a worker: {one_line(error)}") from error


def naming_the_node(title: str, check: Callable[[], str]) -> str:
    try:
        return check()
    except Exception as error:  # Whatever goes wrong here is the finding.
        node = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
        cause = one_line(error) if isinstance(error, BFDetError) else f"{type(error).__name__}: {one_line(error)}"
        raise BFDetError(f"the {title} check failed on the node {node}: {cause}") from None


def _other_nodes() -> list[Options]:
    """Those that take work. If none does yet, the first that the autoscaler starts."""
    working = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if not working:
        return [{"num_cpus": 1, "label_selector": NOT_LLM}]
    return [on_node(node) for node in working if node["NodeID"] != ray.get_runtime_context().get_node_id()]


def _see(paths: dict[str, str]) -> str:
    if unseen := [key for key, path in paths.items() if not storage.exists(path)]:
        raise BFDetError(f"it does not see the driver's {', '.join(unseen)}: use S3, or a disk that every node mounts")
    return ""
