"""What is wrong with the user's data, gathered so that it can be told all at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from bfdet_ray.errors import BFDetError

MOST_IN_A_LINE = 3


@dataclass
class Findings:
    """Each line names its file and record. Errors stop the run, and the rest do not."""

    errors: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(self, other: Findings) -> None:
        """A file that serves for both training and validation is not reported twice."""
        for kind, lines in vars(other).items():
            setattr(self, kind, list(dict.fromkeys([*getattr(self, kind), *lines])))

    def stop_on_errors(self) -> None:
        if self.errors:
            raise BadData(self)


class BadData(BFDetError):
    """Its message names the first errors, and `findings` holds everything."""

    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self.findings = findings

    def __str__(self) -> str:
        return first_few(self.findings.errors, "; ")


def first_few(items: Sequence[object], separator: str = ", ") -> str:
    rest = len(items) - MOST_IN_A_LINE
    return separator.join([*map(str, items[:MOST_IN_A_LINE]), *[f"and {rest:,} more"] * (rest > 0)])
