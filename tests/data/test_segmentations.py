import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from bfdet_ray.data.segmentations import usable_segmentation

TRIANGLE = [1, 1, 6, 1, 6, 6.5]


def usable(segmentation):
    text = usable_segmentation(json.dumps(segmentation).encode(), 40, 30)
    return text and json.loads(text)


def test_polygons_with_under_three_points_are_dropped():
    assert usable([[], [1, 1, 2, 2], TRIANGLE]) == [TRIANGLE]


def test_an_uncompressed_rle_is_kept():
    rle = {"size": [30, 40], "counts": [0, 200, 1000]}
    assert usable(rle) == rle


@pytest.mark.parametrize(
    "segmentation",
    [
        *(None, "", 3, [], [[]], {}, TRIANGLE, [[[1, 1], [6, 1], [6, 6]]]),
        *([[*TRIANGLE, *rest]] for rest in ([1], [1, None], [1, float("nan")], [1, 1e9], [-1e9, 1])),
        {"size": [40, 30], "counts": [200, 1000]},
        *({"size": [30, 40], "counts": counts} for counts in ([], [1200], [200, 999], [-1, 1201], "", "é", "P" * 99)),
    ],
    ids=str,
)
def test_what_cannot_be_drawn_is_no_segmentation(segmentation):
    assert usable(segmentation) == ""


@settings(max_examples=60, derandomize=True, deadline=None)
@given(seed=st.integers(0, 999), share=st.sampled_from([0.003, 0.1, 0.9, 1]), cut=st.integers(1, 9))
def test_cocos_own_rles_are_kept_unless_cut_short(seed, share, cut):
    mask = np.random.default_rng(seed).random((30, 40)) < share
    counts = coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    rle = {"size": [30, 40], "counts": counts}
    assert usable(rle) == (rle if mask.any() else "")
    assert usable(rle | {"counts": counts[:-cut]}) == ""
