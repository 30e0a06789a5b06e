"""What training hands to a detector: the run's course, a group of images, and each image's targets."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_iou

from bfdet_ray.method.regions import inside
from bfdet_ray.runtime.hub import ModelFiles

Size = tuple[int, int]


def whole_image(size: Size, like: Tensor) -> Tensor:
    return like.new_tensor([[0, 0, *size]])


def _no_boxes() -> Tensor:
    return torch.zeros(0, 4)


@dataclass(frozen=True)
class Targets:
    """What one training image holds. Boxes are x1, y1, x2, y2 in the pixels of an image of `size`."""

    size: Size
    boxes: Tensor  # [G, 4] known objects
    classes: Tensor  # [G]
    crowds: Tensor  # [R, 4] areas with uncounted objects, which are not background
    pseudo_boxes: Tensor  # [P, 4] never background, and never regression targets
    pseudo_classes: Tensor  # [P]
    masks: Tensor | None = None  # [G, S, S] each stretched over its box in `mask_boxes`, and all zero if unknown
    mask_boxes: Tensor = field(default_factory=_no_boxes)  # [G, 4] `boxes` before the image's edge cut them
    teacher_boxes: Tensor = field(default_factory=_no_boxes)  # [T, 4]
    teacher_vectors: Tensor | None = None  # [T, D] CLIP's view of them
    captions: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # What is somewhere in the image.
    photo: int = 0  # The same for every view of one photo.

    def resized(self, size: Size, device: torch.device) -> Targets:
        zoom = torch.tensor([size[0] / self.size[0], size[1] / self.size[1]] * 2)
        tensors = {each.name: value for each in fields(self) if isinstance(value := getattr(self, each.name), Tensor)}
        boxes = {name: value * zoom for name, value in tensors.items() if name.endswith(("boxes", "crowds"))}
        moved: dict = {name: value.to(device, non_blocking=True) for name, value in (tensors | boxes).items()}
        return replace(self, size=size, **moved)

    @property
    def pseudo(self) -> Targets:
        """The pseudo-boxes, as if they were the only annotations."""
        nothing = self.boxes[:0], self.boxes[:0], self.classes[:0]
        return Targets(self.size, self.pseudo_boxes, self.pseudo_classes, *nothing)

    def excuses(self, boxes: Tensor, iou: float = 0.5) -> Tensor:
        """Which `boxes` [N] are not background, since they are on a pseudo-box or in a crowd."""
        return (box_iou(self.pseudo_boxes, boxes) > iou).any(0) | inside(boxes, self.crowds, share=0.5).any(0)


class Totals(NamedTuple):
    """Counts over a whole step, on all workers."""

    boxes: float
    pseudo_boxes: float


@dataclass(frozen=True)
class Group:
    """The images of one forward pass. A step's groups are the same on any number of workers."""

    targets: list[Targets]
    number: int = 0
    share: float = 1.0  # Of the step's images of its kind.
    weak: bool = False  # Its images have captions or labels, and no boxes.
    step_captions: tuple[str, ...] = ()  # One for each captioned image of the whole step.


@dataclass(frozen=True)
class Course:
    """What stays the same through a training run. The classifier's columns are `known`, then `learned`."""

    known: list[str]
    learned: list[str] = field(default_factory=list)
    image_counts: list[int] = field(default_factory=list)  # For each known name.
    annotated: bool = True  # Otherwise the known boxes are the detector's own, and teach it nothing about boxes.
    base: bool = False  # Boxes alone, without the host's other losses.
    pseudo_losses: bool = True  # Whether pseudo-boxes are positives for the detector's own losses too.
    compile: bool = False
    weak_names: list[str] = field(default_factory=list)
    teacher: ModelFiles | None = None  # CLIP, for a host that looks at crops as it trains.
    precision: str = "mixed"

    @property
    def names(self) -> list[str]:
        return self.known + self.learned
