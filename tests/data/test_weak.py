import json

import pytest
from PIL import Image

from bfdet_ray.data.index import Source
from bfdet_ray.data.weak import build_weak_index
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage

IMAGES = [{"id": number, "file_name": f"{number}.jpg"} for number in range(5)]
CATEGORIES = [{"id": number, "name": name} for number, name in enumerate(["crane", "cat", "Crane", "unused"])]


@pytest.fixture
def index(tmp_path):
    """Photo 3 is for validation, and photo 4 is not there."""
    (tmp_path / "photos").mkdir()
    for image in IMAGES[:4]:
        Image.new("RGB", (40, 30)).save(tmp_path / "photos" / image["file_name"])

    def build(kind, nouns=None, **dataset):
        (tmp_path / "weak.json").write_text(json.dumps({"images": IMAGES, **dataset}))
        (tmp_path / "nouns.txt").write_text(nouns or "")
        source = Source.scan(f"{tmp_path}/photos", f"{tmp_path}/weak.json")
        excluded = {f"{tmp_path}/photos/3.jpg"}
        summary = build_weak_index(source, kind, nouns and f"{tmp_path}/nouns.txt", excluded, 0, f"{tmp_path}/index")
        return summary, storage.read_rows(storage.shard_path(f"{tmp_path}/index", 0))

    return build


def captions(*pairs):
    return [{"image_id": image, "caption": caption} for image, caption in pairs]


def labelled(*labels):
    return [{**image, "pos_category_ids": numbers} for image, numbers in zip(IMAGES, labels, strict=False)]


@pytest.mark.parametrize(("nouns", "names"), [(None, ["cat", "bed"]), ("bed\nzebra\ncat\nyak", ["bed", "cat"])])
def test_captions_are_indexed_with_their_nouns(index, nouns, names):
    given = captions(
        (0, " \n"), (1, "A cat on a bed.\n"), (1, "Two cats"), (2, "Wow \ud83d"), (3, "A zebra"), (4, "Hi")
    )
    summary, rows = index("captions", nouns, annotations=given)
    assert [(row["position"], row["file_name"], row["captions"], row["labels"]) for row in rows] == [
        (0, "1.jpg", ["A cat on a bed.", "Two cats"], ["cat", "bed"]),
        (1, "2.jpg", ["Wow"], []),
    ]
    assert (summary["names"], summary["shard_sizes"], len(summary["skipped"])) == (names, [2], 1)


def test_image_labels_are_indexed_by_name(index):
    summary, rows = index("image_labels", images=labelled([1, 0, 2], [], None, [3]), categories=CATEGORIES)
    assert [(row["image_id"], row["width"], row["captions"], row["labels"]) for row in rows] == [
        (0, 40, [], ["cat", "crane"])
    ]
    assert summary["names"] == ["crane", "cat"]


@pytest.mark.parametrize(
    ("kind", "given", "problem"),
    [
        ("captions", {"annotations": [{"image_id": 0, "bbox": [1, 1, 2, 2]}]}, r"annotations\[0\]: .*field caption"),
        ("captions", {"annotations": captions((9, "a cat"))}, "image_id 9, which the file does not list"),
        ("captions", {"annotations": captions((3, "a cat"))}, "no captions for any photo outside the validation"),
        ("captions", {"annotations": captions((0, "eine Katze"))}, "data.caption_nouns"),
        ("captions", {"annotations": captions((0, "a cat")), "nouns": "cat,dog"}, r"no caption .* noun of .*nouns"),
        ("image_labels", {"images": labelled([7])}, "category_id 7, which the file does not"),
        ("image_labels", {"categories": CATEGORIES}, "none of its images has pos_category_ids"),
        ("image_labels", {"categories": CATEGORIES, "images": labelled([7])}, "category_id 7, which the file does not"),
    ],
)
def test_a_wrong_file_is_explained(index, kind, given, problem):
    with pytest.raises(BFDetError, match=problem):
        index(kind, **given)
