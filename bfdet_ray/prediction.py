"""`bfdet predict`: detections for image files and folders, as a COCO file and as drawings."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Sequence
from itertools import count
from os import PathLike
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from bfdet_ray.config import DEFAULT_MIN_SCORE, absolute, checked_names
from bfdet_ray.data.coco import scored_annotation, write_coco
from bfdet_ray.data.images import Photo, UnreadableImage, is_image_name, load_photo
from bfdet_ray.errors import BFDetError
from bfdet_ray.reporting.drawing import draw_boxes
from bfdet_ray.runtime import console, storage
from bfdet_ray.runtime.access import check_places
from bfdet_ray.runtime.model_folder import open_model_folder, trained_names

if TYPE_CHECKING:
    from bfdet_ray.model import Detection

Place = str | PathLike[str]
DESCRIPTION = "Detections by bfdet-ray."


def predict(
    model: Place,
    images: Place | Sequence[Place],
    classes: Sequence[str] | str | None = None,
    min_score: float = DEFAULT_MIN_SCORE,
    output: Place | None = None,
    draw: Place | None = None,
) -> dict[str, list[Detection]]:
    """Detections by file name. An unreadable image is named and skipped."""
    places = [images] if isinstance(images, str | PathLike) else images
    check_places(map(str, places), [str(place).rpartition("/")[0] for place in (output, draw and f"{draw}/") if place])
    files = _find(places)
    _, card = open_model_folder(absolute(str(model)))
    names = trained_names(card) if classes is None else checked_names(classes)
    file, drawings = (absolute(str(place)) if place else None for place in (output, draw))
    _check_targets(file, drawings, files)

    from bfdet_ray.model import Model

    detector, found, sizes = Model(model), {}, {}
    with console.progress("predict", len(files), "photo") as bar:
        for name, location in files.items():
            try:
                photo = load_photo(location)
            except UnreadableImage as error:
                console.say(f"skipped {error}")
            else:
                found[name], sizes[name] = detector.detect(photo, classes, min_score), photo.size
                if drawings:
                    storage.write_bytes(_drawing_path(drawings, name), _drawing(photo, found[name]))
            bar.update()
    if not found:
        raise BFDetError("none of the images can be read")
    if file:
        _write(file, names, found, sizes, {key: card[key] for key in ("track", "mode")})
    return found


def _find(places: Sequence[Place]) -> dict[str, str]:
    """Each image's location by its name: its path below the folder given, or its whole path if two would clash."""
    named: dict[str, str] = {}
    for place in (absolute(str(place)) for place in places):
        if storage.is_folder(place):
            named |= {f"{place}/{name}": name for name in storage.list_files(place) if is_image_name(name)}
        elif storage.exists(place):
            named[place] = PurePosixPath(place).name
        else:
            raise BFDetError(f"{place} does not exist")
    if not named:
        raise BFDetError(f"there are no images in {', '.join(map(str, places))}")
    uses = Counter(named.values())
    return {name if uses[name] == 1 else location: location for location, name in named.items()}


def _check_targets(output: str | None, draw: str | None, files: dict[str, str]) -> None:
    if output and (storage.is_folder(output) or not output.lower().endswith(".json")):
        raise BFDetError(f"the output {output} must be a .json file")
    if draw and storage.exists(draw) and not storage.is_folder(draw):
        raise BFDetError(f"the drawing folder {draw} is a file")
    if draw and (clash := {_drawing_path(draw, name) for name in files} & set(files.values())):
        raise BFDetError(f"a drawing would overwrite the image {min(clash)}: draw into another folder")


def _drawing_path(folder: str, name: str) -> str:
    """The photo's own suffix stays in the name, so `a.jpg` and `a.png` differ and no photo is overwritten."""
    parts = [part for part in PurePosixPath(name).parts if part not in ("/", "..")]
    return f"{folder}/{'/'.join(parts)}.boxes.jpg"


def _drawing(photo: Photo, detections: list[Detection]) -> bytes:
    content = io.BytesIO()
    draw_boxes(photo, [(each.name, each.score, each.box) for each in detections]).save(content, "JPEG", quality=90)
    return content.getvalue()


def _write(
    location: str, names: list[str], found: dict[str, list[Detection]], sizes: dict[str, tuple[int, int]], info: dict
) -> None:
    ids, numbers = {name: number for number, name in enumerate(names, 1)}, count(1)
    images = (
        {"id": number, "file_name": name, "width": width, "height": height}
        for number, (name, (width, height)) in enumerate(sizes.items(), 1)
    )
    annotations = (
        scored_annotation(next(numbers), image_id, ids[each.name], each.box, each.score)
        | ({"segmentation": each.mask} if each.mask else {})
        for image_id, detections in enumerate(found.values(), 1)
        for each in detections
    )
    categories = [{"id": number, "name": name} for name, number in ids.items()]
    write_coco(location, {"info": {"description": DESCRIPTION, **info}, "categories": categories}, images, annotations)
