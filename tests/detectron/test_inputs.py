"""What a host's inputs must be, and what makes the base detector stale."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bfdet_ray import BFDetError, check, label
from bfdet_ray.detectors.origin import find_origin
from bfdet_ray.runtime.run import Run
from bfdet_ray.stages import Stages
from bfdet_ray.training.job import publish_detector
from tests.detectron.small import small_job
from tests.tiny import WIDTH

BOX, VECTOR = [[0, 0, 9, 9]], [[1.0] * WIDTH]


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ({"image_id": [7, 8], "boxes": [BOX] * 2, "vectors": [VECTOR] * 2}, "no row for 1 photos, such as image_id 9"),
        ({"image_id": [7], "boxes": [BOX], "vectors": [[[1.0]]]}, f"image_id 7 needs .* {WIDTH} numbers"),
        ({"image_id": [7], "boxes": [[[9, 9, 2, 2]]], "vectors": [VECTOR]}, "needs x1, y1, x2, y2"),
        ({"image_id": [7], "boxes": [BOX]}, "is not Parquet with image_id, boxes and vectors"),
    ],
)
def test_bad_teacher_vectors_are_refused_before_any_work(small, tmp_path, table, problem):
    pq.write_table(pa.table(table), tmp_path / "teacher.parquet")
    with pytest.raises(BFDetError, match=problem):
        check(small("mask_rcnn_fpn", "vild", f"data.teacher_vectors={tmp_path}/teacher.parquet"))


def test_an_llm_that_cannot_run_is_refused_before_base_training(cluster, small, tiny_clips, tmp_path):
    settings = (
        f"output={tmp_path}",
        "train.labels=null",
        f"vlm.model={tiny_clips['vit']}",
        f"vlm.dense={tiny_clips['resnet']}",
        "llm.engine=vllm",
        "cluster.gpus=0",
    )
    with pytest.raises(BFDetError, match=r"llm\.engine=vllm needs a GPU"):
        label(small("centernet2", "base", *settings))
    assert not list(tmp_path.glob("stages/base-*/checkpoints"))


def test_masks_need_segmentations(small, annotations):
    with pytest.raises(BFDetError, match=r"no segmentations.*detector\.masks=false"):
        check(small("centernet2", "base", f"data.annotations={annotations}"))


def test_a_detector_that_has_seen_a_novel_class_is_refused(small, tmp_path):
    job = small_job(small("faster_rcnn_c4", "base"))
    publish_detector(job.open_detector(), job.config, job.course, 0, str(tmp_path))
    for kind, key in (("faster_rcnn_c4", "weights"), ("clip_c4", "proposer")):
        with pytest.raises(BFDetError, match=rf"detector\.{key} was trained on boxes of cup, which"):
            check(small(kind, "base", f"detector.{key}={tmp_path}", "data.novel=cat,Cup"))


def test_a_proposer_must_be_a_c4_detector(small, tmp_path):
    find_origin(small("centernet2", "base")).build().save(str(tmp_path))
    with pytest.raises(BFDetError, match="must be a C4 detector on resnet18, not centernet2"):
        check(small("clip_c4", "regionclip", f"detector.proposer={tmp_path}"))


def test_only_the_photos_that_are_used_decide_the_later_stages(small, photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "photos")

    def key(*settings):
        with Run(small("centernet2", "base", f"data.images={folder}", *settings)) as run:
            return Stages(run).index.key

    first = key()
    shutil.copy(folder / "coffee.png", folder / "unlisted.png")
    assert key("data.max_unreadable=0.5") == first != key("data.novel=cup")
    (folder / "coffee.png").touch()
    assert key() != first


def test_imported_labels_are_the_boxes_that_repeat_no_annotation(small, inputs, tmp_path, capsys):
    dataset = json.loads((inputs / "boxes.json").read_text())
    person = dataset["annotations"][0]
    dataset["annotations"] += [
        person | {"id": 8, "score": 0.9},
        person | {"id": 9, "score": 0.01, "bbox": [0, 0, 9, 9]},
    ]
    (file := tmp_path / "labels.json").write_text(json.dumps(dataset))
    with Run(small("centernet2", "base", f"train.labels={file}")) as run:
        assert Stages(run).labels.summary["counts"] == {"cat": 1, "person": 1}
    dataset["images"][1]["file_name"] = "another.png"
    file.write_text(json.dumps(dataset))
    check(small("centernet2", "base", f"train.labels={file}"))
    assert "another.png: no such image in the folder (image 8 of" in capsys.readouterr().err
