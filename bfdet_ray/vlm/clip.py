"""open_clip vectors for crops and sentences."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TypeVar

import open_clip
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2.functional import InterpolationMode, resize
from transformers.initialization import no_init_weights

from bfdet_ray.data.names import name_key
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime.devices import autocast, best_device
from bfdet_ray.runtime.hub import ModelFiles
from bfdet_ray.vlm.text import BATCH, by_length, end_states, project

FILES = ("open_clip_config.json", "open_clip_model.safetensors")
TEMPLATES = ("a photo of a {}.", "there is a {} in the scene.")
MOST_SENTENCES = 200_000
Key = TypeVar("Key")


class Clip:
    def __init__(self, folder: str, precision: str = "mixed") -> None:
        self.device, self.precision = best_device(), precision
        try:
            with no_init_weights():
                model = open_clip.create_model(f"local-dir:{folder}", device=self.device, require_pretrained=True)
        except (OSError, ValueError, RuntimeError) as error:
            raise BFDetError(f"{folder} is not an open_clip model: {one_line(error)}") from None
        self.model = model.eval().requires_grad_(False)
        self.tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
        settings = open_clip.get_model_preprocess_cfg(model)
        self.size = list(settings["size"])
        self.mean, self.std = torch.tensor([settings["mean"], settings["std"]], device=self.device)[..., None, None]
        self._sentences: dict[str, Tensor] = {}

    def crop(self, pixels: Tensor, box: Tensor, visible: Tensor | None = None) -> Tensor:
        """The input for one box of a uint8 image [3, H, W]. It is stretched, since a centre crop would lose its ends.

        Pixels that are not `visible` [H, W] take the mean colour, which CLIP reads as zero.
        """
        height, width = pixels.shape[1:]
        x1, y1, x2, y2 = box.round().int().tolist()
        x1, y1 = min(max(x1, 0), width - 1), min(max(y1, 0), height - 1)
        rows, columns = slice(y1, max(y2, y1 + 1)), slice(x1, max(x2, x1 + 1))
        window = pixels[:, rows, columns]
        if visible is not None:
            window = window.where(visible[rows, columns], (self.mean * 255).round().to("cpu", torch.uint8))
        return resize(window, self.size, InterpolationMode.BICUBIC)

    @torch.no_grad()
    def embed_crops(self, crops: Sequence[Tensor]) -> Tensor:
        """Unit vectors [N, D] on the CPU, for one crop or more."""
        vectors = []
        for batch in torch.stack(list(crops)).split(BATCH):
            with autocast(self.device, self.precision):
                vectors.append(self.model.encode_image(self._normalised(batch)))
        return F.normalize(torch.cat(vectors).float(), dim=-1).cpu()

    @torch.no_grad()
    def embed_patches(self, crops: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """A ViT's vector [N, D] for each crop and for its patches [N, D, S, S], on the model's device."""
        visual = self.model.visual
        with autocast(self.device, self.precision):
            seen = visual.forward_intermediates(self._normalised(torch.stack(list(crops))), 1, False, True)
        patches = torch.einsum("nwyx,wd->ndyx", seen["image_intermediates"][0].float(), visual.proj)
        return seen["image_features"].float(), patches

    def embed_sentences(self, sentences: Sequence[str]) -> Tensor:
        """Unit vectors [N, D] on the CPU, for one sentence or more. Each distinct sentence is encoded once."""
        if len(self._sentences) > MOST_SENTENCES:
            self._sentences.clear()
        for batch in by_length([sentence for sentence in sentences if sentence not in self._sentences]):
            self._sentences.update(zip(batch, self._encode(self.tokenizer(batch).to(self.device)), strict=True))
        return torch.stack([self._sentences[sentence] for sentence in sentences])

    def embed_groups(self, groups: Mapping[Key, Sequence[str]]) -> dict[Key, Tensor]:
        """Vectors for each group of sentences, encoded in full batches."""
        if not groups:
            return {}
        vectors = self.embed_sentences([sentence for group in groups.values() for sentence in group])
        return dict(zip(groups, vectors.split([len(group) for group in groups.values()]), strict=True))

    def embed_names(self, names: Sequence[str]) -> Tensor:
        vectors = self.embed_sentences([template.format(name_key(name)) for name in names for template in TEMPLATES])
        return F.normalize(vectors.unflatten(0, (len(names), -1)).sum(1), dim=-1)

    def _normalised(self, crops: Tensor) -> Tensor:
        return (crops.to(self.device) / 255 - self.mean) / self.std

    @torch.no_grad()
    def _encode(self, tokens: Tensor) -> Tensor:
        """In float32, so that a sentence's vector does not depend on the batch that first held it."""
        model = self.model
        if not (type(model) is open_clip.CLIP and model.attn_mask is not None and model.text_pool_type == "argmax"):
            return model.encode_text(tokens, normalize=True).cpu()
        return F.normalize(project(model, end_states(model, tokens)), dim=-1).cpu()


@lru_cache(maxsize=2)
def shared_clip(files: ModelFiles) -> Clip:
    """A model, with its sentences, for all the shards that a process does."""
    return Clip(files.folder)
