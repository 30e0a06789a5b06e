"""Seconds for a training step, beside stock detectron2 on the same network, batches and machine.

    python benchmarks/step.py COCO_MINI OUTPUT [key=value ...]

The stock models are the model zoo's, with class-agnostic boxes and our ImageNet weights. They and the bare loop get
batches that are read already. The last row is the product: Ray Train, its own loader, and L_BFDet on the novel boxes.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from detectron2 import model_zoo
from detectron2.modeling import build_model
from detectron2.solver import build_optimizer
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage
from pycocotools import mask as coco_masks

from bfdet_ray import load_config
from bfdet_ray.data.masks import pasted
from bfdet_ray.detectors.detectron.regions import IMAGENET
from bfdet_ray.runtime.cluster import KEEP_MEMORY
from bfdet_ray.runtime.devices import autocast
from bfdet_ray.runtime.run import Run
from bfdet_ray.stages import Stages

STEPS = 4
ZOO = {
    "faster_rcnn_c4": "COCO-Detection/faster_rcnn_R_50_C4_1x.yaml",
    "mask_rcnn_fpn": "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml",
}
SETTINGS = f"""detector.image_size=512 detector.rois=128 data.skip_empty=true base.steps=0 train.steps={STEPS}
    train.batch_size=2 train.optimiser=sgd train.rate=1e-4"""


def stock_step(job, ours, precision: str) -> Callable:
    blueprint, config = ours.network.blueprint, model_zoo.get_config(ZOO[ours.network.blueprint.kind])
    model, rpn = config.MODEL, config.MODEL.RPN
    model.DEVICE, model.RESNETS.STRIDE_IN_1X1, config.SOLVER.BASE_LR = ours.device.type, False, 1e-5
    model.PIXEL_MEAN, model.PIXEL_STD = ([255 * each for each in IMAGENET[key]] for key in ("mean", "std"))
    model.ROI_HEADS.NUM_CLASSES, model.ROI_HEADS.BATCH_SIZE_PER_IMAGE = len(job.course.known), blueprint.rois
    rpn.PRE_NMS_TOPK_TRAIN, rpn.POST_NMS_TOPK_TRAIN = map(
        blueprint.scaled, (rpn.PRE_NMS_TOPK_TRAIN, rpn.POST_NMS_TOPK_TRAIN)
    )
    model.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG = model.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK = True
    if blueprint.kind == "mask_rcnn_fpn":
        model.ROI_BOX_HEAD.NUM_CONV, model.ROI_BOX_HEAD.NORM = 4, "GN"
    stock = build_model(config).train()
    stock.backbone.load_state_dict(ours.network.backbone.state_dict())
    if blueprint.kind == "faster_rcnn_c4":
        stock.roi_heads.res5.load_state_dict(ours.network.stages[0].head.res5.state_dict())
    optimiser = build_optimizer(config, stock)

    def step(_: int, inputs: list[dict]) -> None:
        with EventStorage(), autocast(ours.device, precision):
            loss = sum(stock(inputs).values())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        loss.item()

    return step


def stock_input(sample) -> dict:
    pixels = sample.input.pixels
    shape, target = list(pixels.shape[1:]), sample.targets.resized(tuple(pixels.shape[:0:-1]), "cpu")
    instances = Instances(shape, gt_boxes=Boxes(target.boxes), gt_classes=target.classes)
    if target.masks is not None:
        runs = [
            pasted(mask.numpy(), box.tolist(), target.size)
            for mask, box in zip(target.masks, target.mask_boxes, strict=True)
        ]
        instances.gt_masks = BitMasks(
            torch.from_numpy(coco_masks.decode([{"size": shape, "counts": each} for each in runs]))
            .permute(2, 0, 1)
            .contiguous()
        )
    return {"image": pixels, "instances": instances}


def seconds(step: Callable, batches: list) -> float:
    """The mean with the first step, which the product's figure includes too."""
    start = time.perf_counter()
    for number, batch in enumerate(batches):
        step(number, batch)
    return (time.perf_counter() - start) / len(batches)


def main(coco_mini: str, output: str, *overrides: str) -> None:
    novel = ",".join(json.loads(Path(coco_mini, "classes.json").read_text())["novel"])
    data = [
        f"data.root={coco_mini}",
        "data.images=images",
        "data.annotations=train_known.json",
        f"data.novel={novel}",
        "data.val_share=0",
    ]
    for kind in ZOO:
        own = [
            f"detector.kind={kind}",
            f"output={output}/{kind}-{time.time_ns()}",
            f"train.labels={coco_mini}/train_full.json",
        ]
        with Run(load_config(None, [*data, *SETTINGS.split(), *own, *overrides])) as run:
            stages = Stages(run)
            product = stages.model.summary["seconds"]
        job = stages.job(stages.origin.build)
        job = replace(job, train=job.train.model_copy(update={"bfdet_weight": 0}))
        learner, loader = job.start()
        batches = [loader.share(step) for step in range(job.steps)]
        inputs = [[stock_input(sample) for batch in share for sample in batch.samples] for share in batches]
        times = {
            f"stock, {each}": seconds(stock_step(job, learner.detector, each), inputs) for each in ("float32", "mixed")
        }
        times["ours, bare loop"] = seconds(learner.step, batches)
        times["ours, through Ray with L_BFDet"] = sum(product.values()) / job.steps
        for row, taken in times.items():
            print(f"{kind}, {row}: {taken:.2f} s, {times['stock, float32'] / taken:.2f}x", flush=True)
        print(f"{kind}: waited for data {100 * product['waiting'] / sum(product.values()):.1f}% of the time")


if __name__ == "__main__":
    if KEEP_MEMORY.items() - os.environ.items():  # The stock loop gets the allocator settings that our workers have.
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | KEEP_MEMORY)
    main(*sys.argv[1:])
