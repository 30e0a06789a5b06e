"""BARON: a region becomes a few words, which CLIP's text tower reads. A bag of regions is then a sentence."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import roi_align

from bfdet_ray.detectors.blueprint import Blueprint
from bfdet_ray.detectors.hosts.bags import (
    choose_seeds,
    choose_subjects,
    draw_bags,
    draw_orders,
    enclosing,
    sine_code,
    within,
)
from bfdet_ray.detectors.hosts.classifiers import SigmoidHost, SoftmaxHost
from bfdet_ray.detectors.hosts.contrast import Contrast
from bfdet_ray.detectors.hosts.host import SEVEN_PROMPTS, Host, Regions
from bfdet_ray.detectors.lessons import Course, Group, whole_image
from bfdet_ray.vlm.clip import Clip
from bfdet_ray.vlm.text import TextTower

WORD_DROPOUT = 0.5


class Sentences(NamedTuple):
    """Bags that the text tower has read, each in some word orders."""

    vectors: Tensor  # [S, D]
    bags: Tensor  # [S] the bag of each
    frames: Tensor  # [bags, 4] the box around each bag
    tokens: Tensor  # [R, D] the mean word of each region of each sentence
    token_bags: Tensor  # [R]
    token_rows: Tensor  # [R] its row among the boxes


class Baron(Host):
    prompts = SEVEN_PROMPTS

    def __init__(self, blueprint: Blueprint, text: TextTower) -> None:
        self.raw_text = not blueprint.lvis
        super().__init__(blueprint, text)
        self.words = 6 if blueprint.kind == "mask_rcnn_fpn" and not blueprint.lvis else 4
        self.positions = nn.Linear(text.width, self.words * text.width)
        nn.init.zeros_(self.positions.weight)
        nn.init.zeros_(self.positions.bias)

    def projection(self, width: int) -> nn.Module:
        return nn.Linear(width, self.words * self.text.width)

    def embed(self, projected: Tensor) -> Tensor:
        words = projected.unflatten(1, (self.words, -1))
        ends, _ = self.text.read_words(words, self._kept_words(words))
        return super().embed(ends if self.raw_text else self.text.project(ends))

    def read_bags(self, regions: Regions, boxes: Sequence[Tensor], bags: Sequence[Tensor], orders: int) -> Sentences:
        """Each of `bags` holds rows of all the images' `boxes`."""
        projected, corners = next(regions.cascade(boxes)), torch.cat(list(boxes))
        frames = torch.stack([enclosing(corners[bag]) for bag in bags])
        numbered = [(number, order) for number, bag in enumerate(bags) for order in draw_orders(bag, orders)]
        owners = torch.tensor([number for number, _ in numbered], device=corners.device)
        rows = pad_sequence([order for _, order in numbered], True, -1).to(corners.device)
        places = self.positions(sine_code(within(corners[rows], frames[owners, None]), self.text.width))
        words = (projected[rows] + places).unflatten(2, (self.words, -1))
        present = rows >= 0
        kept = self._kept_words(words) & present[..., None]
        with regions.fast():
            ends, states = self.text.read_words(words.flatten(1, 2), kept.flatten(1))
        tokens = self.text.project(states.float().unflatten(1, kept.shape[1:])[present])
        means = (F.normalize(tokens, dim=-1) * kept[present][..., None]).sum(1)
        vectors, token_bags = self.text.project(ends.float()), owners[:, None].expand_as(rows)[present]
        return Sentences(vectors, owners, frames, means, token_bags, rows[present])

    def _kept_words(self, words: Tensor) -> Tensor:
        """In training half the words [..., words, W] are dropped, but never all of a region's."""
        if not self.training:
            return words.new_ones(words.shape[:-1], dtype=torch.bool)
        draws = torch.rand(words.shape[:-1], device=words.device)
        return (draws >= WORD_DROPOUT) | (draws == draws.amax(-1, keepdim=True))


