"""One geometric change, applied alike to a photo and to every kind of box on it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.ops import box_area, clip_boxes_to_image

from bfdet_ray.data.images import Photo

# The window's side, as a share of the photo's: under 1 crops and over 1 pads.
JITTER = (0.6, 1.4)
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
        if augment != "jitter":
            return cls((0, 0, *size), flipped)
        width, height = np.maximum(1, np.multiply(size, random.uniform(*JITTER))).astype(int).tolist()
        x, y = (random.random(2) * np.subtract(size, (width, height))).astype(int).tolist()
        return cls((x, y, x + width, y + height), flipped)

    @property
    def size(self) -> tuple[int, int]:
        x1, y1, x2, y2 = self.window
        return x2 - x1, y2 - y1

    def image(self, photo: Photo) -> Image.Image:
        x1, y1, x2, y2 = (round(edge * zoom) for edge, zoom in zip(self.window, photo.zoom, strict=True))
        window = photo.image.crop((x1, y1, max(x2, x1 + 1), max(y2, y1 + 1)))
        return ImageOps.mirror(window) if self.flipped else window

    def boxes(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes [N, 4] in the view's pixels, and the share [N] of each that is visible."""
        width, height = self.size
        moved = clip_boxes_to_image(boxes - boxes.new_tensor(self.window[:2] * 2), (height, width))
        if self.flipped:
            moved[:, [0, 2]] = width - moved[:, [2, 0]]
        return moved, box_area(moved) / box_area(boxes)
