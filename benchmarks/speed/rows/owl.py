"""Labelling a folder with OWL: the whole command, beside the whole script of a plain transformers loop."""

from benchmarks.speed.runs import Labelling, loop
from benchmarks.speed.table import Line, sized

# The loop does those photos of the validation split that hold a novel object, and are scored.
PHOTOS, LOOPED = 100, 126


def runs(bench) -> list[Labelling]:
    return [Labelling(bench, "owl", count) for count in bench.sizes(PHOTOS)]


def lines(bench):
    sizes, ours = bench.sizes(PHOTOS), [run.first().whole() for run in runs(bench)]
    plain, photos = loop(bench, "owl_loop", bench.looped(sizes[1], LOOPED))
    theirs, (quality, lead) = [plain.whole_loop(count) for count in sizes], runs(bench)[1].quality(photos)
    note = f"both sides get the 65 names and no boxes. {quality} Equal AP means that the interval shows no loss."
    baseline, equal = "transformers loop, float32", lead is not None and lead.high >= 0
    yield Line("Label with `owl`", sized(sizes, "photos"), ours, 2, baseline, theirs, note, equal)
