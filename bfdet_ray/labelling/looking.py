"""A photo's proposals, from one view or two, with the vectors that will name them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import torch
from PIL import ImageOps
from torch import Tensor

from bfdet_ray.config import Config
from bfdet_ray.data.augment import View
from bfdet_ray.data.images import Photo
from bfdet_ray.detectors.features import FeatureCache, feature_batches
from bfdet_ray.detectors.protocol import Detector, Features, Proposals
from bfdet_ray.runtime.hub import ModelFiles
from bfdet_ray.runtime.storage import Row


@dataclass(frozen=True)
class Look:
    proposals: Proposals
    mirrored: Tensor  # [N]
    dense: Tensor | None  # [N, D] frozen CLIP's vectors, from one pass


class Looker:
    """`dense` is the ResNet CLIP, if CLIP matches names."""

    def __init__(
        self, config: Config, detector: Detector, dense: ModelFiles | None, cache: FeatureCache | None
    ) -> None:
        self.settings, self.effort, self.detector = config.detector, config.label.effort, detector
        # Hurried features must not be taken for those that training and evaluation use.
        self.cache = None if self.effort.hurried and detector.hurry() else cache
        self.dense = None
        if dense:
            from bfdet_ray.vlm.dense import DenseClip

            self.dense = detector.dense or DenseClip(dense.folder, config.precision)

    def __call__(self, records: list[Row], photos: list[Photo]) -> Iterator[Look]:
        views = [self._view(records, photos, flipped) for flipped in (False, True)[: 1 + self.effort.mirror]]
        for looks in zip(*views, strict=True):
            parts = ([getattr(look.proposals, field.name) for look in looks] for field in fields(Proposals))
            dense = [look.dense for look in looks if look.dense is not None]
            mirrored = torch.cat([look.mirrored for look in looks])
            yield Look(Proposals(*map(torch.cat, parts)), mirrored, torch.cat(dense) if dense else None)

    def _view(self, records: list[Row], photos: list[Photo], flipped: bool) -> Iterator[Look]:
        if flipped:
            photos = [replace(photo, image=ImageOps.mirror(photo.image)) for photo in photos]
        batches = feature_batches(self.detector, self.cache, records, photos, self.settings.batch_size, flipped)
        for part, features in batches:
            found = self.detector.propose(features, [photo.size for photo in photos[part]], self.settings.proposals)
            for photo, each, dense in zip(photos[part], found, self._dense(features, photos[part], found), strict=True):
                upright = replace(each.cpu(), boxes=View((0, 0, *photo.size), flipped).move(each.boxes.cpu()))
                yield Look(upright, torch.full([len(each.boxes)], flipped), dense)

    def _dense(self, features: Features, photos: list[Photo], found: list[Proposals]) -> list[Tensor] | list[None]:
        if not (clip := self.dense):
            return [None] * len(photos)
        if clip is not self.detector.dense:
            features = clip.features(torch.stack([clip.square(photo.image) for photo in photos]))
        boxes = [each.boxes / each.boxes.new_tensor(photo.size * 2) for photo, each in zip(photos, found, strict=True)]
        vectors = clip.embed_boxes(clip.maps(features), torch.nn.utils.rnn.pad_sequence(boxes, batch_first=True))
        return [each[: len(own)].cpu() for each, own in zip(vectors, boxes, strict=True)]
