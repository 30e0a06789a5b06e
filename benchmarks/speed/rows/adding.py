"""A tenth more photos in the folder of a finished OWL run, beside that run's own time."""

import math

from benchmarks.speed.rows import owl
from benchmarks.speed.table import Line, sized


def lines(bench):
    runs = owl.runs(bench)
    ours = [run.then("a tenth more", added=math.ceil(run.count / 10)).whole() for run in runs]
    size, theirs = sized([run.count for run in runs], "photos"), [run.first().whole() for run in runs]
    note = "the baseline is the first labelling, which had none of the added photos to do."
    yield Line("Add 10% more photos", size, ours, 5, "labelling from the start", theirs, note)
