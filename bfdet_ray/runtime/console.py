"""Progress and messages for the user, kept apart from what libraries print."""

from __future__ import annotations

import os
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, TextIO

from tqdm import tqdm

MOST_LISTED = 20

_terminal: TextIO | None = None


def _stream() -> TextIO:
    return _terminal or sys.stderr


def printable(line: str) -> str:
    """A name must not move the terminal's cursor."""
    if line.isprintable():
        return line
    return "".join(letter if _is_harmless(letter) else ascii(letter)[1:-1] for letter in line)


def _is_harmless(letter: str) -> bool:
    """Python's own test would also escape wide spaces, and the joiners that Persian needs."""
    return letter.isprintable() or letter in "\u200c\u200d" or unicodedata.category(letter) == "Zs"


def show(*lines: str) -> None:
    """A command's result, on standard output."""
    text, encoding = "\n".join(map(printable, lines)), sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def say(message: str) -> None:
    """One line, on standard error."""
    tqdm.write(printable(message), file=_stream())
    _stream().flush()


def say_first(prefix: str, lines: Sequence[str], others: str) -> None:
    """The start of a list, and then the number of `others`, such as "more, which the report lists"."""
    for line in lines[:MOST_LISTED]:
        say(f"{prefix} {line}")
    if len(lines) > MOST_LISTED:
        say(f"{prefix} {len(lines) - MOST_LISTED:,} {others}")


def progress(title: str, total: int, unit: str) -> tqdm:
    """A progress bar. In a log it moves rarely."""
    interval = 0.2 if _stream().isatty() else 30
    return tqdm(
        desc=f"{title:<14}", total=total, unit=unit, file=_stream(), mininterval=interval, miniters=1, smoothing=0
    )


@contextmanager
def divert_output(log: IO[bytes]) -> Iterator[None]:
    """Send all that this process and its children print to `log`. Ray prints from C++ too, hence the descriptors."""
    global _terminal
    streams = sys.stdout, sys.stderr
    for stream in streams:
        stream.flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    # Closing these closes the copies.
    with os.fdopen(saved[1], "wb"), os.fdopen(saved[2], "w", errors="backslashreplace") as terminal:
        # A notebook's or a test's stderr is not descriptor 2, and needs no rescue.
        _terminal = terminal if sys.stderr is sys.__stderr__ else sys.stderr
        for descriptor in saved:
            os.dup2(log.fileno(), descriptor)
        try:
            yield
        finally:
            _terminal = None
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                for stream, (descriptor, copy) in zip(streams, saved.items(), strict=True):
                    with suppress(OSError):
                        stream.flush()
                    os.dup2(nowhere.fileno(), descriptor)  # For what a full disk would not take.
                    stream.flush()
                    os.dup2(copy, descriptor)
