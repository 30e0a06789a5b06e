"""Photos are looked at once, and a run that has grown gives the labels of a fresh one."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import bfdet_ray
from bfdet_ray import BFDetError, load_config
from bfdet_ray.labelling import reuse


class Folder:
    """Numbered photos, each with one annotated box. `seen` lists those that the last command opened."""

    def __init__(self, root, picture, settings):
        self.root, self.picture, self.settings, self.boxes, self.seen, self.hidden = root, picture, settings, {}, [], []
        (root / "photos").mkdir()

    def path(self, number):
        return self.root / f"photos/{number:03d}: a.jpg"

    def add(self, *numbers, turn=0):
        for number in numbers:
            self.picture.rotate(5 * number + turn).save(self.path(number))
            self.boxes[number] = [number % 30, 5, 40, 40]

    def label(self, output, *settings):
        photos = list(enumerate(sorted(self.boxes)))  # So a new photo changes the ids of those after it.
        dataset = {
            "images": [{"id": own, "file_name": self.path(number).name} for own, number in photos],
            "categories": [{"id": 1, "name": "spoon"}],
            "annotations": [{"id": own, "image_id": own, "category_id": 1, "bbox": self.boxes[n]} for own, n in photos],
        }
        (self.root / "boxes.json").write_text(json.dumps(dataset))
        places = f"output={self.root}/{output} data.images={self.root}/photos data.annotations={self.root}/boxes.json"
        self.seen = []
        result = bfdet_ray.label(load_config(None, [*places.split(), *self.settings, *settings]))
        return result, json.loads(Path(result.labels).read_text())


@pytest.fixture
def folder(cluster, photos, tiny, tmp_path, monkeypatch):
    settings = f"""detector.weights={tiny} label.vocabulary=cat,cup label.min_score=0 label.rivals=false label.omega=0
        data.val_share=0 train.cache_gb=0"""
    made = Folder(tmp_path, Image.open(photos / "coffee.png").reduce(4), settings.split())
    map_photos = reuse.map_photos

    def watched(run, title, index, *rest, **options):
        shards = range(len(index.summary["shard_sizes"]))
        made.seen += [int(record["file_name"][:3]) for shard in shards for record in index.rows(shard)]
        for number in made.hidden:
            made.path(number).rename(tmp_path / str(number))
        return map_photos(run, title, index, *rest, **options)

    monkeypatch.setattr(reuse, "map_photos", watched)
    return made


def test_this_process_gives_the_labels_that_ray_does(folder, monkeypatch):
    folder.add(*range(40))
    on_ray = folder.label("ray")[1]["annotations"]
    monkeypatch.setattr("bfdet_ray.runtime.run.is_private", lambda _: True)
    here = folder.label("here")[1]["annotations"]
    assert (folder.root / "ray/logs").exists() and not (folder.root / "here/logs").exists()
    assert len(here) == len(on_ray) > 40
    for name, tolerance in (("image_id", 0), ("category_id", 0), ("score", 0.01)):  # Other threads round otherwise.
        ours, theirs = (sorted(each.get(name, 1) for each in labels) for labels in (here, on_ray))
        assert ours == pytest.approx(theirs, abs=tolerance)


@pytest.mark.parametrize("matcher", ["detector", "clip"])
def test_only_new_and_changed_photos_are_opened_and_the_labels_are_a_fresh_runs(folder, tiny_clips, matcher):
    if matcher == "clip":
        folder.settings += ["label.matcher=clip", f"vlm.model={tiny_clips['vit']}", f"vlm.dense={tiny_clips['resnet']}"]
    folder.add(*range(2, 70, 2))
    folder.label("grown")
    folder.add(1, 33, 99)
    folder.add(10, turn=90)
    folder.boxes[20] = [60, 30, 50, 50]
    del folder.boxes[40]
    result, grown = folder.label("grown")
    assert folder.seen == [1, 10, 20, 33, 99]
    assert result.photos == 36 and sum(result.counts.values()) > 36
    assert grown == folder.label("fresh")[1] and len(folder.seen) == 36
    assert not list(folder.root.glob("*/stages/regions-*/new"))


def test_no_row_comes_from_other_settings_or_from_a_deleted_stage(folder):
    folder.add(1, 2)
    folder.label("run")
    folder.add(3)
    folder.label("run", "detector.proposals=9")
    assert folder.seen == [1, 2, 3]
    del folder.boxes[1]
    assert folder.label("run", "detector.proposals=9")[0].photos == 2 and folder.seen == []
    shutil.rmtree(folder.root / "run/stages")
    folder.label("run")
    assert folder.seen == [2, 3]


def test_a_photo_that_was_gone_during_the_pass_is_tried_again(folder):
    def bring_back():
        while folder.hidden:
            (folder.root / str(number := folder.hidden.pop())).rename(folder.path(number))

    folder.add(1, 2, 3, 4)
    folder.hidden = [1, 2, 3]
    with pytest.raises(BFDetError, match="3 of 4 images cannot be read"):
        folder.label("run")
    bring_back()
    assert folder.label("run")[0].photos == 4

    folder.add(5)
    folder.hidden = [5]
    result, _ = folder.label("run")
    assert result.photos == 4 and "005: a.jpg" in result.skipped[0]
    bring_back()
    result, labels = folder.label("run")
    assert (folder.seen, result.photos, result.skipped) == ([5], 5, [])
    assert any(each["image_id"] == 4 and "score" in each for each in labels["annotations"])
