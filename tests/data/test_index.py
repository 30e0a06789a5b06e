import json
from pathlib import Path

import pytest
from PIL import ExifTags, Image

from bfdet_ray.data.index import SHARD_SIZE, Selection, Source, build_index, report_skipped
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.console import MOST_LISTED

CATEGORIES = [{"id": 1, "name": "Person"}, {"id": 2, "name": "bench"}, {"id": 9, "name": "Hot_Dog"}]
LVIS_CATEGORIES = [{**category, "frequency": frequency} for category, frequency in zip(CATEGORIES, "fcr", strict=True)]
LVIS_V1 = Path(__file__).parents[3] / "shared/data/lvis/lvis_v1_categories.json"


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    return tmp_path / "photos"


def add(photos, *names, **options):
    for name in names:
        (photos / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (40, 30)).save(photos / name, **options)


def scan(photos, images=None, annotations=(), categories=CATEGORIES):
    if images is None:
        return Source.scan(str(photos), None)
    file = photos.parent / "boxes.json"
    images = [{"id": number, **image} for number, image in enumerate(images)]
    file.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return Source.scan(str(photos), str(file))


def index(source, max_unreadable=0.1, **selection):
    folder = f"{source.images}-index"
    summary = build_index(source, Selection(**selection), max_unreadable, folder)
    shards = [storage.read_rows(f"{folder}/{name}") for name in storage.list_files(folder)]
    assert [len(shard) for shard in shards] == summary["shard_sizes"]
    return summary, [row for shard in shards for row in shard]


def box(bbox, category=1, image=0, **more):
    return {"image_id": image, "category_id": category, "bbox": bbox, **more}


def test_a_plain_folder_is_indexed_in_name_order_at_upright_sizes(photos):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    add(photos, "trip/é #1%20.PNG", "b.jpg", ".hidden/c.jpg", "._b.jpg")
    add(photos, "a.jpg", exif=exif)
    (photos / "notes.txt").write_text("not a photo")
    summary, rows = index(scan(photos))
    assert [(row["image_id"], row["file_name"], row["width"], row["height"]) for row in rows] == [
        (1, "a.jpg", 30, 40),
        (2, "b.jpg", 40, 30),
        (3, "trip/é #1%20.PNG", 40, 30),
    ]
    assert summary["annotated"] == summary["skipped"] == []


def test_held_out_classes_are_in_no_shard(photos):
    names = [f"{number}.png" for number in range(SHARD_SIZE + 1)]
    add(photos, *names)
    annotations = [
        annotation
        for image in range(len(names))
        for annotation in (
            box([1, 2, 3, 4], 1, image),
            box([7.125, 5, 5, 5], 9, image),
            box([7.125, 5, 9, 9], 9, image, iscrowd=1),
        )
    ]
    summary, rows = index(scan(photos, [{"file_name": name} for name in names], annotations), held_out=["hot dog"])
    assert summary["shard_sizes"] == [SHARD_SIZE, 1]
    assert [row["position"] for row in rows] == list(range(len(names)))
    for row in rows:
        assert (row["boxes"], row["names"], row["crowds"]) == ([[1, 2, 4, 6]], ["Person"], [])
        assert [annotation["category_id"] for annotation in json.loads(row["annotations_json"])] == [1]
        assert "dog" not in str(row).lower() and "7.125" not in str(row)
    assert (summary["annotated"], summary["categories"]) == (["Person"], CATEGORIES[:2])
    # New labels must not reuse the ids of what was held out.
    assert (summary["last_category_id"], summary["last_annotation_id"]) == (9, len(annotations))


def lvis_image(path, negatives=(), not_exhaustive=()):
    url = f"http://images.cocodataset.org/{path}"
    return {"coco_url": url, "neg_category_ids": negatives, "not_exhaustive_category_ids": not_exhaustive}


def test_lvis_photos_are_found_by_their_urls(photos):
    add(photos, "train2017/a.jpg", "val2017/a.jpg", "a.jpg", "b.jpg", "c.jpg")
    images = [lvis_image(path) for path in ("train2017/a.jpg", "val2017/a.jpg", "val2017/b.jpg")]
    summary, rows = index(scan(photos, [*images, {**lvis_image("val2017/c.jpg"), "file_name": "COCO_val2014_c.jpg"}]))
    found = ["train2017/a.jpg", "val2017/a.jpg", "b.jpg"]
    assert [row["file_name"] for row in rows] == [*found, "c.jpg"]
    assert [json.loads(row["image_json"])["file_name"] for row in rows] == [*found, "COCO_val2014_c.jpg"]
    assert summary["lvis"] and not summary["segmented"]


