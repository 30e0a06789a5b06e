"""Labelling a folder with OWL: the whole command, beside the whole script of a plain transformers loop."""

from benchmarks.speed.runs import Labelling, loop
from benchmarks.speed.table import Line, sized

PHOTOS = 100


def runs(bench) -> list[Labelling]:
    return [Labelling(bench, "owl", count) for count in bench.sizes(PHOTOS)]


def lines(bench):
    sizes, ours = bench.sizes(PHOTOS), [run.first().whole() for run in runs(bench)]
    plain, labels = loop(bench, "owl_loop", bench.looped(sizes[1], PHOTOS))
    note = f"both sides get the 65 names and no boxes. {runs(bench)[0].quality(labels)}"
    theirs = [plain.whole_loop(count) for count in sizes]
    yield Line("Label with `owl`", sized(sizes, "photos"), ours, 2, "transformers loop, float32", theirs, note)
