import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage


@pytest.fixture(params=["", "file://"], ids=["path", "uri"])
def folder(request, tmp_path):
    return f"{request.param}{tmp_path}"


@pytest.mark.parametrize("name", ["deep/er/a.bin", "été #1?%20.bin", "a.gz"])
def test_bytes_are_stored_as_they_are_under_the_name_given(folder, tmp_path, name):
    storage.write_bytes(f"{folder}/{name}", b"content")
    assert (tmp_path / name).read_bytes() == storage.read_bytes(f"{folder}/{name}") == b"content"
    assert list(storage.list_files(folder)) == list(storage.list_files(f"{folder}/")) == [name]


def test_a_relative_path_starts_at_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    storage.write_bytes("12:30/a.bin", b"content")
    assert (tmp_path / "12:30/a.bin").read_bytes() == b"content"


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(folder):
    storage.write_bytes(f"{folder}/a.bin", b"old")
    with pytest.raises(KeyboardInterrupt), storage.open_write(f"{folder}/a.bin") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert storage.read_bytes(f"{folder}/a.bin") == b"old"
    assert list(storage.list_files(folder)) == ["a.bin"]


def test_a_stamp_changes_with_the_size_or_the_time(tmp_path):
    stamps = set()
    for content, time in [("a", 1), ("a", 1), ("b", 2), ("bb", 2)]:
        (tmp_path / "a").write_text(content)
        os.utime(tmp_path / "a", (time, time))
        stamps.add(storage.list_files(str(tmp_path))["a"])
    assert len(stamps) == 3


def test_links_are_followed_and_broken_ones_passed_over(tmp_path):
    (tmp_path / "a").touch()
    (tmp_path / "link").symlink_to("a")
    (tmp_path / "broken").symlink_to("gone")
    assert list(storage.list_files(str(tmp_path))) == ["a", "link"]


def test_a_file_name_that_is_not_utf8_is_named(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.jpg")).touch()
    with pytest.raises(BFDetError, match=r"caf\\xe9\.jpg.*rename"):
        storage.list_files(str(tmp_path))


def test_copy_and_delete(folder):
    storage.write_bytes(f"{folder}/from/sub/b", b"b")
    storage.write_bytes(f"{folder}/from/a", b"")
    storage.copy_folder(f"{folder}/from", f"{folder}/to")
    assert {name: storage.read_bytes(f"{folder}/to/{name}") for name in storage.list_files(f"{folder}/to")} == {
        "a": b"",
        "sub/b": b"b",
    }
    assert storage.is_folder(f"{folder}/from") and not storage.is_folder(f"{folder}/to/a")
    for name in ("from", "to/a", "never"):
        storage.delete(f"{folder}/{name}")
        assert not storage.exists(f"{folder}/{name}")
    assert list(storage.list_files(folder)) == ["to/sub/b"]


def test_json_round_trip(folder):
    storage.write_json(f"{folder}/a.json", {"names": ["été"]})
    assert storage.read_json(f"{folder}/a.json") == {"names": ["été"]}


@pytest.mark.parametrize("content", [b"", b"{", b"{}", b"[]", b"3", b"null", b"\xff", b'{"format_version": "1"}'])
def test_foreign_json_is_refused(tmp_path, content):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(BFDetError, match=r"a\.json is damaged"):
        storage.read_json(f"{tmp_path}/a.json")


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "a.json").write_text('{"format_version": 99}')
    with pytest.raises(BFDetError, match=r"format 99.*upgrade"):
        storage.read_json(f"{tmp_path}/a.json")


@pytest.mark.parametrize("rows", [[], [{"id": 1, "names": ["a"]}, {"id": 2, "names": []}]])
def test_rows_round_trip_with_a_version(tmp_path, rows):
    shard = storage.shard_path(str(tmp_path), 3)
    storage.write_rows(shard, rows, pa.schema({"id": pa.int64(), "names": pa.list_(pa.string())}))
    assert storage.read_rows(shard) == rows
    assert storage.read_rows(shard, ["id"]) == [{"id": row["id"]} for row in rows]
    assert pq.read_schema(shard).metadata[b"format_version"] == b"1"


def test_an_unknown_scheme_is_named():
    with pytest.raises(BFDetError, match="cannot open nowhere://bucket"):
        storage.exists("nowhere://bucket/a")


def test_fingerprints_depend_on_values_and_not_on_key_order():
    assert storage.fingerprint({"a": 1, "b": 2}) == storage.fingerprint({"b": 2, "a": 1})
    assert len({storage.fingerprint(*parts) for parts in [("ab", "c"), ("a", "bc"), (1,), ("1",), (None,), ()]}) == 6
