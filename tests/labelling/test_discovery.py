"""Labelling on real photos with the real detector and CLIP. The LLM's answers are dictated, to see where names go."""

import json
import re
from pathlib import Path

import pytest
import torch

import bfdet_ray
from bfdet_ray import BFDetError, load_config
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.devices import has_bfloat16
from tests.fake_llm import fake_llm, listing

SCENES = "cafe, living room, space station, beach, garden"
OBJECTS = "cat, cup, saucer, flag, astronaut"


@pytest.fixture(scope="module")
def llm():
    with fake_llm(listing(SCENES, OBJECTS)) as server:
        yield server


@pytest.fixture(scope="module")
def label(cluster, photos, annotations, llm, tmp_path_factory):
    """Labels as (name, annotation) pairs. All runs share one folder, and so one pass over the photos."""
    output = tmp_path_factory.mktemp("run")
    base = [f"output={output}", f"data.images={photos}", f"data.annotations={annotations}", f"llm.url={llm.url}"]

    def run(*settings):
        result = bfdet_ray.label(load_config(None, [*base, "data.novel=cat,cup", *settings]))
        dataset = json.loads(Path(result.labels).read_text())
        names = {each["id"]: each["name"] for each in dataset["categories"]}
        return [(names[each["category_id"]], each) for each in dataset["annotations"] if "score" in each]

    run.output = output
    return run


def test_names_from_the_llm_land_on_the_right_photos_with_their_evidence(label):
    labels = label()
    assert {(name, each["image_id"]) for name, each in labels} >= {("cat", 8), ("cup", 9), ("saucer", 9), ("flag", 7)}
    for name, each in labels:
        why = each["evidence"]
        assert why["suggestion"]["scene"] in SCENES.split(", ") and why["suggestion"]["object_score"] > 0.5
        assert why["probability"] > 0.6 and name not in [rival["name"] for rival in why["rivals"]]


def test_a_synonym_of_a_known_class_is_not_a_new_name(label):
    assert "astronaut" not in dict(label("label.min_score=0"))


def test_a_name_from_another_image_says_so_and_the_papers_pool_leaves_it_out(label, llm, monkeypatch):
    in_cafe = listing(SCENES, "cat, cup")
    elsewhere = listing(SCENES, "flag")
    monkeypatch.setattr(llm, "answer", lambda question: (in_cafe if "In cafe" in question else elsewhere)(question))
    settings = ["seed=5", "label.max_scenes=1"]
    cat = dict(label(*settings))["cat"]
    assert (cat["image_id"], cat["evidence"]["name_from"]) == (8, "another image")
    assert cat["evidence"]["suggestion"]["file_name"] != "chelsea.png"
    by_region = label(*settings, "label.pool=region")
    assert "cat" not in dict(by_region)
    assert {each["evidence"]["name_from"] for _, each in by_region} == {"this region"}


@pytest.mark.parametrize("gate", ["alpha=0.995", "beta=0.86", "omega=0.9999"])
def test_each_gate_changes_the_labels(label, llm, monkeypatch, gate):
    by_scene = {"In cafe": "cup, saucer", "In space station": "flag"}

    def answer(question):
        return listing(SCENES, next((v for k, v in by_scene.items() if k in question), "cat"))(question)

    monkeypatch.setattr(llm, "answer", answer)
    loose, strict = (
        {(name, *each["bbox"]) for name, each in label("seed=6", "label.min_score=0", *extra)}
        for extra in ([], [f"label.{gate}"])
    )
    assert strict and strict != loose


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (["label.alpha=1"], "label.alpha"),
        (["label.beta=1"], "label.beta"),
        (["label.min_name_score=1"], "label.min_name_score"),
        (["label.omega=1"], "label.omega"),
        (["label.min_score=1"], "label.min_score"),
        (["label.scale=1", "label.centred=false", "label.rivals=false"], "label.alpha"),
    ],
)
def test_zero_labels_is_a_failure_that_names_the_gate_and_keeps_the_last_labels(label, settings, named):
    label()
    before = (label.output / "labels/coco.json").read_bytes()
    with pytest.raises(BFDetError, match=f"no labels.*{named}"):
        label(*settings)
    assert (label.output / "labels/coco.json").read_bytes() == before


