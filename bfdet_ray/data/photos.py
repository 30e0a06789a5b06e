"""Finding each record's photo and reading its size, in memory that hardly grows with the folder."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import compress, islice
from typing import TypeVar

import pyarrow as pa

from bfdet_ray.data.coco import image_paths
from bfdet_ray.data.images import WITHHELD, UnreadableImage, is_image_name, load_photo, upright_size
from bfdet_ray.data.problems import Findings, first_few
from bfdet_ray.data.source import Source, spelling
from bfdet_ray.runtime.storage import Row

THREADS, PER_TASK = 16, 64
# Threads only slow down work that takes less for each item, such as a header in the page cache. S3 takes more.
QUICK_SECONDS, SLACK_SECONDS = 1e-4, 0.01
SCHEMA = pa.schema(
    {"image_id": pa.int64(), "file_name": pa.string(), "stamp": pa.string(), "width": pa.int32(), "height": pa.int32()}
)
Item = TypeVar("Item")
Result = TypeVar("Result")


def readable_photos(source: Source, images: Sequence[Row], findings: Findings) -> pa.Table:
    """A row for each COCO image record that can be used. `findings` gets the reason for each of the others."""
    plain = ((each, each["file_name"]) for each in images)
    found = pair_records(source, images, findings) if source.annotations else plain

    def sound() -> Iterator[Row]:
        for photo in in_threads(lambda pair: _photo(source, *pair), found):
            if isinstance(photo, str):
                findings.skipped.append(photo)
            else:
                yield photo

    batches = (pa.RecordBatch.from_pylist(batch, SCHEMA) for batch in _batched(sound(), THREADS * PER_TASK))
    return pa.Table.from_batches(batches, SCHEMA)


def each_photo(photos: pa.Table) -> Iterator[Row]:
    """The rows, each with its `position`."""
    rows = (row for batch in photos.to_batches(THREADS * PER_TASK) for row in batch.to_pylist())
    return (row | {"position": position} for position, row in enumerate(rows))


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """In order. A future for each item would take 2 KB, and longer than reading a header does."""
    with ThreadPoolExecutor(THREADS) as threads:
        for batch in _batched(items, THREADS * PER_TASK):
            done = _while_quick(work, batch)
            yield from done
            rest = batch[len(done) :]
            tasks = _batched(rest, -(-len(rest) // THREADS))
            for results in threads.map(lambda task: [work(item) for item in task], tasks):
                yield from results


def _while_quick(work: Callable[[Item], Result], items: list[Item]) -> list[Result]:
    """The results of the first items, for as long as they come too fast for threads to help."""
    results, start = [], time.monotonic()
    for item in items:
        results.append(work(item))
        if time.monotonic() - start > SLACK_SECONDS + QUICK_SECONDS * len(results):
            break
    return results


def _batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def pair_records(source: Source, images: Sequence[Row], findings: Findings) -> Iterator[tuple[Row, str]]:
    """Each record that has a photo of its own, with the photo's path."""
    fitting = [source.candidates(image) for image in images]
    claims = Counter(names[0] for names in fitting if len(names) == 1)
    moved = []
    for image, names in zip(images, fitting, strict=True):
        paths = image_paths(image)
        if len(names) == 1 and (claims[names[0]] == 1 or names[0] == paths[0]):
            if names[0] not in paths and spelling(names[0]) != spelling(paths[0]):
                moved.append(f"{paths[0]} as {names[0]}")
            yield image, names[0]
            continue
        if len(names) == 1:
            reason = f"it fits only {names[0]}, as another record does"
        else:
            reason = f"it could be any of {first_few(names)}" if names else "no such image in the folder"
        findings.skipped.append(f"{source.images}/{paths[0]}: {reason} (image {image['id']} of {source.annotations})")
    if moved:
        findings.warnings.append(f"{source.annotations}: {len(moved):,} photos have other paths: {first_few(moved)}")


def size_problem(source: Source, image: Row, name: str, size: tuple[int, int]) -> str | None:
    """Why a record's boxes would not fit its photo, of this upright `size`."""
    declared = (image.get("width") or size[0], image.get("height") or size[1])
    if declared == size:
        return None
    cause = ": the annotator may have ignored its EXIF rotation" if declared == size[::-1] else ""
    return (
        f"{source.images}/{name}: it is {size[0]}x{size[1]} when upright, but annotated as {declared[0]}x{declared[1]} "
        f"(image {image['id']} of {source.annotations}){cause}"
    )


def repaired(skipped: Iterable[str]) -> list[str]:
    """The photos that were skipped because the system withheld them, and that it now gives."""

    def is_given(location: str) -> bool:
        try:
            upright_size(location)
        except UnreadableImage as error:
            return WITHHELD not in str(error)
        return True

    withheld = [line.partition(WITHHELD)[0] for line in skipped if WITHHELD in line]
    return list(compress(withheld, in_threads(is_given, withheld)))


def decodable(skipped: Iterable[str]) -> list[str]:
    """The photos that a pass over their pixels skipped, and that can now be read whole."""

    def is_read(location: str) -> bool:
        try:
            load_photo(location)
        except UnreadableImage:
            return False
        return True

    # A line is a location, a colon and a reason, and both may hold colons too.
    starts = (line[: colon.start()] for line in skipped for colon in re.finditer(": ", line))
    locations = [start for start in starts if is_image_name(start.rpartition("/")[2])]
    return list(compress(locations, in_threads(is_read, locations)))


def _photo(source: Source, image: Row, name: str) -> Row | str:
    """The photo's columns, with its upright size, or why it cannot be used."""
    try:
        size = upright_size(f"{source.images}/{name}")
    except UnreadableImage as error:
        return str(error)
    if problem := size_problem(source, image, name, size):
        return problem
    stamp = source.stamps[name]
    return {"image_id": image["id"], "file_name": name, "stamp": stamp, "width": size[0], "height": size[1]}
