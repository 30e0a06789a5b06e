import io
import math
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from bfdet_ray.data import images
from bfdet_ray.data.images import MAX_SIDE, UnreadableImage, as_photo, is_image_name, load_photo, upright_size

# Four flat quarters, so that every turn and mirror image differs and lossy formats keep them.
UPRIGHT = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 0]]], np.uint8).repeat(16, 0).repeat(24, 1)
# What a camera stores for each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF"]


def encoded(image, format, orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "photo #1.jpg").write_bytes(content)
        return str(tmp_path / "photo #1.jpg")

    return save


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize(
    ("format", "options"), [*((name, {}) for name in FORMATS), ("TIFF", {"compression": "tiff_lzw"})], ids=str
)
def test_every_orientation_comes_out_upright(saved, format, options, orientation):
    location = saved(encoded(Image.fromarray(STORED[orientation]), format, orientation, **options))
    photo = load_photo(location)
    assert upright_size(location) == photo.size == photo.image.size == (48, 32)
    assert np.abs(np.asarray(photo.image, int) - UPRIGHT)[8::16, 12::24].max() < 20
    with Image.open(location) as image:
        assert as_photo(image).image.tobytes() == photo.image.tobytes()


@pytest.mark.parametrize(
    ("mode", "colour", "format", "expected"),
    [
        ("1", 1, "PNG", (255, 255, 255)),
        ("L", 90, "JPEG", (90, 90, 90)),
        ("P", (10, 20, 30), "GIF", (10, 20, 30)),
        ("RGB", (10, 20, 30), "BMP", (10, 20, 30)),
        ("CMYK", (255, 0, 0, 0), "JPEG", (0, 255, 255)),
        ("LAB", (255, 128, 128), "TIFF", (255, 255, 255)),
        ("LA", (0, 0), "PNG", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "PNG", (255, 127, 127)),
    ],
)
def test_colour_modes_become_rgb_on_white(saved, mode, colour, format, expected):
    image = load_photo(saved(encoded(Image.new(mode, (8, 8), colour), format))).image
    assert image.mode == "RGB"
    assert image.getpixel((4, 4)) == pytest.approx(expected, abs=2)


def test_a_palettes_transparent_colour_is_white(saved):
    content = encoded(Image.new("P", (8, 8), (10, 20, 30)), "PNG", transparency=0)
    assert load_photo(saved(content)).image.getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("values", "kind", "format", "expected"),
    [
        ([0, 800, 4000], np.uint16, "PNG", [0, 51, 255]),
        ([0, 800, 4000], ">u2", "TIFF", [0, 51, 255]),
        ([-5, 800, 4000], np.int32, "TIFF", [0, 51, 255]),
        ([np.nan, 0.1, 0.5, np.inf], np.float32, "TIFF", [0, 51, 255, 0]),
        ([0, 0], np.uint16, "PNG", [0, 0]),
    ],
)
def test_deep_images_are_scaled_and_not_clipped(saved, values, kind, format, expected):
    photo = load_photo(saved(encoded(Image.fromarray(np.array([values], kind)), format)))
    assert np.asarray(photo.image)[0, :, 0].tolist() == expected


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_large_photo_shrinks_but_keeps_its_own_size_for_boxes(saved, format):
    stored = Image.fromarray(STORED[6]).resize((4 * MAX_SIDE, 320), Image.Resampling.NEAREST)
    photo = load_photo(saved(encoded(stored, format, orientation=6)))
    assert (photo.size, photo.image.size, photo.zoom) == ((320, 4 * MAX_SIDE), (80, MAX_SIDE), (0.25,) * 4)
    assert photo.image.getpixel((5, 5)) == pytest.approx((255, 0, 0), abs=5)


def test_a_sliver_keeps_one_pixel(saved):
    assert load_photo(saved(encoded(Image.new("RGB", (9000, 1)), "JPEG"))).image.size == (MAX_SIDE, 1)


def test_the_callers_image_is_left_alone():
    image = Image.new("RGB", (2 * MAX_SIDE, 10))
    assert as_photo(image).size == image.size == (2 * MAX_SIDE, 10)


