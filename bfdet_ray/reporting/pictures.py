"""Thumbnails and crops as data URLs. Each photo is opened once."""

from __future__ import annotations

import base64
import io
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from PIL import Image, ImageDraw

from bfdet_ray.data.images import Photo, UnreadableImage, load_photo
from bfdet_ray.reporting.sample import Place, Sample

THUMBNAIL_SIDE = 560
# A page with few crops shows them larger.
CROP_SIDE, LARGE_CROP_SIDE, FEW_CROPS = 112, 256, 120
CROP_MARGIN = 1.25


def make_pictures(sample: Sample, locations: dict[Place, str]) -> tuple[dict[Place, str], dict[int, str]]:
    """Thumbnails by photo, and crops by their position in the sample. A photo that is gone has neither."""
    thumbnails, crops = {}, {}
    shown, side = set(sample.photos), LARGE_CROP_SIDE if len(sample.crops) <= FEW_CROPS else CROP_SIDE
    wanted = defaultdict(list)
    for position, crop in enumerate(sample.crops):
        wanted[crop.place].append(position)

    def make(place: Place) -> None:
        try:
            photo = load_photo(locations[place])
        except UnreadableImage:
            return
        for position in wanted.get(place, []):
            crops[position] = _url(_crop(photo, sample.crops[position].box, side), "webp", quality=60, method=2)
        if place in shown:
            photo.image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            thumbnails[place] = _url(photo.image, "jpeg", quality=65, optimize=True, comment="")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(make, shown | wanted.keys()))
    return thumbnails, crops


def _crop(photo: Photo, box: Sequence[float], side: int) -> Image.Image:
    """A square around the box, as far as the photo allows, with the box outlined."""
    x1, y1, x2, y2 = (edge * zoom for edge, zoom in zip(box, photo.zoom, strict=True))
    reach = max(CROP_MARGIN * (x2 - x1), CROP_MARGIN * (y2 - y1), 16)
    (left, right), (top, bottom) = _span(x1, x2, reach, photo.image.width), _span(y1, y2, reach, photo.image.height)
    scale = side / max(right - left, bottom - top)
    size = max(1, round((right - left) * scale)), max(1, round((bottom - top) * scale))
    crop = photo.image.resize(size, box=(left, top, right, bottom), reducing_gap=2)
    outline = (x1 - left) * scale, (y1 - top) * scale, (x2 - left) * scale, (y2 - top) * scale
    ImageDraw.Draw(crop).rectangle(outline, outline="white", width=2)
    return crop


def _span(start: float, end: float, length: float, limit: int) -> tuple[float, float]:
    first = max(0, min((start + end - length) / 2, limit - length))
    return first, min(limit, first + length)


def _url(image: Image.Image, kind: str, **options: object) -> str:
    content = io.BytesIO()
    image.save(content, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
