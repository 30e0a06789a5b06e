from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime.hub import ModelFiles, pin


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the hub, which has one revision of `files`, and records each request that leaves the machine."""
    hub = SimpleNamespace(files=["config.json", "model.safetensors", "model.bin"], online=[], folder=tmp_path / "abc")

    def snapshot_download(name, revision, allow_patterns, local_files_only):
        if not local_files_only:
            hub.online.append((name, revision))
            if not hub.files:
                raise OSError("Repository\nnot found")
            hub.folder.mkdir(exist_ok=True)
            for file in huggingface_hub.utils.filter_repo_objects(hub.files, allow_patterns=allow_patterns):
                (hub.folder / file).touch()
        if not hub.folder.exists():
            raise FileNotFoundError
        return str(hub.folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return hub


def test_a_model_is_downloaded_once_and_without_its_pickles(hub):
    assert pin("maker/model") == pin("maker/model") == ModelFiles("maker/model", "abc")
    assert {file.name for file in Path(pin("maker/model").folder).iterdir()} == {"config.json", "model.safetensors"}
    assert hub.online == [("maker/model", None)]


def test_another_node_downloads_the_pinned_revision(hub):
    assert ModelFiles("maker/model", "abc").folder == str(hub.folder)
    assert hub.online == [("maker/model", "abc")]


def test_a_download_that_stopped_before_the_weights_is_finished(hub):
    hub.folder.mkdir()
    (hub.folder / "config.json").touch()
    assert Path(pin("maker/model").folder, "model.safetensors").exists()


@pytest.mark.parametrize(
    ("files", "problem"),
    [([], "cannot download the model maker/model: Repository not found"), (["model.bin"], "no safetensors weights")],
)
def test_a_model_that_cannot_be_had_is_named(hub, files, problem):
    hub.files = files
    with pytest.raises(BFDetError, match=problem):
        pin("maker/model")


def test_a_folders_revision_follows_its_files(tmp_path):
    (tmp_path / "model.safetensors").write_text("one")
    first = pin(str(tmp_path))
    assert first == pin(str(tmp_path))
    assert first.folder == str(tmp_path)
    (tmp_path / "model.safetensors").write_text("another")
    assert pin(str(tmp_path)).revision != first.revision


def test_a_stored_folder_is_copied_here_once(tmp_path):
    (tmp_path / "model.safetensors").write_text("weights")
    files = pin(f"file://{tmp_path}")
    assert files.folder == files.folder != str(tmp_path)
    assert Path(files.folder, "model.safetensors").read_text() == "weights"


def test_a_folder_without_a_model_is_refused(tmp_path):
    (tmp_path / "model.bin").touch()
    with pytest.raises(BFDetError, match="holds no model"):
        pin(str(tmp_path))
    with pytest.raises(BFDetError, match="gone does not exist"):
        pin(f"{tmp_path}/gone")


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_a_timeout_of_years_is_cut_to_one_that_the_system_can_wait_for(hub, monkeypatch, name):
    monkeypatch.setattr(huggingface_hub.constants, name, 1_500_000_000)
    pin("maker/model")
    assert 3600 < getattr(huggingface_hub.constants, name) < 2**31 / 1000
