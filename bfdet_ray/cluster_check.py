"""Try, on the real nodes, what a long run would otherwise be the first to need."""

from __future__ import annotations

import os
import socket
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import ray
import ray.train
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from bfdet_ray.config import Config
from bfdet_ray.config.data import BELOW_ROOT
from bfdet_ray.errors import BFDetError, last_line, one_line
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.access import check_access
from bfdet_ray.runtime.capacity import NOT_LLM, Capacity
from bfdet_ray.runtime.cluster import own_signal_handlers
from bfdet_ray.runtime.run import Run

CPU_WORKERS = 2
REDUCE_SECONDS = 120
# As large as a bucket of gradients: small messages can pass on a network that fails large ones.
REDUCE_FLOATS = 2**22


def check_cluster(config: Config) -> list[str]:
    """A line for each check. It starts every GPU node that a run could use. Ray's log goes to `output`."""
    check_access(config)
    with Run(config) as run:
        run.claim_folder()
        capacity, scratch = run.cluster, f"{run.folder}/cache/check-{uuid.uuid4().hex}"
        storage.write_bytes(f"{scratch}/shared", b"")
        try:
            with _reserved(capacity) as workers:
                lines = [_check_storage(config, f"{scratch}/shared"), _check_operators(config, capacity, workers)]
            return [*lines, _check_all_reduce(capacity, scratch), _check_llm(run, scratch)]
        finally:
            storage.delete(scratch)


def _workers(capacity: Capacity) -> int:
    return capacity.gpus or min(capacity.cpus, CPU_WORKERS)


@contextmanager
def _reserved(capacity: Capacity) -> Iterator[PlacementGroup]:
    """It makes the autoscaler start the nodes."""
    bundles = [{"CPU": 1.0, "GPU": 1.0} if capacity.gpus else {"CPU": 1.0}] * _workers(capacity)
    group = placement_group(bundles, strategy="SPREAD", bundle_label_selector=[NOT_LLM] * len(bundles))
    try:
        ray.get(group.ready())
        yield group
    finally:
        remove_placement_group(group)


def _check_storage(config: Config, shared: str) -> str:
    data = {f"data.{key}": getattr(config.data, key) for key in BELOW_ROOT}
    models = {"detector.weights": config.detector.weights, "vlm.model": config.vlm.model}
    places = {"output": shared, "stages": config.stages, **data, **models}
    local = {key: place for key, place in places.items() if place and place.startswith("/") and storage.exists(place)}
    check = partial(_reach_storage, config, local, storage.worker_environment())
    nodes = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes() if node["Alive"]]
    _on_each("storage", check, [{"num_cpus": 0, "scheduling_strategy": node} for node in nodes])
    return f"storage: every node ({len(nodes)}) reaches the data and {config.output}"


def _reach_storage(config: Config, local: dict[str, str], environment: dict[str, str]) -> str:
    os.environ.update(environment)
    check_access(config)
    if unseen := [key for key, place in local.items() if not storage.exists(place)]:
        raise BFDetError(f"it does not see the driver's {', '.join(unseen)}: use S3, or a disk that every node mounts")
    return ""


def _check_operators(config: Config, capacity: Capacity, workers: PlacementGroup) -> str:
    gpu, detectron = bool(capacity.gpus), config.detector.on_detectron
    places = [PlacementGroupSchedulingStrategy(workers, index) for index in range(workers.bundle_count)]
    options = [{"num_gpus": int(gpu), "scheduling_strategy": place} for place in places]
    devices = _on_each("operators", partial(_run_operators, gpu, detectron), options)
    tried = "a convolution and torchvision's NMS" + (", with detectron2," if detectron else "")
    return f"operators: {tried} ran on every worker ({len(devices)}): {', '.join(sorted(set(devices)))}"


