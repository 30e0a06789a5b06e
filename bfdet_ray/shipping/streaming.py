"""Many photos through Ray Data. Detections go to tables in a work folder, from which an interrupted command resumes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

import pyarrow as pa

from bfdet_ray.config import Config
from bfdet_ray.data.index import write_shards
from bfdet_ray.runtime.hub import ModelFiles
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.storage import Row
from bfdet_ray.shipping.files import ImageFile
from bfdet_ray.shipping.finder import Finder
from bfdet_ray.shipping.found import Found
from bfdet_ray.shipping.questions import Question

SCHEMA = pa.schema({"name": pa.string(), "file_name": pa.string()})


def stream_photos(
    model: ModelFiles,
    files: Sequence[ImageFile],
    question: Question,
    drawings: str | None,
    work: str,
    address: str | None,
) -> list[Stage]:
    """Finished stages, for `read_found`. Each one's summary lists the photos that it `skipped`."""
    settings = {"output": work, "data": {"images": work, "max_unreadable": 1}, "cluster": {"address": address}}
    with Run(Config.model_validate(settings)) as run:
        run.claim_folder()
        stages = []
        # An index has one root, so each store gets its own.
        for store, group in groupby(sorted(files, key=lambda file: file.store), lambda file: file.store):
            own = list(group)
            index = run.stage("index", [own], partial(_index, store, own))
            inputs = [index, model.source, model.revision, question.names, question.min_score, drawings]
            finder = partial(Finder, model.source, question, drawings)
            stages.append(run.stage("found", inputs, partial(_find, run, index, finder)))
        return stages


def read_found(stages: Sequence[Stage]) -> Iterator[Found]:
    for stage in stages:
        for shard in range(stage.summary["shards"]):
            yield from map(Found.of_row, stage.rows(shard))


def _index(store: str, files: Sequence[ImageFile], folder: str) -> Row:
    records = ({"name": file.name, "file_name": file.location.removeprefix(f"{store}/")} for file in files)
    return {"images": store, "shard_sizes": write_shards(records, SCHEMA, folder), "skipped": []}


def _find(run: Run, index: Stage, finder: partial[Finder], folder: str) -> Row:
    from bfdet_ray.runtime.shards import map_photos

    summaries, skipped = map_photos(run, "predict", index, partial(finder, folder), folder)
    return {"shards": len(summaries), "skipped": skipped}
