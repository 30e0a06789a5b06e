"""Boxes on a photo."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from bfdet_ray.data.images import Photo


def colour(name: str) -> str:
    """The same for a name everywhere, and dark enough for white text."""
    return f"hsl({zlib.crc32(name.encode()) % 360}, 85%, 34%)"


def draw_boxes(photo: Photo, boxes: Sequence[tuple[str, float, Sequence[float]]]) -> Image.Image:
    """A copy of the photo with each (name, score, box). The first is drawn on top."""
    image = photo.image.copy()
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(max(12, max(image.size) // 45))
    for name, score, box in reversed(boxes):
        x1, y1, x2, y2 = (edge * zoom for edge, zoom in zip(box, photo.zoom, strict=True))
        pen.rectangle((x1, y1, x2, y2), outline=colour(name), width=max(2, max(image.size) // 250))
        caption = f" {name} {score:.2f} "
        corner = max(0, min(x1, image.width - pen.textlength(caption, font))), y1
        pen.rectangle((*corner, *pen.textbbox(corner, caption, font)[2:]), fill=colour(name))
        pen.text(corner, caption, "white", font)
    return image
