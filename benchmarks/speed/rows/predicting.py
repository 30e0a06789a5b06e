"""Detecting with OWL in three ways, beside transformers' pipeline on the same weights.

The pipeline runs the whole model once for each name, so the ratio grows with the names.
"""

import json
import shutil

from benchmarks.speed.bench import BFDET
from benchmarks.speed.photos import Photos
from benchmarks.speed.programs.predicting import MIN_SCORE
from benchmarks.speed.table import Line, sized

PHOTOS, LOOPED, CLIENTS = 3, 3, 4
NAMES = ["person", "dog", "cup"]
BASELINE = "transformers pipeline, float32"


def lines(bench):
    sizes, model = bench.sizes(PHOTOS), bench.output / "owl-model"
    # One more, for the warm-up.
    (photos := Photos(bench, bench.output / f"predicting-{sizes[1]}")).fill(1 + sizes[1])
    bench.program("OWL as a model folder", "predicting:publish", folder=model, names=NAMES)
    shared = {"model": model, "listed": photos.truth, "folder": photos.images, "names": NAMES}
    looped, size = bench.looped(sizes[1], LOOPED), sized(sizes, "photos")
    pipeline = bench.program(f"pipeline, {looped}", "predicting:pipeline", count=looped, **shared)
    steady = [pipeline.steady(count) for count in sizes]

    python = bench.program(f"predict in Python, {sizes}", "predicting:in_python", **shared)
    own, other = (sum(map(len, each.value[: 1 + looped])) for each in (python, pipeline))
    note = (
        f"{len(NAMES)} names, for each of which the pipeline runs the model; without loading or a first photo. "
        f"In the first {1 + looped} photos ours found {own} objects, and the pipeline {other}: its bare names score "
        "lower than our three prompts."
    )
    yield Line("Predict in Python", size, [python.steady(count) for count in sizes], 2, BASELINE, steady, note)
    expected = f"the Python call's {sum(map(len, python.value[: sizes[1]]))}"

    with bench.attempt("bfdet predict"):
        ours = [_command(bench, model, count) for count in sizes]
        found = len(json.loads((bench.output / f"predict-{sizes[1]}/found.json").read_bytes())["annotations"])
        note = f"the whole command, and the pipeline's whole script. It found {found} objects, for {expected}."
        yield Line("`bfdet predict`", size, ours, 2, BASELINE, [pipeline.whole_loop(count) for count in sizes], note)

    http = bench.program(f"predict by HTTP, {sizes}", "predicting:by_http", sizes=sizes, clients=CLIENTS, **shared)
    note = (
        f"{CLIENTS} clients of a running service, and the pipeline called directly. "
        f"It found {sum(map(len, http.value))} objects, for {expected}."
    )
    yield Line("Predict over HTTP", size, [http.span(1), http.span(2)], 2, BASELINE, steady, note)


def _command(bench, model, count: int):
    photos = Photos(bench, bench.output / f"predict-{count}")

    def prepare() -> None:
        shutil.rmtree(photos.folder, ignore_errors=True)
        photos.fill(count)

    options = "--classes", ",".join(NAMES), "--min-score", MIN_SCORE, "--output", photos.folder / "found.json"
    command = *BFDET, "predict", model, photos.images, *options
    return bench.python(f"bfdet predict, {count}", *command, prepare=prepare).whole()
