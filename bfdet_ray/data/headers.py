"""Short cuts past Pillow for the commonest files, which make checking a large folder several times as fast."""

from __future__ import annotations

import struct

import pyarrow as pa

HEAD, JPEG_TAIL, PNG_TAIL = 2**14, 64, 2**17
APP1, SCAN = 0xE1, 0xDA
# Baseline, extended and progressive.
FRAMES = (0xC0, 0xC1, 0xC2)
PNG_END = b"IEND\xaeB`\x82"
# Where Pillow looks for a PNG's orientation. EXIF data takes 64 KB at most, or twice that as text.
PNG_ORIENTATION = (b"eXIf", b"exif\0", b"XML:com.adobe.xmp")


def plain_jpeg_size(file: pa.NativeFile) -> tuple[int, int] | None:
    """The (width, height) of a whole JPEG without EXIF or XMP, which could turn it. None for any other file."""
    head, offset, size = file.read(HEAD), 2, None
    if not head.startswith(b"\xff\xd8"):
        return None
    while offset + 10 <= len(head):
        start, marker, length, bits, height, width, channels = struct.unpack_from(">BBHBHHB", head, offset)
        if start != 0xFF or marker == APP1:
            return None
        if marker == SCAN:
            return size if ends_as_jpeg(file) else None
        if marker in FRAMES and bits == 8 and channels in (1, 3, 4) and width and height:
            size = width, height
        offset += 2 + length
    return None


def ends_as_jpeg(file: pa.NativeFile) -> bool:
    """Some cameras pad a file after its end marker."""
    return b"\xff\xd9" in _tail(file, JPEG_TAIL)


def is_plain_png(file: pa.NativeFile) -> bool:
    """Whether it is whole, and its end holds nothing after the pixels that could turn it."""
    tail = _tail(file, PNG_TAIL)
    after_pixels = tail.rpartition(b"IDAT")[2]
    return tail.endswith(PNG_END) and not any(mark in after_pixels for mark in PNG_ORIENTATION)


def _tail(file: pa.NativeFile, count: int) -> bytes:
    """It leaves the position where it was, since Pillow may be in the middle of the file."""
    position = file.tell()
    file.seek(max(0, file.size() - count))
    content: bytes = file.read(count)
    file.seek(position)
    return content
