from dataclasses import replace

import pytest
import torch
from PIL import Image

from bfdet_ray.data.images import as_photo
from bfdet_ray.detectors.features import FeatureCache, feature_batches

FEATURES = torch.arange(12).reshape(3, 4).half()
RECORDS = [{"file_name": f"{number}.jpg", "stamp": "1-1", "position": number} for number in range(5)]
PHOTOS = [as_photo(Image.new("RGB", (2, 2), (number, 0, 0))) for number in range(5)]


class Backbone:
    """Its features are FEATURES plus the photo's number, and it records each batch."""

    device, cacheable = torch.device("cpu"), True

    def __init__(self):
        self.batches = []

    def preprocess(self, image):
        return torch.tensor(image.getpixel((0, 0))[0])

    def features(self, pixels):
        pixels = torch.stack(pixels)
        self.batches.append(pixels.tolist())
        return FEATURES + pixels[:, None, None]


def cache_for(folder, count):
    return FeatureCache(str(folder), int(count * FEATURES.nbytes), len(RECORDS))


@pytest.mark.parametrize("room", [0, 0.9, 2, 2.5, 7, 99])
def test_the_first_photos_fill_the_budget_then_their_mirror_images(tmp_path, room):
    cache, entries = cache_for(tmp_path, room), [(record, flipped) for flipped in (False, True) for record in RECORDS]
    for entry in reversed(entries):
        cache.put(*entry, FEATURES)
    kept = [entry for entry in entries if cache.get(*entry) is not None]
    assert kept == entries[: int(room)]
    assert len(list(tmp_path.rglob("*.safetensors"))) == len(kept)


def test_features_belong_to_one_version_of_one_photo_one_way_round(tmp_path):
    cache, record = cache_for(tmp_path, 99), RECORDS[0]
    cache.put(record, False, FEATURES)
    torch.testing.assert_close(cache.get(record | {"position": 3}), FEATURES, atol=0, rtol=0)
    assert cache.get(record, flipped=True) is None
    assert cache.get(record | {"stamp": "1-2"}) is None
    assert cache.get(record | {"file_name": "other.jpg"}) is None
    assert replace(cache, budget=0).get(record) is None


@pytest.mark.parametrize(("room", "again"), [(None, [[0, 1], [2, 3], [4]]), (3, [[3], [4]]), (5, [])])
def test_only_photos_that_were_not_kept_pass_through_the_backbone_again(tmp_path, room, again):
    cache = room and cache_for(tmp_path, room)
    for expected in ([[0, 1], [2, 3], [4]], again):
        backbone = Backbone()
        for part, features in feature_batches(backbone, cache, RECORDS, PHOTOS, 2):
            assert features.tolist() == [(FEATURES + record["position"]).tolist() for record in RECORDS[part]]
        assert backbone.batches == expected


def test_no_photos():
    assert list(feature_batches(Backbone(), None, [], [], None)) == []
