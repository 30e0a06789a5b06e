"""Detections for photos, a batch at a time. Evaluation, prediction and the service all come through here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bfdet_ray.data.images import Photo
from bfdet_ray.detectors.features import FeatureCache, feature_batches
from bfdet_ray.detectors.protocol import Detections, Detector, Vocabulary
from bfdet_ray.detectors.suppression import MAX_DETECTIONS
from bfdet_ray.runtime.storage import Row


class Wanted(NamedTuple):
    """The last arguments of `Detector.detect`."""

    vocabulary: Vocabulary
    most: int = MAX_DETECTIONS
    min_score: float = 0.0


def detect_photos(
    detector: Detector,
    photos: Sequence[Photo],
    wanted: Sequence[Wanted],
    batch_size: int | None = None,
    cache: FeatureCache | None = None,
    records: Sequence[Row] | None = None,
) -> Iterator[Detections]:
    """Each photo has its own `wanted`, yet they share a backbone pass. `records` place them in the `cache`."""
    alike = all(each is wanted[0] for each in wanted)
    if not alike and not detector.cacheable:  # Such features cannot be taken apart by photo.
        batch_size = 1
    for part, features in feature_batches(detector, cache, records or [{}] * len(photos), photos, batch_size):
        sizes = [photo.size for photo in photos[part]]
        if alike or len(sizes) == 1:
            yield from detector.detect(features, sizes, *wanted[part.start])
        else:
            for row, own in enumerate(wanted[part]):
                yield from detector.detect(features[row : row + 1], sizes[row : row + 1], *own)
