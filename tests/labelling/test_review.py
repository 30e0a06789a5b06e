import json
import random
import unicodedata
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from bfdet_ray.errors import BFDetError
from bfdet_ray.labelling import review
from bfdet_ray.labelling.decisions import MOST_BYTES, as_bbox, read_review
from bfdet_ray.labelling.export import cut
from bfdet_ray.labelling.review import apply_review
from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.storage import shard_path
from tests.reporting.stored import KNOWN, label, store

LEFT, NEAR_LEFT, RIGHT, LOW = (0, 0, 100, 100), (0, 0, 100, 70), (200, 0, 300, 100), (0, 200, 100, 300)


@pytest.fixture
def apply(tmp_path):
    def run(photos, decisions, **options):
        index, matches = store(tmp_path, photos.items(), **options)
        matches = replace(matches, summary=matches.summary | {"other": 0.25})
        (tmp_path / "review.json").write_text(json.dumps(decisions))
        folder = f"{tmp_path}/reviewed"
        return Stage("reviewed", folder, apply_review(f"{tmp_path}/review.json", index, matches, KNOWN, folder))

    return run


def found(stage):
    return [[(each["name"], tuple(each["box"])) for each in row["labels"]] for row in stage.rows(0)]


def rejecting(file, name, box):
    return {"rejected_labels": [{"file_name": file, "name": name, "bbox": as_bbox(box)}]}


def test_names_are_rejected_and_renamed_and_the_gate_counts(apply):
    photos = {"a.jpg": [label("food", LEFT), label("plane", RIGHT, 0.4), label("cup", LOW, 0.01)], "b.jpg": []}
    stage = apply(photos, {"rejected_names": [" FOOD"], "renamed": {"Plane": "airplane"}})
    assert found(stage) == [[("airplane", RIGHT), ("cup", LOW)], []]
    assert [each["evidence"]["name_from"] for each in stage.rows(0)[0]["labels"]] == ["review", "vocabulary"]
    assert stage.summary["gates"][1:] == [{"gate": "review", "tried": 3, "passed": 2}]
    assert stage.summary["other"] == 0.25 and stage.summary["review"]["notes"] == []
    assert stage.summary["review"]["decisions"]["renamed"] == {"plane": "airplane"}


def test_an_empty_review_writes_the_same_tables(apply, tmp_path):
    why = {"name": "cup", "file_name": "0.jpg", "region": LEFT, "context": ["person"], "scene": "bar"}
    labels = [label("cup", LEFT, suggestion=why, rivals=[{"name": "mug", "score": 0.1}]), label("cat", LOW)]
    # The second shard has no label at all.
    stage = apply({f"{n}.jpg": labels if n < 3 else [] for n in range(40)}, {})
    for shard in (0, 1):
        ours, theirs = (pq.read_table(shard_path(each, shard)) for each in (stage.folder, f"{tmp_path}/matches"))
        assert ours.equals(theirs) and ours.schema.metadata == {b"format_version": b"1"}


def test_a_merge_keeps_the_better_of_two_boxes_on_one_object(apply):
    photos = {"a.jpg": [label("tire", LEFT, 0.9), label("wheel", NEAR_LEFT, 0.8), label("wheel", RIGHT, 0.7)]}
    stage = apply(photos, {"renamed": {"tire": "Wheel"}})
    assert found(stage) == [[("Wheel", LEFT), ("Wheel", RIGHT)]]
    assert stage.summary["review"]["sources"] == {"Wheel": ["tire", "wheel"]}


def test_a_rejected_box_does_not_take_its_merged_neighbour_with_it(apply):
    photos = {"a.jpg": [label("tire", LEFT, 0.9), label("wheel", NEAR_LEFT, 0.8)]}
    stage = apply(photos, {"renamed": {"tire": "wheel"}} | rejecting("a.jpg", "tire", LEFT))
    assert found(stage) == [[("wheel", NEAR_LEFT)]]


def test_a_known_class_keeps_its_spelling_and_its_annotations_are_not_repeated(apply):
    photos = {"a.jpg": [label("signal", NEAR_LEFT), label("signal", RIGHT)]}
    annotated = {"a.jpg": [("Traffic_Light", LEFT), ("person", (200, 0, 300, 70))]}
    stage = apply(photos, {"renamed": {"signal": "traffic light"}}, annotated=annotated)
    assert found(stage) == [[("Traffic_Light", RIGHT)]]


def test_repeats_are_judged_as_in_matching():
    from bfdet_ray.detectors.suppression import NMS_IOU
    from bfdet_ray.method.matching import SAME_NAME_IOU

    assert review.SAME_OBJECT_IOU == SAME_NAME_IOU == NMS_IOU


