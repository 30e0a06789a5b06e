"""Both evaluators against pycocotools and lvis, called as their own documentation does."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as rle

from bfdet_ray.evaluation.metrics import match_predictions, score_predictions
from tests.evaluation.stored import COCO_KEYS, encode, official, outline, store

DATA = Path(__file__).parents[3] / "shared" / "data"
NAMES = {"bbox": "box", "segm": "mask"}


def assert_official(folder, dataset, results, lvis, evaluators):
    stages = store(folder, dataset, results, lvis)
    expected = {kind: official(folder, dataset, results, kind, lvis) for kind in NAMES}
    for evaluator in evaluators:
        curves, present, _ = match_predictions(*stages, evaluator)
        metrics = score_predictions(*stages, [], [], evaluator)
        for kind, (summary, precision) in expected.items():
            whole = np.full_like(precision, -1)
            whole[:, :, np.array(present) - 1] = curves[kind][0]
            np.testing.assert_allclose(whole, precision, rtol=0, atol=1e-12)
            assert {key: metrics[NAMES[kind]][key] for key in summary} == pytest.approx(summary, abs=0.00501)
    return metrics


def random_case(seed, lvis):
    """Few distinct scores and whole pixels, so that scores and overlaps tie. One photo is over the detection limit."""
    random = np.random.default_rng(seed)
    classes = random.permutation([2, 3, 5, 8, 13, 2**33]).tolist()
    dataset = {"images": [], "annotations": [], "categories": []}
    dataset["categories"] = [{"id": c, "name": str(c), "frequency": "rcf"[n % 3]} for n, c in enumerate(classes)]
    results = []

    def shape():
        return [*random.integers(0, 60, 2).tolist(), *random.choice([0, 8, 16, 32, 32, 60, 96, 120], 2).tolist()]

    def polygons(box):  # Half are triangles, so that a mask's area is not its box's.
        return [outline(*box)[0][: 6 if box[0] % 2 else 8]]

    for position, image_id in enumerate((random.permutation(10) + 2**32 * random.integers(0, 2, 10)).tolist()):
        image = {"id": image_id, "width": 190, "height": int(random.integers(150, 200))}
        present = random.choice(classes, 3, replace=False).tolist()
        image["neg_category_ids"] = [each for each in classes if each not in present and random.random() < 0.5]
        image["not_exhaustive_category_ids"] = [each for each in present if random.random() < 0.3]
        dataset["images"].append(image)
        objects = [(shape(), int(random.choice(present))) for _ in range(random.integers(0, 7))]
        for box, category in objects:
            mask = encode(polygons(box), image)
            dataset["annotations"].append(
                {"id": len(dataset["annotations"]) + 1, "image_id": image_id, "category_id": category, "bbox": box}
                | {"area": int(rle.area(mask)), "segmentation": mask if random.random() < 0.3 else polygons(box)}
                | {"iscrowd": int(random.random() < 0.15), "ignore": int(random.random() < 0.1)}
            )
        for _ in range(random.integers(0, 20) if position else 350):
            box, category = shape(), int(random.choice(classes)) if position or lvis else present[0]
            if objects and random.random() < (0.6 if position else 0.05):
                box, category = objects[random.integers(len(objects))]
                box = (box + random.integers(0, 4, 4) * random.integers(0, 2, 4)).tolist()
            results.append(
                {"image_id": image_id, "category_id": category, "bbox": box, "score": int(random.integers(9)) / 8}
                | {"segmentation": encode(polygons(box), image)}
            )
    return dataset, results


@pytest.mark.parametrize("lvis", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_random_sets_score_as_in_the_official_packages(tmp_path, seed, lvis):
    assert_official(tmp_path, *random_case(seed, lvis), lvis, ["fast", "reference"] if seed < 2 else ["fast"])


@pytest.mark.realdata
@pytest.mark.parametrize("kind", NAMES)
def test_it_reproduces_cocos_published_numbers(tmp_path, kind):
    folder = DATA / "coco-eval"
    dataset = json.loads((folder / "instances_val2014_100.json").read_text())
    results = json.loads((folder / f"instances_val2014_fake{kind}100_results.json").read_text())
    section = (folder / "val2014_fake_eval_res.txt").read_text().split(f"type={kind}")[1]
    published = [100 * float(number) for number in re.findall(r"\] = ([\d.]+)", section)[:12]]
    stages = store(tmp_path, dataset, [{"bbox": [0, 0, 1, 1]} | each for each in results], shard_size=32)
    metrics = score_predictions(*stages, [], [])[NAMES[kind]]
    # Half of the last published digit, and of ours.
    assert [metrics[key] for key in COCO_KEYS] == pytest.approx(published, abs=0.055)


@pytest.mark.realdata
def test_it_equals_the_lvis_package_on_a_real_file(tmp_path):
    dataset = json.loads((DATA / "lvis" / "lvis_v0.5_val_100.json").read_text())
    random = np.random.default_rng(0)
    images, results = {each["id"]: each for each in dataset["images"]}, []
    for each in dataset["annotations"] * 3:
        image = images[each["image_id"]]
        shift = random.normal(0, 0.08, 2) * each["bbox"][2:]
        moved = [(np.reshape(polygon, (-1, 2)) + shift).ravel().tolist() for polygon in each["segmentation"]]
        wrong = random.choice([*image["neg_category_ids"], *random.integers(1, 1200, 3)])
        box = (each["bbox"] + np.r_[shift, 0, 0]).round(2).tolist()
        results.append(
            {"image_id": image["id"], "category_id": each["category_id"] if random.random() < 0.7 else int(wrong)}
            | {"bbox": box, "segmentation": encode(moved, image), "score": int(random.integers(1024)) / 1024}
        )
    metrics = assert_official(tmp_path, dataset, results, True, ["fast"])
    assert all(10 < metrics[name][key] < 90 for name in NAMES.values() for key in ("apc", "apf"))
