"""A download that carries on where it stopped, in this run or the next."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import requests
import urllib3

from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime import console, storage

T = TypeVar("T")
TIMEOUT = 60
# Seconds before each further try. A try that gets further than any before it starts the list again.
PAUSES = (1.0, 3.0, 10.0, 30.0)


class Interrupted(Exception):
    """A failure that another try may not meet."""


def remote_size(url: str) -> int | None:
    """The file's length in bytes, if the server gives it."""

    def ask() -> int | None:
        with _get(url, {}) as response:  # Some servers refuse HEAD. The body is not read.
            return _span(response)[1]

    return _retried(url, ask, lambda: 0)


def held_bytes(target: Path) -> int:
    """How much of `target` an earlier download has left."""
    return next((file.stat().st_size for file in (target, _part(target)) if file.exists()), 0)


def download(url: str, target: Path) -> None:
    """`target` appears only when it has the length that the server announced."""
    _retried(url, lambda: _continue(url, target), lambda: held_bytes(target))
    _part(target).replace(target)
    _version_file(target).unlink()


def _continue(url: str, target: Path) -> None:
    part, version_file = _part(target), _version_file(target)
    # One byte is asked for again, because a range that starts at the end of the file is an error.
    offset = max(0, held_bytes(target) - 1) if version_file.exists() else 0
    with _get(url, {"Range": f"bytes={offset}-"} if offset else {}) as response:
        start, size = _span(response)
        version = storage.fingerprint(url, size, response.headers.get("ETag") or response.headers.get("Last-Modified"))
        if response.status_code == 416 or (start and (start != offset or version != version_file.read_text())):
            part.unlink(missing_ok=True)
            version_file.unlink(missing_ok=True)
            raise Interrupted("the file has changed on the server, so it starts again")
        if offset and not start:
            console.say(f"{target.name}: the server cannot resume, so it starts again")
        with part.open("ab") as file, console.progress(target.name, size or 0, "B") as bar:
            file.truncate(start)
            version_file.write_text(version)
            bar.unit_scale = True
            bar.update(start)
            # Unlike iter_content, read1 hands over all that arrived before a connection broke.
            while block := response.raw.read1(2**20):
                file.write(block)
                bar.update(len(block))
    if size is not None and held_bytes(target) != size:
        raise Interrupted(f"{held_bytes(target):,} of {size:,} bytes arrived")


def _retried(url: str, attempt: Callable[[], T], progress: Callable[[], int]) -> T:
    furthest, failures = progress(), 0
    while True:
        try:
            return attempt()
        except (Interrupted, requests.RequestException, urllib3.exceptions.HTTPError) as error:
            if progress() > furthest:
                furthest, failures = progress(), 0
            if failures == len(PAUSES) or isinstance(error, ValueError | requests.exceptions.SSLError):
                raise BFDetError(f"cannot download {_shown(url)}: {_shown(_cause(error))}. A rerun resumes") from None
            console.say(f"{_shown(url)}: {_shown(_cause(error))}; trying again")
            time.sleep(PAUSES[failures])
            failures += 1


def _get(url: str, headers: dict[str, str]) -> requests.Response:
    # Ranges count the bytes as they are sent, so they must not be compressed on the way.
    response = requests.get(url, headers={"Accept-Encoding": "identity", **headers}, stream=True, timeout=TIMEOUT)
    status = response.status_code
    if status in (200, 206) or (status == 416 and headers):
        return response
    response.close()
    problem = f"the server answered {status} {response.reason}"
    if status >= 500 or status in (408, 429):
        raise Interrupted(problem)
    raise BFDetError(f"cannot download {_shown(url)}: {problem}")


def _span(response: requests.Response) -> tuple[int, int | None]:
    """Where in the file the body starts, and the whole file's length."""
    if response.status_code != 206:
        length = response.headers.get("Content-Length", "")
        return 0, int(length) if length.isdecimal() else None
    if span := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", "")):
        return int(span[1]), int(span[2])
    raise Interrupted("the server sent a part of the file without saying which")


def _cause(error: BaseException) -> str:
    """`Connection refused`, without the layers that requests wraps it in."""
    while not isinstance(error, Interrupted) and (inner := error.__cause__ or error.__context__):
        error = inner
    return one_line(error)


def _shown(text: str) -> str:
    """Without the password that a mirror's URL may hold."""
    return re.sub(r"://[^/\s]*@", "://", text)


def _part(target: Path) -> Path:
    return target.with_name(f"{target.name}.part")


def _version_file(target: Path) -> Path:
    return target.with_name(f"{target.name}.version")
