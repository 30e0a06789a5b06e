"""Try, on the real nodes, what a long run would otherwise be the first to need."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import ray
import ray.train
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from bfdet_ray.config import Config
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.access import check_access
from bfdet_ray.runtime.capacity import NOT_LLM, Capacity
from bfdet_ray.runtime.nodes import check_local_paths, naming_the_node, on_each, on_node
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
        try:
            with _reserved(capacity) as workers:
                lines = [_check_storage(config), _check_operators(config, capacity, workers)]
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


def _check_storage(config: Config) -> str:
    check_local_paths(config)
    nodes = [on_node(node) for node in ray.nodes() if node["Alive"]]
    on_each("storage", partial(_reach_storage, config, storage.worker_environment()), nodes)
    return f"storage: every node ({len(nodes)}) reaches the data and {config.output}"


def _reach_storage(config: Config, environment: dict[str, str]) -> str:
    os.environ.update(environment)
    check_access(config)
    return ""


def _check_operators(config: Config, capacity: Capacity, workers: PlacementGroup) -> str:
    gpu, detectron = bool(capacity.gpus), config.detector.on_detectron
    places = [PlacementGroupSchedulingStrategy(workers, index) for index in range(workers.bundle_count)]
    options = [{"num_gpus": int(gpu), "scheduling_strategy": place} for place in places]
    devices = on_each("operators", partial(_run_operators, gpu, detectron), options)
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
    from ray.train.torch import TorchConfig

    from bfdet_ray.training.rendezvous import rendezvous
    from bfdet_ray.training.trainer import Trainer

    gpu, workers, (filesystem, path) = bool(capacity.gpus), _workers(capacity), storage.resolve(scratch)
    Trainer(
        _all_reduce,
        torch_config=replace(rendezvous(gpu) or TorchConfig(), timeout_s=REDUCE_SECONDS),
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers, use_gpu=gpu, resources_per_worker={"CPU": 1}, label_selector=NOT_LLM
        ),
        run_config=ray.train.RunConfig(storage_path=path, storage_filesystem=filesystem),
    ).run("Ray Train")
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

    naming_the_node("all-reduce", add)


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
