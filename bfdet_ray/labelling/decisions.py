"""A review file: the decisions that the report saves."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from bfdet_ray.data.names import MAX_NAME_LENGTH, clean, name_key
from bfdet_ray.errors import BFDetError, describe
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.storage import Row

MOST_BYTES = 2**24


def _name(text: str) -> str:
    if not name_key(text):
        raise ValueError("a name is empty")
    return clean(text)


Name = Annotated[str, Field(max_length=MAX_NAME_LENGTH), AfterValidator(_name)]
Pixels = Annotated[float, Field(allow_inf_nan=False)]


class RejectedLabel(BaseModel):
    model_config = ConfigDict(extra="forbid")

    file_name: Annotated[str, Field(min_length=1)]
    name: Name
    bbox: tuple[Pixels, Pixels, Annotated[Pixels, Field(gt=0)], Annotated[Pixels, Field(gt=0)]]


class Review(BaseModel):
    """Decisions are about the labeller's own names and apply at once, so that two names can be swapped."""

    model_config = ConfigDict(extra="forbid")

    format_version: Literal[1] = 1
    rejected_names: list[Name] = []
    renamed: dict[Name, Name] = {}
    rejected_labels: list[RejectedLabel] = []

    @model_validator(mode="after")
    def _one_fate_each(self) -> Self:
        rejected = set(map(name_key, self.rejected_names))
        if both := [name for name in self.renamed if name_key(name) in rejected]:
            raise ValueError(f"'{both[0]}' is both rejected and renamed")
        return self


def read_review(location: str) -> Review:
    if storage.is_folder(location) or not storage.exists(location):
        raise BFDetError(f"the review {location} does not exist, or is a folder")
    if storage.info(location).size > MOST_BYTES:
        raise BFDetError(f"the review {location} is over the limit of {MOST_BYTES // 2**20} MB")
    try:
        content = json.loads(storage.read_bytes(location), object_pairs_hook=_without_repeats)
    except RecursionError:
        raise BFDetError(f"the review {location} is nested too deeply") from None
    except UnicodeDecodeError:
        raise BFDetError(f"the review {location} is not UTF-8: save it again as UTF-8") from None
    except ValueError as error:
        raise BFDetError(f"the review {location} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict) or (content and not content.keys() & Review.model_fields):
        raise BFDetError(f"{location} is not a review: save one from report.html")
    if isinstance(version := content.get("format_version"), int) and version > 1:
        raise BFDetError(f"the review {location} has format {version}, and this release reads 1: upgrade bfdet-ray")
    try:
        return Review.model_validate(content)
    except ValidationError as error:
        raise BFDetError(f"the review {location}: {clean(describe(error))}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    """JSON would keep the last of two decisions about one name, and say nothing."""
    seen: Row = {}
    for key, value in pairs:
        if seen.setdefault(name_key(key), value) != value:
            raise ValueError(f"'{clean(key)}' is given twice")
    return dict(pairs)


def as_bbox(box: Sequence[float]) -> list[float]:
    """COCO's x, y, width and height, which is how a review gives a box."""
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]
