"""OWL-ViT and OWLv2: every image token is a box with a vector in text space."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import torch
import transformers
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert
from torchvision.transforms.v2.functional import pil_to_tensor, resize

from bfdet_ray.detectors.lessons import Course, Group, Size, Totals
from bfdet_ray.detectors.linears import can_pack, twin, with_packed_linears
from bfdet_ray.detectors.protocol import PSEUDO_LOSS, Detector, Losses, Proposals, Vocabulary
from bfdet_ray.detectors.quantised import QUICK_GELU, Int8Layer
from bfdet_ray.detectors.set_loss import Pairing, box_losses, class_losses, pair_tokens
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime.devices import autocast, has_bfloat16

MODELS = {"owlvit": "OwlViTForObjectDetection", "owlv2": "Owlv2ForObjectDetection"}
TEMPLATES = ("{}", "a photo of a {}", "a photo of the small {}.")
# OWL-ViT has no objectness head. Its best score for these words ranks boxes as well as the true names do.
ANYTHING = ("object", "thing", "animal")
TEXT_BATCH = 256
# Packing the tower's weights in bfloat16 takes as long as it saves on this many photos.
PACK_AFTER = 10
# The projection into text space serves every name, and forgets the untrained ones at the full rate.
PROJECTION_RATE = 0.1


class OwlDetector(Detector):
    # Its scores run low: 0.2 is a fair detection. With this logit, theta = 0.6 asks for a score of about 0.25.
    background_logit = -1.5
    cacheable, gpu_batch = True, 32
    backbone_rate = 2e-6
    # A name's offset harms no other name, so it can learn faster than the heads.
    name_rate = 3.0

    def __init__(self, folder: str, precision: str = "mixed") -> None:
        super().__init__()
        transformers.logging.disable_progress_bar()
        try:
            self._open(folder)
        except (OSError, SafetensorError) as error:
            raise BFDetError(f"the checkpoint {folder} is incomplete or damaged: {one_line(error)}") from None
        self.side = self.model.config.vision_config.image_size
        self.precision, self._seen, self._hurried = precision, 0, False
        for layer in self.towers.vision_model.encoder.layers:
            if layer.mlp.config.hidden_act == "quick_gelu":
                layer.mlp.activation_fn = _QuickGelu()
        self.requires_grad_(False)

    @property
    def towers(self) -> transformers.PreTrainedModel:
        return getattr(self.model, self.family)

    @torch.no_grad()
    def embed_text(self, names: Sequence[str]) -> Tensor:
        texts = [template.format(name) for name in names for template in TEMPLATES]
        limit = self.model.config.text_config.max_position_embeddings
        vectors = [torch.zeros(0, self.model.config.projection_dim, device=self.device)]
        for start in range(0, len(texts), TEXT_BATCH):
            tokens = self.tokenizer(
                texts[start : start + TEXT_BATCH],
                padding=True,
                truncation=True,
                max_length=limit,
                split_special_tokens=True,
                return_tensors="pt",
            )
            vectors.append(self.towers.get_text_features(**tokens.to(self.device)).pooler_output)
        each = F.normalize(torch.cat(vectors), dim=-1)
        return F.normalize(each.unflatten(0, (len(names), len(TEMPLATES))).sum(1), dim=-1)

    def hurry(self) -> bool:
        if can_pack(self.device) and not self._is_8_bit:
            self._unpack()
            self._hurried = True
        return self._hurried

    def preprocess(self, image: Image.Image, side: int | None = None) -> Tensor:
        width, height = self._canvas(image.size)
        pixels = F.pad(pil_to_tensor(image), (0, width - image.width, 0, height - image.height))
        return resize(pixels, [self.side, self.side], interpolation=self.processor.resample)

    def features(self, pixels: Sequence[Tensor]) -> Tensor:
        """In float16, exactly as a cache would hold them."""
        is_frozen = not any(each.requires_grad for each in self.towers.vision_model.parameters())
        self._seen += len(pixels)
        is_16_bit = self.precision == "mixed" and has_bfloat16(self.device)
        if is_frozen and can_pack(self.device) and (self._is_8_bit or (is_16_bit and self._seen > PACK_AFTER)):
            return self._tokens(self._packed, torch.stack(list(pixels)))
        self._unpack()
        return self._tokens(self.model, torch.stack(list(pixels)))

    def _tokens(self, model: transformers.PreTrainedModel, pixels: Tensor) -> Tensor:
        images = pixels.to(self.device, non_blocking=True).float()
        mean, std = images.new_tensor([self.processor.image_mean, self.processor.image_std])[..., None, None] * 255
        with autocast(self.device, self.precision):
            grid, _ = model.image_embedder((images - mean) / std)
        return grid.flatten(1, 2).half()

    def propose(self, features: Tensor, sizes: Sequence[Size], most: int | None = None) -> list[Proposals]:
        tokens = features.to(self.device).float()
        vectors, scale, bias = self._classify(tokens)
        # Halved, because even a clear object scores near zero for such vague words.
        objectness = (((vectors @ self._anything.T).amax(-1) * scale + bias) / 2).sigmoid()
        priors = self.model.box_bias
        if most:
            kept = objectness.argsort(dim=1, descending=True, stable=True)[:, :most]
            images, priors = torch.arange(len(kept), device=self.device)[:, None], priors[kept]
            tokens, vectors, scale, bias, objectness = (
                each[images, kept] for each in (tokens, vectors, scale, bias, objectness)
            )
        corners = self._locate(tokens, priors)
        proposals = []
        for index, size in enumerate(sizes):
            in_pixels = corners[index] * corners.new_tensor(self._canvas(size) * 2)
            clipped = in_pixels.clamp(min=0).minimum(corners.new_tensor(size * 2))
            proposals.append(Proposals(clipped, vectors[index], scale[index], bias[index], objectness[index]))
        return proposals

    def scored_boxes(self, pixels: Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
        """Boxes [B, N, 4] from 0 to 1 across the input, and their scores [B, N, C], before any suppression."""
        tokens = self._tokens(self.model, pixels).float()
        vectors, scale, bias = self._classify(tokens)
        logits = vectors @ vocabulary.vectors.T * scale[..., None] + bias[..., None]
        return self._locate(tokens, self.model.box_bias), logits.sigmoid()

    def begin(self, course: Course) -> tuple[list[tuple[list[nn.Parameter], float]], list[nn.Parameter]]:
        self.course, head = course, self.model.class_head
        others = [head.logit_scale, head.logit_shift, *([self.model.box_head] if course.annotated else [])]
        heads = [
            (list(head.dense0.parameters()), PROJECTION_RATE),
            ([parameter for module in others for parameter in module.parameters()], 1.0),
        ]
        return heads, [*self.towers.vision_model.parameters(), *self.model.layer_norm.parameters()]

    def losses(self, features: Tensor, group: Group, names: Tensor, totals: Totals) -> Losses:
        tokens = features.to(self.device).float()
        vectors, scale, bias = self._classify(tokens)
        logits = vectors @ names.T * scale[..., None] + bias[..., None]
        with torch.no_grad():  # Only the few matched boxes need gradients, so they are computed again.
            boxes = self._locate(tokens, self.model.box_bias)
        each = [
            pair_tokens(boxes[index], logits[index], target, boxes.new_tensor(self._canvas(target.size) * 2))
            for index, target in enumerate(group.targets)
        ]
        pairs = Pairing(*map(torch.stack, zip(*each, strict=True)))
        sums, pseudo = class_losses(logits, pairs, len(self.course.known)), pairs.pseudo_classes >= 0
        if not self.course.pseudo_losses:
            del sums[PSEUDO_LOSS]
        if self.course.annotated:
            priors = self.model.box_bias.expand_as(boxes)[pairs.regressed]
            sums |= box_losses(self._locate(tokens[pairs.regressed], priors), pairs.boxes[pairs.regressed])
        own = {name: loss / (sum(totals) if name == PSEUDO_LOSS else totals.boxes) for name, loss in sums.items()}
        return Losses(own, vectors[pseudo], pairs.pseudo_classes[pseudo])

    def save_weights(self, folder: str) -> None:
        for part in (self.model, self.tokenizer, self.processor):
            part.save_pretrained(folder)

    def _open(self, folder: str) -> None:
        self.family = transformers.PretrainedConfig.get_config_dict(folder)[0].get("model_type")
        if self.family not in MODELS:
            raise BFDetError(f"{folder} is not an OWL-ViT or OWLv2 checkpoint: its model type is {self.family}")
        self.model, loading = getattr(transformers, MODELS[self.family]).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
        )
        if faults := sorted([*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])]):
            raise BFDetError(f"{folder} has {len(faults)} missing or mis-shaped tensors, such as {faults[0]}")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        # Without its files, transformers makes an empty tokenizer, and every name would get a wrong vector.
        if len(self.tokenizer) < self.model.config.text_config.vocab_size:
            raise BFDetError(f"the checkpoint {folder} has no tokenizer files")
        self.processor = transformers.AutoImageProcessor.from_pretrained(folder)

    @property
    def _is_8_bit(self) -> bool:
        """Without bfloat16, only integers are faster than float32. Only OWL-ViT B/32's AP has been compared in them."""
        is_compared = (self.family, self.model.config.vision_config.patch_size) == ("owlvit", 32)
        return self._hurried or (is_compared and self.precision == "mixed" and not has_bfloat16(self.device))

    @cached_property
    def _packed(self) -> transformers.PreTrainedModel:
        tower = self.towers.vision_model
        if self._is_8_bit:
            return twin(self.model, {layer: Int8Layer(layer) for layer in tower.encoder.layers})
        return with_packed_linears(self.model, tower.encoder, tower.embeddings.num_positions)

    def _unpack(self) -> None:
        """The weights that `_packed` has copied are about to change."""
        vars(self).pop("_packed", None)

    @cached_property
    def _anything(self) -> Tensor:
        return self.embed_text(ANYTHING)

    def _canvas(self, size: Size) -> Size:
        """The area that the square input covers: OWL-ViT stretches the image, OWLv2 pads it right and below."""
        return (max(size), max(size)) if self.family == "owlv2" else size

    def _classify(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's unit vector, logit scale and logit bias."""
        head = self.model.class_head
        scale = F.elu(head.logit_scale(tokens)[..., 0]) + 1
        return F.normalize(head.dense0(tokens), dim=-1), scale, head.logit_shift(tokens)[..., 0] * scale

    def _locate(self, tokens: Tensor, priors: Tensor) -> Tensor:
        """Each token's box, as corners from 0 to 1."""
        return box_convert((self.model.box_head(tokens) + priors).sigmoid(), "cxcywh", "xyxy")


open_detector = OwlDetector


class _QuickGelu(nn.Module):
    """x sigmoid(1.702 x), in place on the widest activations of the model and so without two copies of them."""

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad:
            return inputs * torch.sigmoid(QUICK_GELU * inputs)
        return inputs.mul_(inputs.mul(QUICK_GELU).sigmoid_())
