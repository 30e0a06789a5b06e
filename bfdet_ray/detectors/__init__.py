"""Detectors behind one small protocol."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bfdet_ray.detectors.protocol import Detector


def load_detector(kind: str, folder: str, precision: str = "mixed") -> Detector:
    """The detector on this process's best device. Each kind imports its own libraries only when asked for."""
    from bfdet_ray.detectors.owl import OwlDetector
    from bfdet_ray.runtime.devices import best_device

    return {"owl": OwlDetector}[kind](folder, precision).to(best_device()).eval()
