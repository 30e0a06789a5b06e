import json
from pathlib import Path

import pytest
import torch

from bfdet_ray.detectors.blueprint import Blueprint
from bfdet_ray.detectors.hosts import host_class
from bfdet_ray.detectors.lessons import Course
from bfdet_ray.vlm.text import TextTower
from tests.detectors.hosts.plain import KNOWN, Reader


@pytest.fixture(scope="session")
def reader(tiny_clips):
    return Reader(tiny_clips["vit"])


@pytest.fixture(scope="session")
def tower(tiny_clips, reader):
    tower = TextTower(json.loads(Path(tiny_clips["vit"], "open_clip_config.json").read_text())["model_cfg"])
    assert not tower.model.load_state_dict(reader.model.state_dict(), strict=False).missing_keys
    return tower


@pytest.fixture
def build(tower, monkeypatch):
    """Makes a host that has begun a course, in evaluation mode so that BARON drops no words."""

    def build(name, variant="coco", kind="faster_rcnn_c4", backbone="resnet50", captioned=False, head=None, **course):
        blueprint = Blueprint(kind, name, variant, backbone, "", False, 800, 256, 512, {}, captioned)
        host = host_class(name, captioned)(blueprint, tower)
        if head:
            host.attach(torch.nn.Identity(), head)
        host.begin(Course(**{"known": KNOWN, **course}))
        return host.eval()

    monkeypatch.setattr("bfdet_ray.vlm.clip.best_device", lambda: torch.device("cpu"))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield build
