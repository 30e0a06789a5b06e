import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO

from bfdet_ray.data.coco import parse_coco, read_coco, scored_annotation, write_coco
from bfdet_ray.errors import BFDetError

IMAGE = {"id": 7, "file_name": "été.jpg", "width": 40, "height": 30, "license": 2}
CATEGORY = {"id": 3, "name": "crème brûlée", "supercategory": "food"}
BOX = {"image_id": 7, "category_id": 3, "bbox": [1, 2, 10, 5]}


def text(**changes):
    return json.dumps(
        {"images": [IMAGE], "categories": [CATEGORY], "annotations": [BOX], **changes}, ensure_ascii=False
    )


def parse(**changes):
    return parse_coco(text(**changes).encode(), "boxes.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_encodings_and_unknown_fields(encoding):
    assert parse_coco(text(licenses=[{"id": 2}]).encode(encoding), "boxes.json") == {
        "images": [IMAGE],
        "categories": [CATEGORY],
        "annotations": [{**BOX, "bbox": (1, 2, 10, 5), "id": 1, "area": 50, "iscrowd": 0}],
        "licenses": [{"id": 2}],
    }


def test_given_values_are_kept_and_new_ids_do_not_collide():
    first, second = parse(annotations=[BOX, {**BOX, "id": 1, "area": 9, "iscrowd": True}])["annotations"]
    assert (second["id"], second["area"], second["iscrowd"]) == (1, 9, 1)
    assert first["id"] > 1


def test_numbers_may_be_written_as_text_or_floats():
    written = {"image_id": "7", "category_id": 3.0, "bbox": ["1", "2", "10.0", 5], "iscrowd": "0", "area": "50"}
    assert parse(annotations=[written]) == parse()


def test_null_in_an_optional_field_is_no_value():
    assert parse(annotations=[{**BOX, "id": None, "area": None, "iscrowd": None}]) == parse()


def test_images_alone_are_a_dataset():
    assert parse_coco(b'{"images": []}', "boxes.json") == {"images": [], "annotations": [], "categories": []}


def test_a_repeated_name_without_boxes_is_allowed():
    # Roboflow writes the project's name as a parent category, often the same as a class.
    assert len(parse(categories=[{**CATEGORY, "id": 0}, CATEGORY])["categories"]) == 2


JSON = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["size", "segmentation", "image_id"]), inner),
    max_leaves=8,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(segmentation=JSON, attributes=JSON)
def test_fields_that_are_not_parsed_are_written_back_whole(segmentation, attributes):
    content = text(annotations=[BOX, {**BOX, "segmentation": segmentation, "attributes": attributes}]).encode()
    plain = parse_coco(content, "boxes.json")["annotations"]
    assert json.loads(read_coco(content, "boxes.json").to_json([0, 1])) == json.loads(json.dumps(plain))
    assert (plain[1]["segmentation"], plain[1]["attributes"]) == (segmentation, attributes)


def test_pythons_nan_outside_a_box_is_no_value():
    assert parse(annotations=[{**BOX, "area": float("nan")}]) == parse()


BAD_FILES = [
    (b"", "not valid JSON"),
    (text()[:-20], "not valid JSON"),
    (text().encode("cp1252"), "line 1, is not UTF-8"),
    (b'{"info": ' + b"[" * 100_000, "not valid JSON"),
    (json.dumps([BOX]), "not a COCO dataset file"),
    (b"{}", "missing required field images"),
    (text(annotations=[{**BOX, "bbox": [1, 2, 3]}]), r"annotations\[0\]\.bbox"),
    (text(annotations=[{**BOX, "bbox": [1, 2, 3, float("nan")]}]), r"annotations\[0\]\.bbox\[3\]"),
    (text(annotations=[{**BOX, "bbox": [1, 2, 3, "nan"]}]), r"bbox\[3\]: Expected float"),
    (text(annotations=[{**BOX, "bbox": None}] * 9), "and 6 more"),
    (text(images=[{**IMAGE, "id": 2**63}]), r"images\[0\]\.id"),
    (text(images=[IMAGE, {**IMAGE, "file_name": "b.jpg"}]), "image id 7 is used more than once"),
    (text(images=[IMAGE, {**IMAGE, "id": 8}]), "file name 'été.jpg' is used more than once"),
    (text(images=[{"id": 7, "coco_url": ""}]), "image 7 has neither a file_name nor a coco_url"),
    (text(images=[{**IMAGE, "neg_category_ids": ["cat"]}]), r"images\[0\]\.neg_category_ids"),
    (text(categories=[CATEGORY, {"id": 3, "name": "pie"}]), "category id 3 is used more than once"),
    (text(categories=[{"id": 3, "name": " "}]), "category 3 has boxes but no name"),
    (text(annotations=[{**BOX, "id": 1}] * 2), "annotation id 1 is used more than once"),
    (text(annotations=[{**BOX, "image_id": 8}]), "image_id 8, which the file does not list"),
    (text(annotations=[{**BOX, "category_id": 4}]), "category_id 4, which the file does not list"),
    (
        text(categories=[CATEGORY, {"id": 4, "name": "Crème_Brûlée"}], annotations=[BOX, {**BOX, "category_id": 4}]),
        "class name 'crème brûlée' is used more than once",
    ),
]


@pytest.mark.parametrize(("content", "problem"), BAD_FILES, ids=[problem for _, problem in BAD_FILES])
def test_a_bad_file_is_named_with_its_fault_on_one_line(content, problem):
    with pytest.raises(BFDetError, match=rf"^boxes\.json.*{problem}.*\Z"):
        parse_coco(content if isinstance(content, bytes) else content.encode(), "boxes.json")


def test_a_scored_annotation_has_cocos_box_format():
    assert scored_annotation(5, 7, 3, [1.004, 2.5, 11.1, 7.5], 0.1234567) == {
        **BOX,
        **{"id": 5, "bbox": [1, 2.5, 10.1, 5], "area": 50.5, "iscrowd": 0, "score": 0.12346},
    }


@pytest.mark.parametrize("count", [0, 1, 3])
def test_what_is_written_is_read_by_pycocotools_and_by_us(tmp_path, count):
    file = tmp_path / "labels" / "coco.json"
    annotations = [scored_annotation(number, 7, 3, [1, 2, 11, 7], 0.5) for number in range(1, count + 1)]
    write_coco(str(file), {"info": {"year": 2020}, "categories": [CATEGORY]}, iter([IMAGE]), iter(annotations))
    coco = COCO(file)
    assert coco.loadAnns(coco.getAnnIds(imgIds=7, catIds=3)) == annotations
    assert (coco.imgs, coco.cats) == ({7: IMAGE}, {3: CATEGORY})
    assert coco.dataset["info"] == {"year": 2020, "format_version": 1}
    assert len(parse_coco(file.read_bytes(), "coco.json")["annotations"]) == count
