"""`train.labels`, and what becomes of `labels/coco.json`."""

import json

import pytest

from bfdet_ray import BFDetError
from bfdet_ray.data.names import name_key
from bfdet_ray.runtime import storage
from tests.data.made import coco, stages_in, write

BOX, OTHER = [2, 2, 10, 10], [20, 10, 10, 10]
PHOTOS = ["x/a.jpg", "y/a.jpg", "b.jpg"]


def labelled(folder, found, *settings):
    """The new labels, as (photo, name, box)."""
    write(folder, {"found.json": json.dumps(found)})
    with stages_in(folder, f"train.labels={folder}/found.json", *settings) as stages:
        written = json.loads(storage.read_bytes(f"{stages.labels.folder}/coco.json"))
    photos = {each["id"]: each["file_name"] for each in written["images"]}
    names = {each["id"]: each["name"] for each in written["categories"]}
    return [(photos[a["image_id"]], names[a["category_id"]], a["bbox"]) for a in written["annotations"] if "score" in a]


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "images", dict.fromkeys(PHOTOS))
    return tmp_path


def test_photos_are_paired_by_path_whatever_their_ids(folder, capsys):
    names = ["gone.jpg", "C:\\set\\y\\A.jpg", "x/a.jpg", "a.jpg"]
    found = coco(names, [(0, 1, BOX), (1, 1, BOX), (2, 2, OTHER), (3, 1, OTHER)])
    assert labelled(folder, found) == [("x/a.jpg", "dog", OTHER), ("y/a.jpg", "cat", BOX)]
    said = capsys.readouterr().err
    assert "gone.jpg: no such image" in said and "a.jpg: it could be any of x/a.jpg, y/a.jpg (image 3" in said


def test_labels_made_on_resized_photos_are_refused(folder):
    found = coco(["b.jpg"], [(0, 1, BOX)])
    found["images"][0] |= {"width": 80, "height": 60}
    with pytest.raises(BFDetError, match=r"b\.jpg: it is 40x30 when upright, but annotated as 80x60 .*found\.json"):
        labelled(folder, found)


def test_an_added_box_of_an_annotated_class_is_kept(folder, capsys):
    write(folder, {"mine.json": json.dumps(coco(["b.jpg"], [(0, 1, BOX)]))})
    found = coco(["b.jpg", "x/a.jpg"], [(0, 1, BOX), (0, 1, OTHER), (1, 1, BOX)])
    assert labelled(folder, found, "data.annotations=mine.json") == [("b.jpg", "cat", OTHER)]
    assert "1 photos have boxes but are not in this run: x/a.jpg" in capsys.readouterr().err


def test_edited_labels_are_kept_and_can_be_trained_on(folder, capsys):
    found, file = coco(["b.jpg"], [(0, 1, BOX)]), folder / "run/labels/coco.json"
    labelled(folder, found)
    labelled(folder, found, "label.min_score=0.1")
    assert not list(folder.glob("run/edited-*"))
    file.write_text(edited := file.read_text().replace('"cat"', '"yak"'))
    assert labelled(folder, found, "label.min_score=0.2") == [("b.jpg", "cat", BOX)]
    [kept] = folder.glob("run/edited-labels-*.json")
    assert kept.read_text() == edited and f"kept as {kept}" in capsys.readouterr().err
    with stages_in(folder, f"train.labels={kept}") as stages:
        assert stages.labels.summary["counts"] == {"yak": 1}


def test_the_models_card_has_the_labels_ids(folder, tiny, monkeypatch):
    def train(run, job, places):
        storage.write_json(f"{places.model}/bfdet.json", {"kind": "owl"})
        storage.write_json(places.summary, {})
        return {}

    monkeypatch.setattr("bfdet_ray.training.loop.train_detector", train)
    mine = coco(["b.jpg"], [(0, 7, BOX)], {7: "Bolt", 0: "nut", 90: "rivet"})
    found = coco(["b.jpg"], [(0, 1, OTHER), (0, 2, OTHER)], {1: "yak", 2: "bee"})
    write(folder, {"mine.json": json.dumps(mine), "found.json": json.dumps(found)})
    given = "data.annotations=mine.json", f"train.labels={folder}/found.json", f"detector.weights={tiny}"
    with stages_in(folder, *given, "data.novel=rivet") as stages:
        card = storage.read_json(f"{stages.model.folder}/bfdet.json")
    categories = json.loads((folder / "run/labels/coco.json").read_text())["categories"]
    ids = {"bolt": 7, "nut": 0, "bee": 91, "yak": 92}
    assert card == {"kind": "owl", "category_ids": ids} and ids == {name_key(c["name"]): c["id"] for c in categories}
