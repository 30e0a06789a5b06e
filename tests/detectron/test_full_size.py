import pytest
import torch
from PIL import Image

from bfdet_ray import load_config
from bfdet_ray.detectors.origin import find_origin
from tests.test_configs import ROWS

# Millions of weights over each kind's hosts and backbones, without CLIP's text tower.
SIZES = {"faster_rcnn_c4": (33, 43), "mask_rcnn_fpn": (43, 66), "clip_c4": (55, 59), "centernet2": (78, 147)}


@pytest.mark.parametrize("file", ROWS, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_a_row_builds_its_full_size_model(file, photos):
    """Its long schedule and its controls have the same detector, which tests/test_configs.py checks."""
    config = load_config(file, ["detector.backbone_weights=random"] if "swin" in file.stem else [])
    detector = find_origin(config).build()
    weights = sum(each.numel() for name, each in detector.named_parameters() if ".text." not in name)
    assert SIZES[config.detector.kind][0] < weights / 1e6 < SIZES[config.detector.kind][1]
    with torch.no_grad():
        features = detector.features([detector.preprocess(Image.open(photos / "coffee.png"), 96)])
        [proposals] = detector.propose(features, [(600, 400)], 2)
    assert proposals.vectors.shape == (2, 1024 if config.detector.host in ("vldet", "regionclip") else 512)
    assert proposals.vectors.isfinite().all()