def test_rare_and_ignored_classes_leave_no_trace(photos):
    add(photos, "a.jpg", "b.jpg")
    images = [lvis_image("a.jpg", [], [9, 1, 2]), lvis_image("b.jpg", [2, 9])]
    annotations = [*(box([1, 1, 5, 5], category) for category in (1, 1, 2, 9)), box([1, 1, 5, 5], 1, 1)]
    source = scan(photos, images, annotations, LVIS_CATEGORIES)
    summary, rows = index(source, held_out=["cat"], hold_out_rare=True, ignored=["BENCH"])
    assert (summary["held_out"], summary["image_counts"]) == (["cat", "Hot_Dog"], {"Person": 2})
    assert summary["categories"] == LVIS_CATEGORIES[:1]
    first, second = (json.loads(row["image_json"]) for row in rows)
    assert (first["not_exhaustive_category_ids"], second["neg_category_ids"]) == ([1], [])
    assert [kept["category_id"] for kept in json.loads(rows[0]["annotations_json"])] == [1, 1]
    assert index(source, held_out=["hot dog"], hold_out_rare=True)[0]["held_out"] == ["hot dog"]
    with pytest.raises(BFDetError, match=r"hold_out_rare needs an LVIS file.*boxes\.json"):
        index(scan(photos, images, annotations), hold_out_rare=True)


@pytest.mark.parametrize(
    ("lvis", "selection", "kept"),
    [
        (False, {}, [0, 1, 2]),
        (False, {"ignored": ["hot dog"]}, [0, 2]),
        (True, {"hold_out_rare": True}, [0, 2]),
        (True, {"ignored": ["hot dog"]}, [0, 1, 2, 3]),
    ],
)
def test_empty_photos_are_skipped_except_in_lvis_validation(photos, lvis, selection, kept):
    names = [f"{number}.jpg" for number in range(4)]
    add(photos, *names)
    images = [lvis_image(name) if lvis else {"file_name": name} for name in names]
    annotations = [box([1, 1, 5, 5]), box([1, 1, 5, 5], 9, 1), box([1, 1, 5, 5], 2, 2, iscrowd=1)]
    summary, rows = index(scan(photos, images, annotations, LVIS_CATEGORIES), skip_empty=True, **selection)
    assert [(row["position"], row["image_id"]) for row in rows] == list(enumerate(kept))
    assert (summary["lvis"], summary["skipped"]) == (lvis, [])


def test_skipping_every_photo_is_an_error(photos):
    add(photos, "a.jpg")
    with pytest.raises(BFDetError, match="skip_empty leaves no photo"):
        index(scan(photos, [{"file_name": "a.jpg"}], [box([1, 1, 5, 5])]), held_out=["person"], skip_empty=True)


def test_segmentations_line_up_with_the_boxes(photos):
    add(photos, "a.jpg")
    triangle = [[1, 1, 6, 1, 6, 6.5]]
    annotations = [
        box([1, 1, 5, 5], iscrowd=1, segmentation=triangle),
        box([1, 1, 0, 5], segmentation=triangle),
        box([1, 1, 5, 5]),
        box([1, 1, 5, 5], segmentation=triangle),
        box([1, 1, 5, 5], segmentation={"counts": "\ud83d"}),
    ]
    summary, [row] = index(scan(photos, [{"file_name": "a.jpg"}], annotations))
    assert [text and json.loads(text) for text in row["segmentations"]] == ["", triangle, ""]
    assert summary["segmented"]


@pytest.mark.realdata
@pytest.mark.skipif(not LVIS_V1.exists(), reason="needs ../shared/data")
def test_lvis_splits_into_866_and_337(photos):
    add(photos, "a.jpg")
    categories = json.loads(LVIS_V1.read_text())
    annotations = [box([1, 1, 5, 5], category["id"]) for category in categories]
    summary, _ = index(scan(photos, [lvis_image("a.jpg")], annotations, categories), hold_out_rare=True)
    assert (len(summary["annotated"]), len(summary["held_out"])) == (866, 337)


def test_boxes_are_clipped_for_training_and_kept_whole_for_writing_back(photos):
    add(photos, "a.png")
    annotations = [box([-5, 20, 99, 99]), box([50, 0, 5, 5]), box([1, 1, 0, 5]), box([0, 0, 9, 9], 2, iscrowd=1)]
    summary, [row] = index(scan(photos, [{"file_name": "a.png", "license": 4}], annotations))
    assert (row["boxes"], row["crowds"], summary["annotated"]) == ([[0, 20, 40, 30]], [[0, 0, 9, 9]], ["Person"])
    assert [kept["bbox"] for kept in json.loads(row["annotations_json"])] == [given["bbox"] for given in annotations]
    assert json.loads(row["image_json"]) == {"id": 0, "file_name": "a.png", "license": 4, "width": 40, "height": 30}


