"""`bfdet export`: the model as ONNX, and the labels as COCO or YOLO."""

from __future__ import annotations

from typing import Literal

import yaml

from bfdet_ray.config import absolute
from bfdet_ray.defaults import DEFAULT_MIN_SCORE, DEFAULT_OUTPUTS
from bfdet_ray.errors import BFDetError
from bfdet_ray.labelling.export import FILE as LABELS_FILE
from bfdet_ray.runtime import seals, storage
from bfdet_ray.runtime.access import check_places
from bfdet_ray.runtime.model_folder import read_model_folder, trained_names
from bfdet_ray.shipping.questions import Classes, Question
from bfdet_ray.shipping.targets import Place, check_file, writing

Format = Literal["onnx", "coco", "yolo"]
ONNX_KINDS = ("owl", "frozen_clip")


def export(
    source: Place,
    output: Place | None = None,
    *,
    format: Format | None = None,
    classes: Classes = None,
    min_score: float | None = None,
    images: Place | None = None,
) -> str:
    """Write a run's model or labels, and say where. The `format` is `coco` for a .json `output`, and otherwise `onnx`.

    For labels, `source` may also be a COCO file, such as `predict` writes. YOLO then needs its folder of `images`.
    """
    format = format or ("coco" if str(output).lower().endswith(".json") else "onnx")
    if format not in DEFAULT_OUTPUTS:
        raise BFDetError(f"the format must be one of {', '.join(DEFAULT_OUTPUTS)}, not {format}")
    if format != "onnx" and (classes is not None or min_score is not None):
        raise BFDetError("the classes and the minimum score are for ONNX; cut labels with label.min_score or a review")
    if format != "yolo" and images:
        raise BFDetError("only YOLO's format needs the images")
    source, target = absolute(str(source)), absolute(str(output or DEFAULT_OUTPUTS[format]))
    if format == "onnx":
        _write_onnx(source, target, classes, DEFAULT_MIN_SCORE if min_score is None else min_score)
    elif format == "coco":
        _copy_labels(_labels(source), target)
    else:
        _write_yolo(_labels(source), absolute(str(images)) if images else _run_images(source), target)
    return target


def _write_onnx(source: str, target: str, classes: Classes, min_score: float) -> None:
    files, card = read_model_folder(source)
    if card["kind"] not in ONNX_KINDS:
        advice = "train one of those on this run's labels, with train.labels"
        raise BFDetError(f"ONNX is for {' and '.join(ONNX_KINDS)}, not {card['kind']}: {advice}")
    question = Question.checked(classes, min_score, trained_names(card))
    check_file(target, ".onnx")

    from bfdet_ray.shipping.graph import onnx_bytes

    content = onnx_bytes(files.source, question)
    with writing(target):
        seals.write_sealed(target, [content], seals.ONNX)


def _copy_labels(labels: str, target: str) -> None:
    check_file(target, ".json", copy_of=labels)
    with writing(target):
        storage.copy_file(labels, target)


def _write_yolo(labels: str, images: str, target: str) -> None:
    from bfdet_ray.data.yolo import write_yolo

    check_places([images], [target])
    with writing(target):
        write_yolo(labels, images, target)


def _labels(source: str) -> str:
    check_places([source])
    if source.lower().endswith(".json") and storage.info(source).is_file:
        return source
    if storage.exists(f"{source}/{LABELS_FILE}"):
        return f"{source}/{LABELS_FILE}"
    problem = f"has no {LABELS_FILE}" if storage.exists(source) else "does not exist"
    raise BFDetError(f"{source} {problem}: give a run folder, after `bfdet label`, or a COCO file")


def _run_images(run: str) -> str:
    try:
        return str(yaml.safe_load(storage.read_bytes(f"{run}/config.yaml"))["data"]["images"])
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        raise BFDetError(f"{run} does not say where its photos are: give their folder in --images") from None
