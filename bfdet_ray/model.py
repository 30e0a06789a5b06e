"""A trained detector in plain Python, without Ray: `load(folder).detect(image)`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from os import PathLike
from typing import Any

import numpy as np
import torch
from PIL import Image

from bfdet_ray.config import DEFAULT_MIN_SCORE, absolute, checked_names
from bfdet_ray.data.images import Photo, as_photo, load_photo
from bfdet_ray.detectors import load_detector
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime.model_folder import open_model_folder, trained_names


@dataclass(frozen=True)
class Detection:
    name: str
    score: float
    box: tuple[float, float, float, float]
    """x1, y1, x2, y2 in the upright image's pixels."""
    mask: dict[str, Any] | None = None
    """From a detector with masks: COCO's compressed run lengths, which `pycocotools.mask.decode` reads."""


class Model:
    """`classes` are the names that it was trained on. It detects any others too."""

    def __init__(self, source: str | PathLike[str]) -> None:
        files, self.card = open_model_folder(absolute(str(source)))
        self.classes: list[str] = trained_names(self.card)
        self._detector = load_detector(self.card["kind"], files.folder, self.card["precision"])
        self._embed = lru_cache(8)(partial(self._detector.vocabulary, known=self.card["known"]))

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
        features = detector.features([detector.preprocess(photo.image)])
        [found] = detector.detect(features, [photo.size], self._embed(tuple(names)), min_score=min_score)
        masks = [{"size": list(photo.size[::-1]), "counts": counts} for counts in found.masks or []]
        plain = zip(found.boxes.tolist(), found.scores.tolist(), found.classes.tolist(), strict=True)
        return [
            Detection(names[column], score, tuple(box), masks[row] if masks else None)
            for row, (box, score, column) in enumerate(plain)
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