def test_too_many_pixels_are_refused(saved, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(UnreadableImage, match="over the limit of 1,000 pixels"):
        upright_size(saved(encoded(Image.fromarray(UPRIGHT), "PNG")))


@pytest.mark.parametrize("read", [upright_size, load_photo])
@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"%!PS-Adobe-3.0 EPSF-3.0\n"])
def test_a_file_that_is_no_image_is_named(saved, read, content):
    with pytest.raises(UnreadableImage, match=r"photo #1\.jpg: not a JPEG, PNG"):
        read(saved(content))


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(UnreadableImage, match=r"gone\.jpg: no such file"):
        load_photo(f"{tmp_path}/gone.jpg")
    with pytest.raises(UnreadableImage, match=tmp_path.name):
        load_photo(str(tmp_path))


@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_file_is_refused_and_not_padded(saved, format):
    content = encoded(Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)), format)
    with pytest.raises(UnreadableImage, match="photo #1"):
        load_photo(saved(content[: len(content) // 2]))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", [*FORMATS, "GIF", "BMP", *{"AVIF"} & set(images.FORMATS)])
def test_a_damaged_file_is_read_or_refused_and_never_crashes(saved, format, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 100_000)
    monkeypatch.setattr(images, "MAX_JPEG_PIXELS", 100_000)
    content, draw = encoded(Image.fromarray(STORED[6]), format, orientation=6), random.Random(0)
    for _ in range(150):
        damaged = bytearray(content)
        damaged[draw.randrange(min(len(content), 400))] = draw.choice([0, 1, 2, 5, 255])
        try:
            assert load_photo(saved(damaged)).image.mode == "RGB"
        except UnreadableImage as error:
            assert "\n" not in str(error)


def test_image_names():
    assert all(map(is_image_name, ["a.jpg", "trip/IMG.JPEG", "a.b.png", "phone.HEIC"]))
    assert not any(map(is_image_name, ["._a.jpg", ".thumbnails/a.jpg", "a.json", "jpg", "Thumbs.db"]))


@pytest.mark.parametrize("seed", range(20))
def test_the_short_cut_gives_pillows_size_and_notices_a_cut_file(saved, seed):
    draw = random.Random(seed)
    size, mode = (draw.randint(30, 300), draw.randint(30, 300)), draw.choice(["L", "RGB", "CMYK"])
    options = {"progressive": draw.random() < 0.5, "icc_profile": draw.randbytes(draw.choice([0, 500, 40_000]))}
    content = encoded(Image.effect_noise(size, 50).convert(mode), "JPEG", **options)
    assert upright_size(saved(content)) == upright_size(saved(content + b"a film follows" * 9)) == size
    with pytest.raises(UnreadableImage, match=r"(?i)truncated"):
        upright_size(saved(content[:-200]))


def png_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def test_a_png_is_decoded_only_if_it_is_cut_or_turned_after_its_pixels(saved, monkeypatch):
    content, exif = encoded(Image.fromarray(UPRIGHT), "PNG"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    location = saved(content[:-12] + png_chunk(b"eXIf", exif.tobytes()[6:]) + content[-12:])
    assert upright_size(location) == load_photo(location).size == (32, 48)
    with pytest.raises(UnreadableImage):
        upright_size(saved(content[:-40]))
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", None)
    assert upright_size(saved(content)) == (48, 32)


def test_a_file_has_a_largest_size(saved, monkeypatch):
    monkeypatch.setattr(images, "MAX_BYTES", 100)
    with pytest.raises(UnreadableImage, match=r"over the limit of .* MB"):
        upright_size(saved(encoded(Image.fromarray(UPRIGHT), "JPEG")))


def rgba_png(side, rows):
    packer = zlib.compressobj(1)
    pixels = b"".join(packer.compress(bytes(4 * side + 1)) for _ in range(rows)) + packer.flush()
    chunks = {b"IHDR": struct.pack(">IIBBBBB", side, side, 8, 6, 0, 0, 0), b"IDAT": pixels, b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*each) for each in chunks.items())


def test_the_largest_png_loads_within_4_gb_and_a_larger_is_refused_by_the_check(saved):
    for read in (upright_size, load_photo):
        with pytest.raises(UnreadableImage, match="over the limit of 70,000,000 pixels"):
            read(saved(rgba_png(13_000, 1)))
    side = math.isqrt(images.MAX_PIXELS)
    code = "import resource, sys; resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9,) * 2)\n"
    code += "from bfdet_ray.data.images import load_photo; print(load_photo(sys.argv[1]).size)"
    printed = subprocess.check_output([sys.executable, "-c", code, saved(rgba_png(side, side))], text=True)
    assert printed.strip() == str((side, side))