def test_a_rerun_or_a_new_cut_starts_no_cluster_and_asks_nothing(label, llm, monkeypatch):
    usual = label()
    monkeypatch.setattr("bfdet_ray.runtime.run.connect", None)
    asked = len(llm.requests)
    assert label() == usual
    assert len(label("label.min_score=0")) > len(usual)
    assert len(llm.requests) == asked


def test_guided_mode_with_clip_matching_needs_no_llm(label, llm):
    asked = len(llm.requests)
    labels = label("label.vocabulary=cat,Coffee_Cup", "label.matcher=clip", "detector.proposals=16")
    assert {(name, each["image_id"]) for name, each in labels} >= {("cat", 8), ("Coffee_Cup", 9)}
    assert {each["evidence"]["name_from"] for _, each in labels} == {"vocabulary"}
    assert len(llm.requests) == asked


def test_a_second_round_asks_about_the_new_labels_and_finds_more(label, llm, monkeypatch):
    near_cup = listing(SCENES, "saucer")
    monkeypatch.setattr(llm, "answer", lambda asked: (near_cup if "cup" in asked else listing(SCENES, "cup"))(asked))
    assert set(dict(label("seed=7"))) == {"cup"}
    assert dict(label("seed=7", "label.second_round=true"))["saucer"]["evidence"]["suggestion"]["context"] == ["cup"]


def test_the_ablations_change_the_scene(label):
    def scenes(choice):
        settings = f"label.scene_choice={choice}", "label.max_scenes=1", "label.pool=region", "label.beta=0"
        return dict(label(*settings))["cat"]["evidence"]["suggestion"]

    right, wrong = scenes("masked"), scenes("wrong")
    assert wrong["scene"] != right["scene"] and wrong["scene_score"] < 0.5 < right["scene_score"]
    assert scenes("none")["scene"] == "a photo"


@pytest.mark.parametrize("preset", ["fast", "best"])
def test_each_preset_finds_the_same_objects_in_the_same_places(label, preset):
    usual, other = (dict(label("label.vocabulary=cat,cup", *more)[::-1]) for more in ([], [f"label.preset={preset}"]))
    fast_differs = has_bfloat16(torch.device("cpu")) and not torch.cuda.is_available()
    for name in ("cat", "cup"):
        assert other[name]["bbox"] == pytest.approx(usual[name]["bbox"], abs=25)
        assert other[name]["score"] != usual[name]["score"] or (preset == "fast" and not fast_differs)


def test_a_folder_with_no_known_object_still_gets_names(label):
    labels = label("data.annotations=null", "data.known=submarine")
    assert {"cat", "saucer"} <= set(dict(labels)) and "submarine" not in dict(labels)


@pytest.mark.parametrize("annotated", [True, False])
def test_no_novel_name_leaks_in(cluster, photos, annotations, tmp_path, annotated):
    """Held out: annotated classes, a built-in known name, a background word and words of the prompts' examples."""
    novel = ["cat", "cup", "person", "grass", "hammer", "canoe"]
    settings = [f"output={tmp_path}", f"data.images={photos}", f"data.novel={','.join(novel)}", "train.steps=1"]
    settings += [f"data.annotations={annotations}"] * annotated
    with fake_llm(listing(SCENES, "saucer, flag")) as llm:
        bfdet_ray.run(load_config(None, [*settings, f"llm.url={llm.url}", "label.min_score=0"]))
    tables = [storage.read_rows(str(file)) for file in tmp_path.glob("stages/*/*.parquet")]
    seen = {
        "prompts": json.dumps(llm.requests),
        "tables": json.dumps(tables, default=lambda vectors: ""),
        "labels": (tmp_path / "labels/coco.json").read_text(),
        "classifier": (tmp_path / "model/bfdet.json").read_text(),
    }
    assert all("saucer" in seen[place] for place in ("tables", "labels", "classifier"))
    assert {place: re.findall(rf"\b({'|'.join(novel)})s?\b", text) for place, text in seen.items()} == {
        place: [] for place in seen
    }
