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
from bfdet_ray.runtime.model_folder import store_category_ids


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


@pytest.fixture
def one(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.open(photos / "coffee.png").resize((90, 60)).save("a.png")


def test_the_same_command_runs_again_but_replaces_no_edit(model, one, capsys):
    command, file = ["predict", model, ".", "--output", "found.json", "--draw", "drawn"], Path("found.json")
    file.touch()
    assert main(command) == main(command) == 0
    assert [each["file_name"] for each in COCO(file).imgs.values()] == ["a.png"]
    for theirs in (file.read_text().replace('"cat"', '"yak"'), '{"images": []}'):
        file.write_text(theirs)
        assert main(command) == 1 and file.read_text() == theirs
        assert "found.json has been edited, or was not written by bfdet" in capsys.readouterr().err


def test_names_come_from_a_file_and_keep_the_labels_ids(model, publish, tiny, one, capsys):
    Path("names.txt").write_bytes("Cat \r\n# Mine\r\nécrou\r\nperson\r\n".encode("utf-8-sig"))
    store_category_ids(numbered := publish(tiny), {"person": 0, "cat": 17, "cup": 90})
    for source, ids in ((model, [1, 2, 3]), (numbered, [17, 91, 0])):
        assert main(["predict", source, "a.png", "--classes", "names.txt", "--min-score=0", "--output=a.json"]) == 0
        written = COCO("a.json")
        assert [(n, c["name"]) for n, c in written.cats.items()] == [*zip(ids, ["Cat", "écrou", "person"], strict=True)]
        assert set(ids) >= {each["category_id"] for each in written.anns.values()} != set()
    for command in (["predict", model, "a.png"], ["export", model]):
        for given, named in (("gone.txt", "does not exist"), ("names.csv", "looks like a file")):
            assert main([*command, "--classes", given]) == 1 and named in capsys.readouterr().err


def test_a_name_cannot_move_the_terminals_cursor(model, one, capsys):
    Path("a.png").rename("\x1b[2J\nنیم\u200cدم.png")
    Path("\x1b[1A.jpg").touch()
    assert main(["predict", model, ".", "--classes", "\x1b[31mcat", "--min-score", "0"]) == 0
    assert main(["predict", model, "\x1b[0m"]) == 1
    out, err = capsys.readouterr()
    assert "\x1b" not in out + err and "\\x1b[2J\\nنیم\u200cدم.png: \\x1b[31mcat" in out and "\\x1b[1A.jpg" in err
