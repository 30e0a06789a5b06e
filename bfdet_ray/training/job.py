"""One training run, as the driver describes it to the workers."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

from bfdet_ray.config import Config, TrainConfig
from bfdet_ray.detectors.features import FeatureCache
from bfdet_ray.detectors.lessons import Course
from bfdet_ray.detectors.protocol import Detector
from bfdet_ray.runtime.model_folder import publish_model
from bfdet_ray.training.batches import Batches
from bfdet_ray.training.order import epoch_length
from bfdet_ray.training.photos import TrainingPhotos
from bfdet_ray.training.samples import BoxSamples, WeakSamples
from bfdet_ray.training.step import Learner


@dataclass(frozen=True)
class Job:
    config: Config
    train: TrainConfig  # `config.train`, or the base detector's schedule.
    course: Course
    open_detector: Callable[[], Detector]
    photos: TrainingPhotos
    weak: TrainingPhotos | None = None
    cache: FeatureCache | None = None

    @property
    def steps(self) -> int:
        train, photos = self.train, epoch_length(self.photos.factors)
        return math.ceil(train.epochs * photos / train.batch_size) if train.steps is None else train.steps

    def start(self, rank: int = 0, workers: int = 1) -> tuple[Learner, Batches]:
        detector, seed = self.open_detector(), self.config.seed
        boxed = BoxSamples(self.photos, self.train, seed, detector, self.course, self.photos.min_score, self.cache)
        weak = WeakSamples(self.weak, self.train, seed, detector) if self.weak else None
        learner = Learner(detector, self.course, self.train, self.steps)
        return learner, Batches(self.train, seed, boxed, weak, rank, workers)


def publish_detector(detector: Detector, config: Config, course: Course, steps: int, folder: str) -> None:
    card = {"kind": config.detector.kind, "precision": config.precision, "steps": steps, **config.provenance}
    with tempfile.TemporaryDirectory() as local:
        detector.save(local)
        publish_model(local, folder, {**card, "known": course.known, "learned": course.learned})
