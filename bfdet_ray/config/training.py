"""Settings of the two training runs: the base detector's, and BFDet's."""

from __future__ import annotations

import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from bfdet_ray.config.fields import Count, Location, Positive, Section, Share

NonNegative = Annotated[float, Field(ge=0)]
Shares = Annotated[list[Share], BeforeValidator(lambda given: given.split(",") if isinstance(given, str) else given)]


class Schedule(Section):
    steps: Annotated[int, Field(ge=0)] | None = None
    """Optimiser steps; `epochs` decides if unset. 0 leaves the detector as it is."""
    epochs: Positive = 6
    """Passes over the photos, when `steps` is unset."""
    workers: Count = 1
    """Ray Train workers. Each takes a GPU if there are any. There are never more than GPUs, or than groups."""
    batch_size: Count = 8
    """Images with boxes in a step, over all workers."""
    group_size: Count | None = None
    """Images in one forward pass, which share their negatives and normalisers. A worker accumulates gradients over its
    groups. If unset: 2, or a worker's whole share for `owl`, whose losses do not depend on it."""
    optimiser: Literal["adamw", "sgd"] = "adamw"
    """SGD has a momentum of 0.9."""
    rate: Positive = 1e-4
    """The peak learning rate."""
    rate_batch: Count | None = None
    """The batch size that `rate` is for. At another, it scales in proportion for SGD and by the root for AdamW."""
    warm_up: Annotated[int, Field(ge=0)] | None = None
    """Steps over which the rate rises; a tenth of them if unset."""
    drops: Shares = []
    """The shares of the steps after which the rate falls tenfold. Without any, it follows a cosine."""
    weight_decay: NonNegative = 0.0
    """The optimiser's weight decay."""
    max_gradient_norm: Positive = 1.0
    """Gradients are clipped to this norm."""
    augment: Literal["none", "flip", "jitter", "large_jitter"] = "none"
    """`flip` mirrors half the samples. `jitter` also crops and pads, and `large_jitter` takes a square at a scale from
    0.1 to 2; features of those two are never cached. `flip` for the detectron2 detectors if unset."""
    image_size: Annotated[int, Field(ge=64, le=1280)] | None = None
    """The shorter side of a training image on detectron2; `detector.image_size` if unset."""
    repeat_threshold: Share = 0.0
    """Repeat-factor sampling: photos of a class that is in less than this share of them come more often."""
    compile: bool = False
    """Whether `torch.compile` runs the backbone on detectron2. It suits `large_jitter`, whose images have one shape."""
    checkpoint_every: Count = 500
    """Steps between checkpoints."""

    @model_validator(mode="after")
    def _has_work_for_each_worker(self) -> Self:
        if self.workers > self.batch_size:
            raise ValueError(f"{self.workers} workers need a batch_size of {self.workers} or more")
        return self

    @property
    def rate_scale(self) -> float:
        ratio = self.batch_size / (self.rate_batch or self.batch_size)
        return ratio if self.optimiser == "sgd" else math.sqrt(ratio)


class TrainConfig(Schedule):
    scope: Literal["heads", "all"] = "heads"
    """What trains: the heads, or the backbone too, which is the default on detectron2. The text tower stays frozen."""
    backbone_rate: Positive | None = None
    """The backbone's rate with `train.scope=all`. If unset: 2e-6 for `owl`, and `train.rate` for the rest."""
    bfdet_weight: NonNegative = 1.0
    """The weight of L_BFDet (Eq. 15) and of every other loss on pseudo-labels. 0 is the control, which sees none."""
    pseudo_losses: bool = True
    """Whether pseudo-labels are also positives for the detector's class and objectness losses. The paper has L_BFDet
    alone, which ranks a box's names but not a name's boxes."""
    tau: Positive = 0.02
    """The temperature of L_BFDet (Eq. 14)."""
    labels: Location | None = None
    """A COCO file of pseudo-labels for the same photos, such as another run's, to train on instead of labelling."""
    weak_ratio: Count = 4
    """Captioned or labelled images in a step, for each image with boxes."""
    cache_gb: NonNegative = 20.0
    """Space in the run folder for a frozen backbone's features of one image set; 0 turns the cache off."""
