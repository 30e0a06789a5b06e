"""One optimiser step on L_OVOD + L_BFDet (Eq. 15). Runs with torch alone, in one process or in a process group."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from bfdet_ray.config import Schedule, TrainConfig
from bfdet_ray.data.names import name_key
from bfdet_ray.detectors.features import Input, backbone_features
from bfdet_ray.detectors.lessons import Course, Group, Targets, Totals
from bfdet_ray.detectors.memory import Memory
from bfdet_ray.detectors.protocol import PSEUDO_LOSS, PSEUDO_OBJECTNESS, Detector
from bfdet_ray.errors import Diverged
from bfdet_ray.method.loss import bfdet_loss, total_loss
from bfdet_ray.runtime.devices import from_all_workers, workers

WARM_UP = 0.1
MOMENTUM = 0.9
# Steps in a row whose loss or gradient is not finite.
MOST_SKIPPED = 2


@dataclass(frozen=True)
class Sample:
    file_name: str
    input: Input
    targets: Targets


@dataclass(frozen=True)
class Batch:
    """One forward pass. `seed` decides what the detector draws at random in it."""

    samples: list[Sample]
    group: Group
    seed: int = 0


def rate_factor(step: int, steps: int, schedule: Schedule) -> float:
    rising = (step + 1) / max(1, WARM_UP * steps if schedule.warm_up is None else schedule.warm_up)
    if schedule.drops:
        return min(rising, 0.1 ** sum(step >= round(share * steps) for share in schedule.drops))
    return min(rising, (1 + math.cos(math.pi * step / steps)) / 2)


class Objective(nn.Module):
    """A group's share of a step's losses. Their sum over the groups is the same however those are spread."""

    def __init__(self, detector: Detector, names: Tensor, config: TrainConfig) -> None:
        super().__init__()
        self.detector, self.names, self.config = detector, names, config
        self.offsets = nn.Parameter(torch.zeros_like(names), requires_grad=False)

    def forward(self, batch: Batch, totals: Totals) -> dict[str, Tensor]:
        features = backbone_features(self.detector, [sample.input for sample in batch.samples])
        names, weight = self.names + self.offsets, self.config.bfdet_weight
        own, regions, labels = self.detector.losses(features, batch.group, names, totals)
        own = {name: loss * weight if name in (PSEUDO_LOSS, PSEUDO_OBJECTNESS) else loss for name, loss in own.items()}
        bfdet = bfdet_loss(regions, names, labels, self.config.tau, totals.pseudo_boxes)
        return {"total": total_loss(own, bfdet, weight), "bfdet": bfdet, **own}


class Learner:
    """Trains `detector` in place."""

    def __init__(self, detector: Detector, course: Course, config: TrainConfig, steps: int) -> None:
        self.detector, self.course, self.config, self.steps = detector.train(), course, config, steps
        objective = Objective(detector, detector.embed_names(course.names), config)
        self.offsets = objective.offsets
        heads, backbone = detector.begin(replace(course, pseudo_losses=config.pseudo_losses, compile=config.compile))
        groups = [(parameters, share * config.rate) for parameters, share in heads]
        if detector.name_rate:
            groups.append(([self.offsets], detector.name_rate * config.rate))
        if config.scope == "all":
            groups.append((backbone, config.backbone_rate or detector.backbone_rate or config.rate))
        self.parameters = [parameter.requires_grad_() for parameters, _ in groups for parameter in parameters]
        self.peak_rates = [rate * config.rate_scale for _, rate in groups]
        self.optimiser = _optimiser([{"params": group} for group, _ in groups], config)
        self.memories = [module for module in detector.modules() if isinstance(module, Memory)]
        self._skipped = 0
        self.objective: nn.Module = objective
        if workers() > 1:  # Every worker has built the same weights. Not every group reaches every head.
            self.objective = nn.parallel.DistributedDataParallel(
                objective, init_sync=False, broadcast_buffers=False, find_unused_parameters=True
            )

    def backward(self, batches: Sequence[Batch]) -> dict[str, float]:
        """Leave the whole step's gradients on every worker, and return its losses. `batches` are this worker's."""
        targets = [target for batch in batches for target in batch.group.targets]
        counts = [sum(len(each.boxes) for each in targets), sum(len(each.pseudo_boxes) for each in targets)]
        totals = Totals(*(max(1, sum(column)) for column in zip(*from_all_workers(counts), strict=True)))
        self.optimiser.zero_grad()
        parts = []
        for batch in batches:
            torch.manual_seed(batch.seed)
            with nullcontext() if batch is batches[-1] or workers() == 1 else self.objective.no_sync():  # type: ignore[operator]
                losses = self.objective(batch, totals)
                (losses["total"] * workers()).backward()  # Workers' gradients are averaged.
            parts.append((list(losses), torch.stack(list(losses.values())).detach()))
        sums: Counter[str] = Counter()
        for worker in from_all_workers([dict(zip(names, values.tolist(), strict=True)) for names, values in parts]):
            for part in worker:
                sums.update(part)
        return dict(sums)

    def step(self, step: int, batches: Sequence[Batch]) -> dict[str, float]:
        """Update the weights, and return the whole step's losses."""
        for group, peak in zip(self.optimiser.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * rate_factor(step, self.steps, self.config)
        losses = self.backward(batches)
        norm = nn.utils.clip_grad_norm_(self.parameters, self.config.max_gradient_norm, foreach=True)
        if not (norm.isfinite() and math.isfinite(losses["total"])):
            return self._skip(step, batches)
        self._skipped = 0
        self.optimiser.step()
        for memory in self.memories:
            memory.commit()
        return losses

    def _skip(self, step: int, batches: Sequence[Batch]) -> dict[str, float]:
        """One bad batch must not end days of training: a resumed run would only meet it again."""
        self._skipped += 1
        if self._skipped > MOST_SKIPPED or step == self.steps - 1:
            images = ", ".join(sample.file_name for batch in batches for sample in batch.samples)
            key = "base.rate" if self.course.base else "train.rate"
            raise Diverged(f"training diverged at step {step + 1}, on a batch with {images}: lower {key}")
        for memory in self.memories:
            memory.discard()
        return {"skipped": 1.0}

    @property
    def rate(self) -> float:
        """The last step's, for the parameters that take all of `train.rate`."""
        return self.optimiser.param_groups[0]["lr"] / self.peak_rates[0] * self.config.rate * self.config.rate_scale

    def finish(self) -> None:
        """Hand the names' offsets to the detector."""
        offsets = self.detector.eval().name_offsets
        if self.detector.name_rate:
            for key, offset in zip(map(name_key, self.course.names), self.offsets.detach().cpu(), strict=True):
                offsets[key] = offset + offsets.get(key, 0)

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": [each.detach() for each in self.parameters],
            "optimiser": self.optimiser.state_dict(),
            "memories": [(memory.vectors, memory.photos) for memory in self.memories],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for parameter, weight in zip(self.parameters, state["weights"], strict=True):
            parameter.detach().copy_(weight)
        self.optimiser.load_state_dict(state["optimiser"])
        for memory, stored in zip(self.memories, state["memories"], strict=True):
            memory.restore(*stored)


def _optimiser(groups: list[dict[str, Any]], config: Schedule) -> torch.optim.Optimizer:
    if config.optimiser == "sgd":
        return torch.optim.SGD(groups, momentum=MOMENTUM, weight_decay=config.weight_decay, foreach=True)
    return torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=True)
