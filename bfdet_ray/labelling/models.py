"""The image models that labelling uses."""

from __future__ import annotations

from dataclasses import dataclass

from bfdet_ray.runtime.hub import ModelFiles


@dataclass(frozen=True)
class Models:
    """`clip` looks at regions and crops, and `dense` at whole photos. Each is None if the settings do without it."""

    detector: ModelFiles
    clip: ModelFiles | None
    dense: ModelFiles | None
