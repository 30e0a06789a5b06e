"""Whole runs of frozen_clip on a tiny CLIP: self-training and the ablations."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import bfdet_ray
from bfdet_ray import BFDetError, ablation, load_config
from tests.fake_llm import fake_llm, listing

# Random models pass no gate.
OPEN = "label.alpha=0 label.beta=0 label.omega=0 label.min_name_score=0 label.min_score=0 label.merge_ratio=99"
SMALL = "detector.image_size=64 detector.channels=32 base.steps=2 train.steps=1 data.novel=cat,cup label.rivals=false"


@pytest.fixture(scope="module")
def config(cluster, photos, annotations, tiny_clips, tmp_path_factory):
    settings = [f"output={tmp_path_factory.mktemp('strict')}", f"data.images={photos}", "detector.kind=frozen_clip"]
    settings += [f"data.{key}={annotations}" for key in ("annotations", "val_annotations")]
    settings += [f"detector.clip={tiny_clips['resnet']}", f"vlm.model={tiny_clips['vit']}", *f"{OPEN} {SMALL}".split()]
    with fake_llm(listing("cafe, garden", "saucer, flag")) as llm:
        yield lambda *more: load_config(None, [*settings, f"llm.url={llm.url}", *more])


def test_a_round_of_self_training_relabels_with_the_trained_detector(config):
    first = Path(bfdet_ray.label(config()).labels).read_text()
    result = bfdet_ray.run(config("label.rounds=1", "train.workers=2"))
    stages = Path(result.model).parent / "stages"
    [earlier] = stages.glob("labels-*/coco.json")
    assert earlier.read_text() == first != Path(result.labels).read_text()
    assert len(list(stages.glob("regions-*/_DONE.json"))) == 2 and len(list(stages.glob("base-*/model"))) == 1
    assert (result.metrics["track"], result.metrics["mode"]) == ("strict", "discover")
    assert bfdet_ray.load(result.model).classes[:2] == ["person", "spoon"]


def test_the_ablations_report_a_variant_without_labels_beside_the_others(config, monkeypatch):
    monkeypatch.setattr(
        ablation, "VARIANTS", {"full": {}, "literal equations": {"scale": 1.0, "centred": False, "alpha": 0.9}}
    )
    monkeypatch.setattr(ablation, "SWEEPS", {"alpha": (1.0,), "beta": (1.0,)})
    figures = Path(bfdet_ray.ablate(config()))
    rows = {row["name"]: row for row in json.loads((figures.parent / "results.json").read_text())["variants"]}
    assert list(rows) == ["control", "full", "literal equations", "alpha 1.0", "beta 1.0"]
    assert rows["full"]["labels"] > 0 and set(rows["full"]["gain"]) == {"novel", "known", "all"}
    assert "label.alpha" in rows["literal equations"]["failure"] and "label.beta" in rows["beta 1.0"]["failure"]
    assert ElementTree.parse(figures).getroot().tag.endswith("svg")
    with pytest.raises(BFDetError, match="discover mode"):
        bfdet_ray.ablate(config("label.vocabulary=cat"))
