import json
from pathlib import Path

import pytest

from benchmarks.make_lvis_small import make_lvis_small
from bfdet_ray.data.index import Selection, Source, build_index

DATA = Path(__file__).parents[2] / "shared/data"


@pytest.mark.realdata
@pytest.mark.skipif(not DATA.exists(), reason="needs ../shared/data")
def test_a_few_photos_make_a_true_lvis_dataset(tmp_path):
    make_lvis_small(DATA, tmp_path, photos=6, val_photos=4)
    for split, count in (("train", 6), ("val", 4)):
        file = tmp_path / f"lvis/lvis_v1_{split}.json"
        dataset = json.loads(file.read_text())
        frequency = {category["id"]: category["frequency"] for category in dataset["categories"]}
        assert (set(frequency.values()), list(frequency.values()).count("r")) == (set("rcf"), 17)
        for image in dataset["images"]:
            boxed = {box["category_id"] for box in dataset["annotations"] if box["image_id"] == image["id"]}
            assert "file_name" not in image and {frequency[number] == "r" for number in boxed} == {True, False}
            assert boxed.isdisjoint(image["neg_category_ids"]) and boxed >= set(image["not_exhaustive_category_ids"])
        source = Source.scan(f"{tmp_path}/coco", str(file))
        summary = build_index(source, Selection(hold_out_rare=True, skip_empty=True), 0, f"{tmp_path}/{split}")
        assert (summary["shard_sizes"], summary["lvis"], summary["segmented"]) == ([count], True, True)
