import subprocess
import sys

import pytest

from bfdet_ray.errors import BFDetError
from bfdet_ray.evaluation import choice
from bfdet_ray.evaluation.metrics import score_predictions
from tests.evaluation.stored import encode, outline, store

SIZE = {"width": 100, "height": 80}
CAT, DOG, OWL = 0, 2**60 + 1, -1
LEFT, RIGHT = [0, 0, 20, 20], [50, 0, 40, 40]


@pytest.fixture(params=["fast", "reference"])
def evaluator(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["coco", "lvis"])
def lvis(request):
    return request.param


@pytest.fixture
def score(tmp_path, evaluator, lvis):
    def score(truth, found, novel=(), masks=None, **options):
        images = [{"id": each, "neg_category_ids": [OWL], **SIZE} for each in (0, 2**60 + 1, 2**60, -5, 7)]
        names = {DOG: ("Dog", "r"), CAT: ("cat", "f"), OWL: ("owl", "c")}
        categories = [{"id": each, "name": name, "frequency": letter} for each, (name, letter) in names.items()]
        dataset = {"images": images, "annotations": truth, "categories": categories}
        index, predictions = store(tmp_path, dataset, found, lvis, **options)
        if masks is not None:
            predictions.summary["masks"] = masks
        return score_predictions(index, predictions, ["cat"], list(novel), evaluator)

    return score


def true(image, category, box, **fields):
    record = {"id": 0, "image_id": image, "category_id": category, "bbox": box, "area": box[2] * box[3]}
    return record | {"iscrowd": 0, "segmentation": outline(*box)} | fields


def seen(image, category, box, score=0.5, mask=None):
    record = {"image_id": image, "category_id": category, "bbox": box, "score": score}
    return record | {"segmentation": encode(outline(*(mask or box)), SIZE)}


def test_groups_boxes_and_masks_are_scored_apart_whatever_the_ids(score, lvis):
    truth = [true(0, CAT, LEFT), true(2**60 + 1, DOG, RIGHT)]
    metrics = score(truth, [seen(0, CAT, LEFT, mask=RIGHT), seen(2**60 + 1, DOG, LEFT, mask=RIGHT)])
    top = {"novel_ap50": 0, "known_ap50": 100, "ap50": 50, "images": 5, "class_ap50": {"cat": 100, "Dog": 0}}
    assert {key: metrics[key] for key in top} == top
    mask = {"novel_ap": 100, "novel_ap50": 100, "known_ap": 0, "ap_small": 0, "ap_medium": 100, "ap_large": None}
    mask |= {"apr": 100, "apc": None, "apf": 0} if lvis else {}
    assert {key: metrics["mask"][key] for key in mask} == mask
    assert score(truth, [], novel=["owl"])["novel_ap50"] is None


def test_no_detections_score_zero_and_no_annotations_score_null(score):
    metrics = score([true(0, CAT, LEFT)], [], masks=True)
    assert metrics["box"]["ap"] == metrics["mask"]["ap"] == 0
    metrics = score([], [seen(0, OWL, LEFT)])
    assert set(metrics["box"].values()) == {None}
    assert metrics["class_ap50"] == {}


def test_unreadable_photos_are_left_out(score):
    metrics = score([true(0, CAT, LEFT), true(7, CAT, LEFT)], [seen(0, CAT, LEFT)], unreadable=[7])
    assert (metrics["images"], metrics["ap50"]) == (4, 100)
    with pytest.raises(BFDetError, match="nothing to score"):
        score([], [], unreadable=[0, 2**60 + 1, 2**60, -5, 7])


def test_masks_need_both_predictions_and_segmentations(score):
    assert "mask" not in score([true(0, CAT, LEFT)], [seen(0, CAT, LEFT)], masks=False)
    assert "mask" not in score([true(0, CAT, LEFT, segmentation=[])], [seen(0, CAT, LEFT)])


@pytest.mark.parametrize(
    "missing",
    [
        *(None, [], [[]], [[1, 2, 3, 4]]),
        *([[0, 0, 9, 0, 9, last]] for last in (None, [9], 1e6)),
        *({"size": [80, 100], "counts": counts} for counts in ([5, 10], [-5, 8005], "eJzt0 ~")),
    ],
    ids=str,
)
def test_an_object_without_a_mask_is_neither_missed_nor_held_against_the_detector(score, missing):
    truth = [true(0, CAT, LEFT), true(0, CAT, RIGHT, segmentation=missing), true(7, CAT, LEFT, segmentation=missing)]
    metrics = score(truth, [seen(0, CAT, LEFT), seen(0, CAT, RIGHT, 0.9, mask=[55, 5, 9, 9])])
    assert metrics["mask"]["ap"] == 100
    assert metrics["box"]["ar_small"] == 50


def test_a_mask_of_another_size_than_its_photo_is_named(score):
    other = encode(outline(*LEFT), {"width": 50, "height": 40})
    with pytest.raises(BFDetError, match="annotation 9 has a mask of 50x40, but its photo is 100x80"):
        score([true(0, CAT, LEFT, segmentation=other, id=9)], [seen(0, CAT, LEFT)])


def test_a_score_that_is_not_a_number_is_refused(score):
    with pytest.raises(BFDetError, match="not a number"):
        score([true(0, CAT, LEFT)], [seen(0, CAT, LEFT, float("nan"))])


def test_a_missing_package_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "lvis", None)
    choice.check_evaluator("reference", lvis=False)
    choice.check_evaluator("fast", lvis=True)
    with pytest.raises(BFDetError, match="pip install lvis"):
        choice.check_evaluator("reference", lvis=True)


def test_checking_imports_no_evaluator():
    code = "import sys; from bfdet_ray.evaluation.choice import check_evaluator; check_evaluator('reference', True)"
    code += "; assert not {'lvis', 'pycocotools', 'hotcoco', 'torch', 'ray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
