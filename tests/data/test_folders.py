"""YOLO and Pascal VOC folders, in and out."""

import errno
import json

import numpy as np
import pytest
import yaml
from PIL import ExifTags, Image

from bfdet_ray import BFDetError
from bfdet_ray.data.yolo import write_yolo
from bfdet_ray.runtime import storage
from tests.data.made import coco, rows, stages_in, write

LINE, BOX = "1 0.5 0.5 0.5 0.2\n", [10, 12, 30, 18]
NAMES = "names: [cat, no]\nnc: 2\n"


def boxes(index):
    return {row["file_name"]: list(zip(row["names"], row["boxes"], strict=True)) for row in rows(index)}


def read(folder, files, *settings):
    write(folder, files)
    with stages_in(folder, "data.annotations=labels", *settings) as stages:
        return boxes(stages.index)


def xml(*objects, name="a.jpg", size=(40, 30)):
    size = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation>\n<filename>{name}</filename>{size}\n{''.join(objects)}</annotation>"


def thing(name="no", box=BOX, more=""):
    corners = "".join(f"<{tag}> {n} </{tag}>" for tag, n in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
    return f"<object>{more}<name>{name}</name><bndbox>{corners}</bndbox></object>"


@pytest.mark.parametrize(
    ("photo", "label", "names", "images", "annotations"),
    [
        ("images/train/a.b.JPG", "labels/train/a.b.txt", "data.yaml", "images/train", "labels/train"),
        ("images/train/a.jpg", "labels/train/a.txt", "mine.yaml", ".", "mine.yaml"),
        ("train/images/a.jpg", "train/labels/a.txt", "data.yaml", "train/images", "."),
        ("images/é 1.png", "labels/e\u0301 1.TXT", "classes.txt", "images", "labels"),
        ("set/a.jpg", "set/a.txt", "set/classes.txt", "set", "set"),
        ("photos/x/A.jpg", "cvat/obj_train_data/x/a.txt", "cvat/obj.names", "photos", "cvat"),
    ],
)
def test_the_layouts_of_common_tools(tmp_path, photo, label, names, images, annotations):
    files = {photo: None, label: LINE, names: NAMES if names.endswith("yaml") else "cat\nno\n"}
    files |= {f"{label.rpartition('/')[0]}/README.txt": "Exported today", "train.txt": photo}
    found = read(tmp_path, files, f"data.images={images}", f"data.annotations={annotations}", "data.max_unreadable=0")
    assert list(found.values()) == [[("no", BOX)]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yolo_files_as_editors_save_them(tmp_path, encoding):
    text = "\r\n 2.0\t5e-1  0.5 0.5 0.2 \r\n\r\n0 0.25 0.4 0.75 0.4 0.75 0.6"
    files = {"labels/a.txt": text.encode(encoding), "labels/classes.txt": "crème \r\n\r\n dog\r\n".encode(encoding)}
    assert read(tmp_path, {"images/a.jpg": None} | files) == {"a.jpg": [("dog", BOX), ("crème", BOX)]}


def test_keypoints_are_not_taken_for_a_polygon(tmp_path):
    files = {"images/a.jpg": None, "labels/a.txt": LINE.strip() + " 0.1 0.1", "data.yaml": NAMES + "kpt_shape: [1, 2]"}
    assert read(tmp_path, files) == {"a.jpg": [("no", BOX)]}


def test_a_photo_never_borrows_its_namesakes_labels(tmp_path, capsys):
    files = {"images/x/a.jpg": None, "images/y/a.jpg": None, "images/y/b.jpg": None, "data.yaml": NAMES}
    found = read(tmp_path, files | {"labels/x/a.txt": LINE, "labels/y/b.txt": "", "labels/x/gone.txt": LINE})
    assert found == {"x/a.jpg": [("no", BOX)], "y/a.jpg": [], "y/b.jpg": []}
    said = capsys.readouterr().err
    assert "1 photos have no label file" in said and "gone.txt: no such image" in said


@pytest.mark.parametrize("given", [[], ["data.annotations=train/labels", "data.val_annotations=valid/labels"]])
def test_a_datasets_own_parts_are_kept_apart(tmp_path, given):
    parts = ("train", "valid", "test")
    write(tmp_path, {f"{part}/images/{part}.jpg": None for part in parts} | {"data.yaml": NAMES})
    write(tmp_path, {f"{part}/labels/{part}.txt": LINE for part in parts})
    with stages_in(tmp_path, "data.images=.", "data.annotations=data.yaml", *given) as stages:
        assert [list(boxes(each)) for each in (stages.index, stages.val_index)] == [
            ["train/images/train.jpg"],
            ["valid/images/valid.jpg"],
        ]


def test_an_edited_label_or_name_is_noticed(tmp_path):
    assert read(tmp_path, {"images/a.jpg": None, "labels/a.txt": LINE, "data.yaml": NAMES}) == {"a.jpg": [("no", BOX)]}
    assert read(tmp_path, {"data.yaml": "names: {1: yak}"}) == {"a.jpg": [("yak", BOX)]}
    assert read(tmp_path, {"labels/a.txt": ""}) == {"a.jpg": []}


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"labels/a.txt": LINE + "2 0.5 0.5 0.1 0.1"}, "a.txt, line 2: class 2 is not among the 2 names"),
        ({"labels/a.txt": "1 20 15 20 6"}, "not shares"),
        ({"labels/a.txt": "1 nan 0.5 0.1 0.1"}, "not shares"),
        ({"labels/a.txt": "1 0.5 0.5 -0.1 0.1"}, "negative"),
        ({"labels/a.txt": "1 0,5 0,5 0,1 0,1"}, "is not a class number and numbers"),
        ({"labels/a.txt": "1 0.9 0.5 0.5 0.1 0.1"}, "it has 6 values"),
        ({"data.yaml": "names: [cat, no]\nnc: 3"}, "not its `nc`"),
        ({"data.yaml": "names: cat"}, "needs `names`"),
        ({"images/a.png": None}, "a.txt fits several photos"),
        ({"labels/b.xml": xml(thing()), "images/b.jpg": None}, "mixes Pascal VOC files with YOLO's"),
        ({"labels/a.xml": xml(thing(box=[9, 9, 1, 1]))}, "a.xml, object 1: it needs"),
        ({"labels/a.xml": xml(thing(name=" "))}, "a.xml, object 1: it needs"),
        ({"labels/a.xml": xml(thing(), size=(80, 60))}, "annotated as 80x60"),
        ({"labels/a.xml": xml(thing())[:-5]}, "a.xml is not valid XML"),
        ({"labels/a.xml": "<annotations/>"}, "a.xml is not Pascal VOC"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, files, problem):
    with pytest.raises(BFDetError, match=problem):
        read(tmp_path, {"images/a.jpg": None, "labels/a.txt": LINE, "data.yaml": NAMES} | files)


