"""`bfdet predict`: detections for image files and folders, as a COCO file and as drawings."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from os import PathLike

from bfdet_ray.config import absolute
from bfdet_ray.defaults import DEFAULT_MIN_SCORE
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.access import check_places
from bfdet_ray.runtime.cluster import MOST_WITHOUT_RAY, is_shared
from bfdet_ray.runtime.model_folder import category_ids, open_model_folder, trained_names
from bfdet_ray.shipping.files import ImageFile, drawing_path, find_images
from bfdet_ray.shipping.finder import Finder, find_here
from bfdet_ray.shipping.found import Found, write_found
from bfdet_ray.shipping.questions import Classes, Detection, Question
from bfdet_ray.shipping.streaming import read_found, stream_photos
from bfdet_ray.shipping.targets import Place, check_file, check_folder

WORK_SUFFIX = ".bfdet-parts"


def predict(
    model: Place,
    images: Place | Sequence[Place],
    classes: Classes = None,
    min_score: float = DEFAULT_MIN_SCORE,
    output: Place | None = None,
    draw: Place | None = None,
    address: str | None = None,
) -> dict[str, list[Detection]]:
    """Detections by file name. An unreadable image is named and skipped."""
    return dict(predict_each(model, images, classes, min_score, output, draw, address))


def predict_each(
    model: Place,
    images: Place | Sequence[Place],
    classes: Classes = None,
    min_score: float = DEFAULT_MIN_SCORE,
    output: Place | None = None,
    draw: Place | None = None,
    address: str | None = None,
) -> Iterator[tuple[str, list[Detection]]]:
    """`predict` for more photos than memory holds. All the work is done, and written, when the first is asked for."""
    places = [absolute(str(place)) for place in ([images] if isinstance(images, str | PathLike) else images)]
    check_places(places)
    files = find_images(places)
    weights, card = open_model_folder(absolute(str(model)))
    question = Question.checked(classes, min_score, trained_names(card))
    file, drawings = (absolute(str(place)) if place else None for place in (output, draw))
    _check_targets(file, drawings, files)

    work: str | None = None
    read: Callable[[], Iterator[Found]]
    with ExitStack() as cleanup:
        if len(files) <= MOST_WITHOUT_RAY:
            found, skipped = find_here(Finder(weights.source, question, drawings), files)
            read = found.__iter__
        else:
            if not file and is_shared(address):
                raise BFDetError(f"{len(files)} photos on a cluster need an output, in a folder that every node sees")
            work = f"{file}{WORK_SUFFIX}" if file else cleanup.enter_context(tempfile.TemporaryDirectory())
            stages = stream_photos(weights, files, question, drawings, work, address)
            read, skipped = partial(read_found, stages), [line for each in stages for line in each.summary["skipped"]]
        if file:
            info = {"track": card["track"], "mode": card["mode"], "skipped": skipped}
            write_found(file, category_ids(card, question.names), read, info)
            if work:
                cleanup.callback(storage.delete, work)
        yield from ((photo.name, photo.detections) for photo in read())


def _check_targets(output: str | None, draw: str | None, files: Sequence[ImageFile]) -> None:
    if output:
        check_file(output, ".json")
    if draw:
        if clash := {drawing_path(draw, file.name) for file in files} & {file.location for file in files}:
            raise BFDetError(f"a drawing would overwrite the image {min(clash)}: draw into another folder")
        check_folder(draw)
