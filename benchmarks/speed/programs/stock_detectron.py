"""The model zoo's detectors, with class-agnostic boxes and with our heads' widths and ImageNet weights."""

from collections.abc import Callable

import torch
from detectron2 import model_zoo
from detectron2.modeling import build_model
from detectron2.solver import build_optimizer
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage
from pycocotools import mask as coco_masks

from bfdet_ray.data.masks import pasted
from bfdet_ray.detectors.detectron.regions import IMAGENET
from bfdet_ray.runtime.devices import autocast

ZOO = {
    "faster_rcnn_c4": "COCO-Detection/faster_rcnn_R_50_C4_1x.yaml",
    "mask_rcnn_fpn": "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml",
}


def stock_step(ours, classes: int) -> Callable:
    blueprint, config = ours.network.blueprint, model_zoo.get_config(ZOO[ours.network.blueprint.kind])
    model, rpn = config.MODEL, config.MODEL.RPN
    model.DEVICE, model.RESNETS.STRIDE_IN_1X1, config.SOLVER.BASE_LR = ours.device.type, False, 1e-5
    model.PIXEL_MEAN, model.PIXEL_STD = ([255 * each for each in IMAGENET[key]] for key in ("mean", "std"))
    model.ROI_HEADS.NUM_CLASSES, model.ROI_HEADS.BATCH_SIZE_PER_IMAGE = classes, blueprint.rois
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

    def step(inputs: list[dict], precision: str) -> None:
        with EventStorage(), autocast(stock.device, precision):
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
