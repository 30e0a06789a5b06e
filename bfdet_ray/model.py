"""A trained detector in plain Python, without Ray: `load(folder).detect(image)`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from os import PathLike

import numpy as np
import torch
from PIL import Image

from bfdet_ray.config import DEFAULT_MIN_SCORE, absolute, checked_names
from bfdet_ray.data.images import Photo, as_photo, load_photo
from bfdet_ray.detectors import load_detector
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime.model_folder import open_model_folder


@dataclass(frozen=True)
class Detection:
    name: str
    score: float
    box: tuple[float, float, float, float]
    """x1, y1, x2, y2 in the upright image's pixels."""


class Model:
    """`classes` are the names that it was trained on. It detects any others too."""

    def __init__(self, source: str | PathLike[str]) -> None:
        files, self.card = open_model_folder(absolute(str(source)))
        self.classes: list[str] = self.card["known"] + self.card["learned"]
        self._detector = load_detector(self.card["kind"], files.folder, self.card["precision"])
        self._embed = lru_cache(8)(self._detector.embed_names)

    @torch.no_grad()
    def detect(
        self,
        image: Image.Image | np.ndarray | Photo | str | PathLike[str],
        classes: Sequence[str] | str | None = None,
        min_score: float = DEFAULT_MIN_SCORE,
    ) -> list[Detection]:
        """The objects in a PIL image, an RGB array or an image file, best first."""
        names = self.classes if classes is None else checked_names(classes)
        if not 0 <= min_score <= 1:
            raise BFDetError(f"the minimum score must be from 0 to 1, not {min_score}")
        photo, detector = _photo(image), self._detector
        features = detector.features(detector.preprocess(photo.image)[None])
        boxes, scores, columns = detector.detect(features, [photo.size], self._embed(tuple(names)))[0]
        return [
            Detection(names[column], score, tuple(box))
            for box, score, column in zip(boxes.tolist(), scores.tolist(), columns.tolist(), strict=True)
            if score >= min_score
        ]


def _photo(image: object) -> Photo:
    if isinstance(image, Photo):
        return image
    if isinstance(image, str | PathLike):
        return load_photo(str(image))
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or not image.size or image.ndim < 2 or image.shape[2:] not in ((), (3,), (4,)):
            raise BFDetError(f"an array must be uint8 [height, width, 3], not {image.dtype} {list(image.shape)}")
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        raise BFDetError(f"an image must be a PIL image, an array or a path, not {type(image).__name__}")
    return as_photo(image)
