"""Object reasoning (Eq. 9). The score is `scenes.alignment`, on the unmasked region."""

from __future__ import annotations

from torch import Tensor


def plausible_objects(probabilities: Tensor, beta: float = 0.5) -> Tensor:
    """Eq. 9's gate: indices of the candidate names above `beta`."""
    return (probabilities > beta).nonzero()[:, 0]
