"""One way to read a photo, so that labeller, trainer and predictor see the same pixels."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError, features

from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime import s3, storage

# conda-forge builds Pillow without AVIF.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", *["AVIF"] * bool(features.check("avif")))
# HEIC is listed though Pillow cannot read it, so that a phone's photos are named as skipped and not passed over.
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic", ".heif"}
MAX_PIXELS = 170_000_000
# No model here looks at more, so larger photos shrink as they are read.
MAX_SIDE = 1280
# Pillow reads a few bytes at a time, and on S3 each read is a request.
HEADER_BYTES, PHOTO_BYTES = 2**16, 2**22


class UnreadableImage(BFDetError):
    pass


@dataclass(frozen=True)
class Photo:
    """Upright RGB pixels, perhaps shrunk. Boxes always refer to `size`, the full upright (width, height)."""

    image: Image.Image
    size: tuple[int, int]

    @property
    def zoom(self) -> tuple[float, float, float, float]:
        """What a box is multiplied by to land on `image`."""
        x, y = self.image.width / self.size[0], self.image.height / self.size[1]
        return x, y, x, y


def is_image_name(name: str) -> bool:
    """Hidden files and folders, such as macOS's `._photo.jpg`, are not photos."""
    path = PurePosixPath(name)
    return path.suffix.lower() in SUFFIXES and not any(part.startswith(".") for part in path.parts)


def upright_size(location: str) -> tuple[int, int]:
    """(width, height) after EXIF rotation, from the header."""
    with _opened(location, HEADER_BYTES) as image:
        return _upright_size(image)


def load_photo(location: str) -> Photo:
    with _opened(location, PHOTO_BYTES) as image:
        size = _upright_size(image)
        image.draft(None, _shrunk(image.size))
        return Photo(as_photo(image).image, size)


def as_photo(image: Image.Image) -> Photo:
    upright = _rgb(ImageOps.exif_transpose(image))
    return Photo(upright.resize(_shrunk(upright.size), reducing_gap=2), upright.size)


def _shrunk(size: tuple[int, int]) -> tuple[int, int]:
    shrink = min(1, MAX_SIDE / max(size))
    return max(1, round(size[0] * shrink)), max(1, round(size[1] * shrink))


@contextmanager
def _opened(location: str, read_ahead: int) -> Iterator[Image.Image]:
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit.
    try:
        with (
            io.BufferedReader(storage.open_read(location), read_ahead) as file,
            Image.open(file, formats=FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImage(f"{location}: over the limit of {MAX_PIXELS:,} pixels") from None
    except FileNotFoundError:
        raise UnreadableImage(f"{location}: no such file") from None
    except UnidentifiedImageError:
        raise UnreadableImage(f"{location}: not a {', '.join(FORMATS[:-1])} or {FORMATS[-1]} image") from None
    except Exception as error:  # A damaged file makes Pillow's decoders raise anything up to IndexError.
        if s3.is_outage(error):  # Skipping a sound photo would change the result.
            raise
        raise UnreadableImage(f"{location}: {one_line(error)}") from None


def _upright_size(image: Image.Image) -> tuple[int, int]:
    # Pillow turns a TIFF itself, and decodes a whole PNG to look for EXIF data after the pixels.
    if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
        return image.height, image.width
    return image.size


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # convert() would clip everything over 255 to white. Sensors rarely fill 16 bits, so the brightest is white.
        values = np.nan_to_num(np.asarray(image, np.float32), posinf=0).clip(0)
        image = Image.fromarray((values * (255 / max(values.max(), 1e-6))).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
