"""Detectors from outside the package."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bfdet_ray
from bfdet_ray import BFDetError, load_config
from bfdet_ray.detectors import import_kind
from bfdet_ray.detectors.origin import find_origin
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.model_folder import TRUST_VARIABLE, publish_model
from bfdet_ray.training.job import publish_detector

ROOT = Path(__file__).parents[2]
EXAMPLE = "examples.faster_rcnn:FasterRcnn"
SMALL = """detector.backbone=resnet18 detector.image_size=96 detector.channels=32 detector.rois=32 base.steps=4
    base.batch_size=2 train.steps=2 train.batch_size=3 data.novel=cat,cup label.vocabulary=cat,cup label.preset=fast
    label.min_score=0.02 precision=float32"""
# It leaves a trace when it is run.
MINE = "open(__file__ + '.ran', 'w').close()\n\nclass Mine:\n    pass\n"


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """The file of `outside.mine:Mine`."""
    (package := tmp_path / "outside").mkdir()
    for name in ("__init__.py", "mine.py"):
        (package / name).write_text(MINE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv(TRUST_VARIABLE, raising=False)
    yield package / "mine.py"
    for name in ("outside", "outside.mine"):
        sys.modules.pop(name, None)


def test_the_page_shows_the_whole_example():
    example = (ROOT / "examples/faster_rcnn.py").read_text()
    assert f"```python\n{example}```" in (ROOT / "docs/detectors.md").read_text()
    assert len(example.splitlines()) < 100
    assert set(re.findall(r"bfdet_ray[\w.]*", example)) == {"bfdet_ray.detectors.plugin"}


@pytest.fixture
def jobs(monkeypatch):
    """The training jobs so far. They run in this process, since starting Ray Train twice would double the time."""
    done = []

    def train_here(run, job, places):
        learner, batches = job.start()
        losses = [learner.step(step, batches.share(step)) for step in range(job.steps)]
        learner.finish()
        publish_detector(learner.detector, job.config, job.course, job.steps, places.model)
        done.append(job)
        storage.write_json(places.summary, summary := {"steps": job.steps, "losses": losses})
        return summary

    monkeypatch.setattr("bfdet_ray.training.loop.train_detector", train_here)
    return done


def test_the_example_labels_photos_and_learns_from_them(cluster, jobs, photos, annotations, tmp_path, monkeypatch):
    places = f"output={tmp_path}", f"data.images={photos}", f"data.annotations={annotations}"
    result = bfdet_ray.train(load_config(None, [f"detector.kind={EXAMPLE}", *places, *SMALL.split()]))
    assert result.counts["cat"] and result.counts["cup"]
    assert json.loads(Path(result.labels).read_text())["info"]["track"] == "unverified"
    assert [job.course.names for job in jobs] == [["person", "spoon"], ["person", "spoon", "cat", "cup"]]

    monkeypatch.setenv(TRUST_VARIABLE, EXAMPLE)
    [found] = bfdet_ray.predict(result.model, photos / "coffee.png", min_score=0).values()
    assert found and all(0 <= x1 < x2 < 601 and 0 <= y1 < y2 < 401 for x1, y1, x2, y2 in (each.box for each in found))

    # Without the detector's own losses, L_BFDet moves the region head and the backbone, and leaves the proposer.
    learner, batches = jobs[-1].start()
    losses, rcnn = learner.detector.losses, learner.detector.rcnn
    monkeypatch.setattr(learner.detector, "losses", lambda *given: losses(*given)._replace(own={}))
    weights = rcnn.roi_heads.box_predictor.weight, rcnn.backbone.body.conv1.weight, rcnn.rpn.head.cls_logits.weight
    before = [each.clone() for each in weights]
    assert learner.step(0, batches.share(0))["bfdet"] > 0
    assert list(map(torch.equal, before, weights)) == [False, False, True]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("frozen-clip", "did you mean 'frozen_clip'"),
        ("outside/mine.py:Mine", "or your own module:Class"),
        ("outside.min:Mine", "needs a Python file outside/min.py: put its folder in PYTHONPATH"),
        ("outside.mine:Min", "defines no class Min, only Mine"),
    ],
)
def test_a_misspelt_kind_is_refused_without_running_anything(mine, photos, annotations, tmp_path, kind, message):
    program = "import sys, bfdet_ray.cli; print(bfdet_ray.cli.main(), {'torch', 'ray', 'outside'} & set(sys.modules))"
    settings = f"output={tmp_path}/run", f"data.images={photos}", f"data.annotations={annotations}"
    command = [sys.executable, "-c", program, "run", f"detector.kind={kind}", *settings]
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout == "1 set()\n" and message in done.stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class Mine(", "is not valid Python"),
        ("from outside import Mine", "defines no class Mine"),
        ("import absent_library\nclass Mine: ...", "cannot be imported: No module named 'absent_library'"),
        ("class Mine: ...", "must be a subclass of"),
        ("from bfdet_ray.detectors.plugin import *\nclass Mine(PluginDetector): ...", "must define begin, features"),
    ],
)
def test_a_faulty_plugin_is_told_what_it_lacks(mine, source, message):
    mine.write_text(source)
    with pytest.raises(BFDetError, match=message):
        import_kind("outside.mine:Mine")


def test_a_model_folder_runs_only_the_code_that_the_user_trusts(mine, tiny, photos, tmp_path, monkeypatch):
    card = {"kind": "outside.mine:Mine", "precision": "float32", "known": ["cat"], "learned": []}
    publish_model(tiny, folder := str(tmp_path / "sent"), card)
    monkeypatch.setenv(TRUST_VARIABLE, "outside.mine:MineToo")
    for use in (bfdet_ray.load, lambda model: bfdet_ray.predict(model, photos)):
        with pytest.raises(BFDetError, match=f"set {TRUST_VARIABLE}=outside.mine:Mine,"):
            use(folder)
    with pytest.raises(BFDetError, match=TRUST_VARIABLE), bfdet_ray.serve_detector(folder):
        pass
    with pytest.raises(BFDetError, match=r"ONNX is for owl and frozen_clip, not outside\.mine:Mine"):
        bfdet_ray.export(folder, tmp_path / "detector.onnx")
    assert not list(mine.parent.glob("*.ran"))

    monkeypatch.setenv(TRUST_VARIABLE, "other:Detector, outside.mine:Mine")
    with pytest.raises(BFDetError, match="must be a subclass"):
        bfdet_ray.load(folder)
    assert Path(f"{mine}.ran").exists()


def test_an_edit_changes_the_key_of_the_base_detector(mine, tiny_clips):
    settings = "data.images=. data.annotations=a.json detector.kind=outside.mine:Mine detector.backbone_weights=random"
    config = load_config(None, [*settings.split(), f"detector.clip={tiny_clips['vit']}"])
    first = find_origin(config).key
    mine.write_text(MINE)
    assert find_origin(config).key == first
    mine.write_text(f"{MINE}    prompt = '{{}}'\n")
    assert find_origin(config).key != first
