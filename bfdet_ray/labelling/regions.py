"""The one pass over the photos: proposals, known-class scores, regions and their CLIP vectors."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torchvision.ops import box_area, box_iou, clip_boxes_to_image, nms
from torchvision.transforms.v2.functional import pil_to_tensor

from bfdet_ray.config import Config
from bfdet_ray.data.images import Photo
from bfdet_ray.detectors import load_detector
from bfdet_ray.detectors.features import FeatureCache
from bfdet_ray.detectors.protocol import Proposals
from bfdet_ray.detectors.suppression import NMS_IOU
from bfdet_ray.labelling.crops import choose_crops
from bfdet_ray.labelling.embedding import kept_vectors
from bfdet_ray.labelling.looking import Looker
from bfdet_ray.labelling.models import Models
from bfdet_ray.labelling.packing import as_boxes, pack, pack_proposals
from bfdet_ray.labelling.tables import REGIONS
from bfdet_ray.method.regions import confident, expand, inside, known_probabilities
from bfdet_ray.method.scenes import background_mask
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.storage import Row

# Every token is a proposal, so masking them all would leave no scene. These few are the likeliest objects.
MOST_MASKED = 5


class RegionWorker:
    """It writes its tables to `folder`. `run_cache` is where names' vectors are kept."""

    def __init__(
        self, config: Config, known: list[str], models: Models, cache: FeatureCache | None, folder: str, run_cache: str
    ) -> None:
        self.label, self.known, self.folder = config.label, known, folder
        self.detector = load_detector(config.detector.kind, models.detector.folder, config.precision)
        self.known_vectors = kept_vectors(config, models.detector, known, run_cache, self.detector)
        self.look = Looker(config, self.detector, models.dense, cache)
        if models.clip:
            from bfdet_ray.vlm.clip import Clip  # Guided labelling needs no CLIP, nor its import.

            self.clip = Clip(models.clip.folder, config.precision)

    @torch.no_grad()
    def __call__(self, shard: int, records: list[Row], photos: list[Photo]) -> Row:
        rows = []
        # Crops wait for the whole shard, to go through CLIP in full batches. Each group's vectors go into one field.
        waiting: list[tuple[Row, str, list[Tensor], int]] = []
        for record, photo, look in zip(records, photos, self.look(records, photos), strict=True):
            proposals = look.proposals
            chances = known_probabilities(proposals.logits(self.known_vectors), self.detector.background_logit)
            row = pack_proposals(proposals) | {"image_id": record["image_id"], "mirrored": look.mirrored.tolist()}
            row |= {"known_probabilities": chances.amax(1).tolist(), "regions": []}
            if look.dense is not None:
                row["dense_vectors"] = pack(look.dense)
                row["crop_rows"], crops = self._box_crops(record, photo, proposals)
                waiting += [(row, "crop_vectors", crops, len(self.label.effort.crop_sizes))] * bool(crops)
            for region, masked, whole in (
                self._regions(record, photo, proposals, chances) if self.label.discovers else ()
            ):
                row["regions"].append(region)
                waiting += [(region, "masked", [masked], 1), (region, "whole", [whole], 1)]
            rows.append(row)
        if waiting:
            vectors = self.clip.embed_crops([crop for *_, crops, _ in waiting for crop in crops])
            for (owner, field, _, views), own in zip(
                waiting, vectors.split([len(each[2]) for each in waiting]), strict=True
            ):
                owner[field] = pack(own.unflatten(0, (-1, views)).mean(1))
        storage.write_rows(storage.shard_path(self.folder, shard), rows, REGIONS)
        return {}

    def _box_crops(self, record: Row, photo: Photo, proposals: Proposals) -> tuple[list[int], list[Tensor]]:
        """Which box's crops show each proposal, and those crops at each size."""
        effort, pixels = self.label.effort, pil_to_tensor(photo.image)
        chosen, rows = choose_crops(proposals.boxes, proposals.objectness, as_boxes(record["boxes"]), effort.crops)
        boxes = (proposals.boxes[chosen] * torch.tensor(photo.zoom))[:, None]
        return rows.tolist(), [
            self.clip.crop(pixels, expand(box, size)[0]) for box in boxes for size in effort.crop_sizes
        ]

    def _regions(
        self, record: Row, photo: Photo, proposals: Proposals, probabilities: Tensor
    ) -> Iterator[tuple[Row, Tensor, Tensor]]:
        """Each of the photo's regions, with its masked and its whole crop."""
        label, pixels, zoom = self.label, pil_to_tensor(photo.image), torch.tensor(photo.zoom)
        context, names, low = self._split(record, proposals, probabilities)
        for box, around in choose_regions(context, names, photo.size, label.gamma, label.max_regions):
            # A box that is most of the region is its scene, and stays.
            hidden = low[box_area(low) < box_area(box[None]) / 2]
            visible = background_mask(photo.image.height, photo.image.width, hidden * zoom, context * zoom)
            region = {"box": box.tolist(), "context": sorted(around[: label.max_context])}
            yield region, self.clip.crop(pixels, box * zoom, visible), self.clip.crop(pixels, box * zoom)

    def _split(self, record: Row, proposals: Proposals, probabilities: Tensor) -> tuple[Tensor, list[str], Tensor]:
        """Eq. 5: the context objects, annotated or detected, with their names; then the low-confidence boxes."""
        is_context, classes = confident(probabilities, self.label.theta)
        annotated = as_boxes(record["boxes"])
        distinct = nms(proposals.boxes, proposals.objectness + is_context, NMS_IOU)
        distinct = distinct[~(box_iou(proposals.boxes[distinct], annotated) > NMS_IOU).any(1)]
        detected, low = distinct[is_context[distinct]], distinct[~is_context[distinct]]
        names = record["names"] + [self.known[index] for index in classes[detected]]
        return torch.cat([annotated, proposals.boxes[detected]]), names, proposals.boxes[low[:MOST_MASKED]]


def choose_regions(
    context: Tensor, names: list[str], size: tuple[int, int], gamma: float, most: int
) -> list[tuple[Tensor, list[str]]]:
    """The whole image, then the largest context object of each class grown by `gamma`, with the names inside it.

    The whole image has no context, so CLIP chooses its scene from all that were found.
    """
    regions: list[tuple[Tensor, list[str]]] = [(torch.tensor([0.0, 0.0, *size]), [])]
    grown = clip_boxes_to_image(expand(context, gamma), (size[1], size[0]))
    order = box_area(context).argsort(descending=True, stable=True).tolist()
    largest: dict[str, int] = {}
    for index in order:
        largest.setdefault(names[index], index)
    for name, index in list(largest.items())[: most - 1]:
        within = inside(context, grown[index, None])[0]
        regions.append((grown[index], list(dict.fromkeys([name, *(names[other] for other in order if within[other])]))))
    return regions
