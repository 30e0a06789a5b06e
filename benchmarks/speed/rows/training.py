"""Steady training steps of each detector. Neither side's loading or first step is timed.

Ours is what a Ray Train worker runs, without Ray around it: it reads its photos, learns from pseudo-labels too, and
starts with no cached features. The baseline gets batches that are read already, and no pseudo-labels. It runs in
float32, and then under bfloat16 autocast.
"""

import math
import sys
from typing import NamedTuple

from benchmarks.speed.photos import Photos
from benchmarks.speed.table import Line, sized
from bfdet_ray.runtime.cluster import KEEP_MEMORY, SHORT_WAITS

PHOTOS, SIDE, REGIONS = 4, 224, 32
TWO_STAGE = f"detector.image_size={SIDE} detector.rois={REGIONS} train.optimiser=sgd"
BASELINES = {"bare": "our network in a bare loop", "stock": "stock detectron2"}


class Kind(NamedTuple):
    baseline: str
    looped: int  # The baseline's timed steps.
    epochs: int = 1
    batch: int = 2
    settings: str = TWO_STAGE

    def steps(self, photos: int) -> int:
        return math.ceil(self.epochs * photos / self.batch)


# detectron2 has no CenterNet2, and no detector on CLIP.
KINDS = {
    "owl": Kind("bare", 2, epochs=6, batch=4, settings=""),
    "frozen_clip": Kind("bare", 2, epochs=6, batch=4, settings=""),
    "faster_rcnn_c4": Kind("stock", 3),
    "mask_rcnn_fpn": Kind("stock", 3),
    "centernet2": Kind("bare", 3),
    "clip_c4": Kind("bare", 3),
}


def lines(bench):
    sets = {count: Photos(bench, bench.output / f"training-{count}") for count in bench.sizes(PHOTOS)}
    for count, photos in sets.items():
        photos.fill(count, with_known=True)
    for name in bench.kinds:
        with bench.attempt(f"training {name}"):
            yield _line(bench, name, sets)


def _line(bench, name: str, sets: dict[int, Photos]) -> Line:
    kind, sizes = KINDS[name], bench.sizes(PHOTOS)
    steps, two_stage = [kind.steps(count) for count in sizes], kind.settings == TWO_STAGE
    runs = [[*_settings(bench, name, sets[count]), f"train.steps={kind.steps(count)}"] for count in sizes]
    # Both sides get the allocator and the waits that the product gives its workers.
    shared = {"environment": KEEP_MEMORY | SHORT_WAITS, "scratch": bench.output}
    shared["python"] = bench.detectron_python if two_stage else sys.executable
    ours = bench.program(f"train {name}, {sizes}", "training:ours", runs=runs, **shared)
    looped = bench.looped(steps[1], kind.looped)
    key, settings = (
        f"train {name}, {kind.baseline}, {looped} steps on {sizes[1]}",
        [*runs[1], f"train.steps={1 + looped}"],
    )
    exact, mixed = bench.program(key, f"training:{kind.baseline}", settings=settings, **shared).halves()

    note = f"the heads, for {kind.epochs} epochs. Ours starts with no cached features"
    if two_stage:
        note = f"ResNet-50 at {SIDE} pixels with {REGIONS} regions a photo, for one epoch"
    lead = mixed.steady(steps[1]).seconds / ours.span(2).seconds
    note += f"; batches of {kind.batch}, torch {ours.value}."
    note += f" With the baseline in bfloat16, the ratio is {lead:.1f}x." * bench.has_bfloat16
    baseline, theirs = f"{BASELINES[kind.baseline]}, float32", [exact.steady(count) for count in steps]
    return Line(f"Train `{name}`", sized(sizes, "photos"), [ours.span(1), ours.span(2)], 2, baseline, theirs, note)


def _settings(bench, name: str, photos: Photos) -> list[str]:
    data = [f"data.images={photos.images}", f"data.annotations={photos.known}", f"train.labels={photos.truth}"]
    data += [f"data.novel={','.join(bench.classes['novel'])}", "data.val_share=0"]
    kind = KINDS[name]
    return [*data, f"detector.kind={name}", f"train.batch_size={kind.batch}", "train.rate=1e-5", *kind.settings.split()]
