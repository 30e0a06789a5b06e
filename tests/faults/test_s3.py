"""Storage, access checks and leases on a real S3-compatible store."""

import json
import signal
import threading
import time

import pytest

from bfdet_ray import BFDetError, check, load_config
from bfdet_ray.data.images import UnreadableImage, load_photo, upright_size
from bfdet_ray.runtime import lease, s3, storage
from bfdet_ray.runtime.access import check_places
from tests.faults.store import BUCKET

ROOT = f"s3://{BUCKET}"


@pytest.mark.parametrize("name", ["deep/er/a.bin", "été #1?%20+.bin"])
def test_files_keep_their_names(store, name):
    storage.write_bytes(f"{ROOT}/names/{name}", b"content")
    assert storage.read_bytes(f"{ROOT}/names/{name}") == b"content"
    assert list(storage.list_files(f"{ROOT}/names")) == [name]
    storage.delete(f"{ROOT}/names")
    assert not storage.exists(f"{ROOT}/names/{name}")


def test_an_interrupted_write_leaves_the_old_object(store):
    storage.write_bytes(f"{ROOT}/whole/a", b"old")
    with pytest.raises(KeyboardInterrupt), storage.open_write(f"{ROOT}/whole/a") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert storage.read_bytes(f"{ROOT}/whole/a") == b"old" and list(storage.list_files(f"{ROOT}/whole")) == ["a"]


def test_an_upload_that_is_cut_short_is_sent_again(store):
    content, cuts, store.relay.cut_key = bytes(range(256)) * 50_000, store.relay.cuts, b"cut.bin"
    storage.write_bytes(f"{ROOT}/cut.bin", content)
    assert store.relay.cuts == cuts + 1 and storage.read_bytes(f"{ROOT}/cut.bin") == content


def test_a_file_over_the_limit_of_one_copy_is_moved_in_parts(store, monkeypatch):
    monkeypatch.setattr(s3, "LARGEST_COPY", 10)
    storage.write_bytes(f"{ROOT}/large/a", b"x" * 9_000_000)
    assert list(storage.list_files(f"{ROOT}/large")) == ["a"] and storage.info(f"{ROOT}/large/a").size == 9_000_000


def test_an_outage_is_waited_out_and_never_makes_a_photo_unreadable(store, photos, monkeypatch):
    storage.copy_folder(str(photos), f"{ROOT}/outage")
    store.relay.is_down = True
    threading.Timer(1.5, setattr, (store.relay, "is_down", False)).start()
    assert upright_size(f"{ROOT}/outage/coffee.png") == (600, 400)
    with pytest.raises(UnreadableImage, match="no such file"):
        load_photo(f"{ROOT}/outage/gone.png")
    monkeypatch.setattr(s3, "ATTEMPTS", 1)
    monkeypatch.setenv("AWS_TEST_WITHOUT_RETRIES", "1")  # Other variables give another connection.
    monkeypatch.setattr(store.relay, "is_down", True)
    with pytest.raises(OSError, match="AWS Error"):
        load_photo(f"{ROOT}/outage/coffee.png")


@pytest.mark.parametrize(
    ("user", "written", "problem"),
    [
        ("nobody", False, f"the bucket {BUCKET} refuses s3:ListBucket"),
        ("lister", False, f"the bucket {BUCKET} refuses s3:GetObject for {ROOT}/ready"),
        ("reader", True, f"the bucket {BUCKET} refuses s3:PutObject"),
    ],
)
def test_a_missing_permission_is_named(store, monkeypatch, user, written, problem):
    for name, value in store.environment(user).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(BFDetError, match=problem):
        check_places([f"{ROOT}/ready"], [f"{ROOT}/out"] * written)


