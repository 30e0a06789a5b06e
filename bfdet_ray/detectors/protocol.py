"""What labelling, training, evaluation and prediction need from a detector."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import batched_nms

from bfdet_ray.data.names import name_key

NMS_IOU = 0.5
MAX_DETECTIONS = 100
# Pairs of a box and a name that go into suppression.
MAX_CANDIDATES = 300
# The name of a detector's own loss on pseudo-labels, if it has one.
PSEUDO_LOSS = "pseudo_class"
OFFSETS_FILE = "name_offsets.safetensors"
# Below this a box is not a candidate at all.
SCORE_FLOOR = 0.01

Size = tuple[int, int]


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


@dataclass(frozen=True)
class Targets:
    """What one training image holds. Boxes are x1, y1, x2, y2 in the pixels of an image of `size`."""

    size: Size
    boxes: Tensor  # [G, 4] known objects
    classes: Tensor  # [G]
    crowds: Tensor  # [R, 4] areas with uncounted objects, which are not background
    pseudo_boxes: Tensor  # [P, 4] never background, and never regression targets
    pseudo_classes: Tensor  # [P]


def suppress(boxes: Tensor, scores: Tensor, classes: Tensor) -> Tensor:
    """Indices of the candidates that no better box of the same class covers, best first."""
    candidates = ((scores > SCORE_FLOOR) & (boxes[:, 2:] > boxes[:, :2]).all(1)).nonzero()[:, 0]
    kept = batched_nms(boxes[candidates], scores[candidates], classes[candidates], NMS_IOU)
    return candidates[kept[:MAX_DETECTIONS]]


class Detector(nn.Module, ABC):
    """A backbone, whose features may be cached while it is frozen, and heads that classify against text."""

    # The logit of "nothing is here" in Eq. 6.
    background_logit: float

    def __init__(self, folder: str) -> None:
        super().__init__()
        file = Path(folder, OFFSETS_FILE)
        stored = safetensors.torch.load_file(file) if file.exists() else {}
        # What training has added to a name's text vector: the dataset's meaning of that word.
        self.name_offsets: dict[str, Tensor] = stored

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

    def save(self, folder: str) -> None:
        """Everything that the constructor needs, to a local folder."""
        self.save_weights(folder)
        safetensors.torch.save_file(self.name_offsets, Path(folder, OFFSETS_FILE))

    @abstractmethod
    def embed_text(self, names: Sequence[str]) -> Tensor:
        """The frozen text tower's unit vectors [C, D]."""

    @abstractmethod
    def preprocess(self, image: Image.Image) -> Tensor:
        """The input [3, H, W] for one RGB image, on the CPU."""

    @abstractmethod
    def features(self, pixels: Tensor) -> Tensor:
        """The backbone's output for a batch of inputs, in float16, exactly as a cache would hold it."""

    @abstractmethod
    def propose(self, features: Tensor, sizes: Sequence[Size]) -> list[Proposals]:
        """Every box of each image."""

    @abstractmethod
    def losses(
        self, features: Tensor, targets: Sequence[Targets], names: Tensor, known: int, regress: bool = True
    ) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Its own losses, summed over boxes, then its embeddings [P, D] of the pseudo-boxes, with their classes [P].

        The first `known` of `names` are known. Box losses are left out unless `regress`.
        """

    @abstractmethod
    def head_parameters(self, regress: bool = True) -> list[tuple[list[nn.Parameter], float]]:
        """Groups of the parameters that `losses` reaches, each with its share of `train.rate`."""

    @abstractmethod
    def backbone_parameters(self) -> list[nn.Parameter]: ...

    @abstractmethod
    def save_weights(self, folder: str) -> None: ...

    def detect(self, features: Tensor, sizes: Sequence[Size], names: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Boxes [K, 4], scores [K] and classes [K] for each image, best first. A box can have several names."""
        detections = []
        for proposals in self.propose(features, sizes):
            pairs = proposals.logits(names).flatten()
            logits, best = pairs.topk(min(MAX_CANDIDATES, len(pairs)))
            boxes, scores, classes = proposals.boxes[best // len(names)], logits.sigmoid(), best % len(names)
            kept = suppress(boxes, scores, classes)
            detections.append((boxes[kept].cpu(), scores[kept].cpu(), classes[kept].cpu()))
        return detections
