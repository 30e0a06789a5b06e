"""The tutorial's own commands, with a tiny detector, and then the service that they leave running."""

import io
import json
import re
import runpy
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import ray
import requests
import yaml
from PIL import ExifTags, Image
from pycocotools.coco import COCO

import bfdet_ray
from bfdet_ray.cli import main
from bfdet_ray.defaults import DETECTOR_KEY_VARIABLE
from tests.fake_llm import free_port

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/tutorial.md").read_text()


def follow(language, block, settings):
    """What a block prints. `bfdet` runs in this process, which has joined the cluster."""
    with redirect_stdout(printed := io.StringIO()):
        if language == "python":
            exec(block, {})
        for part in re.split(r"(?m)^(bfdet .*)$", block) if language == "sh" else []:
            if part.startswith("bfdet "):
                assert main(shlex.split(part)[1:] + settings * (".yaml" in part)) == 0, part
            else:
                print(subprocess.check_output(["sh", "-ec", part], text=True), end="")
    return printed.getvalue()


@pytest.fixture(scope="module")
def url(cluster):
    """Picked late, and after Ray has taken its own ports, so that it is still free."""
    return f"http://127.0.0.1:{free_port()}"


@pytest.fixture(scope="module")
def printed(url, photos, tiny, tmp_path_factory):
    settings = [f"detector.weights={tiny}", "label.rivals=false", "precision=float32", "train.steps=2"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("tutorial"))
        # On a running cluster, `serve` returns once it is up.
        patch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.delenv(DETECTOR_KEY_VARIABLE, raising=False)
        shutil.copytree(photos, "photos")
        blocks = re.findall(r"(?s)```(\w+)\n(.*?)```", PAGE.replace("8000", url.rpartition(":")[2]))
        try:
            yield [follow(*block, settings) for block in blocks]
        finally:
            stopped = bfdet_ray.stop_detector()
        assert stopped and not bfdet_ray.stop_detector()


def post(url, body, **options):
    return requests.post(f"{url}/detect", body, params=options)


def assert_same(ours, theirs, tolerance=0.01):
    """Two lists of (name, score, box). Rounding may swap a random model's near ties."""
    assert len(ours) == len(theirs) > 0
    for name, score, box in ours:
        rivals = [[100 * each[1], *each[2]] for each in theirs if each[0] == name]
        assert np.abs(np.subtract(rivals, [100 * score, *box])).max(1).min() < tolerance


def plain(detections):
    records = (each if isinstance(each, dict) else asdict(each) for each in detections)
    return [(each["name"], each["score"], each["box"]) for each in records]


def test_its_links_and_its_picture_exist():
    assert [link for link in re.findall(r"\]\((.+?)[#)]", PAGE) if not (ROOT / "docs" / link).exists()] == []


def test_the_review_reaches_the_model_and_the_exported_labels(printed):
    learned = set(json.loads(Path("runs/mine/model/bfdet.json").read_text())["learned"])
    assert "cup" in printed[1] and "flag" in printed[1] and "mug" in learned and not learned & {"cup", "flag"}
    assert set(yaml.safe_load(Path("yolo/data.yaml").read_text())["names"].values()) == learned
    assert len(list(Path("drawn").iterdir())) == 3


def test_python_the_command_and_the_service_agree(printed, url):
    model, written = bfdet_ray.load("runs/mine"), COCO("found.json")
    for number, image in written.imgs.items():
        file = Path("photos", image["file_name"])
        own = [(written.cats[a["category_id"]]["name"], a["score"], *a["bbox"]) for a in written.imgToAnns[number]]
        expected = plain(model.detect(file))
        assert_same([(name, score, (x, y, x + w, y + h)) for name, score, x, y, w, h in own], expected)
        assert_same(plain(post(url, file.read_bytes()).json()["detections"]), expected)
    assert_same(plain(json.loads(printed[-1])["detections"]), plain(model.detect("photos/coffee.png", "mug,spoon")))


def test_the_onnx_file_agrees_too(printed):
    detect, image = runpy.run_path(str(ROOT / "examples/run_onnx.py"))["detect"], Image.open("photos/coffee.png")
    image = image.resize((96, 96))  # The input's size, so that no rounding in a resize moves a box.
    expected = plain(bfdet_ray.load("runs/mine").detect(image, "mug,saucer,spoon"))
    assert_same(detect(onnxruntime.InferenceSession("detector.onnx"), image), expected, tolerance=0.2)


def test_requests_share_batches_keep_their_names_and_outlive_a_damaged_one(printed, url):
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    Image.open("photos/chelsea.png").resize((120, 80)).save("turned.jpg", exif=turned)
    body, model = Path("turned.jpg").read_bytes(), bfdet_ray.load("runs/mine")
    with ThreadPoolExecutor(24) as threads:
        bodies = [body[:-400] if number == 9 else body for number in range(24)]
        replies = list(threads.map(lambda n: post(url, bodies[n], classes=f"café {n},cat", min_score=0), range(24)))
    damaged = replies[9]
    assert damaged.status_code == 400 and damaged.json()["detail"].startswith("the image: ")
    answers = {number: reply.json() for number, reply in enumerate(replies) if reply is not damaged}
    for number, answer in answers.items():
        assert (answer["width"], answer["height"]) == (80, 120)
        assert_same(plain(answer["detections"]), plain(model.detect("turned.jpg", f"café {number},cat", 0)))
    assert max(answer["batch_size"] for answer in answers.values()) > 1


def test_a_huge_body_is_refused_and_the_service_goes_on(printed, url):
    assert post(url, (bytes(2**20) for _ in range(200))).status_code == 413
    assert requests.get(f"{url}/model").json()["classes"] == bfdet_ray.load("runs/mine").classes
    assert "/detect" in requests.get(f"{url}/openapi.json").json()["paths"]
