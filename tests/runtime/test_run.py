from pathlib import Path
from unittest.mock import Mock

import pyarrow as pa
import pytest

from bfdet_ray.config import load_config
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.run import MARKER, Run


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("bfdet_ray.runtime.run.connect", Mock(side_effect=AssertionError("nothing here needs Ray")))
    with Run(load_config(None, [f"output={tmp_path}/run", "data.images=photos", "data.novel=été,no,007"])) as run:
        yield run


def publisher(text):
    def build(folder):
        storage.write_bytes(f"{folder}/coco.json", text.encode())
        return {}

    return Mock(side_effect=build)


def test_a_stage_is_built_once_and_a_rerun_sees_the_same_values(run):
    build = Mock(return_value={"size": (4, 3)})
    first = run.stage("index", [{"a": 1, "b": 2}], build)
    assert Run(run.config).stage("index", [{"b": 2, "a": 1}], build) == first
    assert first.summary == {"size": [4, 3]}
    build.assert_called_once_with(first.folder)


def test_a_changed_input_rebuilds_the_later_stages_and_keeps_the_old_results(run):
    build = Mock(return_value={})
    stages = [run.stage("regions", [run.stage("index", [setting], build)], build) for setting in (1, 2, 1)]
    assert stages[0] == stages[2]
    assert stages[0].key != stages[1].key and stages[0].folder != stages[1].folder
    assert build.call_count == 4
    assert run.stage("other", [1], build).key != run.stage("index", [1], build).key


def test_an_interrupted_stage_is_redone(run):
    def interrupted(folder):
        storage.write_bytes(f"{folder}/part", b"half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run.stage("index", [], interrupted)
    assert not list(Path(run.folder).rglob(MARKER))
    stage = run.stage("index", [], lambda folder: {"whole": True})
    assert stage.summary == {"whole": True}
    assert Path(stage.folder, MARKER).exists()


def test_a_published_file_is_always_that_of_the_latest_inputs(run):
    file = Path(run.folder, "labels/coco.json")
    for text, builds in [("a", 1), ("a", 0), ("b", 1), ("a", 1)]:
        build = publisher(text)
        run.stage("labels", [text], build, publishes="labels/coco.json")
        assert (file.read_text(), build.call_count) == (text, builds)
    file.unlink()
    run.stage("labels", ["a"], publisher("a"), publishes="labels/coco.json")
    assert file.read_text() == "a"


def test_a_half_replaced_file_is_not_taken_for_the_old_result(run):
    def interrupted(folder):
        publisher("b")(folder)
        raise KeyboardInterrupt

    run.stage("labels", ["a"], publisher("a"), publishes="labels/coco.json")
    with pytest.raises(KeyboardInterrupt):
        run.stage("labels", ["b"], interrupted, publishes="labels/coco.json")
    run.stage("labels", ["a"], publisher("a"), publishes="labels/coco.json")
    assert Path(run.folder, "labels/coco.json").read_text() == "a"


def test_a_stages_rows_are_found_by_image(run):
    stage, row = run.stage("index", [], lambda folder: {}), {"image_id": 7, "width": 4, "height": 3}
    storage.write_rows(storage.shard_path(stage.folder, 1), [row], pa.schema(dict.fromkeys(row, pa.int64())))
    assert stage.by_image(1) == {7: row}
    assert stage.by_image(1, ["width"]) == {7: {"image_id": 7, "width": 4}}


@pytest.mark.parametrize(
    ("file", "problem"),
    [
        ("", "is a file, not a folder"),
        ("config.yaml", "would overwrite its config.yaml"),
        ("labels/mine.txt", "would overwrite its labels"),
        ("run.json", "not written by bfdet"),
    ],
)
def test_somebody_elses_files_are_refused_and_left_alone(run, tmp_path, file, problem):
    theirs = Path(run.folder, file)
    theirs.parent.mkdir(parents=True, exist_ok=True)
    theirs.write_text("{}")
    before = storage.list_files(str(tmp_path))
    with pytest.raises(BFDetError, match=problem):
        run.claim_folder()
    assert storage.list_files(str(tmp_path)) == before


def test_a_run_takes_its_own_folder_again_and_its_saved_settings_load(run):
    storage.write_bytes(f"{run.folder}/notes.txt", b"no clash")
    run.claim_folder()
    run.save_config()
    run.claim_folder()
    assert load_config(f"{run.folder}/config.yaml") == run.config
