"""One optimiser step on L_OVOD + L_BFDet (Eq. 15). Runs with torch alone, in one process or in a process group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn

from bfdet_ray.config import TrainConfig
from bfdet_ray.data.names import name_key
from bfdet_ray.detectors.features import Input, backbone_features
from bfdet_ray.detectors.protocol import PSEUDO_LOSS, Detector, Targets
from bfdet_ray.errors import BFDetError
from bfdet_ray.method.loss import bfdet_loss, total_loss

WARM_UP = 0.1
# A name's offset harms no other name, so it can learn faster than the heads.
NAME_RATE = 3.0
MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Sample:
    file_name: str
    input: Input
    targets: Targets


def rate_factor(step: int, steps: int) -> float:
    return min((step + 1) / max(1, WARM_UP * steps), (1 + math.cos(math.pi * step / steps)) / 2)


class Objective(nn.Module):
    """The losses of a worker's share of a batch. Their mean over workers is the whole batch's, however it is split."""

    def __init__(self, detector: Detector, names: Tensor, known: int, config: TrainConfig, regress: bool) -> None:
        super().__init__()
        self.detector, self.names, self.known, self.config, self.regress = detector, names, known, config, regress
        self.offsets = nn.Parameter(torch.zeros_like(names))

    def forward(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        targets = [sample.targets for sample in samples]
        features = backbone_features(self.detector, [sample.input for sample in samples])
        names = self.names + self.offsets
        sums, regions, labels = self.detector.losses(features, targets, names, self.known, self.regress)
        counts = self.names.new_tensor([sum(len(target.boxes) for target in targets), len(labels)])
        boxes, pseudo_boxes = _mean_over_workers(counts).clamp(min=1 / _workers()).tolist()
        weights = {PSEUDO_LOSS: self.config.bfdet_weight / (boxes + pseudo_boxes)}
        own = {name: loss * weights.get(name, 1 / boxes) for name, loss in sums.items()}
        bfdet = bfdet_loss(regions, names, labels, self.config.tau, pseudo_boxes)
        return {"total": total_loss(own, bfdet, self.config.bfdet_weight), "bfdet": bfdet, **own}


class Learner:
    """Trains `detector` in place. Boxes are regressed only if `annotated`: its own boxes teach it nothing."""

    def __init__(
        self, detector: Detector, names: list[str], known: int, annotated: bool, config: TrainConfig, steps: int
    ) -> None:
        self.detector, self.names, self.steps = detector, names, steps
        objective = Objective(detector, detector.embed_names(names), known, config, annotated)
        self.offsets = objective.offsets
        groups = [(parameters, share * config.rate) for parameters, share in detector.head_parameters(annotated)]
        groups.append(([self.offsets], NAME_RATE * config.rate))
        if config.scope == "all":
            groups.append((detector.backbone_parameters(), config.backbone_rate or 2e-6))
        self.parameters = [parameter.requires_grad_() for parameters, _ in groups for parameter in parameters]
        self.peak_rates = [rate for _, rate in groups]
        self.optimiser = torch.optim.AdamW([{"params": group} for group, _ in groups], weight_decay=0, fused=True)
        self.objective: nn.Module = objective
        if _workers() > 1:  # Every worker has loaded the same weights.
            self.objective = nn.parallel.DistributedDataParallel(
                self.objective, init_sync=False, broadcast_buffers=False
            )

    def step(self, step: int, samples: Sequence[Sample]) -> dict[str, float]:
        """Update the weights, and return the whole batch's losses."""
        for group, peak in zip(self.optimiser.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * rate_factor(step, self.steps)
        losses = self.objective(samples)
        self.optimiser.zero_grad()
        losses["total"].backward()
        norm = nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM)
        means = _mean_over_workers(torch.stack(list(losses.values())).detach())
        if not (norm.isfinite() and means.isfinite().all()):
            images = ", ".join(sample.file_name for sample in samples)
            raise BFDetError(f"training diverged at step {step + 1}, on a batch with {images}: lower train.rate")
        self.optimiser.step()
        return dict(zip(losses, means.tolist(), strict=True))

    def finish(self) -> None:
        """Hand the names' offsets to the detector."""
        offsets = self.detector.name_offsets
        for key, offset in zip(map(name_key, self.names), self.offsets.detach().cpu(), strict=True):
            offsets[key] = offset + offsets.get(key, 0)

    def state_dict(self) -> dict[str, Any]:
        return {"weights": [each.detach() for each in self.parameters], "optimiser": self.optimiser.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for parameter, weight in zip(self.parameters, state["weights"], strict=True):
            parameter.detach().copy_(weight)
        self.optimiser.load_state_dict(state["optimiser"])


def _workers() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def _mean_over_workers(values: Tensor) -> Tensor:
    if _workers() > 1:
        distributed.all_reduce(values)
    return values / _workers()
