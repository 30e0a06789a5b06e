"""The shipped benchmark configs, and the jobs' defaults."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from bfdet_ray import BFDetError, check, load_config

ROOT = Path(__file__).parents[1]
ROWS = sorted(file for file in ROOT.glob("configs/ov_*/*.yaml") if not file.stem.endswith("_long"))


def differences(first, second):
    flat = [
        {(name, key): value for name, part in each.model_dump().items() for key, value in _items(part)}
        for each in (first, second)
    ]
    return {".".join(filter(None, key)) for key in flat[0] if flat[0][key] != flat[1][key]}


def _items(part):
    return part.items() if isinstance(part, dict) else [("", part)]


def test_every_row_of_the_papers_tables_has_a_config():
    detectors = [(file.parent.name, load_config(file).detector) for file in ROWS]
    assert {(benchmark, each.host, each.backbone) for benchmark, each in detectors} == {
        *(("ov_coco", host, "resnet50") for host in ("base", "vild", "detic", "regionclip", "vldet", "baron")),
        *(("ov_lvis", host, "resnet50") for host in ("base", "vild", "regionclip", "vldet", "baron")),
        *(("ov_lvis", host, "swin_b") for host in ("detic", "vldet")),
    }


@pytest.mark.parametrize("file", ROWS, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_a_row_follows_the_paper_and_has_a_long_schedule_and_equal_controls(file):
    paper, long = load_config(file), load_config(file.with_stem(f"{file.stem}_long"))
    rate = {"ov_coco": ("sgd", 2e-3), "ov_lvis": ("adamw", 2e-4)}[file.parent.name]
    assert (paper.train.optimiser, paper.train.rate * paper.train.rate_scale) == rate
    assert (paper.train.batch_size, paper.train.warm_up, paper.label.pool, paper.label.matcher) == (
        8,
        1000,
        "region",
        "clip",
    )
    assert paper.provenance.items() >= {"track": "strict", "mode": "discover"}.items()
    assert long.train.steps >= 5 * paper.train.steps
    assert {key.split(".")[0] for key in differences(paper, long)} == {"output", "stages", "train"}
    for config, stem in ((paper, file.stem), (long, f"{file.stem}_long")):
        control = load_config(file.parent / f"control/{stem}.yaml")
        assert differences(config, control) - {"stages"} == {"output", "train.bfdet_weight"}
        assert control.train.bfdet_weight == 0 and control.stages == long.stages == f"{paper.output}/stages"
        assert f"{file.parent.name}/{file.name}" in (ROOT / "docs/paper.md").read_text()


def test_ov_coco_leaves_48_known_classes():
    data = load_config(ROOT / "configs/ov_coco/base.yaml").data
    assert (len(data.novel), 80 - len({*data.novel, *data.ignored})) == (17, 48)


@pytest.mark.parametrize(("dataset", "file"), [("lvis", "lvis/lvis_v1_train.json"), ("coco", "coco/val2017")])
def test_a_job_without_arguments_names_what_is_missing(tmp_path, dataset, file):
    job = [sys.executable, ROOT / f"jobs/train_{dataset}.py"]
    done = subprocess.run(job, env=os.environ | {"HOME": str(tmp_path)}, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and not list(tmp_path.iterdir())
    assert f"{tmp_path}/bfdet-data/{file} does not exist" in done.stderr and f"bfdet fetch {dataset}" in done.stderr


def test_without_detectron2_the_install_command_comes_before_any_work(photos, annotations, tmp_path, monkeypatch):
    monkeypatch.setattr("bfdet_ray.detectors.find_spec", lambda name: None)
    settings = [f"output={tmp_path}/run", f"data.images={photos}", f"data.annotations={annotations}"]
    with pytest.raises(BFDetError, match=r"centernet2 needs detectron2.*micromamba create -f environment\.yml"):
        check(load_config(None, [*settings, "detector.kind=centernet2"]))
    assert not list(tmp_path.iterdir())