def test_a_folder_without_names_or_of_other_photos_is_explained(tmp_path):
    with pytest.raises(BFDetError, match="names their classes"):
        read(tmp_path, {"images/a.jpg": None, "labels/b.txt": LINE})
    with pytest.raises(BFDetError, match=r"no label file .* such as b\.txt"):
        read(tmp_path, {"data.yaml": NAMES})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_voc_with_parts_difficult_objects_and_stale_names(tmp_path, encoding):
    part = thing("hand", [1, 1, 2, 2]).replace("object>", "part>")
    first = xml(thing(" Crème ", more=part), thing("bee", [0, 0, 5.5, 5], "<difficult>1</difficult>"), name="b.jpg")
    files = {"a.xml": first, "renamed.xml": xml(thing("crème"), name="C:\\old\\b.jpg", size=(0, 0))}
    write(tmp_path / "Annotations", {name: text.replace("\n", "\r\n").encode(encoding) for name, text in files.items()})
    write(tmp_path, {f"JPEGImages/{name}.jpg": None for name in "abc"} | {"ImageSets/Main/train.txt": "a\nb"})
    with stages_in(tmp_path, "data.images=JPEGImages", "data.annotations=.") as stages:
        assert boxes(stages.index) == {"a.jpg": [("Crème", BOX)], "b.jpg": [("Crème", BOX)]}
        assert rows(stages.index)[0]["crowds"] == [[0, 0, 5.5, 5]]
        assert stages.index.summary["categories"] == [{"id": 1, "name": "bee"}, {"id": 2, "name": "Crème"}]


