import json
from itertools import groupby

import numpy as np
import pytest

from bfdet_ray.data.masks import SIDE, box_mask, run_lengths

# An L and a separate square, as rectangles in a photo of 100 by 60.
BOX, PARTS = [20, 10, 76, 38], [[20, 10, 34, 38], [34, 31, 55, 38], [62, 10, 76, 17]]
POLYGONS = [[20, 10, 34, 10, 34, 31, 55, 31, 55, 38, 20, 38], [62, 10, 76, 10, 76, 17, 62, 17]]
PHOTO = np.zeros((60, 100), np.uint8)
for x1, y1, x2, y2 in PARTS:
    PHOTO[y1:y2, x1:x2] = 1
RUNS = [len(list(run)) for _, run in groupby(PHOTO.T.ravel())]
FORMS = {
    "polygons": POLYGONS,
    "runs": {"size": [60, 100], "counts": RUNS},
    "compressed": {"size": [60, 100], "counts": run_lengths(PHOTO)},
}


def middles(start, end):
    return start + (np.arange(SIDE) + 0.5) * (end - start) / SIDE


@pytest.mark.parametrize("box", [BOX, [27, 3, 83, 59], [20.5, 10.25, 76.5, 38.25]])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_shape_stretched_over_the_box(form, box):
    expected = PHOTO[np.ix_(middles(*box[1::2]).astype(int), middles(*box[::2]).astype(int))]
    mask = box_mask(json.dumps(FORMS[form]), box)
    assert mask.dtype == np.uint8 and mask.shape == (SIDE, SIDE)
    assert (mask != expected).sum() <= 10  # Interpolation rounds the corners.


def test_a_triangle_keeps_its_slope():
    mask = box_mask(json.dumps([[10, 10, 50, 10, 10, 30]]), [10, 10, 50, 30])
    beyond = middles(0, SIDE)[:, None] + middles(0, SIDE) - SIDE
    assert mask[beyond < -1].all() and not mask[beyond > 1].any()


def test_a_sliver_of_a_box_does_not_magnify_its_polygon_without_limit():
    assert box_mask(json.dumps([[-900, 0, 900, 0, 900, 50, -900, 50]]), [0, 10, 1e-5, 20]).all()


def test_no_segmentation_gives_an_empty_mask():
    assert np.array_equal(box_mask("", BOX), np.zeros((SIDE, SIDE)))
