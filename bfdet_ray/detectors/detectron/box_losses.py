"""What the second stage learns from boxes, and its embeddings of the pseudo-boxes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from detectron2.modeling.sampling import subsample_labels
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou, roi_align

from bfdet_ray.detectors.detectron.regions import ImageRegions
from bfdet_ray.detectors.hosts.bags import within
from bfdet_ray.detectors.lessons import Course, Targets
from bfdet_ray.detectors.protocol import PSEUDO_LOSS, Losses
from bfdet_ray.detectors.suppression import has_area

OBJECT_SHARE = 0.25
IGNORED = -1


@torch.no_grad()
def label_boxes(boxes: Tensor, target: Targets, iou: float, background: int) -> tuple[Tensor, Tensor]:
    """Each box's class [N], which may be `background` or IGNORED, and the row of its nearest annotation [N]."""
    overlaps, nearest = F.pad(box_iou(boxes, target.boxes), (0, 1), value=-1).max(1)
    otherwise = torch.where(target.excuses(boxes) | ~has_area(boxes), IGNORED, background)
    return torch.where(overlaps >= iou, F.pad(target.classes, (0, 1))[nearest], otherwise), nearest


def box_losses(
    regions: ImageRegions, proposals: Sequence[Tensor], targets: Sequence[Targets], names: Tensor, course: Course
) -> Losses:
    """The class and box losses, summed over the stages, and the mask loss."""
    network, background, known = regions.network, len(course.known), names[: len(course.known)]
    pseudo_classes = torch.cat([target.pseudo_classes for target in targets])
    boxes = [torch.cat([each, target.boxes]) for each, target in zip(proposals, targets, strict=True)]
    losses: dict[str, Tensor] = defaultdict(lambda: known.new_zeros(()))
    pseudo_vectors = []
    for number, stage in enumerate(network.stages):
        classes, nearest = [], []
        for image, target in enumerate(targets):
            labels, rows = label_boxes(boxes[image], target, stage.iou, background)
            if number == 0:
                chosen = torch.cat(subsample_labels(labels, network.blueprint.rois, OBJECT_SHARE, background))
            else:
                chosen = (labels != IGNORED).nonzero()[:, 0]
            boxes[image] = boxes[image][chosen]
            classes.append(labels[chosen])
            nearest.append(rows[chosen][labels[chosen] != background])
        objects = [each[labels != background] for each, labels in zip(boxes, classes, strict=True)]
        # The pseudo-boxes ride along in the same pass.
        together = [torch.cat([each, target.pseudo_boxes]) for each, target in zip(boxes, targets, strict=True)]
        is_sampled = torch.cat([torch.arange(len(a)) < len(b) for a, b in zip(together, boxes, strict=True)])
        if not len(is_sampled):
            break
        projected, corrections = regions.read(stage, together)
        vectors, corrections, labels = regions.embed(projected), corrections[is_sampled], torch.cat(classes)
        pseudo_vectors.append(vectors[~is_sampled])
        losses["class"] = losses["class"] + network.host.class_loss(vectors[is_sampled], labels, known)
        if course.pseudo_losses and len(pseudo_classes):
            every = torch.empty_like(is_sampled, dtype=torch.long, device=labels.device)
            every[is_sampled], every[~is_sampled] = labels.where(labels != background, IGNORED), pseudo_classes
            columns = pseudo_classes.unique()
            loss = pseudo_class_loss(network.host.logits(vectors, names[columns]), every, columns)
            losses[PSEUDO_LOSS] = losses[PSEUDO_LOSS] + loss
        wanted = torch.cat([target.boxes[rows] for target, rows in zip(targets, nearest, strict=True)])
        errors = corrections[labels != background] - stage.coder.get_deltas(torch.cat(objects), wanted)
        losses["box"] = losses["box"] + errors.abs().sum() / max(len(labels), 1)
        if number == 0 and network.mask_head:
            losses |= mask_loss(regions, objects, nearest, targets)
        boxes = regions.refine(stage, boxes, corrections)
    return Losses(dict(losses), torch.cat([known[:0], *pseudo_vectors]), pseudo_classes.repeat(len(pseudo_vectors)))


def pseudo_class_loss(logits: Tensor, classes: Tensor, columns: Tensor) -> Tensor:
    """BCE of regions' `logits` [N, P] for the names `columns` [P].

    Only names with a pseudo-box in the group are covered, since the labeller misses many objects of the others.
    """
    return F.binary_cross_entropy_with_logits(logits, (classes[:, None] == columns).float(), reduction="sum") / len(
        logits
    )


def mask_loss(
    regions: ImageRegions, objects: Sequence[Tensor], nearest: Sequence[Tensor], targets: Sequence[Targets]
) -> dict[str, Tensor]:
    """Mean BCE over the `objects` whose `nearest` annotation has a mask."""
    boxes, masks, frames = [], [], []
    for each, rows, target in zip(objects, nearest, targets, strict=True):
        assert target.masks is not None
        drawn = target.masks.flatten(1).any(1).bool()[rows]
        boxes.append(each[drawn])
        masks.append(target.masks[rows[drawn]])
        frames.append(target.mask_boxes[rows[drawn]])
    if not sum(map(len, boxes)):
        return {}
    logits = regions.mask_logits(boxes)
    truth = mask_targets(torch.cat(masks), torch.cat(frames), torch.cat(boxes), logits.shape[-1])
    return {"mask": F.binary_cross_entropy_with_logits(logits, truth)}


def mask_targets(masks: Tensor, frames: Tensor, boxes: Tensor, side: int) -> Tensor:
    """What `boxes` [N, 4] see [N, side, side] of `masks` [N, S, S] that are stretched over `frames` [N, 4]."""
    places = (within(boxes, frames) * masks.shape[-1])[:, None]
    return (roi_align(masks[:, None].float(), list(places), side, aligned=True)[:, 0] >= 0.5).float()
