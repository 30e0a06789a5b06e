"""Which of an annotation's segmentations can be drawn. COCO's mask code trusts its input, and crashes on the rest."""

from __future__ import annotations

from pydantic import FiniteFloat, NonNegativeInt, TypeAdapter, ValidationError
from typing_extensions import TypedDict

# Drawing a polygon takes memory in proportion to its perimeter, inside the photo or not.
MAX_REACH = 10


class Rle(TypedDict):
    size: tuple[int, int]
    counts: list[NonNegativeInt] | str


_POLYGONS = TypeAdapter(list[list[FiniteFloat]])
_RLE = TypeAdapter(Rle)


def usable_segmentation(text: bytes, width: int, height: int) -> str:
    """The polygons or RLE in the JSON `text` as JSON again, or "" if they give no mask for a photo of this size."""
    try:
        return _rle(text, width, height) if text.startswith(b"{") else _polygons(text, MAX_REACH * max(width, height))
    except ValidationError:
        return ""


def _polygons(text: bytes, reach: int) -> str:
    polygons = [polygon for polygon in _POLYGONS.validate_json(text) if len(polygon) >= 6]
    if not polygons or any(len(polygon) % 2 or min(polygon) < -reach or max(polygon) > reach for polygon in polygons):
        return ""
    return _POLYGONS.dump_json(polygons).decode()


def _rle(text: bytes, width: int, height: int) -> str:
    rle = _RLE.validate_json(text)
    runs = _runs(rle["counts"]) if isinstance(rle["counts"], str) else rle["counts"]
    if rle["size"] != (height, width) or sum(runs) != width * height or min(runs) < 0 or not any(runs[1::2]):
        return ""
    return _RLE.dump_json(rle).decode()


def _runs(counts: str) -> list[int]:
    """The run lengths in COCO's compressed form, or none if it is damaged."""
    runs: list[int] = []
    value = shift = 0
    for letter in counts:
        code = ord(letter) - ord("0")
        if not 0 <= code < 64 or shift > 30:
            return []
        # Five bits of the value a letter. The sixth says that more follow, and the last value bit is the sign.
        value |= (code & 31) << shift
        shift += 5
        if not code & 32:
            value -= 1 << shift if code & 16 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return [] if shift else runs