class BaronOnCrops(Baron, SoftmaxHost):
    """A bag's sentence learns CLIP's vector of the crop around it, and its words learn that crop's patches."""

    learns_background = True
    ORDERS, REGION_WEIGHT, LVIS_TEST_TEMPERATURE = 2, 0.1, 0.7

    def __init__(self, blueprint: Blueprint, text: TextTower) -> None:
        super().__init__(blueprint, text)
        self.scale, bag_scale, region_scale = (100.0, 20, 30) if blueprint.lvis else (50.0, 30, 50)
        self.background_weight = 0.7 if blueprint.kind == "mask_rcnn_fpn" and not blueprint.lvis else 1.0
        self.bag_contrast = Contrast(bag_scale, text.output_width)
        self.region_contrast = Contrast(region_scale, text.output_width)

    def begin(self, course: Course) -> None:
        if course.teacher:
            self.teacher = Clip(course.teacher.folder, course.precision)

    def probabilities(self, vectors: Tensor, names: Tensor, temperature: float = 1.0) -> Tensor:
        return super().probabilities(vectors, names, self.LVIS_TEST_TEMPERATURE if self.blueprint.lvis else 1.0)

    def further_losses(self, regions: Regions, group: Group, known: Tensor) -> dict[str, Tensor]:
        most, each = (500, 6) if self.blueprint.lvis else (300, 3)
        boxes: list[Tensor] = []
        bags, images = [], []
        for image, (target, *found) in enumerate(zip(group.targets, *regions.proposals(most), strict=True)):
            seeds = choose_seeds(target.boxes, found[0], found[1], target.size)
            members, drawn = draw_bags(seeds, target.size, self.blueprint.scaled(each))
            bags += [bag + sum(map(len, boxes)) for bag in drawn]
            images += [image] * len(drawn)
            boxes.append(members)
        if not bags:
            return {}
        read = self.read_bags(regions, boxes, bags, self.ORDERS)
        crops = [self.teacher.crop(regions.pixels[image], box) for image, box in zip(images, read.frames, strict=True)]
        wholes, patches = self.teacher.embed_patches(crops)
        photos = torch.tensor([group.targets[image].photo for image in images], device=wholes.device)
        in_bag = read.bags[:, None] == torch.arange(len(bags), device=wholes.device)
        places = within(torch.cat(boxes)[read.token_rows], read.frames[read.token_bags]) * patches.shape[-1]
        pooled = roi_align(patches, torch.cat([read.token_bags[:, None], places], dim=1), 1, aligned=True).flatten(1)
        same, of_tokens = read.token_rows[:, None] == read.token_rows, photos[read.token_bags]
        return {
            "bags": self.bag_contrast(read.vectors, wholes, in_bag, photos[read.bags], photos, group.number),
            "bag_regions": self.REGION_WEIGHT
            * self.region_contrast(read.tokens, pooled, same, of_tokens, of_tokens, group.number),
        }


class BaronOnCaptions(Baron, SigmoidHost):
    """An image's likely objects and the whole of it make one bag, which learns the image's captions."""

    scale = 25.0
    score_floor = 0.0  # The bias keeps the sigmoid from saturating, and leaves scores of untaught names very low.
    CANDIDATES, PROPOSALS, ORDERS, CAPTION_SCALE, CAPTION_WEIGHT = 128, 10, 4, 30, 10.0

    def __init__(self, blueprint: Blueprint, text: TextTower) -> None:
        super().__init__(blueprint, text)
        self.training_bias = nn.Parameter(torch.tensor(-20.0))
        self.contrast = Contrast(self.CAPTION_SCALE, text.output_width)

    def bias(self, vectors: Tensor) -> Tensor:
        return self.training_bias.expand(len(vectors))

    def further_losses(self, regions: Regions, group: Group, known: Tensor) -> dict[str, Tensor]:
        if not (group.weak and any(target.captions for target in group.targets)):
            return {}
        boxes = [
            torch.cat([choose_subjects(each, objectness, size, self.PROPOSALS), whole_image(size, each)])
            for each, objectness, size in zip(*regions.proposals(self.CANDIDATES), regions.sizes, strict=True)
        ]
        starts = [0, *accumulate(map(len, boxes))]
        read = self.read_bags(regions, boxes, list(map(torch.arange, starts, starts[1:])), self.ORDERS)
        captions = self.text.embed([caption for target in group.targets for caption in target.captions])
        captioned = read.bags.new_tensor([target.photo for target in group.targets for _ in target.captions])
        photos = read.bags.new_tensor([target.photo for target in group.targets])[read.bags]
        loss = self.contrast.by_photo(read.vectors, captions, photos, captioned, group.number)
        return {"caption": self.CAPTION_WEIGHT * loss}
