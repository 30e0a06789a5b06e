"""Ray Train, with a tiny random detector."""

import json
import shutil

import pytest
import safetensors.torch
import torch

import bfdet_ray
from bfdet_ray import BFDetError, load_config


@pytest.fixture(scope="module")
def train(cluster, photos, annotations, tiny):
    def run(output, *settings):
        data = [f"data.images={photos}", f"data.annotations={annotations}", "data.novel=cat,cup"]
        model = [f"detector.weights={tiny}", "precision=float32", "label.vocabulary=cat,cup", "label.min_score=0.02"]
        loop = ["train.steps=4", "train.batch_size=3", "train.checkpoint_every=2", "train.augment=flip"]
        bfdet_ray.train(load_config(None, [f"output={output}", *data, *model, "label.rivals=false", *loop, *settings]))
        losses = json.loads((output / "model/_DONE.json").read_text())["summary"]["losses"]
        return losses, safetensors.torch.load_file(output / "model/model.safetensors")

    return run


@pytest.fixture(scope="module")
def finished(train, tmp_path_factory):
    output = tmp_path_factory.mktemp("run")
    return output, *train(output)


@pytest.fixture
def output(finished, tmp_path):
    """The finished run's labels, without its training."""
    return shutil.copytree(finished[0], tmp_path / "run", ignore=shutil.ignore_patterns("model", "checkpoints"))


def test_two_workers_with_uneven_shares_and_no_cache_give_one_workers_losses(train, finished, output):
    losses, _ = train(output, "train.workers=2", "train.cache_gb=0")
    assert all(each["bfdet"] > 0 for each in losses)
    assert losses == [pytest.approx(each, rel=2e-3) for each in finished[1]]


def test_training_resumes_from_its_checkpoint(train, finished, output):
    shutil.copytree(finished[0] / "checkpoints", output / "checkpoints")
    # As if the run had been killed as it wrote its second checkpoint and Ray's list. The first gets a mark.
    file, last = sorted(output.glob("checkpoints/*/*/state.pt"))
    last.rename(f"{last}.0.partial")
    (file.parents[1] / "checkpoint_manager_snapshot.json").write_text('{"checkp')
    stored = torch.load(file)
    stored["history"][0]["mark"] = 1
    torch.save(stored, file)

    losses, weights = train(output)
    assert losses[0].pop("mark") == 1
    assert losses == finished[1]
    torch.testing.assert_close(weights, finished[2], rtol=0, atol=0)
    assert not list(output.rglob("*.partial"))


def test_the_control_sees_no_pseudo_label(train, output):
    (output / "metrics.json").write_text("{}")
    losses, _ = train(output, "train.bfdet_weight=0", "train.scope=all", "train.augment=jitter", "train.workers=2")
    assert [each["bfdet"] for each in losses] == [0] * 4
    assert not (output / "metrics.json").exists()  # It described another model.
    assert bfdet_ray.load(output).classes == ["person", "spoon"]


def test_a_workers_error_reaches_the_user_in_one_line(train, output):
    with pytest.raises(BFDetError, match=r"^training failed: training diverged at step \d.*\.png.*train\.rate"):
        train(output, "train.rate=1e30")
