"""Detectors behind one small protocol."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from bfdet_ray.errors import BFDetError

if TYPE_CHECKING:
    from bfdet_ray.detectors.protocol import Detector

INSTALL = "micromamba create -f environment.yml && micromamba run -n bfdet pip install ."


def check_installed(kind: str) -> None:
    if kind not in ("owl", "frozen_clip") and find_spec("detectron2") is None:
        raise BFDetError(
            f"{kind} needs detectron2, which only conda-forge has. In bfdet-ray's source folder, run: {INSTALL} "
            "(for GPUs, use environment-gpu.yml)"
        )


def load_detector(kind: str, folder: str, precision: str = "mixed") -> Detector:
    """The detector on this process's best device. Each kind imports its own libraries only when asked for."""
    from bfdet_ray.runtime.devices import best_device

    check_installed(kind)
    detector: Detector
    if kind == "owl":
        from bfdet_ray.detectors.owl import OwlDetector

        detector = OwlDetector(folder, precision)
    elif kind == "frozen_clip":
        from bfdet_ray.detectors.frozen_clip import detector as frozen_clip

        detector = frozen_clip.open_detector(folder, precision)
    else:
        from bfdet_ray.detectors.detectron.assembly import open_detector

        detector = open_detector(folder, precision)
    detector.load_offsets(folder)
    return detector.to(best_device()).eval()
