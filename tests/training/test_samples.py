import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from bfdet_ray.data.augment import MIN_VISIBLE, View
from bfdet_ray.data.images import Photo
from bfdet_ray.detectors import load_detector
from bfdet_ray.training.samples import make_targets
from tests.tiny import SIDE, tiny_owl


def painted(size, box, shrink=1):
    """A grey photo with one red box, stored smaller than its size as large photos are."""
    image = Image.new("RGB", size, "grey")
    ImageDraw.Draw(image).rectangle([box[0], box[1], box[2] - 1, box[3] - 1], "red")
    return Photo(image.reduce(shrink), size)


def red_box(pixels):
    rows, columns = np.nonzero((pixels[..., 0] > 190) & (pixels[..., 1] < 64))
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else None


@pytest.mark.parametrize("shrink", [1, 2])
def test_pseudo_boxes_follow_the_pixels_through_flips_crops_and_padding(shrink):
    random, seen = np.random.default_rng(0), set()
    for _ in range(150):
        size = tuple((2 * random.integers(100, 200, 2)).tolist())
        corner = random.integers(0, 140, 2)
        box = [*corner.tolist(), *(corner + random.integers(20, 60, 2)).tolist()]
        view = View.draw("jitter", size, random)
        targets = make_targets(view, [{"box": box, "class": 0}], [{"box": box, "class": 5}], [])
        assert torch.equal(targets.pseudo_boxes, targets.boxes)
        visible = red_box(np.asarray(view.image(painted(size, box, shrink))))
        if len(targets.boxes):
            assert targets.pseudo_classes.tolist() == [5]
            assert targets.pseudo_boxes[0].tolist() == pytest.approx(np.multiply(visible, shrink), abs=3 * (shrink - 1))
            seen.add((view.flipped, view.size[0] > size[0]))
        elif visible and shrink == 1:
            assert targets.crowds.tolist() == [visible] * 2
            assert np.prod(np.subtract(visible[2:], visible[:2])) < MIN_VISIBLE * np.prod(np.subtract(box[2:], box[:2]))
    assert len(seen) == 4


@pytest.mark.parametrize("family", ["owlvit", "owlv2"])
@pytest.mark.parametrize("size", [(400, 200), (200, 400)])
def test_pseudo_boxes_follow_the_detectors_own_stretching_and_padding(tmp_path, family, size):
    detector, box = load_detector("owl", tiny_owl(tmp_path, family)), [20, 40, 120, 160]
    view = View((0, 0, *size), flipped=True)
    targets = make_targets(view, [], [{"box": box, "class": 0}], [])
    pixels = detector.preprocess(view.image(painted(size, box))).permute(1, 2, 0).numpy()
    on_input = targets.pseudo_boxes[0] / torch.tensor(detector._canvas(targets.size) * 2) * SIDE
    assert on_input.tolist() == pytest.approx(red_box(pixels), abs=1)
