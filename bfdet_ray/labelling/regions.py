"""The one pass over the photos: proposals, known-class scores, regions and their CLIP vectors."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torchvision.ops import box_area, box_iou, clip_boxes_to_image, nms
from torchvision.transforms.v2.functional import pil_to_tensor

from bfdet_ray.config import Config
from bfdet_ray.data.images import Photo
from bfdet_ray.detectors import load_detector
from bfdet_ray.detectors.features import FeatureCache, feature_batches
from bfdet_ray.detectors.protocol import Proposals
from bfdet_ray.detectors.suppression import NMS_IOU
from bfdet_ray.labelling.packing import as_boxes, pack, pack_proposals
from bfdet_ray.labelling.tables import REGIONS
from bfdet_ray.method.regions import confident, expand, inside, known_probabilities
from bfdet_ray.method.scenes import background_mask
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.hub import ModelFiles
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.shards import map_photos
from bfdet_ray.runtime.storage import Row

# Every token is a proposal, so masking them all would leave no scene. These few are the likeliest objects.
MOST_MASKED = 5


def find_regions(
    run: Run,
    index: Stage,
    known: list[str],
    weights: ModelFiles,
    clip: ModelFiles | None,
    cache: FeatureCache | None,
    folder: str,
) -> Row:
    worker = partial(RegionWorker, run.config, known, weights, clip, cache, folder)
    summaries, skipped = map_photos(run, "regions", index, worker, folder)
    return {
        "shard_sizes": [summary["photos"] for summary in sorted(summaries, key=lambda summary: summary["shard"])],
        "contexts": sorted({tuple(context) for summary in summaries for context in summary["contexts"]}),
        "skipped": skipped,
    }


class RegionWorker:
    def __init__(
        self,
        config: Config,
        known: list[str],
        weights: ModelFiles,
        clip: ModelFiles | None,
        cache: FeatureCache | None,
        folder: str,
    ) -> None:
        self.config, self.known, self.cache, self.folder = config, known, cache, folder
        self.detector = load_detector(config.detector.kind, weights.folder, config.precision)
        self.known_vectors = self.detector.embed_names(known).cpu()
        if clip:
            from bfdet_ray.vlm.clip import Clip  # Guided labelling needs no CLIP, nor its import.

            self.clip = Clip(clip.folder, config.precision)

    @torch.no_grad()
    def __call__(self, shard: int, records: list[Row], photos: list[Photo]) -> Row:
        rows, crops = [], []
        for part, features in feature_batches(
            self.detector, self.cache, records, photos, self.config.detector.batch_size
        ):
            found = self.detector.propose(
                features, [photo.size for photo in photos[part]], self.config.detector.proposals
            )
            for record, photo, proposals in zip(records[part], photos[part], found, strict=True):
                row, region_crops = self._describe(record, photo, proposals.cpu())
                rows.append(row)
                crops += region_crops
        regions = [region for row in rows for region in row["regions"]]
        if regions:
            for region, (masked, whole) in zip(regions, self.clip.embed_crops(crops).split(2), strict=True):
                region.update(masked=pack(masked), whole=pack(whole))
        storage.write_rows(storage.shard_path(self.folder, shard), rows, REGIONS)
        return {
            "shard": shard,
            "photos": len(rows),
            "contexts": sorted({tuple(region["context"]) for region in regions}),
        }

    def _describe(self, record: Row, photo: Photo, proposals: Proposals) -> tuple[Row, list[Tensor]]:
        """The photo's row, and a masked and a whole crop for each of its regions."""
        label = self.config.label
        probabilities = known_probabilities(proposals.logits(self.known_vectors), self.detector.background_logit)
        row = pack_proposals(proposals) | {
            "image_id": record["image_id"],
            "known_probabilities": probabilities.amax(1).tolist(),
            "regions": [],
        }
        crops = []
        if label.matcher == "clip" or label.discovers:
            pixels, zoom = pil_to_tensor(photo.image), torch.tensor(photo.zoom)
        if label.matcher == "clip":
            row["crop_vectors"] = pack(
                self.clip.embed_crops([self.clip.crop(pixels, b * zoom) for b in proposals.boxes])
            )
        if label.discovers:
            context, names, low = self._split(record, proposals, probabilities)
            for box, around in choose_regions(context, names, photo.size, label.gamma, label.max_regions):
                row["regions"].append({"box": box.tolist(), "context": sorted(around[: label.max_context])})
                # A box that is most of the region is its scene, and stays.
                hidden = low[box_area(low) < box_area(box[None]) / 2]
                visible = background_mask(photo.image.height, photo.image.width, hidden * zoom, context * zoom)
                crops += [self.clip.crop(pixels, box * zoom, visible), self.clip.crop(pixels, box * zoom)]
        return row, crops

    def _split(self, record: Row, proposals: Proposals, probabilities: Tensor) -> tuple[Tensor, list[str], Tensor]:
        """Eq. 5: the context objects, annotated or detected, with their names; then the low-confidence boxes."""
        is_context, classes = confident(probabilities, self.config.label.theta)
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
