import shutil
from unittest.mock import Mock

import pytest
import torch

from bfdet_ray import BFDetError
from bfdet_ray.training.checkpoints import Checkpoints


def test_a_checkpoint_of_a_later_release_is_refused(tmp_path):
    (tmp_path / "checkpoint_1").mkdir()
    torch.save({"format_version": 2}, tmp_path / "checkpoint_1/state.pt")
    checkpoints = Checkpoints(str(tmp_path))
    with pytest.raises(BFDetError, match=r"state\.pt has format 2.*upgrade"):
        checkpoints.load(checkpoints.latest(), None)


def test_the_latest_checkpoint_is_the_furthest_and_not_the_last_by_the_clock(tmp_path, monkeypatch):
    def report(_, checkpoint, checkpoint_dir_name, checkpoint_upload_fn, **__):
        checkpoint_upload_fn(checkpoint, checkpoint_dir_name)
        shutil.rmtree(checkpoint.path)

    monkeypatch.setattr("ray.train.report", report)
    checkpoints, learner = Checkpoints(str(tmp_path)), Mock(state_dict=dict)
    (by_clock := tmp_path / "checkpoint_2027-01-05_18-16-49.000000").mkdir()
    torch.save({"format_version": 1, "step": 10, "history": []}, by_clock / "state.pt")
    assert checkpoints.load(checkpoints.latest(), learner) == (10, [])
    for step in (1000, 20, 999):
        checkpoints.save(learner, step, [], rank=0)
    checkpoints.tidy()
    assert checkpoints.load(checkpoints.latest(), learner) == (1000, []) and len(list(tmp_path.iterdir())) == 2


def test_a_checkpoint_that_was_cut_short_is_passed_over_and_removed(tmp_path):
    checkpoints = Checkpoints(str(tmp_path))
    assert checkpoints.latest() is None
    for name in ("checkpoint_1/state.pt", "checkpoint_2/state.pt.0a1b2c3d.partial"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    assert checkpoints.latest() == "checkpoint_1"
    checkpoints.tidy()
    assert [each.name for each in tmp_path.iterdir()] == ["checkpoint_1"]
