import dataclasses
import hashlib
import io
import random
import shutil
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bfdet_ray.data import archives, download
from bfdet_ray.errors import BFDetError
from bfdet_ray.fetching import fetch
from bfdet_ray.runtime import storage

seeded = settings(
    max_examples=25, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
PHOTOS = {
    split: {f"{split}/{number:012d}.jpg": random.Random(f"{split}{number}").randbytes(500) for number in range(3)}
    for split in ("train2017", "val2017")
}
ANNOTATIONS = {name: name.encode() * 20 for name in archives.COCO_ANNOTATIONS.files}
LVIS = {f"lvis_v1_{split}.json": split.encode() * 50 for split in ("train", "val")}
COCO = {f"coco/{name}": content for name, content in (PHOTOS["train2017"] | PHOTOS["val2017"] | ANNOTATIONS).items()}


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return file.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site, name = self.server, self.path.rpartition("/")[2]
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if site.ranges else 0
        site.asked.append((name, start))
        if site.errors or name not in site.files or start >= len(site.files[name]):
            return self.send_error(site.errors.pop(0) if site.errors else 416 if name in site.files else 404)
        content = site.files[name]
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        if site.lengths:
            self.send_header("Content-Length", str(len(content) - start))
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.end_headers()
        self.wfile.write(content[start:][: site.cuts.pop(0) if site.cuts else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    """A mirror. It breaks off its next answers after `cuts` bytes, or answers with `errors`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/data"
        server.asked, server.cuts, server.errors, server.ranges, server.lengths = [], [], [], True, True
        server.files = {
            "annotations_trainval2017.zip": zipped(ANNOTATIONS | {"annotations/person_keypoints_val2017.json": b"{}"}),
            **{f"{split}.zip": zipped({f"{split}/": b""} | photos) for split, photos in PHOTOS.items()},
            **{f"{name}.zip": zipped({name: content}) for name, content in LVIS.items()},
        }
        monkeypatch.setattr(download, "PAUSES", (0, 0, 0))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        # Even a call without a mirror stays on this machine.
        for dataset, official in archives.DATASETS.items():
            local = tuple(dataclasses.replace(archive, url=f"{server.url}/{archive.name}") for archive in official)
            monkeypatch.setitem(archives.DATASETS, dataset, local)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def laid_out(root):
    names = [name for name in storage.list_files(str(root)) if not name.startswith((".fetched/", ".downloads/lock"))]
    return {name: (root / name).read_bytes() for name in names}


def names_asked(site):
    names = {name for name, _ in site.asked}
    site.asked.clear()
    return names


def test_the_datasets_share_their_photos_and_a_rerun_does_only_what_is_missing(site, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    root = tmp_path / "bfdet-data"
    assert fetch("coco", mirror=f"{site.url}/") == str(root)
    assert laid_out(root) == COCO
    names_asked(site)
    fetch("lvis", root, site.url)
    assert names_asked(site) == {"lvis_v1_train.json.zip", "lvis_v1_val.json.zip"}
    whole, stamps = laid_out(root), storage.list_files(f"{root}/coco/val2017")
    assert whole == COCO | {f"lvis/{name}": content for name, content in LVIS.items()}
    fetch("coco", root, site.url)
    assert not site.asked
    (root / "coco/val2017/000000000001.jpg").unlink()
    (root / "lvis/lvis_v1_val.json").write_text("cut")
    fetch("lvis", root, site.url)
    assert (laid_out(root), names_asked(site)) == (whole, {"val2017.zip", "lvis_v1_val.json.zip"})
    assert storage.list_files(f"{root}/coco/val2017")["000000000000.jpg"] == stamps["000000000000.jpg"]


def test_files_and_archives_that_the_user_has_are_not_downloaded(site, tmp_path):
    for name, content in ANNOTATIONS.items():
        storage.write_bytes(f"{tmp_path}/coco/{name}", content)
    storage.write_bytes(f"{tmp_path}/.downloads/train2017.zip", site.files["train2017.zip"])
    fetch("coco", tmp_path, site.url)
    assert (laid_out(tmp_path), names_asked(site)) == (COCO, {"val2017.zip"})


def test_the_root_may_be_a_uri(site, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert fetch("coco", f"file://{tmp_path}/root/", site.url) == f"file://{tmp_path}/root"
    assert laid_out(tmp_path / "root") == COCO


@seeded
@given(cuts=st.lists(st.integers(2, 600), max_size=8))
def test_a_download_resumes_wherever_it_breaks(site, tmp_path_factory, cuts):
    target, content = tmp_path_factory.mktemp("download") / "a.zip", site.files["val2017.zip"]
    site.cuts, site.asked = list(cuts), []
    download.download(f"{site.url}/val2017.zip", target)
    assert laid_out(target.parent) == {"a.zip": content}
    starts = [start for _, start in site.asked]
    assert starts == [sum(cuts[:count]) - count for count in range(len(starts))]


@pytest.mark.parametrize("change", ["none", "no ranges", "same length", "shorter"])
def test_a_later_run_resumes_only_the_same_file(site, tmp_path, change):
    url, target = f"{site.url}/val2017.zip", tmp_path / "a.zip"
    site.cuts = [900, 0, 0, 0]
    with pytest.raises(BFDetError, match=r"cannot download http.*val2017\.zip.*A rerun resumes"):
        download.download(url, target)
    assert not target.exists()
    site.ranges = change != "no ranges"
    content = site.files["val2017.zip"]
    site.files["val2017.zip"] = {"same length": content[::-1], "shorter": b"short"}.get(change, content)
    download.download(url, target)
    assert target.read_bytes() == site.files["val2017.zip"]
    assert (site.asked[-1][1] > 0) == (change == "none")


def test_a_busy_server_that_gives_no_lengths_will_do(site, tmp_path):
    site.errors, site.lengths = [503, 429], False
    fetch("coco", tmp_path, site.url)
    assert laid_out(tmp_path) == COCO


def test_a_missing_archive_is_named_before_any_download_and_without_the_password(site, tmp_path):
    del site.files["train2017.zip"]
    with pytest.raises(BFDetError, match=rf"{site.url}/train2017\.zip: the server answered 404"):
        fetch("coco", tmp_path, site.url.replace("://", "://me:secret@"))
    assert not laid_out(tmp_path)


def test_too_little_disk_is_said_before_any_download(site, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=sum(map(len, COCO.values()))))
    with pytest.raises(BFDetError, match=r"needs .* GB more in .* GB free"):
        fetch("coco", tmp_path, site.url)
    assert not laid_out(tmp_path)


BAD_ARCHIVES = [
    ("val2017.zip", b"<html>Sign in</html>", "not a zip file"),
    ("val2017.zip", zipped({"val2017/a.jpg": b"pixels"}, zipfile.ZIP_STORED).replace(b"pixels", b"pixelz"), "CRC"),
    ("val2017.zip", zipped(PHOTOS["train2017"]), r"lacks val2017/\*\.jpg"),
    ("lvis_v1_val.json.zip", zipped({"other.json": b"{}"}), r"lacks lvis_v1_val\.json"),
    ("val2017.zip", zipped(PHOTOS["val2017"] | {"val2017/../../../a.jpg": b"x"}), "leads out of the folder"),
]


@pytest.mark.parametrize(("name", "content", "problem"), BAD_ARCHIVES, ids=[case[2] for case in BAD_ARCHIVES])
def test_a_bad_archive_is_named_and_downloaded_again(site, tmp_path, name, content, problem):
    good, site.files[name] = site.files[name], content
    with pytest.raises(BFDetError, match=f"^{name} is damaged.*{problem}"):
        fetch("lvis", tmp_path / "root", site.url)
    assert not list(tmp_path.rglob("*.jpg"))
    site.files[name] = good
    fetch("lvis", tmp_path / "root", site.url)
    assert len(laid_out(tmp_path / "root")) == 8


@settings(seeded, max_examples=200)
@given(place=st.integers(0, 10_000), bit=st.integers(0, 7))
def test_a_flipped_bit_never_reaches_the_data(tmp_path_factory, place, bit):
    root = tmp_path_factory.mktemp("flip")
    content = bytearray(zipped({"lvis_v1_val.json": LVIS["lvis_v1_val.json"]}))
    content[place % len(content)] ^= 1 << bit
    (root / "a.zip").write_bytes(content)
    try:
        archives.unpack(archives.LVIS_VAL, root / "a.zip", str(root), {}, official=False)
    except BFDetError:
        assert not laid_out(root)
    else:
        assert laid_out(root) == {"lvis/lvis_v1_val.json": LVIS["lvis_v1_val.json"]}


def test_official_files_must_have_their_checksums(site, tmp_path):
    with pytest.raises(BFDetError, match="SHA-256 is not the published one"):
        fetch("coco", tmp_path)
    archives.DATASETS["coco"] = tuple(
        dataclasses.replace(archive, sha256=hashlib.sha256(site.files[archive.name]).hexdigest())
        for archive in archives.DATASETS["coco"]
    )
    fetch("coco", tmp_path)
    assert laid_out(tmp_path) == COCO


def test_wrong_calls_are_explained(site, tmp_path):
    (tmp_path / "file").touch()
    for dataset, root, mirror, problem in [
        ("voc", tmp_path, site.url, "choose coco or lvis"),
        ("coco", tmp_path, "127.0.0.1/data", "starts with http"),
        ("coco", tmp_path / "file", site.url, "cannot fetch into .*file"),
    ]:
        with pytest.raises(BFDetError, match=problem):
            fetch(dataset, root, mirror)
    with FileLock(tmp_path / ".downloads/lock"), pytest.raises(BFDetError, match="another fetch"):
        fetch("coco", tmp_path, site.url)


def test_importing_loads_nothing_slow():
    code = "import sys, bfdet_ray.fetching; assert not {'requests', 'filelock', 'torch', 'ray'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
