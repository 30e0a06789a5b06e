"""Detectors behind one small protocol. Each kind imports its own libraries only when it is asked for."""

from __future__ import annotations

import inspect
import pkgutil
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from bfdet_ray.config.kinds import DETECTRON, find_kind, is_plugin
from bfdet_ray.detectors.plugin_source import plugin_source
from bfdet_ray.errors import BFDetError, one_line

if TYPE_CHECKING:
    from bfdet_ray.detectors.protocol import Detector

INSTALL = "micromamba create -f environment.yml && micromamba run -n bfdet pip install ."


def check_installed(kind: str) -> None:
    """Without importing it."""
    if is_plugin(kind):
        plugin_source(kind)
    elif find_kind(kind).code == DETECTRON.code and find_spec("detectron2") is None:
        raise BFDetError(
            f"{kind} needs detectron2, which only conda-forge has. In bfdet-ray's source folder, run: {INSTALL} "
            "(for GPUs, use environment-gpu.yml)"
        )


def import_kind(kind: str) -> Any:
    """Its `Kind.code`. That runs a plug-in's module, so the user must have named it, and not only a stored file."""
    check_installed(kind)
    try:
        code = pkgutil.resolve_name(find_kind(kind).code)
    except ImportError as error:
        raise BFDetError(f"the detector {kind} cannot be imported: {one_line(error)}") from error
    if not hasattr(code, "open_detector"):
        raise BFDetError(f"the detector {kind} must be a subclass of bfdet_ray.detectors.plugin.PluginDetector")
    if inspect.isabstract(code):
        raise BFDetError(f"the detector {kind} must define {', '.join(sorted(code.__abstractmethods__))}")
    return code


def load_detector(kind: str, folder: str, precision: str = "mixed") -> Detector:
    """The detector on this process's best device."""
    from bfdet_ray.runtime.devices import best_device

    detector: Detector = import_kind(kind).open_detector(folder, precision)
    detector.load_offsets(folder)
    return detector.to(best_device()).eval()
