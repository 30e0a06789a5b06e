"""The three heads on frozen CLIP, as a `Detector`."""

from __future__ import annotations

import copy
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_iou

from bfdet_ray.detectors import blueprint as blueprints
from bfdet_ray.detectors.frozen_clip.geometry import distinct, paired_iou, take, tidy
from bfdet_ray.detectors.frozen_clip.likeness import looks_of
from bfdet_ray.detectors.frozen_clip.proposer import Cells, PyramidProposer
from bfdet_ray.detectors.frozen_clip.refiner import Refiner, jittered
from bfdet_ray.detectors.frozen_clip.region_head import RegionHead, describe
from bfdet_ray.detectors.lessons import Course, Group, Size, Targets, Totals
from bfdet_ray.detectors.origin import Origin
from bfdet_ray.detectors.protocol import (
    PSEUDO_LOSS,
    PSEUDO_OBJECTNESS,
    Detections,
    Detector,
    Losses,
    Proposals,
    Vocabulary,
)
from bfdet_ray.detectors.suppression import MAX_DETECTIONS, choose
from bfdet_ray.detectors.tensors import load_exactly, read_safetensors
from bfdet_ray.method.matching import CLIP_SCALE
from bfdet_ray.method.regions import known_probabilities
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.devices import autocast
from bfdet_ray.vlm.clip import FILES as CLIP_FILES
from bfdet_ray.vlm.dense import DenseClip, Maps

HEADS_FILE, BASE_HEAD_FILE = "heads.safetensors", "base_head.safetensors"
# Of the best cells' boxes, this many distinct ones are refined, and then this many are named.
CELLS, REFINED, NAMED = 400, 96, 64
REFINEMENTS = 2
DISTINCT_IOU, POSITIVE_IOU, APART_IOU = 0.7, 0.5, 0.3
# Between these expected IoUs, a box without an annotation turns from background into a likely object.
DOUBT = (0.5, 0.7)
# Frozen CLIP's share of a score at test time, for a known name and for any other (F-VLM's).
FROZEN_SHARES = (0.35, 0.65)


class Found(NamedTuple):
    """[B, R, ...], best first."""

    boxes: Tensor
    objectness: Tensor
    quality: Tensor


