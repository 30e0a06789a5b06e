import json
import struct
import subprocess
import sys
import zlib

import pytest
from pycocotools.coco import COCO

from bfdet_ray import BFDetError, check
from bfdet_ray.data.coco import image_paths
from tests.data.made import EXPORT_NAMES, EXPORTS, coco, photos_for, rows, settings_in, stages_in, write

BOX = [1, 2, 10, 5]
TRAIN, VAL = "data.annotations=train.json", "data.val_annotations=val.json"


def put(folder, names, **files):
    write(folder / "images", dict.fromkeys(names))
    write(folder, {f"{name}.json": json.dumps(dataset) for name, dataset in files.items()})


def test_every_problem_is_listed_at_once_with_its_file_and_record(tmp_path, capsys):
    boxes = [(0, 1, BOX), (0, 1, [35, 2, 10, 5]), (0, 1, [50, 2, 10, 5]), (0, 1, [1, 2]), (0, 5, BOX), (9, 1, BOX)]
    train = coco(["a.jpg", "gone.jpg", "turned.jpg", "text.jpg"], boxes)
    train["images"][2] |= {"width": 30, "height": 40}
    train["annotations"].append(train["annotations"][0])
    val = coco(["b.jpg", "c.jpg"], [(0, 1, BOX)])
    val["images"][1]["id"] = 0
    put(tmp_path, ["a.jpg", "turned.jpg", "b.jpg", "c.jpg"], train=train, val=val)
    write(tmp_path, {"images/text.jpg": "hello"})
    with pytest.raises(BFDetError, match=r"and 5 more$"):
        check(settings_in(tmp_path, TRAIN, VAL, "label.vocabulary=names.csv,???"))
    lines = capsys.readouterr().err.replace(f"{tmp_path}/", "").splitlines()
    expected = [
        "warning: train.json: annotation 2: the box [35, 2, 10, 5] reaches outside a.jpg (40x30)",
        "warning: train.json: annotation 3: the box [50, 2, 10, 5] is outside a.jpg (40x30)",
        "skipped images/gone.jpg: no such image in the folder (image 1 of train.json)",
        "skipped images/turned.jpg: it is 40x30 when upright, but annotated as 30x40 (image 2 of train.json)",
        "skipped images/text.jpg: not a JPEG",
        "error: label.vocabulary has 'names.csv', which looks like a file",
        "error: label.vocabulary has '???', which holds no word",
        "error: train.json: annotations[3].bbox: Expected array of length 4",
        "error: train.json: the annotation id 1 is used more than once",
        "error: train.json: image_id 9, which the file does not list, is used by annotation 6",
        "error: train.json: category_id 5, which the file does not list, is used by annotation 5",
        "error: 3 of 4 images cannot be read",
        "error: val.json: the image id 0 is used more than once, by b.jpg, c.jpg",
    ]
    assert [line[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected


def test_a_long_list_is_whole_in_a_file_and_a_rerun_repeats_it(tmp_path, capsys):
    put(tmp_path, ["\x1b[2J.jpg"], train=coco(["\x1b[2J.jpg"], [(0, 1, BOX), *[(0, 1, [1, 1, 0, 5])] * 25]))
    for _ in range(2):
        assert check(settings_in(tmp_path, TRAIN, "data.val_share=0")).known == ["cat"]
        said = capsys.readouterr().err
        assert said.endswith(f"warning: 6 more, which {tmp_path}/run/logs/problems.txt lists\n") and "\x1b" not in said
    assert (tmp_path / "run/logs/problems.txt").read_text().count("has no area") == 25


def test_boxes_in_shares_of_the_photo_are_refused(tmp_path):
    put(tmp_path, ["a.jpg"], train=coco(["a.jpg"], [(0, 1, [0.1, 0.2, 0.5, 0.5])]))
    with pytest.raises(BFDetError, match="COCO's are in pixels"):
        check(settings_in(tmp_path, TRAIN))


def test_a_photo_or_its_copy_in_both_sets_is_named_and_not_trained_on(tmp_path, capsys):
    train, val = ["a.bmp", "b.bmp", "c.bmp"], ["a.bmp", "val/b.bmp", "val/c.bmp"]
    put(tmp_path, train + val, train=coco(train, [(2, 1, BOX)]), val=coco(val, [(0, 1, BOX)]))
    other = tmp_path / "images/val/c.bmp"
    other.write_bytes(other.read_bytes()[:-1] + b"!")
    with stages_in(tmp_path, TRAIN, VAL) as stages:
        assert stages.held_back == [0, 1]
    assert capsys.readouterr().err.count("is a validation photo too") == 2


def many(folder, count):
    """Every photo has a cat. Only photo 3 has a dog, and only photo 4 a yak."""
    names = [f"{number}.jpg" for number in range(count)]
    boxes = [*((number, 1, BOX) for number in range(count)), (3, 2, BOX), (4, 3, BOX)]
    put(folder, names, train=coco(names, boxes, {1: "cat", 2: "dog", 3: "yak"}))


def test_a_split_is_held_out_and_scores_the_novel_classes(tmp_path, capsys):
    many(tmp_path, 40)
    with stages_in(tmp_path, TRAIN, "data.novel=yak") as stages:
        held = stages.held_back
        assert [row["image_id"] for row in rows(stages.val_index)] == held and 4 in held and 3 not in held
        assert stages.val_index.summary["annotated"] == ["cat", "yak"] and stages.known == ["cat", "dog"]
        assert len(rows(stages.index)) == 40 and "yak" not in str(rows(stages.index))
    assert f"{len(held)} of 40 photos are held out for validation" in capsys.readouterr().err
    with stages_in(tmp_path, TRAIN, "data.novel=yak", "seed=1") as stages:
        assert [row["image_id"] for row in rows(stages.val_index)] == stages.held_back != held
    many(tmp_path, 80)
    with stages_in(tmp_path, TRAIN, "data.novel=yak") as stages:
        assert [number for number in stages.held_back if number < 40] == held != stages.held_back


@pytest.mark.parametrize(("count", "share", "said"), [(9, 0.5, "too few annotated photos"), (40, 0, "")])
def test_no_split_is_made_of_a_few_photos_or_when_it_is_turned_off(tmp_path, capsys, count, share, said):
    many(tmp_path, count)
    with stages_in(tmp_path, TRAIN, f"data.val_share={share}") as stages:
        assert (stages.val_index, stages.held_back) == (None, [])
    printed = capsys.readouterr().err
    assert said in printed and bool(printed) == bool(said)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_gives_the_same_index(tmp_path, encoding):
    dataset, found = coco(["été.jpg"], [(0, 1, BOX)], {1: " crème  brûlée "}), []
    put(tmp_path, ["été.jpg"], train=dataset)
    saved = json.dumps(dataset, indent=1, ensure_ascii=False).replace("\n", " \r\n")
    write(tmp_path, {"saved.json": saved.encode(encoding)})
    for name in ("train", "saved"):
        with stages_in(tmp_path, f"data.annotations={name}.json") as stages:
            found.append((stages.known, rows(stages.index)))
    assert found[0] == found[1] and found[0][0] == ["crème brûlée"]


def test_a_pixel_bomb_and_a_huge_vocabulary_are_refused_under_a_memory_cap(tmp_path):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 60_000, 60_000, 8, 6, 0, 0, 0))
    bomb = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(10**6))) + chunk(b"IEND", b"")
    write(tmp_path, {"images/bomb.png": bomb, "names.txt": "\n".join(f"n{number}" for number in range(100_000))})
    code = """import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9,) * 2)
from bfdet_ray.cli import main
print([main(["check", "data.images=images", more]) for more in ("seed=0", "label.vocabulary=names.txt")])"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[1, 1]\n"
    assert "bomb.png: over the limit of 70,000,000 pixels" in done.stderr and "limit of 25,000 names" in done.stderr


@pytest.mark.realdata
@pytest.mark.skipif(not EXPORTS.exists(), reason="needs ../shared/data")
@pytest.mark.parametrize("name", EXPORT_NAMES)
def test_a_real_export_comes_back_unchanged_in_the_labels(tmp_path, name):
    file = EXPORTS / f"{name}.json"
    given = json.loads(file.read_bytes())
    photos_for(file, tmp_path / "images")
    found = coco([image_paths(given["images"][0])[0]], [(0, 1, BOX)], {1: "yak"})
    found["images"][0]["id"] = found["annotations"][0]["image_id"] = given["images"][0]["id"]
    write(tmp_path, {"found.json": json.dumps(found)})
    with stages_in(tmp_path, f"data.annotations={file}", f"train.labels={tmp_path}/found.json") as stages:
        assert stages.labels.summary["counts"] == {"yak": 1} and not stages.index.summary["skipped"]
        assert stages.held_back and stages.val_index.summary["annotated"]
    written = COCO(tmp_path / "run/labels/coco.json")
    assert all(each.items() <= written.imgs[each["id"]].items() for each in given["images"])
    assert written.dataset["categories"][:-1] == given["categories"]
    assert len(written.anns) == len(given["annotations"]) + 1
    for each in given["annotations"]:
        assert any(each.items() <= other.items() for other in written.imgToAnns[each["image_id"]])
