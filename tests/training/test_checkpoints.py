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
