import pytest

from bfdet_ray.runtime.model_folder import publish_model

CARD = {"precision": "float32", "track": "pretrained", "mode": "guided", "known": ["person"], "learned": ["cat", "cup"]}


@pytest.fixture(scope="session")
def publish(tmp_path_factory):
    """Makes a `model/` of a detector's files."""

    def make(files, kind="owl"):
        folder = str(tmp_path_factory.mktemp("model"))
        publish_model(str(files), folder, CARD | {"kind": kind})
        return folder

    return make


@pytest.fixture(scope="session")
def model(publish, tiny):
    return publish(tiny)
