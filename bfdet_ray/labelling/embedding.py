"""A detector's vectors for a list of names, kept so that a run with more photos need not embed them again."""

from __future__ import annotations

import safetensors.torch
from torch import Tensor

from bfdet_ray.config import Config
from bfdet_ray.detectors import load_detector
from bfdet_ray.detectors.protocol import Detector
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.hub import ModelFiles
from bfdet_ray.runtime.run import REVISION


def kept_vectors(
    config: Config, files: ModelFiles, names: list[str], run_cache: str, loaded: Detector | None = None
) -> Tensor:
    """On the CPU. The detector is loaded from `files` only if they are new and it is not `loaded` already."""
    kind, precision = config.detector.kind, config.precision
    location = f"{run_cache}/names/{storage.fingerprint(REVISION, kind, files.revision, precision, names)}.safetensors"
    if storage.exists(location):
        return safetensors.torch.load(storage.read_bytes(location))["vectors"]
    vectors = (loaded or load_detector(kind, files.folder, precision)).embed_names(names).detach().cpu().contiguous()
    content = safetensors.torch.save({"vectors": vectors}, {"format_version": str(storage.FORMAT_VERSION)})
    storage.write_bytes(location, content)
    return vectors