def _run_operators(gpu: bool, detectron: bool) -> str:
    import torch
    import torchvision

    if detectron:
        import bfdet_ray.detectors.detectron.assembly  # noqa: F401
    device = torch.device("cuda" if gpu else "cpu")  # Not `best_device`, which would settle for the CPU.
    torch.nn.Conv2d(3, 8, 3, device=device)(torch.ones(1, 3, 16, 16, device=device)).sum().backward()
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 9], [20, 20, 30, 30]], device=device)
    if (kept := torchvision.ops.nms(boxes, torch.tensor([0.9, 0.8, 0.7], device=device), 0.5).tolist()) != [0, 2]:
        raise BFDetError(f"NMS kept the boxes {kept}, not [0, 2]")
    return torch.cuda.get_device_name() if gpu else "CPU"


def _check_all_reduce(capacity: Capacity, scratch: str) -> str:
    """Through Ray Train, so that the workers meet exactly as in training."""
    from ray.train.torch import TorchConfig, TorchTrainer

    from bfdet_ray.training.rendezvous import rendezvous

    gpu, workers, (filesystem, path) = bool(capacity.gpus), _workers(capacity), storage.resolve(scratch)
    trainer = TorchTrainer(
        _all_reduce,
        torch_config=replace(rendezvous(gpu) or TorchConfig(), timeout_s=REDUCE_SECONDS),
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers, use_gpu=gpu, resources_per_worker={"CPU": 1}, label_selector=NOT_LLM
        ),
        run_config=ray.train.RunConfig(storage_path=path, storage_filesystem=filesystem),
    )
    with own_signal_handlers():
        try:
            trainer.fit()
        except SystemExit:  # Ray Train answers Ctrl-C by exiting as if all were well.
            raise KeyboardInterrupt from None
        except ray.train.TrainingFailedError as error:
            raise BFDetError(last_line(error)) from error
    return f"all-reduce: {'NCCL' if gpu else 'gloo'} gave the right sum on every worker ({workers})"


def _all_reduce() -> None:
    import torch
    from ray.train.torch import get_device
    from torch import distributed

    def add() -> str:
        size = distributed.get_world_size()
        values = torch.full([REDUCE_FLOATS], distributed.get_rank() + 1.0, device=get_device())
        distributed.all_reduce(values)
        if not (values == size * (size + 1) / 2).all():
            raise BFDetError("the sum is wrong")
        return ""

    _naming_the_node("all-reduce", add)


def _check_llm(run: Run, scratch: str) -> str:
    from bfdet_ray.method.prompts import scene_chat
    from bfdet_ray.stages import Stages

    config = run.config
    if config.train.labels or not config.label.discovers:
        return "LLM: not tried, as these settings ask it nothing"
    with ExitStack() as service:
        client = replace(Stages(run).llm_client(service), cache=scratch)  # A kept answer would prove nothing.
        (names,) = client.ask("ask the LLM", [scene_chat(("person",), config.label.n_bg, [])], config.label.n_q, 3)
    if not names:
        raise BFDetError(f"the LLM {config.llm.model} gave no usable answer; check llm.model and llm.max_tokens")
    return f"LLM: {config.llm.model} answered {', '.join(names)}"


def _on_each(title: str, check: Callable[[], str], options: list[dict[str, object]]) -> list[str]:
    task = ray.remote(max_retries=0)(_naming_the_node)
    try:
        return list(ray.get([task.options(**each).remote(title, check) for each in options]))
    except RayError as error:
        if isinstance(cause := getattr(error, "cause", None), BFDetError):
            raise cause from None
        raise BFDetError(f"the {title} check lost a worker: {one_line(error)}") from error


def _naming_the_node(title: str, check: Callable[[], str]) -> str:
    try:
        return check()
    except Exception as error:  # Whatever goes wrong here is the finding.
        node = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
        cause = one_line(error) if isinstance(error, BFDetError) else f"{type(error).__name__}: {one_line(error)}"
        raise BFDetError(f"the {title} check failed on the node {node}: {cause}") from None
