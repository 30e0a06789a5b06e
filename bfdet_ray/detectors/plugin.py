"""All that a detector from outside the package imports. See docs/detectors.md."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from typing import Self

import safetensors.torch
import torch
from torch import Tensor
from transformers.initialization import no_init_weights

from bfdet_ray.detectors.blueprint import FILE as BLUEPRINT_FILE
from bfdet_ray.detectors.blueprint import Blueprint, read_blueprint
from bfdet_ray.detectors.lessons import Course, Group, Size, Targets, Totals
from bfdet_ray.detectors.origin import Origin
from bfdet_ray.detectors.protocol import PSEUDO_LOSS, Detections, Detector, Losses, Proposals, Vocabulary
from bfdet_ray.detectors.suppression import has_area
from bfdet_ray.detectors.tensors import load_exactly, read_safetensors, text_half
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.devices import autocast, best_device
from bfdet_ray.vlm.text import TextTower

__all__ = [
    "PSEUDO_LOSS", "Blueprint", "Course", "Detections", "Group", "Losses", "PluginDetector", "Proposals", "Size",
    "Targets", "Totals", "Vocabulary", "autocast", "has_area",
]  # fmt: skip

WEIGHTS_FILE = "model.safetensors"


class PluginDetector(Detector):
    """A `Detector` that already has CLIP's text tower, a seeded start, saving and loading."""

    prompt = "a photo of a {}."

    def __init__(self, blueprint: Blueprint, precision: str) -> None:
        """A subclass then builds its network from the `blueprint` alone. The weights come afterwards."""
        super().__init__()
        self.blueprint, self.precision, self.side = blueprint, precision, blueprint.image_size
        with no_init_weights():
            self.text = TextTower(blueprint.clip_config["model_cfg"])

    @abstractmethod
    def load_backbone(self, tensors: dict[str, Tensor]) -> None:
        """Take the tensors of `detector.backbone_weights`, before base training."""

    def embed_text(self, names: Sequence[str]) -> Tensor:
        return self.text.embed([self.prompt.format(name) for name in names])

    def save_weights(self, folder: str) -> None:
        # Copies, since safetensors refuses tied weights.
        tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in self.state_dict().items()}
        safetensors.torch.save_file(tensors, f"{folder}/{WEIGHTS_FILE}")
        storage.write_json(f"{folder}/{BLUEPRINT_FILE}", asdict(self.blueprint))

    @classmethod
    def open_detector(cls, folder: str, precision: str) -> Self:
        detector = cls(read_blueprint(folder), precision)
        load_exactly(detector, read_safetensors(f"{folder}/{WEIGHTS_FILE}"), folder)
        return detector.requires_grad_(False)

    @classmethod
    def new_detector(cls, origin: Origin) -> Self:
        """The same on every worker, on this process's best device."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(origin.seed)
            detector = cls(origin.blueprint, origin.precision)
        if origin.weights:
            load_exactly(detector, read_safetensors(f"{origin.weights.folder}/{WEIGHTS_FILE}"), origin.weights.source)
            detector.load_offsets(origin.weights.folder)
        else:
            clip = read_safetensors(f"{origin.clip.folder}/open_clip_model.safetensors")
            load_exactly(detector.text.model, text_half(clip), origin.clip.source)
        if origin.backbone:
            detector.load_backbone(read_safetensors(f"{origin.backbone.folder}/model.safetensors"))
        return detector.requires_grad_(False).to(best_device()).eval()
