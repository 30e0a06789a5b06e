"""What a cluster can offer a run, counting the nodes that its autoscaler may add, and what the run is waiting for."""

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime import console

CPUS_PER_GPU = 4
HEAD = "node:__internal_head__"
# A node offers one of these for each GPU that is kept for the LLM.
LLM_RESOURCE = "bfdet_llm"
# The label selector that keeps other work off those nodes. A node without the label matches it.
NOT_LLM = {"bfdet/role": "!llm"}
POLL_SECONDS = 3.0
REMINDER_SECONDS = 60.0


@dataclass(frozen=True)
class Capacity:
    cpus: int
    gpus: int
    """Without the LLM's."""
    cpus_per_node: int
    cpus_per_gpu: int = CPUS_PER_GPU
    llm_gpus: int = 0

    def threads_each(self, workers: int) -> int:
        """CPUs for each of `workers` that run side by side, such that they fit the nodes."""
        if self.gpus:
            return min(self.cpus_per_gpu, CPUS_PER_GPU)
        nodes = max(1, self.cpus // self.cpus_per_node)
        return max(1, self.cpus_per_node // -(-workers // nodes))


@dataclass(frozen=True)
class NodeGroup:
    """Up to `count` nodes, each with these resources."""

    name: str
    count: int
    cpus: int
    gpus: int
    llm_gpus: int

    @classmethod
    def of(cls, name: str, count: int, resources: Mapping[str, float]) -> NodeGroup:
        cpus, gpus, llm = (int(resources.get(key, 0)) for key in ("CPU", "GPU", LLM_RESOURCE))
        llm = min(llm, gpus)
        # Each worker on a GPU takes a CPU too, so a GPU without one is of no use.
        return cls(name, count, cpus, min(gpus - llm, cpus), llm)

    def __str__(self) -> str:
        kept = f", {self.llm_gpus} more for the LLM" if self.llm_gpus else ""
        return f"{self.count} x {self.name} ({self.cpus} CPUs, {self.gpus} GPUs{kept})"


def cluster_capacity(gpus: int | None, private: bool) -> Capacity:
    """Of the cluster that this process has joined. `gpus` is the setting `cluster.gpus`."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    on_head = ray.remote(num_cpus=0, resources={HEAD: 0.001})(autoscaler_settings)
    settings = {} if private else ray.get(on_head.remote())
    if isinstance(settings, str):
        console.say(f"counting only the nodes that are running, as the RayCluster cannot be read: {settings}")
    elif added := worker_groups(settings):
        return capacity_of([NodeGroup.of("head", 1, node) for node in nodes if HEAD in node], added, gpus)
    shapes = Counter(NodeGroup.of("head" if HEAD in node else "worker", 1, node) for node in nodes)
    return capacity_of([replace(shape, count=count) for shape, count in shapes.items()], [], gpus)


def capacity_of(running: Sequence[NodeGroup], added: Sequence[NodeGroup], asked_gpus: int | None) -> Capacity:
    """`added` are the groups that the autoscaler starts on demand."""
    groups = [*running, *added]
    nodes = ", ".join(map(str, groups))
    usable = [group for group in groups if group.cpus and (group.gpus or not group.llm_gpus)]
    if not usable:
        raise BFDetError(f"a worker needs 1 CPU, and the cluster can offer 0 besides the LLM's: {nodes}")
    gpus = sum(group.count * group.gpus for group in usable)
    if asked_gpus and asked_gpus > gpus:
        raise BFDetError(f"cluster.gpus asks for {asked_gpus} GPUs, and the cluster can offer {gpus}: {nodes}")
    # Work on CPUs must not start GPU nodes where cheaper ones can be had.
    cheaper = any(group in usable and not group.gpus for group in added)
    for_cpus = [group for group in usable if not (cheaper and group.gpus and group in added)]
    return Capacity(
        cpus=sum(group.count * group.cpus for group in for_cpus),
        gpus=gpus if asked_gpus is None else asked_gpus,
        cpus_per_node=min(group.cpus for group in for_cpus),
        cpus_per_gpu=min((group.cpus // group.gpus for group in usable if group.gpus), default=CPUS_PER_GPU),
        llm_gpus=0 if asked_gpus == 0 else sum(group.count * group.llm_gpus for group in groups),
    )


def worker_groups(settings: Mapping[str, Any]) -> list[NodeGroup]:
    """The workers that an autoscaler with these settings may run. A type that lists no resources is left out."""
    limit = room = settings.get("max_workers", 0)
    groups = [
        NodeGroup.of(name, kind.get("max_workers", 0 if name == settings["head_node_type"] else limit), resources)
        for name, kind in settings.get("available_node_types", {}).items()
        if (resources := kind.get("resources"))
    ]
    allowed = []
    # Only the training GPUs share the cluster's own limit: the other types are idle by then, and are removed.
    for group in sorted(groups, key=lambda group: -group.gpus):
        if count := min(group.count, room if group.gpus else limit):
            allowed.append(replace(group, count=count))
            room -= count if group.gpus else 0
    return allowed


def autoscaler_settings() -> dict[str, Any] | str:
    """What the autoscaler reads, or why that cannot be had. It runs on the head: Ray publishes no node types."""
    name, namespace = os.environ.get("RAY_CLUSTER_NAME"), os.environ.get("RAY_CLUSTER_NAMESPACE")
    if not (name and namespace):
        file = Path.home() / "ray_bootstrap_config.yaml"  # Written by `ray up`.
        return (yaml.safe_load(file.read_text()) or {}) if file.exists() else {}
    from ray.autoscaler._private.kuberay import autoscaling_config, node_provider

    try:
        resource = node_provider.KubernetesHttpApiClient(namespace).get(f"rayclusters/{name}")
    except OSError as error:  # KubeRay lets the head read it only where autoscaling is on.
        return one_line(error)
    if not resource["spec"].get("enableInTreeAutoscaling"):
        return {}
    return dict(autoscaling_config._derive_autoscaling_config_from_ray_cr(resource))


@contextmanager
def telling_of_waits() -> Iterator[None]:
    """Say what the cluster lacks while requests wait, which would otherwise look like a hang."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.exceptions import RpcError

    address, finished = ray.get_runtime_context().gcs_address, threading.Event()

    def watch() -> None:
        seen, said, due = "", "", 0.0
        while not finished.wait(POLL_SECONDS):
            with suppress(RpcError):  # The run itself finds out if the head is gone.
                before, seen = seen, describe_wait(get_cluster_status(address))
                # Only what lasts for two polls: any request waits for a moment.
                if seen and seen == before and (seen != said or time.monotonic() > due):
                    console.say(seen)
                    said, due = seen, time.monotonic() + REMINDER_SECONDS

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def describe_wait(status: Any) -> str:
    """A line about a `ClusterStatus`. It is empty when nothing waits, or only CPU tasks that queue for their turn."""
    demands, present = status.resource_demands, Counter(status.total_resources())
    queued = _sum([*demands.ray_task_actor_demand, *demands.placement_group_demand])
    # Elastic training queues nothing: it asks for a cluster of some size, and waits.
    wanted = queued | (_sum(demands.cluster_constraint_demand) - present)
    starting = Counter(node.ray_node_type_name for node in status.pending_nodes)
    for launch in status.pending_launches:
        starting[launch.ray_node_type_name] += launch.count
    if not wanted["GPU"] and not (wanted["CPU"] and (starting or not present["CPU"])):
        return ""
    sums = " and ".join(f"{wanted[key]:g} {key}{'s' * (wanted[key] != 1)}" for key in ("GPU", "CPU") if wanted[key])
    if starting:
        nodes = ", ".join(f"{count} x {name}" for name, count in sorted(starting.items()))
        return f"waiting for {sums}: the autoscaler is starting {nodes}"
    if status.failed_launches:
        failed = max(status.failed_launches, key=lambda launch: launch.failed_ts_s or 0)
        return f"waiting for {sums}: the autoscaler could not start {failed.ray_node_type_name}: {failed.details}"
    return f"waiting for {sums}, from the autoscaler or from other work that ends; `ray status` has the details"


def _sum(demands: Sequence[Any]) -> Counter[str]:
    total = Counter[str]()
    for demand in demands:
        for each in demand.bundles_by_count:
            total.update({key: each.count * amount for key, amount in each.bundle.items()})
    return total
