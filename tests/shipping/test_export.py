import json
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from PIL import Image

import bfdet_ray
from bfdet_ray import load_config
from bfdet_ray.cli import main
from bfdet_ray.data.coco import write_coco
from bfdet_ray.detectors.origin import find_origin
from bfdet_ray.detectors.suppression import MAX_DETECTIONS, choose
from bfdet_ray.runtime.seals import is_replaceable
from bfdet_ray.shipping.graph import choose_traceably
from tests.tiny import tiny_owl

ROOT = Path(__file__).parents[2]
CLASSES = ["cat", "Café table", "person"]
run_onnx = runpy.run_path(str(ROOT / "examples/run_onnx.py"))["detect"]


@pytest.fixture(params=["owlv2", "frozen_clip"])
def exportable(request, publish, tiny_clips, tmp_path):
    """OWLv2 pads its input. The tutorial's test exports OWL-ViT, which stretches it."""
    (files := tmp_path / "files").mkdir()
    if request.param == "owlv2":
        return publish(tiny_owl(files, "owlv2"))
    settings = ["data.images=.", "data.annotations=a.json", "detector.kind=frozen_clip", "detector.image_size=96"]
    settings += [f"detector.clip={tiny_clips['resnet']}", "detector.channels=32"]
    detector = find_origin(load_config(None, settings)).build()
    # Untrained heads score every box alike, and as background.
    torch.manual_seed(0)
    for layer in (*detector.proposer.outputs, detector.refiner.layers[-1], detector.region_head.layers[-1]):
        torch.nn.init.normal_(layer.weight, std=0.03)
    detector.region_head.layers[-1].bias[0] = 40
    detector.save(str(files))
    return publish(files, "frozen_clip")


def test_onnx_runtime_gives_torchs_detections(exportable, photos, tmp_path):
    file = bfdet_ray.export(exportable, tmp_path / "a.onnx", classes=CLASSES, min_score=0)
    session, model = onnxruntime.InferenceSession(file), bfdet_ray.load(exportable)
    assert str(ROOT).encode() not in Path(file).read_bytes()
    assert is_replaceable(file) and set(session.get_modelmeta().custom_metadata_map) >= {"bfdet", "bfdet_sha256"}
    for photo in photos.iterdir():
        # At the input's size, so that no rounding in a resize reorders a random model's near ties.
        image = Image.open(photo).resize((96, 64 if model.card["kind"] == "owl" else 96))
        ours, theirs = model.detect(image, CLASSES, 0), run_onnx(session, image)
        assert len(ours) == len(theirs) > 5
        for each in ours:
            rivals = [[score, *box] for name, score, box in theirs if name == each.name]
            assert (np.abs(np.subtract(rivals, [each.score, *each.box])) < [0.002, *[0.1] * 4]).all(1).any()


@pytest.mark.parametrize("seed", range(30))
def test_the_graph_suppresses_as_torch_does(seed):
    torch.manual_seed(seed)
    count, names, min_score = (1, 40, 400)[seed % 3], (1, 3, 25_000)[seed // 10], (0, 0.5)[seed % 2]
    corners = torch.rand(count, 2, 2).mul(1.4).sub(0.2).clamp(0, 1).sort(1).values.flatten(1)
    scores = torch.zeros(count, names)
    scores[:, -3:] = torch.rand(count, min(3, names)) ** 3
    chosen = choose_traceably(corners, scores, min_score)
    # In float64, as torchvision's offset for a late class would round the boxes.
    expected = choose(corners.double(), scores.double(), MAX_DETECTIONS, min_score)
    assert all(torch.equal(ours.double(), theirs.double()) for ours, theirs in zip(chosen, expected, strict=True))


@pytest.fixture
def run(photos, annotations, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run/labels").mkdir(parents=True)
    Path("run/labels/coco.json").write_bytes(annotations.read_bytes())
    Path("run/config.yaml").write_text(yaml.safe_dump({"data": {"images": str(photos)}}))


def test_labels_export_as_coco_and_yolo(run, photos, annotations):
    assert main(["export", "run", "--output", "out/mine.json"]) == 0
    assert json.loads(Path("out/mine.json").read_text()) == json.loads(annotations.read_text())
    assert main(["export", "run", "--format", "yolo"]) == 0
    bfdet_ray.export("out/mine.json", "again", format="yolo", images=photos)
    for folder in ("labels-yolo", "again"):
        number, *box = Path(folder, "labels/train/astronaut.txt").read_text().split()
        assert yaml.safe_load(Path(folder, "data.yaml").read_text())["names"][int(number)] == "person"
        assert [float(each) * 512 for each in box] == pytest.approx([192.5, 262.5, 345, 495])


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("run", "has no bfdet.json"),
        ("{model} --format coco", "has no labels/coco.json"),
        ("{model} --output detector.pt", "must be a .onnx file"),
        ("{model} --classes ,", "empty"),
        ("{model} --min-score 20", "from 0 to 1"),
        ("{model} --images photos", "only YOLO"),
        ("{two_stage}", "not centernet2"),
        ("run --format yolo --classes cat", "are for ONNX"),
        ("run/labels/coco.json --format yolo", "--images"),
    ],
)
def test_a_bad_export_is_one_line_before_the_model_loads(
    arguments, named, run, model, tiny, publish, capsys, monkeypatch
):
    monkeypatch.setattr("bfdet_ray.shipping.graph.Model", None)
    two_stage = "two_stage" in arguments and publish(tiny, "centernet2")
    assert main(["export", *arguments.format(model=model, two_stage=two_stage).split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert named in line


def test_an_export_replaces_only_what_bfdet_wrote(run, model, capsys):
    labels = Path("run/labels/coco.json")
    command = ["export", "run", "--format", "coco"]
    assert main(command) == main(command) == 0
    Path("labels.json").unlink()
    for year in (2020, 2021):
        write_coco(str(labels), {"info": {"year": year}}, [], [])
        assert main(command) == 0 and Path("labels.json").read_bytes() == labels.read_bytes()
    for name, arguments in (("labels.json", command), ("detector.onnx", ["export", model])):
        Path(name).write_text("mine")
        assert main(arguments) == 1 and Path(name).read_text() == "mine"
        assert "was not written by bfdet" in capsys.readouterr().err
