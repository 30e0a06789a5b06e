"""Faults that users of similar projects have reported, where no other test has the scenario."""

import copy
import json
import math
import pickle
import shutil
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import safetensors.torch
import skimage.data
import torch
from PIL import ExifTags, Image
from pycocotools.coco import COCO

import bfdet_ray
from bfdet_ray import BFDetError, load_config
from bfdet_ray.config.labelling import CLIP_VIT
from bfdet_ray.data.images import load_photo
from bfdet_ray.detectors import load_detector
from bfdet_ray.detectors.blueprint import FILE as BLUEPRINT_FILE
from bfdet_ray.detectors.features import Input, feature_batches
from bfdet_ray.detectors.origin import find_origin
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.hub import pin
from bfdet_ray.runtime.run import Run
from bfdet_ray.stages import Stages
from bfdet_ray.vlm.clip import Clip
from tests.data.made import coco, rows, settings_in, stages_in, write
from tests.tiny import WIDTH

CLASSES = {0: "bolt", 7: "Écrou", 90: "washer"}
MODES = {"grey.jpg": "L", "cmyk.jpg": "CMYK", "rgba.png": "RGBA", "palette.png": "P", "deep.tif": "I;16"}
NAMES = [*MODES, "turned.jpg", *(f"{number}.jpg" for number in range(13)), "cut.jpg"]
TURNED = NAMES.index("turned.jpg")
# Photos have none, one or many boxes, in turn.
BOXES = [
    (image, (0, 7, 90)[number % 3], [2 + 4 * number, 3, 20, 25])
    for image in range(len(NAMES))
    for number in range((0, 1, 9)[image % 3])
]
CONFIGS = sorted((Path(__file__).parents[1] / "configs").rglob("*.yaml"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Twenty photos with boxes alone, and a validation file that lists the classes in another order."""
    folder, coffee = tmp_path_factory.mktemp("reports"), Image.fromarray(skimage.data.coffee())
    (folder / "images").mkdir()
    for number, name in enumerate([*NAMES, "val.jpg"]):
        photo, exif = coffee.crop((20 * number, 100, 20 * number + 80, 160)), Image.Exif()
        if name == "turned.jpg":
            photo, exif[ExifTags.Base.Orientation] = photo.transpose(Image.Transpose.ROTATE_90), 6
        photo = photo.convert("L") if name == "deep.tif" else photo
        photo.convert(MODES.get(name, "RGB")).save(folder / "images" / name, exif=exif)
    val = coco(["val.jpg"], [(0, number, [2, 3, 20, 25]) for number in CLASSES], dict(reversed(CLASSES.items())))
    found = coco(NAMES, [(0, 1, [10, 10, 30, 30])], {1: "rivet"})
    files = {"train.json": coco(NAMES, BOXES, CLASSES), "val.json": val, "found.json": found}
    write(folder, {name: json.dumps(content) for name, content in files.items()})
    write(folder, {"images/cut.jpg": (folder / "images/cut.jpg").read_bytes()[:-300]})
    return folder


@pytest.fixture(scope="module")
def settings(tiny):
    files = "data.annotations=train.json", "data.val_annotations=val.json"
    return *files, f"detector.weights={tiny}", "precision=float32"


@pytest.fixture(scope="module")
def config(folder, settings):
    label = "label.vocabulary=rivet", "label.rivals=false", "label.min_score=0", "detector.batch_size=1"
    return settings_in(folder, *settings, *label, "train.steps=19", "train.batch_size=1", "train.workers=1")


@pytest.fixture(scope="module")
def run(cluster, config):
    return bfdet_ray.evaluate(config)


@pytest.fixture
def job(folder, settings, tiny, tmp_path):
    """Training without Ray. Its one pseudo-label is on the first photo, which has no annotation."""

    def make(*more):
        with stages_in(folder, *settings, f"output={tmp_path}", f"train.labels={folder}/found.json", *more) as stages:
            return stages.job(partial(load_detector, "owl", tiny, "float32"))

    return make


def test_twenty_photos_with_boxes_alone_are_labelled_trained_on_and_scored(run):
    assert run.counts["rivet"] > 0 and run.metrics["steps"] == 19
    assert set(run.metrics["class_ap50"]) == set(CLASSES.values())


def test_a_reloaded_model_gives_its_own_names_and_takes_one_class(run, folder):
    model, photo = bfdet_ray.load(run.model), folder / "images/val.jpg"
    assert model.classes == [*CLASSES.values(), "rivet"]
    assert {each.name for each in model.detect(photo, min_score=0)} <= set(model.classes)
    assert {each.name for each in model.detect(photo, ["Écrou"], min_score=0)} == {"Écrou"}


def test_the_users_category_ids_and_any_number_of_boxes_are_kept(run):
    labels = COCO(run.labels)
    assert {number: each["name"] for number, each in labels.cats.items()} == CLASSES | {91: "rivet"}
    own = [
        (each["image_id"], each["category_id"], each["bbox"]) for each in labels.anns.values() if "score" not in each
    ]
    assert own == [box for box in BOXES if NAMES[box[0]] != "cut.jpg"]


def test_every_colour_mode_is_labelled_and_a_truncated_photo_is_named_and_counted(run):
    labels = COCO(run.labels)
    assert {labels.imgs[each["image_id"]]["file_name"] for each in labels.anns.values() if "score" in each} >= {*MODES}
    assert run.photos == 19 and ["cut.jpg: image file is truncated" in line for line in run.skipped] == [True]


def test_predictions_are_stored_in_shards_and_scored_without_a_cluster(run, config, folder, monkeypatch):
    assert list(folder.glob("run/stages/predictions-*/part-000000.parquet"))
    [scores] = folder.glob("run/stages/scores-*")
    shutil.rmtree(scores)
    monkeypatch.setattr("bfdet_ray.runtime.run.connect", None)
    assert bfdet_ray.evaluate(config).metrics == run.metrics


def test_an_id_that_means_another_class_in_validation_fails_before_any_step(folder, settings, tmp_path, monkeypatch):
    write(tmp_path, {"val.json": json.dumps(coco(["val.jpg"], [(0, 7, [2, 3, 20, 25])], {7: "bolt"}))})
    monkeypatch.setattr("bfdet_ray.runtime.run.connect", None)
    given = f"output={tmp_path}/run", f"data.val_annotations={tmp_path}/val.json"
    with pytest.raises(BFDetError, match=r"category id 7 is 'écrou' in .*train\.json, but 'bolt' in .*val\.json"):
        bfdet_ray.train(settings_in(folder, *settings, *given))


def test_labeller_trainer_and_predictor_see_the_same_upright_pixels(run, job, folder):
    learner, batches = job("train.augment=none", "train.cache_gb=0").start()
    [sample] = [each for each in map(batches.boxed.__getitem__, range(19)) if each.targets.photo == TURNED]
    file, model = folder / "images/turned.jpg", bfdet_ray.load(run.model)
    photo = load_photo(str(file))  # The labeller's workers get this.
    assert photo.size == (80, 60) and torch.equal(sample.input.pixels, learner.detector.preprocess(photo.image))
    assert model.detect(file, min_score=0) == model.detect(photo.image, min_score=0)
    assert model.detect(file, min_score=0) == model.detect(Image.open(file), min_score=0)


@pytest.mark.parametrize("size", [1, 4])
def test_photos_with_none_one_and_many_boxes_train_and_detect_at_any_batch_size(job, folder, size):
    started = job(f"train.batch_size={size}", "train.steps=19", "train.augment=none")
    (learner, batches), counts = started.start(), set()
    for step in range(math.ceil(19 / size)):
        share = batches.share(step)
        counts |= {len(sample.targets.boxes) for batch in share for sample in batch.samples}
        assert math.isfinite(learner.step(step, share)["total"])
    assert counts == {0, 1, 9}
    detector, records = learner.detector, rows(started.photos.index)[:5]
    photos, names = [load_photo(f"{folder}/images/{each['file_name']}") for each in records], detector.vocabulary(["a"])
    for most, cut, expected in [(9, 2, 0), (1, 0, 1), (3, 0, 3)]:
        with torch.no_grad():
            found = [
                len(each.boxes)
                for part, features in feature_batches(detector, None, records, photos, size)
                for each in detector.detect(features, [photo.size for photo in photos[part]], names, most, cut)
            ]
        assert found == [expected] * 5


def test_a_photo_with_only_pseudo_labels_is_trained_on(job):
    learner, batches = job("train.batch_size=1", "train.steps=19", "train.augment=none").start()
    [(step, share)] = [(n, each) for n in range(19) if (each := batches.share(n))[0].samples[0].targets.photo == 0]
    assert not len(share[0].samples[0].targets.boxes) and learner.step(step, share)["bfdet"] > 0


def test_a_nan_in_mid_run_is_named_and_leaves_the_state_to_be_saved_as_it_was(job):
    learner, batches = job("train.batch_size=2", "train.steps=9", "train.cache_gb=0").start()
    learner.step(0, batches.share(0))
    before = copy.deepcopy(learner.parameters)
    with pytest.raises(BFDetError, match=r"step \d.*\.(jpg|png|tif)"):
        for step in range(1, 9):
            [batch], broken = batches.share(step), Input(torch.full((36, WIDTH), torch.nan).half())
            learner.step(step, [replace(batch, samples=[replace(each, input=broken) for each in batch.samples])])
    assert all(map(torch.equal, before, learner.parameters))


def test_stopping_at_step_7_of_20_changes_no_rate_order_or_weight(job):
    started = job("train.batch_size=2", "train.steps=20", "train.augment=flip")

    def train(learner, batches, steps):
        seen = []
        for step in steps:
            share = batches.share(step)
            photos = [sample.targets.photo for batch in share for sample in batch.samples]
            seen.append((photos, learner.step(step, share), [each["lr"] for each in learner.optimiser.param_groups]))
        return seen

    whole, first, second = (started.start() for _ in range(3))
    seen = train(*first, range(7))
    second[0].load_state_dict(copy.deepcopy(first[0].state_dict()))
    assert seen + train(*second, range(7, 20)) == train(*whole, range(20))
    assert all(map(torch.equal, second[0].parameters, whole[0].parameters))


def test_a_worker_is_sent_no_annotations(job, tmp_path):
    many = coco(NAMES, [(number % 19, 0, [2, 3, 20, 25]) for number in range(20_000)], CLASSES)
    write(tmp_path, {"many.json": json.dumps(many)})
    small, large = (len(pickle.dumps(each)) for each in (job(), job(f"data.annotations={tmp_path}/many.json")))
    assert large < small + 500 < 20_000


def test_another_encoder_of_the_same_width_is_refused_by_name_and_changes_the_keys(tiny_clips, annotations, tmp_path):
    def origin(clip, *more):
        given = "data.images=.", f"data.annotations={annotations}", "detector.kind=faster_rcnn_c4"
        return find_origin(
            load_config(None, [*given, "detector.backbone_weights=random", f"detector.clip={clip}", *more])
        )

    clip = shutil.copytree(tiny_clips["vit"], tmp_path / "clip")
    first = origin(clip)
    storage.write_json(f"{tmp_path}/model/{BLUEPRINT_FILE}", asdict(first.blueprint))
    safetensors.torch.save_file({}, tmp_path / "model/model.safetensors")
    assert origin(clip, f"detector.weights={tmp_path}/model").weights
    with pytest.raises(BFDetError, match=f"was trained with detector.clip={clip}"):
        origin(tiny_clips["resnet"], f"detector.weights={tmp_path}/model")
    settings = clip / "open_clip_config.json"
    settings.write_text(settings.read_text().replace('"quick_gelu": true', '"quick_gelu": false'))
    assert origin(clip).key != first.key and origin(clip).clip.revision != first.clip.revision


def test_clip_gives_its_golden_vectors():
    """The values are open_clip's for ViT-B-32-quickgelu. Plain GELU loads the same weights, and gives others."""
    [vector] = Clip(pin(CLIP_VIT).folder, "float32").embed_sentences(["a photo of a cat."])
    assert vector[:4].tolist() == pytest.approx([0.01078, 0.00443, -0.03213, -0.02158], abs=1e-4)


def _rows_of_the_paper():
    """Long schedules and controls differ from their rows only in `train`, as tests/test_configs.py shows."""
    return [file for file in CONFIGS if file.parent.name.startswith("ov_") and not file.stem.endswith("_long")]


@pytest.mark.skipif(not find_spec("detectron2"), reason="needs detectron2")
@pytest.mark.parametrize("file", _rows_of_the_paper(), ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_a_shipped_config_takes_a_step_on_one_worker_without_a_process_group(
    file, photos, annotations, tiny_clips, tmp_path
):
    from tests.detectron.small import write_inputs

    shipped = load_config(file)
    given = f"""output={tmp_path}/run data.root={write_inputs(annotations, tmp_path)} data.images={photos}
        data.annotations=boxes.json data.val_images=null data.val_annotations=null data.weak_images=null
        data.novel=cup data.ignored=null data.hold_out_rare=false train.labels={tmp_path}/boxes.json precision=float32
        detector.clip={tiny_clips["resnet" if shipped.detector.kind == "clip_c4" else "vit"]} detector.backbone=resnet18
        detector.backbone_weights=random detector.image_size=64 detector.channels=32 detector.rois=8
        train.image_size=64 train.batch_size=1 train.group_size=1 train.workers=1""".split()
    weak = {"captions": "captions.json", "image_labels": "tags.json"}
    given += [f"data.{key}={name}" for key, name in weak.items() if getattr(shipped.data, key)]
    given += ["data.teacher_vectors=teacher.parquet"] * (shipped.detector.host == "vild")
    with Run(load_config(file, given)) as run:
        stages = Stages(run)
        learner, batches = stages.job(stages.origin.build).start()
    assert not torch.distributed.is_initialized() and math.isfinite(learner.step(0, batches.share(0))["total"])