class FrozenClipDetector(Detector):
    cacheable, gpu_batch = True, 32
    dense: DenseClip
    # The region head as base training left it. It has seen no pseudo-label, and has half the say in a score.
    base_head: RegionHead | None

    def __init__(self, blueprint: blueprints.Blueprint, clip_folder: str, precision: str = "mixed") -> None:
        super().__init__()
        self.blueprint, self.clip_folder, self.precision = blueprint, clip_folder, precision
        self.side = blueprint.image_size
        self.dense = DenseClip(clip_folder, precision, self.side)
        self.visual = self.dense.visual
        self.proposer = PyramidProposer(self.dense.widths, blueprint.channels, self.side)
        self.refiner = Refiner(blueprint.channels)
        self.region_head = RegionHead(self.dense.widths, blueprint.clip_config["model_cfg"]["embed_dim"])
        self.base_head = None
        self.to(self.dense.device, memory_format=torch.channels_last).requires_grad_(False).eval()  # type: ignore[call-overload, unused-ignore]

    @property
    def heads(self) -> nn.Module:
        return nn.ModuleDict({name: getattr(self, name) for name in ("proposer", "refiner", "region_head")})

    def embed_text(self, names: Sequence[str]) -> Tensor:
        return self.dense.embed_names(names).to(self.device)

    def preprocess(self, image: Image.Image, side: int | None = None) -> Tensor:
        return self.dense.square(image)

    def features(self, pixels: Sequence[Tensor]) -> Tensor:
        return self.dense.features(torch.stack(list(pixels)))

    def propose(self, features: Tensor, sizes: Sequence[Size], most: int | None = None) -> list[Proposals]:
        found = self._find(maps := self.dense.maps(features), most or NAMED)
        _, [named] = self._embed([self.region_head], maps, found.boxes, found.quality)
        return [
            Proposals(boxes * boxes.new_tensor(size * 2), vectors, torch.full_like(bias, CLIP_SCALE), bias, objectness)
            for size, boxes, objectness, vectors, bias in zip(sizes, found.boxes, found.objectness, *named, strict=True)
        ]

    def scored_boxes(self, pixels: Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
        """Boxes [B, N, 4] from 0 to 1 across the input, and their scores [B, N, C], before any suppression."""
        return self._score(self.dense.features(pixels), vocabulary)

    def detect(
        self,
        features: Tensor,
        sizes: Sequence[Size],
        vocabulary: Vocabulary,
        most: int = MAX_DETECTIONS,
        min_score: float = 0.0,
    ) -> list[Detections]:
        return [
            Detections(*choose(boxes * boxes.new_tensor(size * 2), scores, most, min_score))
            for size, boxes, scores in zip(sizes, *self._score(features, vocabulary), strict=True)
        ]

    def begin(self, course: Course) -> tuple[list[tuple[list[nn.Parameter], float]], list[nn.Parameter]]:
        self.course = course
        if not course.base and self.base_head is None:
            self.base_head = copy.deepcopy(self.region_head).requires_grad_(False)
        return [(list(self.heads.parameters()), 1.0)], []

    def losses(self, features: Tensor, group: Group, names: Tensor, totals: Totals) -> Losses:
        maps, targets = self.dense.maps(features), [each.resized((1, 1), self.device) for each in group.targets]
        with autocast(self.device, self.precision):
            cells = self.proposer(looks := looks_of(maps))
            proposed, _ = _best_boxes(cells, self.blueprint.rois // 2)
            boxes = torch.stack([self._sample(*pair) for pair in zip(proposed, targets, strict=True)])
            logits, moved = self.refiner(looks, cells.detail, boxes)
        quality = logits.detach().sigmoid()
        doubt = ((quality - DOUBT[0]) / (DOUBT[1] - DOUBT[0])).clamp(0, 1)
        # The pseudo-boxes come last, as surely well placed as a likely object.
        pseudo, count = pad_sequence([each.pseudo_boxes for each in targets], batch_first=True), boxes.shape[1]
        sure = F.pad(quality, (0, pseudo.shape[1]), value=DOUBT[1])
        _, [(vectors, bias)] = self._embed([self.region_head], maps, torch.cat([boxes, pseudo], dim=1), sure)
        classes = CLIP_SCALE * vectors[:, :count] @ names.T + bias[:, :count, None]
        sums: Counter = Counter()
        regions = []
        for image, target in enumerate(targets):
            own = self._cell_losses(cells, image, target, boxes[image], doubt[image])
            sums.update({name: loss / totals.boxes for name, loss in own.items()})
            own = self.refiner.losses(logits[image], moved[image], boxes[image], target.boxes)
            own |= self._class_losses(classes[image], boxes[image], target, doubt[image])
            sums.update({name: loss * group.share / len(targets) for name, loss in own.items()})
            regions.append(vectors[image, count : count + len(target.pseudo_boxes)])
        return Losses(dict(sums), torch.cat(regions), torch.cat([each.pseudo_classes for each in targets]))

    def save_weights(self, folder: str) -> None:
        for name in CLIP_FILES:
            shutil.copyfile(f"{self.clip_folder}/{name}", f"{folder}/{name}")
        for file, module in ((HEADS_FILE, self.heads), (BASE_HEAD_FILE, self.base_head)):
            if module is not None:
                tensors = {name: tensor.cpu().contiguous() for name, tensor in module.state_dict().items()}
                safetensors.torch.save_file(tensors, f"{folder}/{file}")
        storage.write_json(f"{folder}/{blueprints.FILE}", asdict(self.blueprint))

    def load_heads(self, folder: str) -> None:
        load_exactly(self.heads, read_safetensors(f"{folder}/{HEADS_FILE}"), folder)
        if Path(folder, BASE_HEAD_FILE).exists():
            self.base_head = copy.deepcopy(self.region_head)
            load_exactly(self.base_head, read_safetensors(f"{folder}/{BASE_HEAD_FILE}"), folder)

    def _find(self, maps: Maps, most: int) -> Found:
        with autocast(self.device, self.precision):
            cells = self.proposer(looks := looks_of(maps))
            boxes, chances = _best_boxes(cells, max(most, REFINED))
            for _ in range(REFINEMENTS):
                boxes = tidy(self.refiner(looks, cells.detail, boxes)[1])
            quality = self.refiner(looks, cells.detail, boxes)[0].sigmoid()
        objectness = (chances * quality).sqrt()
        kept = distinct(boxes, objectness, DISTINCT_IOU, most)
        return Found(*(take(each, kept) for each in (boxes, objectness, quality)))

    def _embed(
        self, heads: Sequence[RegionHead], maps: Maps, boxes: Tensor, quality: Tensor
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """Frozen CLIP's vectors, then each head's vectors and bias."""
        frozen = self.dense.embed_boxes(maps, boxes)
        with autocast(self.device, self.precision):
            inputs = describe(maps, boxes, quality)
            return frozen, [head(inputs, frozen) for head in heads]

    def _score(self, features: Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
        found, names = self._find(maps := self.dense.maps(features), NAMED), vocabulary.vectors.T
        heads = [head for head in (self.region_head, self.base_head) if head is not None]
        frozen, named = self._embed(heads, maps, found.boxes, found.quality)
        each = [known_probabilities(CLIP_SCALE * vectors @ names + bias[..., None], 0.0) for vectors, bias in named]
        chances = each[0] if self.base_head is None else each[0].sqrt() * each[1].sqrt()
        if self.merges:
            shares = torch.where(vocabulary.known, *FROZEN_SHARES)
            chances = chances ** (1 - shares) * (CLIP_SCALE * frozen @ names).softmax(-1) ** shares
        return found.boxes, chances.sqrt() * found.objectness[..., None]

    def _sample(self, proposed: Tensor, target: Targets) -> Tensor:
        """Proposals, and as many boxes around the objects."""
        objects = torch.cat([target.boxes, target.pseudo_boxes])
        return torch.cat([proposed, jittered(objects if len(objects) else proposed, len(proposed))])

    def _cell_losses(
        self, cells: Cells, image: int, target: Targets, boxes: Tensor, doubt: Tensor
    ) -> dict[str, Tensor]:
        logits, own = cells.logits[image], cells.boxes[image]
        with torch.no_grad():  # Only the likeliest cells have a loss worth lifting.
            unexplained = doubt * (F.pad(box_iou(boxes, target.boxes), (0, 1)).amax(1) < APART_IOU)
            best = logits.topk(min(CELLS, len(logits))).indices
            shared = (paired_iou(own[best, None], boxes) > POSITIVE_IOU) * unexplained
            cell_doubt = torch.zeros_like(logits).index_put_([best], shared.amax(1))
        losses = self.proposer.losses(logits, own, target, cell_doubt)
        if self.course.learned and self.course.pseudo_losses:
            losses[PSEUDO_OBJECTNESS] = self.proposer.pseudo_loss(logits, own, target)
        return losses

    def _class_losses(self, logits: Tensor, boxes: Tensor, target: Targets, doubt: Tensor) -> dict[str, Tensor]:
        """One image's softmax over the names and, last, the background."""
        objects = torch.cat([target.boxes, target.pseudo_boxes])
        overlaps, nearest = F.pad(box_iou(boxes, objects), (0, 1)).max(1)
        positive, background = overlaps > POSITIVE_IOU, logits.shape[1]
        classes = F.pad(torch.cat([target.classes, target.pseudo_classes]), (0, 1))[nearest]
        # Most objects of a new name have no label, so a box far from every object says nothing against those names.
        is_new = torch.arange(background, device=logits.device) >= len(self.course.known)
        logits = logits.masked_fill((overlaps < APART_IOU)[:, None] & is_new, -torch.inf)
        errors = F.cross_entropy(F.pad(logits, (0, 1)), classes.where(positive, background), reduction="none")
        pseudo = positive & (nearest >= len(target.boxes))
        weights = torch.where(positive, 1.0, (1 - doubt * (overlaps < APART_IOU)) * ~target.excuses(boxes)) * ~pseudo
        losses = {"class": (errors * weights).mean()}
        if self.course.learned and self.course.pseudo_losses:
            losses[PSEUDO_LOSS] = (errors * pseudo).mean()
        return losses


def open_detector(folder: str, precision: str = "mixed") -> FrozenClipDetector:
    detector = FrozenClipDetector(blueprints.read_blueprint(folder), folder, precision)
    detector.load_heads(folder)
    return detector


def new_detector(origin: Origin) -> FrozenClipDetector:
    """The same on every worker."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(origin.seed)
        detector = FrozenClipDetector(origin.blueprint, origin.clip.folder, origin.precision)
    if origin.weights:
        detector.load_heads(origin.weights.folder)
    return detector


def _best_boxes(cells: Cells, count: int) -> tuple[Tensor, Tensor]:
    """The best distinct boxes [B, count, 4], and their scores."""
    logits, best = cells.logits.detach().topk(min(CELLS, cells.logits.shape[1]))
    boxes, scores = tidy(take(cells.boxes.detach(), best)), logits.sigmoid()
    kept = distinct(boxes, scores, DISTINCT_IOU, count)
    return take(boxes, kept), take(scores, kept)
