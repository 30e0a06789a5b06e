"""One way to read a photo, so that labeller, trainer and predictor see the same pixels."""

from __future__ import annotations

import io
import posixpath
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError, features

from bfdet_ray.data.headers import ends_as_jpeg, is_plain_png, plain_jpeg_size
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime import s3, storage

# conda-forge builds Pillow without AVIF.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", *["AVIF"] * bool(features.check("avif")))
# HEIC is listed though Pillow cannot read it, so that a phone's photos are named as skipped and not passed over.
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic", ".heif"}
# Only a JPEG can be decoded shrunk. Making another upright and RGB takes about 20 bytes a pixel.
MAX_PIXELS, MAX_JPEG_PIXELS = 70_000_000, 170_000_000
MAX_BYTES = 1_000_000_000
# No model here looks at more, so larger photos shrink as they are read.
MAX_SIDE = 1280
# Pillow reads a few bytes at a time, and on S3 each read is a request.
HEADER_BYTES, PHOTO_BYTES = 2**16, 2**22
# In the line of a photo that may be sound, such as one without permission to read it.
WITHHELD = ": the system cannot read it: "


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
    return posixpath.splitext(name)[1].lower() in SUFFIXES and "/." not in f"/{name}"


def upright_size(location: str) -> tuple[int, int]:
    """(width, height) after EXIF rotation, from the header. Only a JPEG or PNG that ends oddly is decoded."""
    with _reading(location) as file:
        if (size := plain_jpeg_size(file)) and size[0] * size[1] <= MAX_JPEG_PIXELS:
            return size
        with _opened(file, HEADER_BYTES) as image:
            size = _upright_size(image, image.format == "PNG" and is_plain_png(file))
            if image.format == "JPEG" and not ends_as_jpeg(file):
                image.draft(None, (1, 1))
                image.load()
            return size


def load_photo(location: str) -> Photo:
    with _reading(location) as file, _opened(file, PHOTO_BYTES) as image:
        size = _upright_size(image)
        image.draft(None, _shrunk(image.size))
        return Photo(as_photo(image).image, size)


def as_photo(image: Image.Image) -> Photo:
    upright = _rgb(ImageOps.exif_transpose(image))
    return Photo(upright.resize(_shrunk(upright.size), reducing_gap=2), upright.size)


def check_pixels(image: Image.Image, most: int, most_in_jpeg: int) -> None:
    if image.width * image.height > (most_in_jpeg if image.format in ("JPEG", "MPO") else most):
        raise Image.DecompressionBombError


def _shrunk(size: tuple[int, int]) -> tuple[int, int]:
    shrink = min(1, MAX_SIDE / max(size))
    return max(1, round(size[0] * shrink)), max(1, round(size[1] * shrink))


@contextmanager
def _opened(file: pa.NativeFile, read_ahead: int) -> Iterator[Image.Image]:
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # The limits are our own.
    file.seek(0)
    with io.BufferedReader(file, read_ahead) as reader, Image.open(reader, formats=FORMATS) as image:
        check_pixels(image, MAX_PIXELS, MAX_JPEG_PIXELS)
        yield image


@contextmanager
def _reading(location: str) -> Iterator[pa.NativeFile]:
    try:
        with storage.open_read(location) as file:
            if file.size() > MAX_BYTES:
                raise ValueError(f"over the limit of {MAX_BYTES // 10**6:,} MB")
            yield file
    except Image.DecompressionBombError:
        limit = f"{MAX_PIXELS:,} pixels, or {MAX_JPEG_PIXELS:,} for a JPEG"
        raise UnreadableImage(f"{location}: over the limit of {limit}") from None
    except FileNotFoundError:
        raise UnreadableImage(f"{location}: no such file") from None
    except UnidentifiedImageError:
        raise UnreadableImage(f"{location}: not a {', '.join(FORMATS[:-1])} or {FORMATS[-1]} image") from None
    except Exception as error:  # A damaged file makes Pillow's decoders raise anything up to IndexError.
        if s3.is_outage(error):  # Skipping a sound photo would change the result.
            raise
        # Pillow's own OSErrors have no number.
        withheld = isinstance(error, OSError) and error.errno
        raise UnreadableImage(f"{location}{WITHHELD if withheld else ': '}{one_line(error)}") from None


def _upright_size(image: Image.Image, plain_png: bool = False) -> tuple[int, int]:
    if image.format == "TIFF":  # Pillow turns it itself.
        return image.size
    # PNG's own getexif decodes the whole image, to look for EXIF data after the pixels.
    exif = Image.Image.getexif(image) if plain_png else image.getexif()
    return (image.height, image.width) if exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8) else image.size


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # convert() would clip everything over 255 to white. Sensors rarely fill 16 bits, so the brightest is white.
        values = np.nan_to_num(np.asarray(image, np.float32), posinf=0).clip(0)
        image = Image.fromarray((values * (255 / values.max(initial=1e-6))).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
