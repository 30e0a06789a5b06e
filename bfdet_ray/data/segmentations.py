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
        if text.startswith(b"{"):
            rle = _RLE.validate_json(text)
            return _RLE.dump_json(rle).decode() if any(_sound_runs(rle, width, height)[1::2]) else ""
        polygons = _sound_polygons(_POLYGONS.validate_json(text), width, height)
        return _POLYGONS.dump_json(polygons).decode() if polygons else ""
    except ValidationError:
        return ""


def sound_segmentation(shape: object, width: int, height: int) -> list[list[float]] | dict[str, object] | None:
    """The same for parsed JSON, with None for no mask. An RLE of no pixels is kept, since COCO's rules score it."""
    try:
        if isinstance(shape, dict):
            rle = _RLE.validate_python(shape)
            return {"size": [height, width], "counts": rle["counts"]} if _sound_runs(rle, width, height) else None
        return _sound_polygons(_POLYGONS.validate_python(shape), width, height) or None
    except ValidationError:
        return None


def _sound_polygons(polygons: list[list[float]], width: int, height: int) -> list[list[float]]:
    """pycocotools would take a polygon of two points for a box."""
    polygons, reach = [polygon for polygon in polygons if len(polygon) >= 6], MAX_REACH * max(width, height)
    is_damaged = any(len(polygon) % 2 or min(polygon) < -reach or max(polygon) > reach for polygon in polygons)
    return [] if is_damaged else polygons


def _sound_runs(rle: Rle, width: int, height: int) -> list[int]:
    """The run lengths, or none unless they cover the photo exactly."""
    runs = _runs(rle["counts"]) if isinstance(rle["counts"], str) else rle["counts"]
    return runs if rle["size"] == (height, width) and sum(runs) == width * height and min(runs) >= 0 else []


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
