"""The quick faults, with a tiny random detector. benchmarks/faults.py does them all, with real models."""

import json
import subprocess

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.faults.rig import rig
from tests.faults.store import BUCKET

STEPS = 240


@pytest.fixture(scope="module")
def cloud(server, photos, annotations, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cloud")
    (images := folder / "images").mkdir()
    dataset = json.loads(annotations.read_text())
    for image in dataset["images"]:
        (images / image["file_name"]).write_bytes((photos / image["file_name"]).read_bytes())
    for number in range(100, 260):
        Image.open(photos / "coffee.png").rotate(number).reduce(4).save(images / f"{number}.jpg")
        dataset["images"].append({"id": number, "file_name": f"{number}.jpg"})
    (images / "train.json").write_text(json.dumps(dataset))
    with rig(server, folder) as made:
        data, model = made.upload(images, "photos"), made.upload(tiny, "tiny")
        settings = f"""data.images={data} data.annotations={data}/train.json data.novel=cat,cup detector.weights={model}
            data.val_share=0
            precision=float32 label.vocabulary=cat,cup label.min_score=0.02 label.rivals=false train.cache_gb=0
            train.workers=2 train.batch_size=2 train.steps={STEPS} train.checkpoint_every=40 train.augment=flip"""
        yield made, settings.split()


@pytest.fixture(scope="module")
def calm(cloud):
    made, settings = cloud
    made.start("calm", settings)
    made.finish()
    return made.result()


def test_a_run_on_s3_keeps_no_secret_and_its_model_predicts_from_a_fresh_process(cloud, calm, tmp_path):
    made, _ = cloud
    made.name = "calm"
    assert calm[2]["workers"] == 2 and len(made.keys(r"state\.pt$")) == 2
    secrets = [made.environment[name].encode() for name in ("AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN")]
    for content in [made.log.read_bytes(), *map(made.read, made.keys())]:
        assert not any(secret in content for secret in secrets)

    (tmp_path / "events.out.tfevents").write_bytes(made.stored("tensorboard/train/"))
    board = EventAccumulator(str(tmp_path)).Reload()
    assert {"loss/total", "loss/bfdet", "rate", "images_per_second", "data_wait_share"} < set(board.Tags()["scalars"])
    assert max(each.value for each in board.Scalars("rate")) == pytest.approx(1e-4, rel=0.05)

    places = f"s3://{BUCKET}/calm/model", f"s3://{BUCKET}/photos/coffee.png"
    said, _ = made.bfdet("predict", *places, "--min-score", "0.02", stdout=subprocess.PIPE).communicate()
    assert said.startswith("coffee.png: ") and "nothing" not in said


def test_a_run_with_kills_and_a_cut_upload_gives_the_same_labels_and_weights(cloud, calm):
    made, settings = cloud
    cuts, made.store.relay.cut_key = made.store.relay.cuts, b"state.pt"
    made.start("rough", settings)
    made.until_stored(r"regions-.*/part-\d+\.json$")
    made.kill(r"ray::Map")
    made.until_stored(r"state\.pt$")
    made.kill(r"ray::RayTrainWorker")
    made.until(lambda: json.loads(made.stored(r"attempts/count\.json$"))["checkpoint"])
    made.kill_driver()

    changed = made.bfdet("run", *settings, f"output=s3://{BUCKET}/rough", "train.tau=0.5", stderr=subprocess.PIPE)
    assert "train.tau was 0.02, and is 0.5" in changed.communicate()[1]
    made.start("rough", settings)
    made.finish()
    labels, weights, summary = made.result()
    assert made.store.relay.cuts == cuts + 1 and 0 < summary["resumed_at"] < STEPS
    assert labels == calm[0] and summary["losses"] == calm[2]["losses"]
    torch.testing.assert_close(weights, calm[1], rtol=0, atol=0)
