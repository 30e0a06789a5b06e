import json
import subprocess
import sys
from pathlib import Path

import pytest

import bfdet_ray
from bfdet_ray.cli import main

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("run", "data.images"),
        ("run nothing.yaml", "nothing.yaml"),
        ("run data.images=nowhere", "nowhere does not exist"),
        ("run data.images=.", "holds no images"),
        ("run {data} label.alpah=1", "did you mean label.alpha"),
        ("run {data} label.alpha=7", "label.alpha"),
        ("run {data} data.annotations=none.json", "none.json"),
        ("run {data} {annotated} data.novel=cats", "did you mean 'cat'"),
        ("run {data} {validated} data.novel=zebra", "cannot be scored"),
        ("run {data} output=here detector.weights=./here/model", "would overwrite"),
        ("run {data} detector.weights=./missing", "missing does not exist"),
        ("run {data} detector.weights=./earlier", "earlier/model"),
        ("check {data} vlm.model=./missing", "missing does not exist"),
        ("run {data} data.novel=buses data.known=bus", "did you mean 'bus'"),
        ("run {data} data.novel=cars", "did you mean 'car'"),
        ("run {data} {annotated} data.known=weld", "not both"),
        ("run data.images=s3://key:sec/ret@bucket/photos", "no credentials"),
        ("run {data} label.vocabulary=cat output=taken", "is a file"),
        ("predict nowhere {photos}", "nowhere does not exist"),
        ("predict . missing.jpg", "missing.jpg"),
    ],
)
def test_bad_input_is_one_line_before_any_cluster(arguments, named, photos, annotations, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bfdet_ray.runtime.run.connect", None)
    Path("taken").touch()
    Path("earlier/model").mkdir(parents=True)
    Path("earlier/model/bfdet.json").touch()
    parts = {"annotated": f"data.annotations={annotations}", "validated": f"data.val_annotations={annotations}"}
    assert main(arguments.format(data=f"data.images={photos}", photos=photos, **parts).split()) == 1
    [line] = [each for each in capsys.readouterr().err.splitlines() if not each.startswith("warning: ")]
    assert named in line


def test_check_loads_neither_torch_nor_ray(photos, annotations, tmp_path):
    code = "import sys; sys.modules.update(torch=None, ray=None); from bfdet_ray.cli import main; sys.exit(main())"
    settings = [f"data.images={photos}", f"data.annotations={annotations}", f"output={tmp_path}"]
    assert "3, with 4 known" in subprocess.check_output([sys.executable, "-c", code, "check", *settings], text=True)


@pytest.mark.parametrize(
    ("arguments", "absent", "said"),
    [
        ("--help", "pydantic pyarrow numpy PIL torch ray", "usage: bfdet"),
        ("run label.alpah=1", "pyarrow numpy PIL torch ray", "did you mean label.alpha"),
    ],
)
def test_help_and_a_wrong_setting_wait_for_no_large_library(arguments, absent, said):
    code = f"import sys; sys.modules.update(dict.fromkeys({absent.split()})); from bfdet_ray.cli import main; main()"
    ended = subprocess.run([sys.executable, "-c", code, *arguments.split()], capture_output=True, text=True, check=True)
    assert said in ended.stdout + ended.stderr


def test_every_public_name_is_there_and_no_other():
    assert [getattr(bfdet_ray, name).__name__ for name in bfdet_ray.__all__] == bfdet_ray.__all__
    assert set(bfdet_ray.__all__) <= set(dir(bfdet_ray)) and not hasattr(bfdet_ray, "detect")


def test_a_job_joins_the_cluster_that_it_is_given(cluster, photos, tiny, tmp_path, monkeypatch):
    import ray

    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    jobs = len(ray._private.state.jobs())
    settings = [f"data.images={photos}", f"output={tmp_path}", f"detector.weights={tiny}", "label.vocabulary=cat"]
    subprocess.run([sys.executable, ROOT / "jobs/label.py", *settings, "label.rivals=false"], check=True)
    assert json.loads((tmp_path / "labels/coco.json").read_text())["annotations"]
    assert len(ray._private.state.jobs()) == jobs + 1


def test_ablate_passes_the_settings_on_and_names_its_page(photos, monkeypatch, capsys):
    monkeypatch.setattr("bfdet_ray.ablate", lambda config: f"{config.output}/page-{config.seed}")
    assert main(["ablate", f"data.images={photos}", "output=/runs/mine", "seed=7"]) == 0
    assert "/runs/mine/page-7" in capsys.readouterr().out
