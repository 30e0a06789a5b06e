"""Each row gives the product's rate, and its baseline's images a second."""

from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import crop_loop, plain_loop
from benchmarks.gpu import made
from benchmarks.gpu.timing import Rate, Timer
from bfdet_ray import load_config
from bfdet_ray.config import TrainConfig
from bfdet_ray.data.names import EVERYDAY_NAMES
from bfdet_ray.detectors import load_detector
from bfdet_ray.detectors.features import Input
from bfdet_ray.detectors.lessons import Course, Group, Targets
from bfdet_ray.detectors.origin import find_origin
from bfdet_ray.training.step import Batch, Learner, Sample

NAMES = list(EVERYDAY_NAMES)
# Of the names, and of a training photo's boxes, so many are pseudo-labels.
LEARNED, BOXES, PSEUDO_BOXES = 10, 8, 2


@dataclass(frozen=True)
class Rows:
    folder: Path
    timer: Timer
    batch: int
    train_batch: int
    small: bool

    @torch.no_grad()
    def regions(self) -> tuple[Rate, float]:
        """100 proposals with their vectors from one pass of `frozen_clip`, beside CLIP ViT-B/32 on their crops."""
        resnet = made.write_clip(self.folder / "resnet", "RN50-quickgelu", self.small)
        settings = ["data.images=unread", "data.annotations=unread", "detector.kind=frozen_clip"]
        settings += [f"detector.clip={resnet}", *[f"detector.image_size={2 * made.SMALL_SIDE}"] * self.small]
        detector = find_origin(load_config(None, settings)).build()

        def work(pixels: list[Tensor]) -> list:
            found = detector.propose(detector.features(pixels), [made.SIZE] * len(pixels), crop_loop.PROPOSALS)
            return [each.cpu() for each in found]

        vit = made.write_clip(self.folder / "vit", "ViT-B-32-quickgelu", self.small)
        plain = self.timer.loop(lambda folder, images: crop_loop.label(folder, images, NAMES, detector, vit, "mixed"))
        return self.timer.batched(detector, self.batch, work), plain

    @torch.no_grad()
    def labelling(self) -> tuple[Rate, float]:
        """OWL's named boxes after suppression, beside the plain transformers loop in float32."""
        detector = load_detector("owl", self._owl)
        vocabulary = detector.vocabulary(NAMES)

        def work(pixels: list[Tensor]) -> list:
            return detector.detect(detector.features(pixels), [made.SIZE] * len(pixels), vocabulary)

        plain = self.timer.loop(
            lambda folder, images: plain_loop.label(folder, images, NAMES, self._owl, detector.device)
        )
        return self.timer.batched(detector, self.batch, work), plain

    def training(self) -> tuple[Rate, float]:
        """A step on all of OWL with L_BFDet, beside the same step in float32."""
        return self._steps("mixed"), self._steps("float32").images

    @cached_property
    def _owl(self) -> str:
        return made.write_owl(self.folder / "owl", self.small)

    def _steps(self, precision: str) -> Rate:
        detector, numbers = load_detector("owl", self._owl, precision), count()
        course = Course(NAMES[:-LEARNED], NAMES[-LEARNED:], precision=precision)
        learner = Learner(detector, course, TrainConfig(scope="all", rate=1e-5), steps=10**6)
        targets = [_targets() for _ in range(self.train_batch)]

        def work(pixels: list[Tensor]) -> None:
            samples = [Sample("", Input(pixels=each), own) for each, own in zip(pixels, targets, strict=True)]
            assert "total" in learner.step(next(numbers), [Batch(samples, Group(targets))]), "a step was skipped"

        return self.timer.batched(detector, self.train_batch, work)


def _targets() -> Targets:
    corners = torch.rand(BOXES, 2) / 2
    boxes = torch.cat([corners, corners + 0.1 + 0.4 * torch.rand(BOXES, 2)], 1) * torch.tensor(made.SIZE * 2)
    known, pseudo = boxes[PSEUDO_BOXES:], boxes[:PSEUDO_BOXES]
    first = len(NAMES) - LEARNED
    classes, pseudo_classes = torch.randint(first, [len(known)]), torch.randint(first, len(NAMES), [len(pseudo)])
    return Targets(made.SIZE, known, classes, boxes[:0], pseudo, pseudo_classes)
