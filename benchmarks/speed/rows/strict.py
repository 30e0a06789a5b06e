"""Labelling on the strict track: the whole command, beside CLIP on two crops of each of 100 proposals."""

from benchmarks.speed.runs import Labelling, loop
from benchmarks.speed.table import Line, sized

PHOTOS = 20
# Only in bfloat16 is the loop quick enough to be scored.
LOOPED = {"mixed": 30, "float32": 3}


def lines(bench):
    sizes = bench.sizes(PHOTOS)
    runs = [Labelling(bench, "frozen_clip", count) for count in sizes]
    ours = [run.first().whole() for run in runs]
    loops = {
        precision: loop(bench, "crop_loop", bench.looped(sizes[1], enough), base=bench.base, precision=precision)
        for precision, enough in LOOPED.items()
    }
    quality, lead = runs[1].quality(loops["mixed"][1])
    note = f"both sides get the same proposer, novel names and known boxes. With the loop in bfloat16: {quality}"
    if lead and lead.low <= 0 <= lead.high:
        note += " That is within the noise."
    for precision, shown, said in (("float32", "float32", ""), ("mixed", "bfloat16", note)):
        theirs = [loops[precision][0].whole_loop(count) for count in sizes]
        baseline, higher = f"CLIP on 200 crops a photo, {shown}", lead is not None and lead.value > 0
        yield Line("Label with `frozen_clip`", sized(sizes, "photos"), ours, 20, baseline, theirs, said, higher)
