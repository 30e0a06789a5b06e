"""The kinds of value that settings take."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from bfdet_ray.data.names import MAX_NAMES, split_names
from bfdet_ray.errors import BFDetError, describe

# Stands for the `~` of the shipped configs' folders, so that a cluster can keep them all in a bucket.
HOME_VARIABLE = "BFDET_HOME"
CHECKPOINT_SUFFIXES = (".pth", ".pt")


def absolute(location: str) -> str:
    """Workers do not share the driver's working directory, and two spellings of a path are one input."""
    if re.search(r"://(?:[^/]*|[^/:]*:[^@]*)@", location):
        raise BFDetError("a location must hold no credentials; give them in the environment")
    if location.startswith("~/bfdet-") and os.environ.get(HOME_VARIABLE):
        location = os.environ[HOME_VARIABLE].rstrip("/") + location[1:]
    return location.rstrip("/") if "://" in location else os.path.realpath(os.path.expanduser(location))  # noqa: PTH111


def joined(folder: str, path: str) -> str:
    """`path` from `folder`, unless it is whole already."""
    if path.startswith(("/", "~")) or "://" in path:
        return path
    scheme, separator, rest = folder.rpartition("://")
    return scheme + separator + posixpath.normpath(f"{rest}/{path}")


def _model_source(name: str) -> str:
    is_path = name.startswith(("/", ".", "~")) or "://" in name or name.endswith(CHECKPOINT_SUFFIXES)
    return absolute(name) if is_path or os.path.isdir(name) else name  # noqa: PTH112


def _endpoint(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must look like http://HOST:PORT/v1")
    if parts.username or parts.password or parts.query:
        raise ValueError("must hold no credentials or query; put the key in BFDET_LLM_API_KEY")
    return url


Text = Annotated[str, Field(min_length=1)]
Location = Annotated[Text, AfterValidator(absolute)]
ModelSource = Annotated[Text, AfterValidator(_model_source)]
Endpoint = Annotated[str, AfterValidator(_endpoint)]
Names = Annotated[list[str], BeforeValidator(split_names), Field(max_length=MAX_NAMES)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
_NAMES = TypeAdapter(Names)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, validate_default=True
    )


def checked_names(names: Iterable[str] | str) -> list[str]:
    """Class names that were given outside the settings, under the same rules."""
    try:
        checked = _NAMES.validate_python(names if isinstance(names, str) else list(names))
    except ValidationError as error:
        raise BFDetError(f"bad classes: {describe(error)}") from None
    if not checked:
        raise BFDetError("the list of classes is empty")
    return checked
