"""Commands that do no work, with Python's start. Each is the median of several runs."""

from benchmarks.speed.bench import BFDET
from benchmarks.speed.table import Line

RUNS = 5


def lines(bench):
    wrong = ["label", f"data.images={bench.coco_mini}/images", f"output={bench.output}/refused", "label.min_scor=0.3"]
    for what, goal, arguments, status in (("`bfdet --help`", 0.5, ["--help"], 0), ("A wrong setting", 2, wrong, 1)):
        figures = [bench.python(f"{what}, {run}", *BFDET, *arguments, status=status).whole() for run in range(RUNS)]
        yield Line(what, "", [sorted(figures)[RUNS // 2]], goal)
