"""Stored input and output, through pyarrow.fs. A file appears whole or not at all."""

from __future__ import annotations

import hashlib
import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime import s3

FORMAT_VERSION = 1
Row = dict[str, Any]
_LOCAL = fs.LocalFileSystem()


def _bucket(uri: str) -> tuple[fs.FileSystem, str]:
    try:
        if s3.is_s3(uri):
            return s3.filesystem(bucket := s3.split(uri)[0]), bucket
        return fs.FileSystem.from_uri(uri)
    except (pa.ArrowException, OSError) as error:
        raise BFDetError(f"cannot open {uri}: {one_line(error)}") from None


def resolve(location: str) -> tuple[fs.FileSystem, str]:
    """The file system and path. Only the bucket is parsed as a URI, so that `#`, `?` and `%` stay in file names."""
    scheme, is_uri, rest = location.partition("://")
    if not is_uri or location.startswith("/"):
        return _LOCAL, location if location.startswith("/") else str(Path(location).absolute())
    bucket, _, path = rest.partition("/")
    filesystem, root = _bucket(f"{scheme}://{bucket or '/'}")
    return filesystem, f"{root.rstrip('/')}/{path}"


def worker_environment() -> dict[str, str]:
    """What another node needs in its environment to reach the same store. It holds no secret."""
    return s3.environment()


def info(location: str) -> fs.FileInfo:
    filesystem, path = resolve(location)
    return filesystem.get_file_info(path)


def exists(location: str) -> bool:
    return bool(info(location).type != fs.FileType.NotFound)


def is_folder(location: str) -> bool:
    return bool(info(location).type == fs.FileType.Directory)


def list_files(folder: str) -> dict[str, str]:
    """Each file's path below `folder`, sorted, with a stamp that changes when the file does."""
    filesystem, path = resolve(folder)
    entries = filesystem.get_file_info(fs.FileSelector(path, recursive=True))
    start, stamps = len(path.rstrip("/")), {}
    try:
        while entries:  # Each entry is freed as it is read, since a folder may hold millions.
            if (entry := entries.pop()).is_file:
                stamps[entry.path[start:].lstrip("/")] = _stamp(entry)
    except UnicodeDecodeError as error:
        name = error.object.decode(errors="backslashreplace")
        raise BFDetError(f"the file name {name} is not UTF-8: rename the file") from None
    return {name: stamps[name] for name in sorted(stamps)}


def stamps(location: str | None) -> dict[str, str]:
    """What changes when a file does, or any file of a folder."""
    if not location:
        return {}
    return list_files(location) if is_folder(location) else {"": _stamp(info(location))}


def _stamp(entry: fs.FileInfo) -> str:
    return f"{entry.size}-{entry.mtime_ns}"


def open_read(location: str) -> pa.NativeFile:
    filesystem, path = resolve(location)
    return filesystem.open_input_file(path)


def read_bytes(location: str) -> bytes:
    with open_read(location) as file:
        return bytes(file.read())


@contextmanager
def open_write(location: str) -> Iterator[pa.NativeFile]:
    filesystem, path = resolve(location)
    if not s3.is_s3(location):  # S3 has no folders to make.
        filesystem.create_dir(str(PurePosixPath(path).parent))
    partial = f"{path}.{uuid.uuid4().hex[:8]}.partial"
    try:
        with filesystem.open_output_stream(partial, compression=None) as file:
            yield file
            size = None if file.closed else file.tell()
        if s3.is_s3(location) and (size or 0) > s3.LARGEST_COPY:
            s3.move_large(partial, path)
        else:
            filesystem.move(partial, path)
    except BaseException as error:
        if not s3.is_outage(error) and filesystem.get_file_info(partial).is_file:
            filesystem.delete_file(partial)
        raise


def write_bytes(location: str, content: bytes) -> None:
    with open_write(location) as file:
        file.write(content)


def delete(location: str) -> None:
    filesystem, path = resolve(location)
    if is_folder(location):
        filesystem.delete_dir(path)
    elif exists(location):
        filesystem.delete_file(path)


def copy_file(source: str, target: str) -> None:
    with open_read(source) as reader, open_write(target) as writer:
        writer.upload(reader, buffer_size=2**24)


def copy_folder(source: str, target: str) -> None:
    for name in list_files(source):
        copy_file(f"{source}/{name}", f"{target}/{name}")


def digest(location: str, length: int | None = None) -> str:
    """The SHA-256 of a file, or of its first `length` bytes."""
    summed = hashlib.sha256()
    with open_read(location) as file:
        end = file.size() if length is None else length
        while block := file.read(min(2**20, end - file.tell())):
            summed.update(block)
    return summed.hexdigest()


def write_json(location: str, content: Row) -> None:
    write_bytes(location, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1).encode())


def read_json(location: str) -> Row:
    try:
        content: Row = json.loads(read_bytes(location))
        check_version(location, content.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise BFDetError(f"{location} is damaged, or was not written by bfdet") from None
    return content


def check_version(location: str, version: int) -> None:
    if version > FORMAT_VERSION:
        raise BFDetError(f"{location} has format {version}, and this release reads {FORMAT_VERSION}: upgrade bfdet-ray")


def shard_path(folder: str, shard: int) -> str:
    return f"{folder}/part-{shard:06d}.parquet"


def write_rows(location: str, rows: list[Row], schema: pa.Schema) -> None:
    write_table(location, pa.Table.from_pylist(rows, schema))


def write_table(location: str, table: pa.Table) -> None:
    with open_write(location) as file:
        pq.write_table(table.replace_schema_metadata({"format_version": str(FORMAT_VERSION)}), file)


def read_rows(location: str, columns: list[str] | None = None) -> list[Row]:
    return list(read_table(location, columns).to_pylist())


def read_table(location: str, columns: list[str] | None = None) -> pa.Table:
    with open_read(location) as file:
        return pq.ParquetFile(file).read(columns, use_threads=False)


def fingerprint(*parts: object) -> str:
    """A short key for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
