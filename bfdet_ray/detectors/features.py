"""A frozen backbone's features, kept on a bounded amount of disk so that each photo passes through it once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby, islice

import safetensors.torch
import torch
from torch import Tensor

from bfdet_ray.data.images import Photo
from bfdet_ray.detectors.protocol import Detector, Features
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.storage import Row


@dataclass(frozen=True)
class FeatureCache:
    """`folder` stands for one backbone at one precision. A `budget` of 0 bytes keeps nothing.

    The photos that come first in the index are the ones kept, so workers stay within the budget without talking.
    """

    folder: str
    budget: int
    photos: int

    def location(self, record: Row, flipped: bool) -> str:
        key = storage.fingerprint(record["file_name"], record["stamp"], flipped)
        return f"{self.folder}/{key[:2]}/{key}.safetensors"

    def get(self, record: Row, flipped: bool = False) -> Tensor | None:
        location = self.location(record, flipped)
        if not self.budget or not storage.exists(location):
            return None
        return safetensors.torch.load(storage.read_bytes(location))["features"]

    def put(self, record: Row, flipped: bool, features: Tensor) -> None:
        if (record["position"] + flipped * self.photos + 1) * features.nbytes <= self.budget:
            content = safetensors.torch.save(
                {"features": features.cpu().contiguous()}, {"format_version": str(storage.FORMAT_VERSION)}
            )
            storage.write_bytes(self.location(record, flipped), content)


@dataclass(frozen=True)
class Input:
    """One image for the backbone: its `features` if they were cached, and otherwise its `pixels`."""

    features: Tensor | None = None
    pixels: Tensor | None = None
    keep: Callable[[Tensor], None] | None = None

    @classmethod
    def fetch(cls, cache: FeatureCache | None, record: Row, flipped: bool, pixels: Callable[[], Tensor]) -> Input:
        if cache is None:
            return cls(pixels=pixels())
        if (features := cache.get(record, flipped)) is not None:
            return cls(features)
        return cls(pixels=pixels(), keep=lambda features: cache.put(record, flipped, features))


def backbone_features(detector: Detector, inputs: Sequence[Input]) -> Features:
    """Features for a batch, with one backbone pass over those that were not cached."""
    missing = [item.pixels for item in inputs if item.pixels is not None]
    if not detector.cacheable:
        return detector.features(missing)
    computed: Iterator[Tensor] = iter(detector.features(missing) if missing else [])
    batch = []
    for item in inputs:
        features = next(computed) if item.features is None else item.features
        if item.keep:
            item.keep(features)
        batch.append(features.to(detector.device, non_blocking=True))
    return torch.stack(batch)


def feature_batches(
    detector: Detector,
    cache: FeatureCache | None,
    records: Sequence[Row],
    photos: Sequence[Photo],
    size: int | None,
    flipped: bool = False,
) -> Iterator[tuple[slice, Features]]:
    """Features of whole photos, a batch at a time. On a GPU, threads prepare the next while one runs.

    `flipped` says that they are mirror images, which are cached apart.
    """

    def fetch(record: Row, photo: Photo) -> Input:
        return Input.fetch(cache, record, flipped, lambda: detector.preprocess(photo.image))

    # One image already fills a CPU, and more would fall out of its cache.
    size = size or (detector.gpu_batch if detector.device.type == "cuda" else 1)
    with ThreadPoolExecutor(4) as threads:
        inputs = (threads.map if detector.device.type == "cuda" else map)(fetch, records, photos)
        for part in _parts(photos, size, alike=not detector.cacheable):
            yield part, backbone_features(detector, list(islice(inputs, part.stop - part.start)))


def _parts(photos: Sequence[Photo], size: int, alike: bool) -> Iterator[slice]:
    """With `alike`, a batch holds one shape of photo: padding to a neighbour's shape would change its results."""
    start = 0
    for _, run in groupby(photos, lambda photo: alike and photo.image.size):
        end = start + len(list(run))
        yield from (slice(first, min(first + size, end)) for first in range(start, end, size))
        start = end
