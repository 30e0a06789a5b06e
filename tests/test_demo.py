"""The whole pipeline on the real models, traced inside a network that has only loopback."""

import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys
import uuid
from contextlib import suppress

import psutil
import pytest
from PIL import Image

from bfdet_ray import load_config
from bfdet_ray.runtime.cluster import MOST_WITHOUT_RAY
from bfdet_ray.runtime.hub import pin

# CI names the command of its wheel, which is installed outside the checkout.
BFDET = [os.environ["BFDET_COMMAND"]] if "BFDET_COMMAND" in os.environ else [sys.executable, "-m", "bfdet_ray"]
ISOLATE = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "isolated"]
TRACE = ["strace", "--follow-forks", "--seccomp-bpf", "-qq", "--trace=connect,sendto,sendmsg,sendmmsg", "--output"]
ADDRESS = re.compile(r'htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"')


def can_trace():
    return all(map(shutil.which, ("unshare", "ip", "strace"))) and not subprocess.run([*ISOLATE, "true"]).returncode


def marked_processes(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if mark in process.cwd():
                found.append(process.cmdline())
    return found


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    defaults = load_config(None, ["data.images=."])
    for model in (defaults.detector.weights, defaults.vlm.model, defaults.llm.model):
        pin(model)
    return traced(tmp_path_factory.mktemp(uuid.uuid4().hex), "demo")


def traced(folder, *arguments):
    # The product must keep itself private, with no help from the environment.
    # OpenCV, which the lvis package imports, leaves a library path that would reach strace.
    helping = re.compile("RAY_|GLOO_|AWS_|HF_HUB_OFFLINE|LD_LIBRARY_PATH")
    plain = {name: value for name, value in os.environ.items() if not helping.match(name)}
    command = [*BFDET, *arguments]
    if can_trace():
        command = [*ISOLATE, *TRACE, "trace.txt", *command]
    # strace waits for every descendant, so one that is left behind also shows as a time-out.
    done = subprocess.run(command, cwd=folder, env=plain, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    return folder, done


def test_it_finds_objects_that_nobody_named(demo):
    run = demo[0] / "runs/demo"
    dataset = json.loads((run / "labels/coco.json").read_text())
    names = {each["id"]: each["name"] for each in dataset["categories"]}
    files = {each["id"]: each["file_name"] for each in dataset["images"]}
    found = {(files[a["image_id"]], names[a["category_id"]]): a["evidence"] for a in dataset["annotations"]}
    assert found["chelsea.png", "cat"]["suggestion"]["scene"]
    assert found["astronaut.png", "person"]["name_from"] == "known names"
    assert any(file == "coffee.png" and name.endswith(("cup", "mug")) for file, name in found)
    assert "cat" in json.loads((run / "model/bfdet.json").read_text())["learned"]
    assert json.loads((run / "metrics.json").read_text())["mode"] == "discover"
    assert (run / "report.html").read_text().count("data:image/jpeg") == 5
    assert list(run.glob("checkpoints/*/*/state.pt"))


def test_it_shows_progress_and_a_summary_and_none_of_rays_noise(demo):
    folder, done = demo
    assert "cat 1" in done.stdout and "report.html" in done.stdout
    assert [line for line in done.stderr.splitlines() if line.strip() and "%|" not in line] == []
    assert "Ray" in next(folder.glob("runs/demo/logs/*.log")).read_text()


def test_its_model_finds_the_cat(demo):
    command = [*BFDET, "predict", "runs/demo", "runs/demo/photos/chelsea.png", "--classes", "cat,dog"]
    assert subprocess.check_output(command, cwd=demo[0], text=True).startswith("chelsea.png: cat")


def test_it_leaves_no_process_behind(demo):
    assert marked_processes(demo[0].name) == []


@pytest.mark.skipif(not can_trace(), reason="needs strace, ip and network namespaces")
def test_it_opens_no_connection_beyond_this_machine(demo):
    assert_private(demo[0])


@pytest.mark.skipif(not can_trace(), reason="needs strace, ip and network namespaces")
def test_only_a_large_folder_starts_ray_data_which_is_as_private(tiny, tmp_path):
    (tmp_path / "photos").mkdir()
    settings = ["label", "data.images=photos", f"detector.weights={tiny}", "label.vocabulary=cat", "label.min_score=0"]
    settings += ["label.rivals=false", "label.omega=0"]  # A random model passes no gate.
    for number in range(MOST_WITHOUT_RAY):
        Image.new("RGB", (32, 32), (number, 0, 0)).save(tmp_path / f"photos/{number}.png")
    traced(tmp_path, *settings, "output=small")
    assert not (tmp_path / "small/logs").exists() and not ADDRESS.search((tmp_path / "trace.txt").read_text())
    Image.new("RGB", (32, 32), "blue").save(tmp_path / "photos/last.png")
    traced(tmp_path, *settings, "output=large")
    assert "Dataset" in next(tmp_path.glob("large/logs/*.log")).read_text()
    assert_private(tmp_path)


def assert_private(folder):
    targets = set(ADDRESS.findall((folder / "trace.txt").read_text()))
    assert len(targets) > 5
    addresses = {(ipaddress.ip_address(host.removeprefix("::ffff:")), port) for port, host in targets}
    # A resolver on loopback would pass the question on.
    assert {(host, port) for host, port in addresses if not host.is_loopback or port == "53"} == set()
