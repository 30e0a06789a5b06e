"""The error that users are meant to read."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class BFDetError(Exception):
    """A failure whose message names its cause in one line."""


class NoLabels(BFDetError):
    """A gate let nothing through."""


class Diverged(BFDetError):
    """A loss or a gradient is no longer finite."""


def describe(error: ValidationError, most: int = 5) -> str:
    """Each invalid field with its path, on one line."""
    problems = [
        ": ".join(filter(None, [".".join(map(str, item["loc"])), item["msg"].removeprefix("Value error, ")]))
        for item in error.errors()[:most]
    ]
    rest = error.error_count() - len(problems)
    return "; ".join(problems) + (f"; and {rest} more" if rest else "")


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def last_line(error: BaseException) -> str:
    """The cause at the end of a remote traceback. Ray Data follows it with advice of its own."""
    text = str(error)
    lines = re.findall(r"(?m)^[\w.]*Error(?:: .*)?$", text) or text.strip().splitlines() or [type(error).__name__]
    return lines[-1].strip().removeprefix(f"{__name__}.BFDetError: ")
