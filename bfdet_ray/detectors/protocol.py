"""What labelling, training, evaluation and prediction need from a detector."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn

from bfdet_ray.data.names import name_key
from bfdet_ray.detectors.lessons import Course, Group, Size, Totals
from bfdet_ray.detectors.suppression import MAX_DETECTIONS, choose

if TYPE_CHECKING:
    from bfdet_ray.vlm.dense import DenseClip

# The names of a detector's own losses on pseudo-labels.
PSEUDO_LOSS, PSEUDO_OBJECTNESS = "pseudo_class", "pseudo_objectness"
OFFSETS_FILE = "name_offsets.safetensors"

# A backbone's output for a batch. Only the detector that made it looks inside, unless it is `cacheable`.
Features = Any


@dataclass(frozen=True)
class Proposals:
    """N boxes of one image. Nothing here depends on the names, so one pass serves every vocabulary."""

    boxes: Tensor  # [N, 4] x1, y1, x2, y2 in the upright image's pixels
    vectors: Tensor  # [N, D] unit length, in the detector's text space
    scale: Tensor  # [N]
    bias: Tensor  # [N]
    objectness: Tensor  # [N] from 0 to 1

    def __getitem__(self, index: Tensor) -> Proposals:
        return Proposals(*(getattr(self, field.name)[index] for field in fields(self)))

    def cpu(self) -> Proposals:
        return Proposals(*(getattr(self, field.name).cpu() for field in fields(self)))

    def logits(self, names: Tensor) -> Tensor:
        """The detector's own logits [N, C] for name vectors [C, D]."""
        return self.vectors @ names.T * self.scale[:, None] + self.bias[:, None]


class Vocabulary(NamedTuple):
    vectors: Tensor  # [C, D]
    known: Tensor  # [C] whether the name had annotated boxes


class Detections(NamedTuple):
    """One image's, best first, on the CPU."""

    boxes: Tensor  # [K, 4]
    scores: Tensor  # [K]
    classes: Tensor  # [K]
    masks: list[str] | None = None  # COCO's compressed run lengths, at the image's size


class Losses(NamedTuple):
    own: dict[str, Tensor]  # The group's share of each of the step's losses.
    regions: Tensor  # [P, D] the detector's embeddings of the pseudo-boxes
    classes: Tensor  # [P]


class Detector(nn.Module, ABC):
    """A backbone, and heads that classify regions against text."""

    # The logit of "nothing is here" in Eq. 6.
    background_logit = 0.0
    # Whether `features` is a float16 tensor with a row for each image, to be kept while the backbone is frozen.
    cacheable = False
    gpu_batch = 4
    has_masks = False
    # The frozen CLIP that its `features` come from, if they do.
    dense: DenseClip | None = None
    # Whether its scores are merged with frozen CLIP's, if it has any.
    merges = True
    # The shorter side of its input.
    side: int
    # The backbone's default rate, where that is not `train.rate`.
    backbone_rate: float | None = None
    # The names' share of `train.rate`. At 0, their vectors stay as the text tower gives them.
    name_rate = 0.0
    # How large captioned and labelled images are, beside those with boxes.
    weak_zoom = 1.0

    def __init__(self) -> None:
        super().__init__()
        # What training has added to a name's text vector: the dataset's meaning of that word.
        self.name_offsets: dict[str, Tensor] = {}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def embed_names(self, names: Sequence[str]) -> Tensor:
        """The classifier [C, D] for these names."""
        keys = [name_key(name) for name in names]
        vectors = self.embed_text(keys)
        for row, key in enumerate(keys):
            if key in self.name_offsets:
                vectors[row] += self.name_offsets[key].to(vectors.device)
        return vectors

    def vocabulary(self, names: Sequence[str], known: Sequence[str] = ()) -> Vocabulary:
        keys = {name_key(name) for name in known}
        is_known = torch.tensor([name_key(name) in keys for name in names], device=self.device)
        return Vocabulary(self.embed_names(names), is_known)

    def hurry(self) -> bool:
        """From now on, trade a little of the backbone's accuracy for speed. Returns whether it can."""
        return False

    def save(self, folder: str) -> None:
        """Everything that `load_detector` needs, to a local folder."""
        self.save_weights(folder)
        safetensors.torch.save_file(self.name_offsets, Path(folder, OFFSETS_FILE))

    def load_offsets(self, folder: str) -> None:
        if (file := Path(folder, OFFSETS_FILE)).exists():
            self.name_offsets = safetensors.torch.load_file(file)

    @abstractmethod
    def embed_text(self, names: Sequence[str]) -> Tensor:
        """The frozen text tower's unit vectors [C, D]."""

    @abstractmethod
    def preprocess(self, image: Image.Image, side: int | None = None) -> Tensor:
        """The input [3, H, W] for one RGB image, on the CPU. `side` replaces its own size, if it takes any."""

    @abstractmethod
    def features(self, pixels: Sequence[Tensor]) -> Features: ...

    @abstractmethod
    def propose(self, features: Features, sizes: Sequence[Size], most: int | None = None) -> list[Proposals]:
        """At least one box for each image: all of them, or the `most` likeliest objects, best first."""

    @abstractmethod
    def begin(self, course: Course) -> tuple[list[tuple[list[nn.Parameter], float]], list[nn.Parameter]]:
        """Get ready to train. Returns groups of head parameters with their shares of the rate, then the backbone's."""

    @abstractmethod
    def losses(self, features: Features, group: Group, names: Tensor, totals: Totals) -> Losses:
        """`names` [C, D] are the vectors of the course's names."""

    @abstractmethod
    def save_weights(self, folder: str) -> None: ...

    def detect(
        self,
        features: Features,
        sizes: Sequence[Size],
        vocabulary: Vocabulary,
        most: int = MAX_DETECTIONS,
        min_score: float = 0.0,
    ) -> list[Detections]:
        """Each image's objects. A box can have several names."""
        return [
            Detections(*choose(each.boxes, each.logits(vocabulary.vectors).sigmoid(), most, min_score))
            for each in self.propose(features, sizes)
        ]
