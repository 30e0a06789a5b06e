"""A finished OWL run again: as it is, and with another threshold. Neither may start a cluster."""

from benchmarks.speed.rows import owl
from benchmarks.speed.table import Line, sized


def lines(bench):
    runs = owl.runs(bench)
    for what, goal, *settings in (("Rerun `bfdet label`", 5), ("Change the threshold", 10, "label.min_score=0.1")):
        traces = [run.then(what, *settings) for run in runs]
        alone = not any(each.cluster for each in traces)
        note = "no cluster was started." if alone else "**a cluster was started.**"
        size = sized([run.count for run in runs], "photos")
        yield Line(what, size, [each.whole() for each in traces], goal, note=note, sound=alone)
