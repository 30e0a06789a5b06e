"""A guided run with the real detector on awkward files, and what users then do with it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools.coco import COCO

import bfdet_ray
from bfdet_ray import BFDetError, load_config
from bfdet_ray.cli import main

ODD_NAME = "<script>café #1.png"
COCO_MINI = Path(__file__).parents[2] / "shared/data/coco-mini"


@pytest.fixture(scope="module")
def run(cluster, photos, annotations, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guided")
    images = shutil.copytree(photos, folder / "my photos")
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    large = Image.open(photos / "chelsea.png").resize((1804, 1200))
    large.transpose(Image.Transpose.ROTATE_90).save(images / "turned.jpg", exif=turned)
    shutil.copy(photos / "chelsea.png", images / ODD_NAME)
    (images / "cut.jpg").write_bytes((images / "turned.jpg").read_bytes()[:9000])
    dataset = json.loads(annotations.read_text())
    added = ("turned.jpg", ODD_NAME, "cut.jpg")
    dataset["images"] += [{"id": number, "file_name": name} for number, name in enumerate(added)]
    (folder / "train.json").write_text(json.dumps(dataset))
    settings = [f"output={folder}/run", f"data.images={images}", f"data.annotations={folder}/train.json"]
    settings += [f"data.val_annotations={annotations}", "data.novel=cat,cup", "label.vocabulary=cat,cup,<b>flag,spoon"]
    return bfdet_ray.run(load_config(None, settings))


def test_labels_keep_the_users_records_and_add_upright_boxes(run):
    labels = COCO(run.labels)
    names = {number: each["name"] for number, each in labels.cats.items()}
    own = [(each["id"], names[each["category_id"]]) for each in labels.anns.values() if "score" not in each]
    assert own == [(0, "person"), (3, "spoon")]
    assert "spoon" not in run.counts  # Its only box repeats the annotation.
    [cat] = labels.imgToAnns[0]
    assert names[cat["category_id"]] == "cat" and 1500 < cat["bbox"][2] <= 1804 and 1000 < cat["bbox"][3] <= 1200
    assert labels.dataset["info"]["mode"] == "guided"


def test_a_damaged_photo_is_skipped_and_named(run):
    assert run.photos == 5 and ["cut.jpg" in line for line in run.skipped] == [True]


def test_metrics_are_written(run):
    metrics = json.loads((Path(run.report).parent / "metrics.json").read_text())
    assert min(metrics["novel_ap50"], metrics["known_ap50"], metrics["ap50"]) > 70
    assert set(metrics["class_ap50"]) == {"person", "cat", "cup", "spoon"}


def test_validation_photos_are_labelled_but_not_trained_on(run):
    metrics = json.loads((Path(run.report).parent / "metrics.json").read_text())
    assert {7, 8, 9} <= {each["image_id"] for each in COCO(run.labels).anns.values() if "score" in each}
    assert (metrics["steps"], metrics["trained_on_validation"]) == (2, False)  # Six epochs of two photos.


def test_the_report_keeps_text_as_text(run):
    page = Path(run.report).read_text()
    assert r"\u003cscript\u003ecaf\u00e9 #1.png" in page and r"\u003cb\u003eflag" in page and "cut.jpg" in page
    assert page.count("<script") == 2 and "<b>flag" not in page and "http:" not in page


def test_the_saved_settings_rerun_it_without_a_cluster(run, monkeypatch, capsys):
    monkeypatch.setattr("bfdet_ray.runtime.run.connect", None)
    Path(run.labels).unlink()
    assert main(["run", f"{Path(run.report).parent}/config.yaml"]) == 0
    assert run.report in capsys.readouterr().out and Path(run.labels).exists()


def test_a_rerun_and_a_new_cut_import_neither_torch_nor_ray_and_only_a_stale_report_is_drawn(run):
    report = Path(run.report)
    code = "import sys; sys.modules.update(torch=None, ray=None); from bfdet_ray.cli import main; sys.exit(main())"

    def bfdet(command, *settings):
        subprocess.run([sys.executable, "-c", code, command, report.with_name("config.yaml"), *settings], check=True)

    drawn = report.stat().st_mtime_ns
    bfdet("run")
    assert report.stat().st_mtime_ns == drawn
    report.write_text("edited")
    bfdet("run")
    assert "cut.jpg" in report.read_text()
    bfdet("label", "label.min_score=0")
    assert len(COCO(run.labels).anns) > 2 + sum(run.counts.values())
    bfdet("run", "label.min_score=null")


def test_predict_writes_coco_and_drawings_for_other_names(run, photos, tmp_path):
    options = ["--classes", "Tabby cat, plate", "--output", f"{tmp_path}/found.json", "--draw", f"{tmp_path}/drawn"]
    assert main(["predict", run.model, str(photos), *options]) == 0
    found = COCO(f"{tmp_path}/found.json")
    pairs = {
        (found.imgs[a["image_id"]]["file_name"], found.cats[a["category_id"]]["name"]) for a in found.anns.values()
    }
    assert pairs >= {("chelsea.png", "Tabby cat"), ("coffee.png", "plate")}
    assert len(list((tmp_path / "drawn").iterdir())) == 3


def test_detect_takes_images_arrays_and_paths_alike(run, photos):
    model, image = bfdet_ray.load(run.model), Image.open(photos / "chelsea.png")
    assert model.detect(image)[0].name == "cat"
    assert model.detect(image) == model.detect(np.asarray(image)) == model.detect(photos / "chelsea.png")
    for bad, problem in [({"classes": []}, "empty"), ({"min_score": 30}, "0 to 1"), ({"image": np.ones(3)}, "uint8")]:
        with pytest.raises(BFDetError, match=problem):
            model.detect(**{"image": image} | bad)


def test_a_model_loads_anywhere_without_ray(run, photos, tmp_path):
    model = shutil.copytree(run.model, tmp_path / "moved")
    code = (
        "import sys; sys.modules['ray'] = None; import bfdet_ray as b; print(b.load(sys.argv[1]).detect(sys.argv[2]))"
    )
    assert "name='cat'" in subprocess.check_output(
        [sys.executable, "-c", code, model, photos / "chelsea.png"], text=True
    )


@pytest.mark.realdata
def test_labels_on_coco_photos_are_right_by_an_independent_scorer(cluster, tmp_path):
    novel = json.loads((COCO_MINI / "classes.json").read_text())["novel"]
    full = json.loads((COCO_MINI / "train_full.json").read_text())
    ids = {each["id"] for each in full["categories"] if each["name"] in novel}
    chosen = sorted({each["image_id"] for each in full["annotations"] if each["category_id"] in ids})[:16]
    full["images"] = [each for each in full["images"] if each["id"] in chosen]
    full["annotations"] = [each for each in full["annotations"] if each["image_id"] in chosen]
    (truth := tmp_path / "truth.json").write_text(json.dumps(full))
    settings = [f"output={tmp_path}/run", f"data.images={COCO_MINI}/images", f"data.annotations={truth}"]
    settings += [f"{key}={','.join(novel)}" for key in ("data.novel", "label.vocabulary")]
    labels = bfdet_ray.label(load_config(None, settings)).labels
    scorer = COCO_MINI.parents[1] / "bin/score_labels.py"
    scores = json.loads(subprocess.check_output([sys.executable, scorer, truth, labels]))
    assert scores["novel_ap50"] > 45 and scores["novel_precision"] > 55 and scores["novel_recall"] > 30
