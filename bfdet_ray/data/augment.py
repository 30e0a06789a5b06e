"""One geometric change, applied alike to a photo and to every kind of box on it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.ops import box_area, clip_boxes_to_image

from bfdet_ray.data.images import MAX_SIDE, Photo

# The window's side, as a share of the photo's: under 1 crops and over 1 pads.
JITTER = (0.6, 1.4)
# How large the photo's longer side is, beside a square window.
LARGE_JITTER = (0.1, 2.0)
# Less of an object than this is not enough to name it by.
MIN_VISIBLE = 0.3


@dataclass(frozen=True)
class View:
    """A `window` (x1, y1, x2, y2) on the upright photo, mirrored if `flipped`. Outside the photo it is black."""

    window: tuple[int, int, int, int]
    flipped: bool = False

    @classmethod
    def draw(cls, augment: str, size: tuple[int, int], random: np.random.Generator) -> View:
        flipped = augment != "none" and bool(random.integers(2))
        if not augment.endswith("jitter"):
            return cls((0, 0, *size), flipped)
        if augment == "jitter":
            sides = np.multiply(size, random.uniform(*JITTER))
        else:
            sides = np.full(2, max(size) / random.uniform(*LARGE_JITTER))
        width, height = np.maximum(1, sides).astype(int).tolist()
        x, y = (random.random(2) * np.subtract(size, (width, height))).astype(int).tolist()
        return cls((x, y, x + width, y + height), flipped)

    @property
    def size(self) -> tuple[int, int]:
        x1, y1, x2, y2 = self.window
        return x2 - x1, y2 - y1

    def image(self, photo: Photo) -> Image.Image:
        # A window can be ten times as wide as its photo, and then is mostly padding.
        if (factor := int(min(self.size) * photo.zoom[0] / MAX_SIDE)) > 1:
            photo = Photo(photo.image.resize([max(1, side // factor) for side in photo.image.size]), photo.size)
        x1, y1, x2, y2 = (round(edge * zoom) for edge, zoom in zip(self.window, photo.zoom, strict=True))
        window = photo.image.crop((x1, y1, max(x2, x1 + 1), max(y2, y1 + 1)))
        return ImageOps.mirror(window) if self.flipped else window

    def move(self, boxes: Tensor) -> Tensor:
        """Boxes [N, 4] in the view's pixels, even where they leave it."""
        moved = boxes - boxes.new_tensor(self.window[:2] * 2)
        if self.flipped:
            moved[:, [0, 2]] = self.size[0] - moved[:, [2, 0]]
        return moved

    def boxes(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The visible parts of boxes [N, 4], and the share [N] of each that is visible."""
        visible = clip_boxes_to_image(self.move(boxes), self.size[::-1])
        return visible, box_area(visible) / box_area(boxes)
