import json
import re
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

from bfdet_ray.reporting import charts, gallery, sample
from tests.reporting.stored import HEIGHT, WIDTH, label, report, store

BOX = (10, 10, 110, 60)


def data_of(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', Path(page).read_text())[1])


def test_a_large_run_is_sampled_within_limits_and_says_so(tmp_path, monkeypatch):
    for name, limit in {"MOST_SHARDS": 3, "MOST_PHOTOS": 5, "MOST_BEST_PHOTOS": 2, "MOST_CROPS": 6}.items():
        monkeypatch.setattr(sample, name, limit)
    monkeypatch.setattr(gallery, "MOST_LABELS", 4)
    names = ["a", "a", "a", "a", "b", "c"]
    photos = [
        (f"{n}.png", [label(name, BOX, 0.9 - place / 10 - n / 1e4) for place, name in enumerate(names)])
        for n in range(320)
    ]
    (tmp_path / "photos").mkdir()
    for file, _ in photos[:32]:
        Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / "photos" / file)
    page = report(tmp_path, *store(tmp_path, photos))
    data = data_of(page)
    assert (data["photos_read"], data["photos_total"], len(data["photos"])) == (96, 320, 5)
    assert [(each["name"], each["count"]) for each in data["names"]] == [("a", 1280), ("b", 320), ("c", 320)]
    assert [[crop["file_name"] for crop in each["crops"]] for each in data["names"]] == [["0.png", "1.png"]] * 3
    first = data["photos"][0]
    assert [each["name"] for each in first["labels"]] == ["a", "a", "b", "c"] and first["left_out"] == 2
    assert "This page is a sample" in Path(page).read_text()


def test_the_sample_spans_the_run_and_leaves_out_what_is_under_the_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "MOST_SHARDS", 4)
    _, matches = store(tmp_path, [(f"{n}.png", [label("a", BOX, 0.5), label("a", BOX, 0.1)]) for n in range(160)])
    drawn = sample.draw_sample(matches, ["a"], 0.2, seed=0)
    assert drawn.levels == {"a": Counter({50: 128})} and {place.shard for place in drawn.photos} == {0, 1, 2, 3}
    assert drawn == sample.draw_sample(matches, ["a"], 0.2, seed=0) != sample.draw_sample(matches, ["a"], 0.2, seed=1)


def test_a_level_is_the_highest_cut_that_keeps_a_score():
    assert [sample.level(step / 100) for step in range(101)] == list(range(101))
    assert [sample.level(score) for score in (-2, 0.2899, 7)] == [0, 28, 100]


@pytest.mark.parametrize("box", [(0, 0, WIDTH, HEIGHT), (399.5, 299.5, 400, 300), (0, 10, WIDTH, 10.2), BOX])
def test_any_box_gives_a_crop(tmp_path, box):
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / "photos/a.png")
    [name] = data_of(report(tmp_path, *store(tmp_path, [("a.png", [label("a", box)])])))["names"]
    assert name["crops"][0]["url"].startswith("data:image/webp")


def test_loss_curves_leave_out_unused_losses_and_survive_one_step():
    history = [{"step": step, "class": 1.0, "bfdet": 0.0, "total": 1 / step} for step in range(1, 101)]
    total, flat = charts.loss_curves(history)
    assert (total["name"], flat["name"], total["steps"]) == ("total", "class", [1, 100])
    assert total["first"] > 10 * total["last"] and flat["first"] == flat["last"] == 1
    assert charts.loss_curves(history[:1])[0]["mean"] == "M0.0,0.0h0"


def test_classes_are_grouped_and_set_beside_the_base_detector():
    trained, base = {"person": 50, "Cat": 30, "dog": 40, "kite": 9}, {"person": 55, "Cat": 10, "dog": 45}
    rows = charts.class_scores({"class_ap50": trained}, {"class_ap50": base}, ["person"], ["cat", "dog"])
    expected = [("Cat", "novel", 20), ("dog", "novel", -5), ("person", "known", -5), ("kite", "other", None)]
    assert [(row["name"], row["group"], row["change"]) for row in rows] == expected
