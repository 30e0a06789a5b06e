"""Callers of the store, on a real SeaweedFS. tests/faults has the store's own tests."""

import socket
import threading

import pytest
from botocore.exceptions import ClientError

from bfdet_ray import BFDetError, ask_llm, load_config
from bfdet_ray.cli import main
from bfdet_ray.runtime import lease, s3, storage
from tests.faults.store import BUCKET, WEED, seaweed
from tests.test_fetching import COCO, site  # noqa: F401

pytestmark = pytest.mark.skipif(not WEED, reason="needs SeaweedFS, from the conda environment")
ROOT = f"s3://{BUCKET}"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with seaweed(tmp_path_factory.mktemp("seaweed")) as store, pytest.MonkeyPatch.context() as patch:
        for name, value in store.environment().items():
            patch.setenv(name, value)
        yield store


def test_fetch_fills_a_bucket_and_a_rerun_brings_only_what_is_missing(store, site, tmp_path, monkeypatch, capsys):  # noqa: F811
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("BFDET_HOME", ROOT)
    root, command = f"{ROOT}/bfdet-data", ["fetch", "coco", "--mirror", site.url]
    assert main(command) == 0 and capsys.readouterr().out == f"coco is in {root}\n"
    storage.delete(f"{root}/coco/val2017/000000000001.jpg")
    site.asked.clear()
    assert main(command) == 0 and {name for name, _ in site.asked} == {"val2017.zip"}
    names = [f"coco/{name}" for name in storage.list_files(f"{root}/coco")]
    assert {name: storage.read_bytes(f"{root}/{name}") for name in names} == COCO
    assert not list(tmp_path.rglob("*.zip*"))


def test_ask_llm_names_a_missing_bucket_before_any_model_loads(store):
    with pytest.raises(BFDetError, match="the bucket missing does not exist"):
        ask_llm(None, "{text}", {"type": "integer"}, cache="s3://missing/answers")


def test_taking_a_lock_outlasts_an_outage(store, monkeypatch):
    passing, refused = store.relay._pass, threading.Semaphore(6)  # Both directions of three requests.

    def down_at_first(source, sink):
        return source.shutdown(socket.SHUT_RDWR) if refused.acquire(blocking=False) else passing(source, sink)

    monkeypatch.setattr(store.relay, "_pass", down_at_first)
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0.01)
    with lease.held(f"{ROOT}/outage"):
        assert not refused.acquire(blocking=False) and store.client().head_object(Bucket=BUCKET, Key="outage/.lock")


def test_a_lock_that_cannot_be_taken_is_one_line(store, monkeypatch):
    def unsupported(*_):
        raise ClientError({"Error": {"Code": "NotImplemented"}}, "PutObject")

    monkeypatch.setattr(lease._S3Lease, "_write", unsupported)
    with pytest.raises(BFDetError, match="conditional writes: NotImplemented"), lease.held(f"{ROOT}/plain"):
        pass
    monkeypatch.setattr(s3, "ATTEMPTS", 1)
    monkeypatch.setattr(store.relay, "is_down", True)
    with pytest.raises(BFDetError, match=f"cannot lock {ROOT}/plain: "), lease.held(f"{ROOT}/plain"):
        pass


def test_settings_come_from_a_bucket_as_the_reports_command_gives_them(store):
    storage.write_bytes(f"{ROOT}/settings/shared.yaml", b"seed: 4\ndata.images: /photos\n")
    storage.write_bytes(f"{ROOT}/settings/run/config.yaml", b"extends: ../shared.yaml\ntrain.steps: 7\n")
    config = load_config(f"{ROOT}/settings/run/config.yaml")
    assert (config.seed, config.train.steps) == (4, 7)
    with pytest.raises(BFDetError, match=r"cannot read the settings file .*/gone\.yaml"):
        load_config(f"{ROOT}/settings/gone.yaml")
