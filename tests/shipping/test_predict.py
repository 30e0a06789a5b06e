import errno
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import bfdet_ray
from bfdet_ray import BFDetError
from bfdet_ray.cli import main
from bfdet_ray.data.images import load_photo
from bfdet_ray.detectors.detecting import Wanted, detect_photos


@pytest.fixture
def folder(photos, tmp_path, monkeypatch):
    """Forty small photos, with the same names in two folders, and one that is damaged."""
    monkeypatch.chdir(tmp_path)
    image = Image.open(photos / "coffee.png").resize((90, 60))
    for number in range(40):
        (file := Path("photos", f"day {number % 2}", f"café #{number // 2}.PNG")).parent.mkdir(
            parents=True, exist_ok=True
        )
        image.rotate(9 * number).save(file)
    Path("photos/cut.jpg").write_bytes(b"\xff\xd8\xff")
    return "photos"


def test_a_few_photos_start_no_cluster_and_agree_with_python(model, folder, monkeypatch, capsys):
    monkeypatch.setattr("bfdet_ray.runtime.run.connect", None)
    assert main(["predict", model, folder, "--classes", "cat,mug", "--min-score", "0", "--output", "found.json"]) == 0
    written, printed = COCO("found.json"), capsys.readouterr()
    assert (
        "40 photos: " in printed.out and "cut.jpg" in printed.err and "cut.jpg" in written.dataset["info"]["skipped"][0]
    )
    files = [Path(folder, each["file_name"]) for each in written.imgs.values()]
    for number, found in zip(written.imgs, bfdet_ray.load(model).detect_many(files, "cat,mug", 0), strict=True):
        own = [(written.cats[each["category_id"]]["name"], each["score"]) for each in written.imgToAnns[number]]
        assert own == [(each.name, round(each.score, 5)) for each in found] != []


def test_many_photos_stream_through_ray_resume_and_give_the_same_files(cluster, model, folder, monkeypatch):
    here = bfdet_ray.predict(model, folder, min_score=0, output="here.json", draw="here")
    monkeypatch.setattr("bfdet_ray.prediction.MOST_WITHOUT_RAY", 10)
    monkeypatch.setattr("bfdet_ray.model.Model", None)  # Only the workers load it.

    def full_disk(*_):
        raise OSError(errno.ENOSPC, "Error writing bytes to file")

    with monkeypatch.context() as patch, pytest.raises(BFDetError, match=r"many\.json: No space left on device"):
        patch.setattr("bfdet_ray.shipping.found.write_coco", full_disk)
        bfdet_ray.predict(model, folder, min_score=0, output="many.json", draw="many")
    monkeypatch.setattr("bfdet_ray.runtime.run.connect", None)
    many = bfdet_ray.predict(model, folder, min_score=0, output="many.json", draw="many")

    assert list(many) == list(here) and len(many) == 40 == len(list(Path("many").rglob("*.boxes.jpg")))
    for ours, theirs in zip(here.values(), many.values(), strict=True):
        assert [each.name for each in ours] == [each.name for each in theirs]
        assert np.allclose(*([[each.score, *each.box] for each in found] for found in (ours, theirs)), atol=0.01)
    first, second = (json.loads(Path(f"{name}.json").read_text()) for name in ("here", "many"))
    assert all(first[key] == second[key] for key in ("info", "images", "categories"))
    assert len(first["annotations"]) == len(second["annotations"])
    assert sorted(each.name for each in Path().iterdir()) == ["here", "here.json", "many", "many.json", "photos"]


def test_photos_with_their_own_names_share_a_batch(model, photos):
    loaded, batch = bfdet_ray.load(model), [load_photo(str(file)) for file in sorted(photos.iterdir())]
    names = [("cat",), ("mug", "cat", "desk"), ("desk", "sky")]
    together = detect_photos(loaded.detector, batch, [Wanted(loaded.vocabulary(each)) for each in names], batch_size=3)
    for photo, own, found in zip(batch, names, together, strict=True):
        alone = loaded.detect(photo, own, 0)
        assert found.scores.tolist() == pytest.approx([each.score for each in alone], abs=1e-3) and alone
        assert own[found.classes[0]] == alone[0].name
    with pytest.raises(BFDetError, match="list of images"):
        loaded.detect_many(str(photos))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--output found.txt", "must be a .json file"),
        ("--output photos/cut.jpg/found.json", "is a file"),
        ("--draw photos/cut.jpg", "is a file"),
        ("--draw /proc/drawn", "cannot write to /proc/drawn"),
        ("--min-score 30", "from 0 to 1"),
        ("--address auto", "need an output"),
    ],
)
def test_a_bad_option_is_one_line_before_any_work(options, named, model, folder, monkeypatch, capsys):
    monkeypatch.setattr("bfdet_ray.prediction.MOST_WITHOUT_RAY", 10)
    monkeypatch.setattr("bfdet_ray.runtime.run.connect", None)
    assert main(["predict", model, folder, *options.split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert named in line
