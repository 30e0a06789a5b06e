"""Labelling on the strict track: the whole command, beside CLIP on two crops of each of 100 proposals."""

from benchmarks.speed.runs import Labelling, loop
from benchmarks.speed.table import Line, sized

# The loop is scored at its faster precision.
PHOTOS, SCORED, TIMED = 20, 30, 3


def lines(bench):
    sizes = bench.sizes(PHOTOS)
    runs = [Labelling(bench, "frozen_clip", count) for count in sizes]
    ours = [run.first().whole() for run in runs]
    looped = {"mixed": SCORED, "float32": TIMED} if bench.has_bfloat16 else {"float32": SCORED}
    loops = {
        precision: loop(bench, "crop_loop", bench.looped(sizes[1], enough), base=bench.base, precision=precision)
        for precision, enough in looped.items()
    }
    quality, lead = runs[1].quality(next(iter(loops.values()))[1])
    note = f"both sides get the same proposer, novel names and known boxes. {quality}"
    if lead and lead.low <= 0 <= lead.high:
        note += " That is within the noise."
    for precision, (plain, _) in loops.items():
        baseline = f"CLIP on 200 crops a photo, {precision.replace('mixed', 'bfloat16')}"
        theirs, higher = [plain.whole_loop(count) for count in sizes], lead is not None and lead.value > 0
        yield Line("Label with `frozen_clip`", sized(sizes, "photos"), ours, 20, baseline, theirs, note, higher)
        note = ""
