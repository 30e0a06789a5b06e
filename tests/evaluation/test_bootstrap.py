import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from bfdet_ray.evaluation.batches import Batch
from bfdet_ray.evaluation.bootstrap import RESAMPLES, Estimate, resampled_ap50


def box(image, category, bbox, **fields):
    return {"image_id": image, "category_id": category, "bbox": bbox, "iscrowd": 0, "area": 1, **fields}


def resampled(truth, found, images, groups):
    rows = [[each["image_id"], *each["bbox"], each["score"], each["category_id"]] for each in found]
    batch = Batch([{"id": each} for each in range(1, images + 1)], truth, np.array(rows, float).reshape(-1, 7))
    return resampled_ap50([batch], 4, groups)


def test_a_case_worked_by_hand():
    truth = [box(1, 1, [0, 0, 10, 10], id=1), box(1, 1, [50, 50, 10, 10], id=2), box(2, 3, [0, 0, 5, 5], id=3)]
    found = [box(1, 1, [0, 0, 10, 9], score=0.9), box(1, 1, [20, 20, 9, 9], score=0.8)]
    found += [box(1, 1, [50, 50, 10, 10], score=0.7), box(1, 2, [0, 0, 1, 1], score=0.5)]
    scores, first = (
        resampled(truth, found, 2, {"one": [1], "all": [1, 2, 3], "absent": [2]}),
        100 * (51 + 50 * 2 / 3) / 101,
    )
    assert (scores["one"][0], scores["all"][0]) == pytest.approx((first, first / 2))
    assert resampled(truth, [], 2, {"one": [1]})["one"][0] == 0
    assert np.isnan(scores["absent"]).all()
    assert Estimate.of(scores["all"])[:2] == (round(first / 2, 2), 0)


@pytest.mark.parametrize("seed", range(3))
def test_each_resample_equals_pycocotools_on_the_photos_drawn(seed):
    random = np.random.default_rng(seed)
    truth = [
        box(*random.integers(1, 5, 2).tolist(), random.uniform(10, 90, 4).tolist(), id=n, iscrowd=int(n % 9 == 0))
        for n in range(1, 80)
    ]
    found = [
        each | {"bbox": (each["bbox"] + random.uniform(-9, 9, 4)).tolist(), "score": random.random(), "iscrowd": 0}
        for each in truth * 2
    ]
    ours = resampled(truth, found, 4, {"all": [1, 2, 3, 4]})["all"]
    counts = [[1] * 4, *np.random.default_rng(0).multinomial(4, [0.25] * 4, RESAMPLES)[:2]]
    for value, count in zip(ours[:3], counts, strict=True):
        drawn = list(enumerate(np.repeat(range(1, 5), count), 1))
        objects, boxes = (
            [each | {"image_id": copy} for copy, image in drawn for each in part if each["image_id"] == image]
            for part in (truth, found)
        )
        reference, ids = COCO(), [{"id": number} for number in range(1, 5)]
        objects = [each | {"id": number} for number, each in enumerate(objects, 1)]
        reference.dataset = {"info": {}, "images": ids, "categories": ids, "annotations": objects}
        reference.createIndex()
        evaluation = COCOeval(reference, reference.loadRes(boxes), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        assert value == pytest.approx(100 * evaluation.eval["precision"][0, :, :, 0, -1].mean())
