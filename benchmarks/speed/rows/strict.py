"""Labelling on the strict track: the whole command, beside CLIP on two crops of each of 100 proposals."""

from benchmarks.speed.runs import Labelling, loop
from benchmarks.speed.table import Line, sized

PHOTOS = 20
# With --project. In bfloat16 the loop is quick enough to do the small size, and so to be scored.
LOOPED = {"float32": 3, "mixed": PHOTOS}


def lines(bench):
    sizes, precision = bench.sizes(PHOTOS), bench.baseline_precision
    runs = [Labelling(bench, "frozen_clip", count) for count in sizes]
    ours, looped = [run.first().whole() for run in runs], bench.looped(sizes[1], LOOPED[precision])
    crops, labels = loop(bench, "crop_loop", looped, base=bench.base, precision=precision)
    if shared := [run for run in runs if run.count <= looped]:
        quality = shared[-1].quality(labels)
    else:
        quality = f"{runs[1].quality(None)} The loop did {looped} photos, too few to score."
    note = f"both sides have the same proposer and the 65 names, and ours the known boxes. {quality}"
    theirs = [crops.whole_loop(count) for count in sizes]
    baseline = f"CLIP on 200 crops a photo, {precision}"
    yield Line("Label with `frozen_clip`", sized(sizes, "photos"), ours, 20, baseline, theirs, note)
