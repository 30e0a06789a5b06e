"""A detector with a fixed vocabulary as one ONNX graph, from pixels to the final detections."""

from __future__ import annotations

import json
import logging
import warnings
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchvision.ops import nms

from bfdet_ray.detectors.suppression import (
    MAX_DETECTIONS,
    NMS_IOU,
    PAIRS_PER_DETECTION,
    SCORE_FLOOR,
    best_pairs,
    has_area,
)
from bfdet_ray.model import Model
from bfdet_ray.runtime.storage import FORMAT_VERSION
from bfdet_ray.shipping.questions import Question

OPSET = 20
INPUTS, OUTPUTS = ["pixels", "size"], ["boxes", "scores", "classes"]


class Graph(nn.Module):
    def __init__(self, model: Model, question: Question) -> None:
        super().__init__()
        self.detector, self.min_score = model.detector, question.min_score
        self.vocabulary = model.vocabulary(question.names)
        self.pads = getattr(self.detector, "family", None) == "owlv2"

    def forward(self, pixels: Tensor, size: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`pixels` is uint8 [side, side, 3], and `size` the photo's own width and height."""
        with _FloatBounds():
            boxes, scores = self.detector.scored_boxes(pixels.permute(2, 0, 1)[None], self.vocabulary)  # type: ignore[operator]
        corner = size.repeat(2)
        canvas = corner.amax(0) if self.pads else corner
        inside = boxes[0].clamp(min=0).minimum(corner / canvas)
        boxes, scores, classes = choose_traceably(inside, scores[0], self.min_score)
        return boxes * canvas, scores, classes


class _FloatBounds(TorchFunctionMode):
    """The exporter fails on `clamp(0, 0.5)`, whose bounds are of two types."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is Tensor.clamp and args[0].is_floating_point():
            args = tuple(float(each) if isinstance(each, int) else each for each in args)
        return func(*args, **kwargs or {})


def choose_traceably(boxes: Tensor, scores: Tensor, min_score: float) -> tuple[Tensor, Tensor, Tensor]:
    """`suppression.choose` for boxes from 0 to 1, without its branches on how many candidates there are."""
    best, rows, classes = best_pairs(scores, PAIRS_PER_DETECTION * MAX_DETECTIONS)
    boxes = boxes[rows]
    # Each class is moved clear of the others, by its first candidate's place: its own number may drown the box.
    places = (classes[:, None] == classes).float().argmax(1)
    kept = nms(boxes + 2 * places[:, None], best, NMS_IOU)
    # Filtering last changes nothing, since a box that fails could not have covered one that passes.
    passes = ((best > SCORE_FLOOR) & (best >= min_score) & has_area(boxes))[kept]
    kept = kept[passes & (passes.long().cumsum(0) <= MAX_DETECTIONS)]
    return boxes[kept], best[kept], classes[kept]


def onnx_bytes(source: str, question: Question) -> bytes:
    model = Model(source, "float32")
    graph, side = Graph(model, question).eval(), model.detector.side
    example = torch.zeros(side, side, 3, dtype=torch.uint8), torch.tensor([640.0, 480.0])
    # The exporter warns of its own internals, and of libraries that this graph does not use.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            graph,
            tuple(each.to(model.detector.device) for each in example),
            input_names=INPUTS,
            output_names=OUTPUTS,
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    processor = getattr(model.detector, "processor", None)
    card = {
        "format_version": FORMAT_VERSION,
        "kind": model.card["kind"],
        "classes": question.names,
        "min_score": question.min_score,
        "side": side,
        "pad": graph.pads,
        "resample": Image.Resampling(processor.resample if processor else Image.Resampling.BILINEAR).name,
    }
    program.model.metadata_props["bfdet"] = json.dumps(card)
    return bytes(program.model_proto.SerializeToString())
