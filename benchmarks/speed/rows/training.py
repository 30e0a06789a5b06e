"""Steady training steps of each detector. Neither side's loading or first step is timed.

Ours is what a Ray Train worker runs, without Ray around it: it reads its photos, learns from pseudo-labels too, and
starts with no cached features. The baseline gets batches that are read already, and no pseudo-labels.
"""

import math
from typing import NamedTuple

from benchmarks.speed.photos import Photos
from benchmarks.speed.table import Line, sized
from bfdet_ray.runtime.cluster import KEEP_MEMORY, SHORT_WAITS

PHOTOS, SIDE, REGIONS = 4, 224, 32
TWO_STAGE = f"detector.image_size={SIDE} detector.rois={REGIONS} train.optimiser=sgd"
BASELINES = {"bare": "our network in a bare loop", "stock": "stock detectron2"}


class Kind(NamedTuple):
    baseline: str
    looped: int  # The baseline's steps, with --project.
    epochs: int = 1
    batch: int = 2
    settings: str = TWO_STAGE

    def steps(self, photos: int) -> int:
        return math.ceil(self.epochs * photos / self.batch)


# detectron2 has no CenterNet2, and no detector on CLIP.
KINDS = {
    "owl": Kind("bare", 2, epochs=6, batch=4, settings=""),
    "frozen_clip": Kind("bare", 3, epochs=6, batch=4, settings=""),
    "faster_rcnn_c4": Kind("stock", 4),
    "mask_rcnn_fpn": Kind("stock", 4),
    "centernet2": Kind("bare", 4),
    "clip_c4": Kind("bare", 4),
}


def lines(bench):
    sizes = bench.sizes(PHOTOS)
    sets = [Photos(bench, bench.output / f"training-{count}") for count in sizes]
    for photos, count in zip(sets, sizes, strict=True):
        photos.fill(count, with_known=True)
    for name in bench.kinds:
        kind, precision = KINDS[name], bench.baseline_precision
        runs = [
            [*_settings(bench, name, photos), f"train.steps={kind.steps(count)}"]
            for photos, count in zip(sets, sizes, strict=True)
        ]
        looped = bench.looped(kind.steps(sizes[1]), kind.looped)
        # Both sides get the allocator and the waits that the product gives its workers.
        shared = {"environment": KEEP_MEMORY | SHORT_WAITS, "scratch": bench.output}
        ours = bench.program(f"train {name}, {sizes}", "training:ours", runs=runs, **shared)
        plain = [*runs[1], f"train.steps={1 + looped}", f"precision={precision}"]
        key = f"train {name}, {kind.baseline}, {precision}, {looped} steps on {sizes[1]}"
        theirs = bench.program(key, f"training:{kind.baseline}", settings=plain, **shared)
        note = f"ResNet-50 at {SIDE} pixels with {REGIONS} regions a photo, one epoch"
        if not kind.settings:
            note = f"the heads, for {kind.epochs} epochs. Ours caches the features in the first, which is timed"
        yield Line(
            f"Train `{name}`",
            sized(sizes, "photos"),
            [ours.span(1), ours.span(2)],
            2,
            f"{BASELINES[kind.baseline]}, {precision}",
            [theirs.steady(kind.steps(count)) for count in sizes],
            f"{note}; batches of {kind.batch}.",
        )


def _settings(bench, name: str, photos: Photos) -> list[str]:
    data = [f"data.images={photos.images}", f"data.annotations={photos.known}", f"train.labels={photos.truth}"]
    data += [f"data.novel={','.join(bench.classes['novel'])}", "data.val_share=0"]
    kind = KINDS[name]
    return [*data, f"detector.kind={name}", f"train.batch_size={kind.batch}", "train.rate=1e-5", *kind.settings.split()]