def test_only_listed_images_are_used_however_their_paths_are_spelt(photos):
    add(photos, "trip/a.png", "b.png", "e\u0301.png", "\u00fc.png", "unlisted.png")
    listed = ["trip\\a.png", "./b.png", "\u00e9.png", "u\u0308.png"]
    _, rows = index(scan(photos, [{"file_name": name} for name in listed]))
    assert [row["file_name"] for row in rows] == ["trip/a.png", "b.png", "e\u0301.png", "\u00fc.png"]


@pytest.mark.parametrize(
    ("files", "listed", "found"),
    [
        (["a.png"], ["images\\a.png"], ["a.png"]),
        (["x/a.png", "y/a.png"], ["C:\\data\\y\\a.png", "/home/me/x/a.png"], ["y/a.png", "x/a.png"]),
        (["default/Ünï 写真.PNG"], [" ünï 写真.png "], ["default/Ünï 写真.PNG"]),
        (["a.png", "A.png"], ["./A.png", "./a.png"], ["A.png", "a.png"]),
        (["x/a.png", "y/a.png"], ["a.png"], []),
        (["x/a.png"], ["y/a.png"], []),
        (["a.png"], ["x/a.png", "y/a.png"], []),
        (["a.png"], ["x/a.png", "a.png"], ["a.png"]),
    ],
)
def test_a_path_from_another_folder_is_followed_only_to_a_photo_of_its_own(photos, files, listed, found):
    add(photos, "first.png", *files)
    summary, [_, *rows] = index(scan(photos, [{"file_name": name} for name in ("first.png", *listed)]), 1)
    assert [row["file_name"] for row in rows] == found and len(summary["skipped"]) == len(listed) - len(found)
    assert {json.loads(row["image_json"])["file_name"] for row in rows} <= set(listed)


def test_unreadable_images_are_named_and_skipped(photos):
    add(photos, "good.png", "turned.png", "../outside.png")
    (photos / "empty.png").touch()
    images = [{"file_name": name} for name in ("empty.png", "gone.png", "../outside.png", "good.png")]
    source = scan(photos, [*images, {"file_name": "turned.png", "width": 30, "height": 40}])
    summary, rows = index(source, max_unreadable=0.8)
    assert [(row["file_name"], row["position"]) for row in rows] == [("good.png", 0)]
    reasons = ["gone.png: no such", "outside.png: no such", "empty.png: not a JPEG", "40x30 when upright"]
    assert all(reason in line for reason, line in zip(reasons, summary["skipped"], strict=True))
    with pytest.raises(BFDetError, match=r"4 of 5 images cannot be read.*gone\.png"):
        index(source, max_unreadable=0.7)


@pytest.mark.parametrize(("count", "total", "share", "earlier"), [(1, 1, 1, 0), (2, 9, 0, 0), (1, 100, 0.1, 10)])
def test_too_many_unreadable_images_stop_the_run(count, total, share, earlier):
    with pytest.raises(BFDetError, match=f"{count + earlier} of {total} images"):
        report_skipped(["bad"] * count, total, share, earlier)


def test_one_unreadable_image_is_always_allowed_and_a_long_list_is_cut(capsys):
    report_skipped(["bad"], 2, 0)
    assert capsys.readouterr().err == "skipped bad\n"
    report_skipped(["bad"] * (MOST_LISTED + 5), 1000, 0.1)
    assert capsys.readouterr().err.splitlines()[MOST_LISTED:] == ["skipped 5 more images, which the output lists"]


def test_wrong_inputs_are_named(photos):
    with pytest.raises(BFDetError, match="holds no images"):
        scan(photos)
    add(photos, "a.png")
    for images, annotations, problem in [
        (f"{photos}/gone", None, "gone does not exist"),
        (f"{photos}/a.png", None, "is a file, not a folder"),
        (str(photos), f"{photos}/gone.json", "gone.json does not exist"),
        (str(photos), str(photos), "holds no YOLO"),
    ]:
        with pytest.raises(BFDetError, match=problem):
            Source.scan(images, annotations)
    with pytest.raises(BFDetError, match=r"boxes\.json lists no images"):
        index(scan(photos, []))


def test_the_key_follows_the_photos_and_the_annotations_alone(photos):
    add(photos, "a.png")
    images = [{"file_name": "a.png"}]
    keys = [scan(photos).key, scan(photos, images).key, scan(photos, images, [box([1, 1, 2, 2])]).key]
    (photos / "notes.txt").touch()
    assert scan(photos).key == keys[0]
    Image.new("RGB", (400, 300)).save(photos / "a.png")
    assert len({*keys, scan(photos).key}) == 4
