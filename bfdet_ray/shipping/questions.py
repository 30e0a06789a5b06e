"""What is asked of a model, and what it answers. Neither needs torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from bfdet_ray.config import checked_names
from bfdet_ray.errors import BFDetError

Classes = Sequence[str] | str | None


@dataclass(frozen=True)
class Question:
    names: tuple[str, ...]
    min_score: float

    @classmethod
    def checked(cls, classes: Classes, min_score: float, trained: Sequence[str]) -> Self:
        """Without `classes`, it asks for the names that the model was `trained` on."""
        if not 0 <= min_score <= 1:
            raise BFDetError(f"the minimum score must be from 0 to 1, not {min_score}")
        return cls(tuple(trained if classes is None else checked_names(classes)), min_score)


@dataclass(frozen=True)
class Detection:
    name: str
    score: float
    box: tuple[float, float, float, float]
    """x1, y1, x2, y2 in the upright image's pixels."""
    mask: dict[str, Any] | None = None
    """From a detector with masks: COCO's compressed run lengths, which `pycocotools.mask.decode` reads."""