@pytest.fixture
def labelled(tmp_path):
    names = ["a.jpg", "a.png", "images/a.jpg", "val/写真 1.jpg", "turned.jpg", "empty.jpg"]
    write(tmp_path / "images", dict.fromkeys(names))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (30, 40)).save(tmp_path / "images/turned.jpg", exif=exif)
    random = np.random.default_rng(0)
    made = [(n % 5, (0, 7, 90)[n % 3], random.uniform((-3, -3, 4, 4), 28).round(2).tolist()) for n in range(40)]
    write(tmp_path, {"coco.json": json.dumps(coco(names, made, {90: "no", 0: "=1+1", 7: "a: crème"}))})
    return f"{tmp_path}/coco.json", f"{tmp_path}/images", f"{tmp_path}/yolo"


def test_an_export_reads_back_to_the_same_boxes(tmp_path, labelled):
    write_yolo(*labelled)
    assert yaml.safe_load((tmp_path / "yolo/data.yaml").read_bytes())["names"] == {0: "=1+1", 1: "a: crème", 2: "no"}
    before = read(tmp_path, {}, "data.annotations=coco.json")
    after = read(tmp_path, {}, "data.images=yolo/images/train", "data.annotations=yolo/data.yaml")
    renamed = {"a.png": "a_png.png", "images/a.jpg": "images_/a.jpg"}
    assert len(after) == len(before) == 6
    for photo, objects in before.items():
        assert after[renamed.get(photo, photo)] == [(name, pytest.approx(box, abs=0.01)) for name, box in objects]


def test_an_export_replaces_only_its_own_unedited_files(tmp_path, labelled):
    write_yolo(*labelled)
    write_yolo(*labelled)
    write(tmp_path, {"yolo/labels/train/a.txt": LINE, "other/notes.txt": "mine"})
    for folder, problem in [("yolo", "has been edited"), ("other", "not an empty folder"), ("images/x", "inside")]:
        with pytest.raises(BFDetError, match=problem):
            write_yolo(*labelled[:2], f"{tmp_path}/{folder}")
    assert (tmp_path / "yolo/labels/train/a.txt").read_text() == LINE


def test_an_export_on_resized_photos_is_refused_and_clears_nothing(tmp_path, labelled):
    write_yolo(*labelled)
    dataset, before = json.loads((tmp_path / "coco.json").read_text()), storage.list_files(labelled[2])
    dataset["images"][1] |= {"width": 80, "height": 60}
    write(tmp_path, {"coco.json": json.dumps(dataset)})
    with pytest.raises(BFDetError, match=r"a\.png: it is 40x30 when upright, but annotated as 80x60"):
        write_yolo(*labelled)
    assert storage.list_files(labelled[2]) == before


def test_each_folders_list_of_names_must_be_the_same(tmp_path):
    files = {f"images/{day}/a.jpg": None for day in "xy"} | {f"labels/{day}/a.txt": LINE for day in "xy"}
    files |= {"labels/x/classes.txt": "cat\nno\n", "labels/y/classes.txt": "\ufeffCat \r\nno"}
    assert read(tmp_path, files) == {"x/a.jpg": [("no", BOX)], "y/a.jpg": [("no", BOX)]}
    with pytest.raises(BFDetError, match=r"class 0 is 'cat' in .*x/classes\.txt, but 'no' in .*y/classes\.txt"):
        read(tmp_path, {"labels/y/classes.txt": "no\ncat"})


@pytest.mark.parametrize("settings", [[], ["data.annotations=labels"]])
def test_a_photo_is_used_once_its_permissions_are_mended(tmp_path, monkeypatch, settings):
    write(tmp_path, {f"images/{name}.jpg": None for name in "abc"} | {f"labels/{name}.txt": LINE for name in "abc"})
    write(tmp_path, {"data.yaml": NAMES})
    locked, open_read = {"a.jpg", "b.jpg"}, storage.open_read

    def guarded(location):
        if location.rpartition("/")[2] in locked:
            raise PermissionError(errno.EACCES, "Permission denied")
        return open_read(location)

    monkeypatch.setattr(storage, "open_read", guarded)
    for mended, used in (("", "c"), ("b.jpg", "bc"), ("a.jpg", "abc"), ("", "abc")):
        locked.discard(mended)
        with stages_in(tmp_path, "data.max_unreadable=0.9", *settings) as stages:
            assert "".join(name[0] for name in boxes(stages.index)) == used
            assert len(stages.index.summary["skipped"]) == len(locked)
