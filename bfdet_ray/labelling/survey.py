"""Where each candidate name fires across the dataset, and which names and annotations share those boxes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torchvision.ops import box_area, box_iou

from bfdet_ray.config import LabelConfig
from bfdet_ray.detectors.suppression import NMS_IOU
from bfdet_ray.labelling.packing import as_boxes
from bfdet_ray.labelling.pool import Pool, score_boxes
from bfdet_ray.method.regions import inside
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.shards import map_shards

# A name claims a box if it scores this much there, and this share of the best name's score.
CLAIM_SCORE, CLAIM_SHARE = 0.15, 0.8
WHOLE_PHOTO = 0.8


@dataclass
class Survey:
    """One row for each name i, over the boxes that it claims."""

    best: np.ndarray  # [N] its best score
    whole: np.ndarray  # [N] the sum of its scores on boxes that are nearly the whole photo
    claims: np.ndarray  # [N] how many there are
    within: np.ndarray  # [N] the sum of its scores on boxes inside a much larger annotated object
    earned: np.ndarray  # [N, N] the sum of name j's scores
    annotated: np.ndarray  # [N, N] the sum of its own scores where the box is annotated as j


def survey_names(run: Run, index: Stage, regions: Stage, pool: Pool, least: float) -> Survey:
    count = len(pool.names)
    total = Survey(*np.zeros((4, count)), *np.zeros((2, count, count)))
    work = partial(_survey_shard, run.config.label, index, regions, pool, min(CLAIM_SCORE, least))
    for columns, part in map_shards(run, "survey names", regions, work, None):
        total.best[columns] = np.maximum(total.best[columns], part.best)
        for name in ("whole", "claims", "within", "earned", "annotated"):
            getattr(total, name)[columns] += getattr(part, name)
    return total


def _survey_shard(
    label: LabelConfig, index: Stage, regions: Stage, pool: Pool, floor: float, shard: int
) -> tuple[np.ndarray, Survey]:
    """The names that claim a box in this shard, with their rows."""
    records, nothing = index.by_image(shard, ["boxes", "names", "width", "height"]), torch.zeros(0, len(pool.names))
    found, marked, filling, held = [nothing], [nothing], [torch.zeros(0)], [torch.zeros(0)]
    for photo in regions.rows(shard):
        record = records[photo["image_id"]]
        boxes, _, scores = score_boxes(photo, pool.vectors, label)
        marks, annotated = torch.zeros_like(scores), as_boxes(record["boxes"])
        if record["boxes"]:
            overlaps, nearest = box_iou(boxes, annotated).max(1)
            classes = torch.tensor([pool.column(name) for name in record["names"]])[nearest]
            marks[overlaps > NMS_IOU, classes[overlaps > NMS_IOU]] = 1
        found.append(scores)
        marked.append(marks)
        filling.append((box_area(boxes) > WHOLE_PHOTO * record["width"] * record["height"]).float())
        held.append((inside(boxes, annotated) & (box_area(annotated)[:, None] > 2 * box_area(boxes))).any(0).float())
    scores, marks = torch.cat(found), torch.cat(marked)
    claims = (scores > floor) & (scores >= CLAIM_SHARE * scores.amax(1, keepdim=True))
    rows, columns = claims.any(1), claims.any(0).nonzero()[:, 0]
    scores, marks, claims = scores[rows], marks[rows], claims[rows][:, columns].float().T
    own = claims * scores[:, columns].T
    sums = own @ torch.cat(filling)[rows], claims.sum(1), own @ torch.cat(held)[rows], claims @ scores, own @ marks
    return columns.numpy(), Survey(own.numpy().max(1, initial=0), *(each.numpy() for each in sums))
