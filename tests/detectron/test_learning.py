from pathlib import Path

import pytest

from benchmarks.overfit import overfit


@pytest.mark.realdata
def test_centernet2_overfits_eight_photos_and_learns_a_class_from_pseudo_labels_alone(cluster, tmp_path):
    coco_mini = Path(__file__).parents[3] / "shared/data/coco-mini"
    runs = overfit(coco_mini, tmp_path, "centernet2", runs=("control", "default"))
    control, taught = runs["control"], runs["default"]
    assert min(taught["box"]["known_ap50"], taught["mask"]["known_ap50"]) >= 70
    assert taught["novel_ap50"] > control["novel_ap50"] + 15
