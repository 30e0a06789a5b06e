import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from bfdet_ray.evaluation.metrics import class_ap50


def box(image, category, bbox, **fields):
    return {"image_id": image, "category_id": category, "bbox": bbox, "iscrowd": 0, "area": 1, **fields}


def test_a_case_worked_by_hand_with_ids_from_zero():
    truth = [box(0, 0, [0, 0, 10, 10], id=0), box(0, 0, [50, 50, 10, 10], id=1), box(2**40, 3, [0, 0, 5, 5], id=2)]
    found = [box(0, 0, [0, 0, 10, 9], score=0.9), box(0, 0, [20, 20, 9, 9], score=0.8)]
    found += [box(0, 0, [50, 50, 10, 10], score=0.7), box(0, 9, [0, 0, 1, 1], score=0.5)]
    assert class_ap50(truth, found) == pytest.approx({0: 100 * (51 + 50 * 2 / 3) / 101, 3: 0})
    assert class_ap50(truth, []) == {0: 0, 3: 0}


@pytest.mark.parametrize("seed", range(3))
def test_it_equals_pycocotools(seed):
    random = np.random.default_rng(seed)
    truth = [
        box(*random.integers(1, 5, 2).tolist(), random.uniform(10, 90, 4).tolist(), id=n, iscrowd=int(n % 9 == 0))
        for n in range(1, 80)
    ]
    found = [
        each | {"bbox": (each["bbox"] + random.uniform(-9, 9, 4)).tolist(), "score": random.random(), "iscrowd": 0}
        for each in truth * 2
    ]
    ours, reference, ids = class_ap50(truth, found), COCO(), [{"id": number} for number in range(1, 5)]
    reference.dataset = {"info": {}, "images": ids, "categories": ids, "annotations": truth}
    reference.createIndex()
    evaluation = COCOeval(reference, reference.loadRes(found), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    assert list(ours.values()) == pytest.approx(100 * evaluation.eval["precision"][0, :, :, 0, -1].mean(0))
