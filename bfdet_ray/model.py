"""A trained detector in plain Python, without Ray: `load(folder).detect(image)`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from os import PathLike
from typing import Literal

import numpy as np
import torch
from PIL import Image

from bfdet_ray.config import absolute
from bfdet_ray.data.images import Photo, as_photo, load_photo
from bfdet_ray.defaults import DEFAULT_MIN_SCORE
from bfdet_ray.detectors import load_detector
from bfdet_ray.detectors.detecting import Wanted, detect_photos
from bfdet_ray.detectors.protocol import Detections
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime.model_folder import open_model_folder, trained_names
from bfdet_ray.shipping.questions import Classes, Detection, Question

AnyImage = Image.Image | np.ndarray | Photo | str | PathLike[str]
KEPT_VOCABULARIES = 32


class Model:
    """`classes` are the names that it was trained on. It detects any others too."""

    def __init__(self, source: str | PathLike[str], precision: Literal["mixed", "float32"] | None = None) -> None:
        if precision not in (None, "mixed", "float32"):
            raise BFDetError(f"the precision must be mixed or float32, not {precision}")
        files, self.card = open_model_folder(absolute(str(source)))
        self.classes: list[str] = trained_names(self.card)
        self.detector = load_detector(self.card["kind"], files.folder, precision or self.card["precision"])
        self.batch_size = self.detector.gpu_batch if self.detector.device.type == "cuda" else 1
        self.vocabulary = lru_cache(KEPT_VOCABULARIES)(partial(self.detector.vocabulary, known=self.card["known"]))

    def detect(self, image: AnyImage, classes: Classes = None, min_score: float = DEFAULT_MIN_SCORE) -> list[Detection]:
        """The objects in a PIL image, an RGB array or an image file, best first."""
        [found] = self.detect_many([image], classes, min_score)
        return found

    def detect_many(
        self, images: Iterable[AnyImage], classes: Classes = None, min_score: float = DEFAULT_MIN_SCORE
    ) -> list[list[Detection]]:
        """`detect` for each image. They are read, and on a GPU run, a batch at a time."""
        if isinstance(images, str | PathLike | Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4):
            raise BFDetError("detect_many takes a list of images; use detect for one")
        question, photos = Question.checked(classes, min_score, self.classes), map(_photo, images)
        found: list[list[Detection]] = []
        while batch := list(islice(photos, self.batch_size)):
            found += self.answer(batch, [question] * len(batch))
        return found

    @torch.no_grad()
    def answer(self, photos: Sequence[Photo], questions: Sequence[Question]) -> list[list[Detection]]:
        """One batch, in which each photo has its own question."""
        wanted = {each: Wanted(self.vocabulary(each.names), min_score=each.min_score) for each in set(questions)}
        found = detect_photos(self.detector, photos, [wanted[each] for each in questions])
        return [list(_named(*each)) for each in zip(found, photos, questions, strict=True)]


def _named(found: Detections, photo: Photo, question: Question) -> Iterator[Detection]:
    masks = [{"size": list(photo.size[::-1]), "counts": counts} for counts in found.masks or []]
    plain = zip(found.boxes.tolist(), found.scores.tolist(), found.classes.tolist(), strict=True)
    for row, (box, score, column) in enumerate(plain):
        yield Detection(question.names[column], score, tuple(box), masks[row] if masks else None)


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