def test_decisions_apply_at_once_and_a_chain_is_pointed_out(apply, capsys):
    photos = {"a.jpg": [label("cup", LEFT, 0.9), label("mug", RIGHT, 0.8), label("jet", LOW, 0.7)]}
    assert found(apply(photos, {"renamed": {"cup": "mug", "mug": "cup"}}))[0][:2] == [("mug", LEFT), ("cup", RIGHT)]
    stage = apply(photos, {"renamed": {"jet": "cup"}, "rejected_names": ["cup"]})
    assert found(stage) == [[("mug", RIGHT), ("cup", LOW)]]
    assert "'jet' becomes 'cup' and stays so" in capsys.readouterr().err


def test_a_rejected_label_is_found_after_a_rerun_with_other_ids_and_a_moved_box(apply):
    file, moved = unicodedata.normalize("NFD", "é/a.jpg"), (1, 0, 101, 99)
    photos = {"a.jpg": [label("cat", LEFT)], file: [label("cat", moved), label("dog", LEFT), label("cat", RIGHT)]}
    stage = apply(photos, rejecting("é\\a.jpg", "cat", LEFT), first_id=70)
    assert found(stage) == [[("cat", LEFT)], [("dog", LEFT), ("cat", RIGHT)]]


def test_a_decision_that_finds_nothing_is_named_and_kept(apply, capsys):
    decisions = {"rejected_names": ["cta"], "renamed": {"dgo": "dog"}} | rejecting("a.jpg", "cat", RIGHT)
    summary = apply({"a.jpg": [label("cat", LEFT)]}, decisions).summary["review"]
    assert [line.removeprefix("review: ") for line in capsys.readouterr().err.splitlines()] == summary["notes"]
    assert ["cta" in summary["notes"][0], "dgo" in summary["notes"][1], "a.jpg" in summary["notes"][2]] == [True] * 3
    assert json.loads(json.dumps(summary["decisions"])) == decisions | {"format_version": 1}


def test_rejecting_everything_is_an_error(apply):
    with pytest.raises(BFDetError, match="leaves none of 1 boxes"):
        apply({"a.jpg": [label("cat", LEFT)]}, {"rejected_names": ["cat"]})


@pytest.mark.parametrize("seed", range(5))
def test_the_cut_and_the_review_commute_and_the_stored_decisions_repeat_it(apply, seed):
    draw, names = random.Random(seed), ["a", "b", "c", "D"]

    def box():
        x, y = draw.randrange(40), draw.randrange(40)
        return x, y, x + draw.randrange(60, 99), y + draw.randrange(60, 99)

    photos = {f"{n}.jpg": [label(draw.choice(names), box(), draw.random()) for _ in range(12)] for n in range(8)}
    first = photos["0.jpg"][0]
    decisions = {"renamed": {name: draw.choice([*names, "A", "e"]) for name in names[:3]}}
    decisions |= rejecting("0.jpg", first["name"], first["box"])
    stage = apply(photos, decisions)
    whole = stage.rows(0)
    assert apply(photos, stage.summary["review"]["decisions"]).rows(0) == whole
    cut_first = apply({file: cut(labels, 0.5) for file, labels in photos.items()}, decisions).rows(0)
    assert [row["labels"] for row in cut_first] == [cut(row["labels"], 0.5) for row in whole]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it_reads_the_same(tmp_path, encoding):
    text = unicodedata.normalize("NFD", '{\r\n "renamed": {" café ": "coffee  shop"}\r\n}\r\n')
    (tmp_path / "review.json").write_bytes(text.encode(encoding))
    assert read_review(f"{tmp_path}/review.json").renamed == {"café": "coffee shop"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "cannot be read as JSON"),
        (b'{"rejected_names": ["a",]}', "line 1"),
        ('{"rejected_names": ["café"]}'.encode("cp1252"), "not UTF-8"),
        (b'{"images": [], "annotations": []}', "is not a review"),
        (b"[]", "is not a review"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(b" " * (MOST_BYTES + 1), "over the limit of 16 MB", id="large"),
        (b'{"format_version": 2, "other": 1}', "upgrade"),
        (b'{"format_version": 1, "rename": {}}', "rename: Extra"),
        (b'{"rejected_names": "a"}', "rejected_names: .* list"),
        (b'{"renamed": {"a": " "}}', "a name is empty"),
        (b'{"renamed": {"a": "\\ud800"}}', "renamed.a"),
        (b'{"renamed": {"a": "b", "A ": "c"}}', "'A' is given twice"),
        (b'{"renamed": {"a": "b"}, "rejected_names": ["A"]}', "both rejected and renamed"),
        (b'{"rejected_labels": [{"file_name": "a", "name": "b", "bbox": [0, 0, NaN, 1]}]}', "bbox.2"),
        (b'{"rejected_labels": [{"file_name": "a", "name": "b", "bbox": [0, 0, 1, -1]}]}', "bbox.3"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(tmp_path, content, cause):
    (tmp_path / "review.json").write_bytes(content)
    with pytest.raises(BFDetError, match=cause) as error:
        read_review(f"{tmp_path}/review.json")
    assert "\n" not in str(error.value) and "review.json" in str(error.value)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(BFDetError, match="does not exist"):
        read_review(f"{tmp_path}/review.json")