@pytest.mark.parametrize(
    ("change", "bucket", "problem"),
    [
        ({}, "nowhere", "the bucket nowhere does not exist"),
        ({"AWS_SECRET_ACCESS_KEY": "mistyped"}, BUCKET, "does not accept the AWS credentials"),
        ({"AWS_PROFILE": "unheard-of"}, BUCKET, "unheard-of"),
    ],
)
def test_a_run_stops_before_any_work(store, photos, monkeypatch, change, bucket, problem):
    for name, value in change.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(BFDetError, match=problem) as caught:
        check(load_config(None, [f"data.images={photos}", f"output=s3://{bucket}/stopped"]))
    assert "mistyped" not in str(caught.value)


def test_credentials_that_only_boto3_finds_are_refused_before_any_work(store, tmp_path, monkeypatch):
    keys = f"aws_access_key_id = admin\naws_secret_access_key = {store.secrets['admin']}"
    (tmp_path / "boto").write_text(f"[Credentials]\n{keys}\n")
    monkeypatch.setenv("BOTO_CONFIG", str(tmp_path / "boto"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(BFDetError, match=f"boto3 reaches the bucket {BUCKET}, but pyarrow does not"):
        check_places(written=[f"{ROOT}/only-boto"])
    assert "Contents" not in store.client().list_objects_v2(Bucket=BUCKET, Prefix="only-boto")


def test_a_profiles_endpoint_is_passed_to_workers_without_any_key(store, tmp_path, monkeypatch):
    endpoint = store.environment()["AWS_ENDPOINT_URL"]
    (tmp_path / "config").write_text(f"[default]\nendpoint_url = {endpoint}\n")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert storage.worker_environment() == {"AWS_ENDPOINT_URL_S3": endpoint, "AWS_REGION": "us-east-1"}
    assert storage.exists(f"{ROOT}/ready")


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.15)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1.5)


@pytest.mark.parametrize("where", ["disk", "this machine", "another machine"])
def test_a_second_run_on_one_output_is_refused(store, hurried, photos, tmp_path, monkeypatch, where):
    output = str(tmp_path) if where == "disk" else f"{ROOT}/twice"
    config = load_config(None, [f"data.images={photos}", f"output={output}"])
    with lease.held(output):
        if where == "another machine":
            monkeypatch.setattr(lease, "_machine", lambda: "elsewhere")
        with pytest.raises(BFDetError, match="another run is using"):
            check(config)
    assert check(config).photos == 3


@pytest.mark.parametrize("on_interrupt", [signal.default_int_handler, signal.SIG_IGN], ids=["terminal", "background"])
def test_the_lease_of_a_silent_run_is_taken_over_and_that_run_stops(store, hurried, request, on_interrupt):
    before = signal.signal(signal.SIGINT, on_interrupt)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    thief = json.dumps({"token": "other", "machine": "elsewhere", "process": 1}).encode()
    with pytest.raises(BFDetError, match="another run has taken"), lease.held(f"{ROOT}/stolen"):
        storage.write_bytes(f"{ROOT}/stolen/.lock", thief)
        for _ in range(300):
            time.sleep(0.1)
    with lease.held(f"{ROOT}/stolen"):
        assert storage.read_json(f"{ROOT}/stolen/.lock")["token"] != "other"


def test_a_run_stops_if_the_one_that_took_its_lease_has_ended_already(store, hurried):
    with pytest.raises(BFDetError, match="another run has taken"), lease.held(f"{ROOT}/gone"):
        storage.delete(f"{ROOT}/gone/.lock")
        for _ in range(300):
            time.sleep(0.1)


@pytest.mark.parametrize("on_s3", [False, True])
def test_runs_that_share_a_stage_take_turns(store, hurried, tmp_path, on_s3):
    inside, seen = [], []

    def take_turn():
        with lease.held(f"{ROOT}/turns" if on_s3 else str(tmp_path), wait=True):
            inside.append(1)
            time.sleep(0.1)
            seen.append(len(inside))
            inside.pop()

    threads = [threading.Thread(target=take_turn) for _ in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert seen == [1] * 4
