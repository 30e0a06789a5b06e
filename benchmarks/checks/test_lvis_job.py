"""The OV-LVIS job as users submit it: base training, the real LLM, two workers and mask evaluation, on a few photos."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
from pycocotools import mask as coco_masks

import bfdet_ray
from benchmarks.make_lvis_small import make_lvis_small
from bfdet_ray.runtime.cluster import KEEP_MEMORY, ONE_MACHINE, PRIVATE, SHORT_WAITS, _home_that_stops_cloud_probes

ROOT, PROGRAMS = Path(__file__).parents[2], Path(sys.executable).parent
# The gates are wide, so that so young a detector gives labels on any machine.
SHORT = """base.steps=30 base.warm_up=5 train.steps=4 train.warm_up=1 label.max_prompts=12 label.n_q=2
    label.min_score=0.02 label.omega=0.2 label.min_name_score=0.1"""
pytestmark = pytest.mark.realdata


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def submit(*arguments):
    """Start a head node on loopback, submit a job to it, and end every process of that node."""
    with _home_that_stops_cloud_probes() as home, tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | PRIVATE | KEEP_MEMORY | SHORT_WAITS | ONE_MACHINE | {"HOME": home}
        environment |= {
            "PATH": f"{PROGRAMS}:{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        start = f"ray start --head --block --num-cpus=2 --temp-dir={scratch} --port={free_port()} --disable-usage-stats"
        ports = [f"--dashboard-port={(port := free_port())}", f"--dashboard-agent-listen-port={free_port()}"]
        with Path(scratch, "head.log").open("w+") as log:
            head = psutil.Popen([*start.split(), *ports], env=environment, stdout=log, stderr=log)
        try:
            while "Ray runtime started" not in (said := Path(log.name).read_text()):
                assert head.poll() is None, said
                time.sleep(0.5)
            job = ["ray", "job", "submit", f"--address=http://127.0.0.1:{port}", "--working-dir", ".", "--", *arguments]
            return subprocess.run(job, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=3000)
        finally:
            for process in [*head.children(recursive=True), head]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            head.wait()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lvis")
    make_lvis_small(ROOT.parent / "shared/data", folder, photos=12, val_photos=4)
    places = f"data.root={folder}", f"output={folder}/run"
    done = submit("python", "jobs/train_lvis.py", "configs/lvis_small.yaml", *places, *SHORT.split())
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "training on" not in done.stdout  # Which it says when it takes fewer workers than the config's two.
    return folder


def test_the_job_trains_labels_and_scores_masks(folder):
    metrics = json.loads((folder / "run/metrics.json").read_text())
    assert (metrics["track"], metrics["mode"], metrics["trained_on_validation"]) == ("strict", "discover", False)
    assert metrics["mask"]["apr"] is not None and metrics["box"]["ap50"] > 0
    [model] = folder.glob("run/stages/base-*/model")
    base = json.loads((model.parent / "_DONE.json").read_text())["summary"]["losses"]
    assert base[-1]["total"] < base[0]["total"] / 2 and not any(each["bfdet"] for each in base)
    trained = json.loads((folder / "run/model/_DONE.json").read_text())["summary"]["losses"]
    assert any(each["bfdet"] > 0 for each in trained) and all(each["mask"] > 0 for each in trained)


def test_no_rare_annotation_or_name_reaches_training(folder):
    given = json.loads((folder / "lvis/lvis_v1_train.json").read_text())
    rare = {each["id"]: each["name"] for each in given["categories"] if each["frequency"] == "r"}
    assert any(each["category_id"] in rare for each in given["annotations"])
    rows = [row for shard in folder.glob("run/stages/index-*/*.parquet") for row in pq.read_table(shard).to_pylist()]
    assert rows and not {name for row in rows for name in row["names"]} & set(rare.values())
    assert not {each["category_id"] for row in rows for each in json.loads(row["annotations_json"])} & set(rare)
    card = json.loads((folder / "run/model/bfdet.json").read_text())
    answers = "".join(each.read_text() for each in (folder / "run/cache/llm").rglob("*.json")).lower()
    assert not set(card["known"]) & set(rare.values())
    assert card["learned"] and all(word in answers for name in card["learned"] for word in name.split())


def test_the_model_predicts_masks_for_any_names(folder):
    photo = next(folder.glob("coco/val2017/*.jpg"))
    [found] = bfdet_ray.predict(folder / "run", photo, "Person, yak", 0, folder / "found.json").values()
    written = json.loads((folder / "found.json").read_text())
    [image], first = written["images"], written["annotations"][0]
    assert found and {each.name for each in found} <= {"Person", "yak"} and first["segmentation"] == found[0].mask
    assert coco_masks.decode(found[0].mask).shape == (image["height"], image["width"])
