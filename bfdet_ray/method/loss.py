"""L_BFDet (Eq. 13-15)."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor
from torch.nn.functional import cross_entropy

from bfdet_ray.method.matching import similarities


def bfdet_loss(regions: Tensor, names: Tensor, labels: Tensor, tau: float, count: float | None = None) -> Tensor:
    """Eq. 13-14: cross-entropy of the detector's own region embeddings [N, D] over name vectors [C, D].

    `count` is N, where the batch is spread over workers. No pseudo-label gives zero, still joined to the graph.
    """
    total = cross_entropy(similarities(regions, names) / tau, labels, reduction="sum")
    return total / (count or max(len(labels), 1))


def total_loss(detector_losses: Mapping[str, Tensor], bfdet: Tensor, weight: float = 1.0) -> Tensor:
    """Eq. 15: L_OVOD + L_BFDet."""
    return sum(detector_losses.values(), start=weight * bfdet)
