"""A two-stage network and its host, as a `Detector`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import nms
from torchvision.transforms.v2.functional import pil_to_tensor, resize

from bfdet_ray.data.masks import pasted
from bfdet_ray.detectors import blueprint
from bfdet_ray.detectors.detectron.backbones import is_early
from bfdet_ray.detectors.detectron.box_losses import box_losses
from bfdet_ray.detectors.detectron.network import Network
from bfdet_ray.detectors.detectron.regions import ImageRegions
from bfdet_ray.detectors.lessons import Course, Group, Size, Totals
from bfdet_ray.detectors.protocol import PSEUDO_OBJECTNESS, Detections, Detector, Losses, Proposals, Vocabulary
from bfdet_ray.detectors.suppression import MAX_DETECTIONS, best_pairs, has_area, soften, suppress
from bfdet_ray.runtime import storage

WEIGHTS_FILE = "model.safetensors"
LONGEST = 1333 / 800
# Proposals to label are this distinct, so that CLIP does not look at one object many times.
DISTINCT_IOU = 0.7
CANDIDATES_PER_DETECTION = 30


class TwoStageDetector(Detector):
    def __init__(self, network: Network, precision: str = "mixed") -> None:
        super().__init__()
        self.network, self.precision = network.to(memory_format=torch.channels_last), precision  # type: ignore[call-overload, unused-ignore]
        self.weak_zoom, self.side = network.host.weak_zoom, network.blueprint.image_size
        self.has_masks = network.blueprint.masks
        self.requires_grad_(False)

    def embed_text(self, names: Sequence[str]) -> Tensor:
        return self.network.host.embed_names(names)

    def preprocess(self, image: Image.Image, side: int | None = None) -> Tensor:
        zoom = (side or self.side) * min(1 / min(image.size), LONGEST / max(image.size))
        return resize(pil_to_tensor(image), [max(1, round(length * zoom)) for length in image.size[::-1]])

    def features(self, pixels: Sequence[Tensor]) -> ImageRegions:
        return ImageRegions(self.network, [each.to(self.device, non_blocking=True) for each in pixels], self.precision)

    def propose(self, features: ImageRegions, sizes: Sequence[Size], most: int | None = None) -> list[Proposals]:
        host, proposer = self.network.host, self.network.proposer
        boxes, logits = proposer.select(features.dense, features.sizes)
        distinct = [nms(*pair, DISTINCT_IOU)[:most] for pair in zip(boxes, logits, strict=True)]
        boxes, logits = ([each[rows] for each, rows in zip(part, distinct, strict=True)] for part in (boxes, logits))
        stages, refined = self._read(features, boxes)
        images = F.normalize(torch.stack(stages).sum(0), dim=-1).split([len(each) for each in boxes])
        proposals = []
        for image, vectors in enumerate(images):
            found = refined[image].where(has_area(refined[image])[:, None], boxes[image])
            scale, objectness = torch.full_like(logits[image], host.scale), proposer.objectness(logits[image])
            found = found * _zoom(features.sizes[image], sizes[image], found)
            proposals.append(Proposals(found, vectors, scale, host.bias(vectors), objectness))
        return proposals

    def begin(self, course: Course) -> tuple[list[tuple[list[nn.Parameter], float]], list[nn.Parameter]]:
        network, self.course = self.network, course
        network.host.begin(course)
        if course.compile:
            network.backbone.compile()
        # A separate proposer learns only while the base detector does, and never if it was given.
        self.trains_proposer = not network.proposer_backbone or (course.base and not network.blueprint.frozen_proposer)
        network.proposer.train(self.trains_proposer)
        bodies: list[nn.Module] = [network.backbone]
        if network.proposer_backbone and self.trains_proposer:
            bodies.append(network.proposer_backbone)
        backbone = [weight for body in bodies for name, weight in body.named_parameters() if not is_early(name)]
        parts = ("stages.", "host.", "mask_head.", *["proposer."] * self.trains_proposer)
        heads = [
            weight
            for name, weight in network.named_parameters()
            if name.startswith(parts) and not name.startswith("host.text.")
        ]
        return [(heads, 1.0)], backbone

    def losses(self, features: ImageRegions, group: Group, names: Tensor, totals: Totals) -> Losses:
        proposer, known = self.network.proposer, names[: len(self.course.known)]
        targets = [each.resized(size, self.device) for each, size in zip(group.targets, features.sizes, strict=True)]
        losses = Losses({}, names[:0], targets[0].pseudo_classes[:0])
        if not group.weak:
            losses = box_losses(
                features, proposer.select(features.dense, features.sizes)[0], targets, names, self.course
            )
            if self.trains_proposer:
                losses.own.update(proposer.losses(features.dense, targets))
            if self.trains_proposer and self.course.pseudo_losses and len(losses.classes):
                losses.own[PSEUDO_OBJECTNESS] = proposer.positive_loss(
                    features.dense, [each.pseudo for each in targets]
                )
        if not self.course.base:
            losses.own.update(self.network.host.further_losses(features, replace(group, targets=targets), known))
        return losses._replace(own={name: loss * group.share for name, loss in losses.own.items()})

    def detect(
        self,
        features: ImageRegions,
        sizes: Sequence[Size],
        vocabulary: Vocabulary,
        most: int = MAX_DETECTIONS,
        min_score: float = 0.0,
    ) -> list[Detections]:
        host, proposer = self.network.host, self.network.proposer
        proposals, each_logits = proposer.select(features.dense, features.sizes)
        (stages, refined), logits = self._read(features, proposals), torch.cat(each_logits)
        scores = torch.stack([host.probabilities(vectors, vocabulary.vectors) for vectors in stages]).mean(0)
        scores, floor = host.rescore(scores, features, proposals, logits, vocabulary), host.score_floor
        if self.network.blueprint.kind == "centernet2":  # Its first stage's score is a probability too.
            scores, floor = (scores * proposer.objectness(logits)[:, None]).sqrt(), 0.02
        found = [
            self._choose(boxes, part, floor, most, min_score)
            for boxes, part in zip(refined, scores.split([len(each) for each in refined]), strict=True)
        ]
        masks = self._masks(features, [each.boxes for each in found])
        detections = []
        for (boxes, best, classes, _), small, seen, size in zip(found, masks, features.sizes, sizes, strict=True):
            boxes = boxes * _zoom(seen, size, boxes)
            runs = (
                None
                if small is None
                else [pasted(*pair, size) for pair in zip(small.cpu().numpy(), boxes.tolist(), strict=True)]
            )
            detections.append(Detections(boxes.cpu(), best.cpu(), classes.cpu(), runs))
        return detections

    def save_weights(self, folder: str) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.network.state_dict().items()}
        safetensors.torch.save_file(tensors, f"{folder}/{WEIGHTS_FILE}")
        storage.write_json(f"{folder}/{blueprint.FILE}", asdict(self.network.blueprint))

    def _read(self, features: ImageRegions, boxes: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Each stage's vectors, and the last stage's boxes."""
        steps = list(features.steps(boxes))
        return [features.embed(projected) for projected, _ in steps], steps[-1][1]

    def _choose(self, boxes: Tensor, scores: Tensor, floor: float, most: int, min_score: float) -> Detections:
        best, rows, classes = best_pairs(scores, CANDIDATES_PER_DETECTION * most)
        if sigma := self.network.host.soft_nms_sigma:
            kept, best = soften(boxes[rows], best, classes, floor, most, sigma)
        else:
            best = best[kept := suppress(boxes[rows], best, classes, floor, most)]
        kept = kept[best >= min_score]
        return Detections(boxes[rows[kept]], best[best >= min_score], classes[kept])

    def _masks(self, features: ImageRegions, boxes: list[Tensor]) -> Sequence[Tensor | None]:
        counts = [len(each) for each in boxes]
        if not self.has_masks:
            return [None] * len(boxes)
        return features.mask_logits(boxes).sigmoid().split(counts) if sum(counts) else boxes


def _zoom(source: Size, target: Size, like: Tensor) -> Tensor:
    return like.new_tensor([target[0] / source[0], target[1] / source[1]] * 2)
