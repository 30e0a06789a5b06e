"""Settings and inputs for two-stage detectors that take a step in a fraction of a second."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bfdet_ray import load_config
from bfdet_ray.config.kinds import DETECTRON, KINDS
from bfdet_ray.runtime.run import Run
from bfdet_ray.stages import Stages
from tests.tiny import WIDTH

PAIRINGS = [(name, host) for name, kind in KINDS.items() if kind.code == DETECTRON.code for host in kind.hosts]
CAPTIONS = {7: "A woman with a helmet.", 8: "A close look at an animal.", 9: "A spoon on a saucer."}


def write_inputs(annotations, folder):
    """The boxes with a diamond for each mask, captions, image labels and a teacher's vectors."""
    dataset = json.loads(annotations.read_text())
    for each in dataset["annotations"]:
        x, y, width, height = each["bbox"]
        each["segmentation"] = [
            [x + width / 2, y, x + width, y + height / 2, x + width / 2, y + height, x, y + height / 2]
        ]
    captions = [{"id": image, "image_id": image, "caption": text} for image, text in CAPTIONS.items()]
    labelled = [image | {"pos_category_ids": [number]} for number, image in enumerate(dataset["images"])]
    (folder / "boxes.json").write_text(json.dumps(dataset))
    (folder / "captions.json").write_text(json.dumps({"images": dataset["images"], "annotations": captions}))
    (folder / "tags.json").write_text(json.dumps({"images": labelled, "categories": dataset["categories"]}))
    vectors = np.random.default_rng(0).normal(size=(3, 2, WIDTH)).tolist()
    teacher = {"image_id": [9, 8, 7], "boxes": [[[0, 0, 200, 200], [50, 80, 300, 280]]] * 3, "vectors": vectors}
    pq.write_table(pa.table(teacher), folder / "teacher.parquet")
    return folder


def small_config(inputs, photos, clips, kind, host, *overrides):
    extra = {
        "detic": "captions=captions.json" if kind == "faster_rcnn_c4" else "image_labels=tags.json",
        "vldet": "captions=captions.json",
        "baron": "captions=captions.json" if kind == "faster_rcnn_c4" else None,
        "vild": "teacher_vectors=teacher.parquet",
    }.get(host)
    settings = f"""output={inputs}/run data.root={inputs} data.images={photos} data.annotations=boxes.json
        data.novel=cat
        detector.kind={kind} detector.host={host} detector.clip={clips["resnet" if kind == "clip_c4" else "vit"]}
        detector.backbone=resnet18 detector.image_size=64 detector.channels=32 detector.rois=8 precision=float32
        train.labels={inputs}/boxes.json train.batch_size=3 train.group_size=1 train.weak_ratio=2 train.steps=4"""
    return load_config(None, [*settings.split(), *([f"data.{extra}"] if extra else []), *overrides])


def small_job(config):
    """Training with all the host's losses, from an untrained detector and without Ray."""
    with Run(config) as run:
        stages = Stages(run)
        stages.check()
        return stages.job(stages.origin.build)
