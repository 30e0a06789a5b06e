"""Settings that say which detector to build, and which host goes with which."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from bfdet_ray.config.fields import Count, ModelSource, Section
from bfdet_ray.config.kinds import COMMON_KEYS, DETECTRON, KINDS, Kind, find_kind
from bfdet_ray.config.labelling import CLIP_RESNET

IMAGENET_WEIGHTS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.tv_in1k",
    "swin_t": "timm/swin_tiny_patch4_window7_224.ms_in1k",
    "swin_b": "timm/swin_base_patch4_window7_224.ms_in22k",
}


class DetectorConfig(Section):
    kind: str = "owl"
    """`owl`, `frozen_clip`, or [your own](detectors.md) as `module:Class`. On detectron2: `faster_rcnn_c4`,
    `centernet2`, `mask_rcnn_fpn` or `clip_c4`."""
    host: Literal["base", "vild", "detic", "regionclip", "vldet", "baron"] = "base"
    """The open-vocabulary method around it."""
    weights: ModelSource | None = None
    """A trained base detector: another run's `model/`, a host's released `.pth` file, or for `owl` a Hugging Face name.
    If unset, `owl` is google/owlvit-base-patch32 and the others are trained as `base` says."""
    proposals: Count = 128
    """Boxes kept for each image, before any name is tried; 48 for `frozen_clip`."""
    detections: Count = 100
    """The most detections in a validation image."""
    batch_size: Count | None = None
    """Images in one forward pass outside training. If unset: 1 on a CPU; on a GPU 32, or 4 on detectron2."""
    variant: Literal["coco", "lvis"] = "coco"
    """Which benchmark's published constants the host uses. `lvis` brings the federated loss to the sigmoid hosts."""
    backbone: Literal["resnet18", "resnet50", "swin_t", "swin_b"] = "resnet50"
    """The backbone. Swin goes with `centernet2`; `clip_c4` is CLIP's ResNet, and this is its proposer's."""
    backbone_weights: ModelSource | None = None
    """The timm checkpoint that base training starts from; ImageNet weights if unset. `random` is only for trying a
    config out, as the norms and the first layers are frozen."""
    clip: ModelSource | None = None
    """The open_clip model in whose text space it classifies. If unset: RN50 for `frozen_clip`, `clip_c4` and
    `vldet`, or ViT-B/32."""
    proposer: ModelSource | None = None
    """For `clip_c4`: a released RPN `.pth` file, or a C4 detector's `model/`. If unset, base training makes one."""
    trust_pickle: bool = False
    """Whether a `.pth` file that holds more than tensors is opened. That runs any code in it."""
    masks: bool = False
    """Whether it has a mask head."""
    image_size: Annotated[int, Field(ge=64, le=1280)] = 800
    """An image's shorter side in pixels. The longer one is at most 5/3 of that. `frozen_clip` takes a square of 576."""
    channels: Annotated[int, Field(ge=32, multiple_of=32)] = 256
    """The width of the pyramid and the heads; 128 for `frozen_clip`."""
    rois: Annotated[int, Field(ge=8)] = 512
    """Regions sampled from a training image; 40 for `frozen_clip`. Detectron2's numbers of proposals follow it."""
    merge: bool = True
    """Whether `evaluate` merges `frozen_clip`'s scores with frozen CLIP's, as `predict` does. False scores the trained
    head alone."""

    @model_validator(mode="before")
    @classmethod
    def _by_kind(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kind = find_kind(str(given.get("kind") or "owl"))
        defaults = dict(kind.defaults)
        if "backbone" in kind.keys:
            defaults["backbone_weights"] = IMAGENET_WEIGHTS.get(str(given.get("backbone", "resnet50")))
        if given.get("host") == "vldet":
            defaults["clip"] = CLIP_RESNET
        return defaults | {key: value for key, value in given.items() if value is not None}

    @model_validator(mode="after")
    def _goes_together(self) -> Self:
        if self.host not in self.traits.hosts:
            kinds = " or ".join(name for name, kind in KINDS.items() if self.host in kind.hosts)
            raise ValueError(f"the host {self.host} does not go with {self.kind}: it needs kind {kinds}")
        for key, field in type(self).model_fields.items():
            if key not in COMMON_KEYS | self.traits.keys and getattr(self, key) != field.default:
                raise ValueError(f"{key} does not apply to kind {self.kind}")
        if self.kind == "frozen_clip" and self.image_size % 32:
            raise ValueError("frozen_clip needs an image_size that is a multiple of 32")
        if self.backbone.startswith("swin") and self.kind != "centernet2":
            raise ValueError(f"the backbone {self.backbone} needs kind centernet2")
        return self

    @property
    def traits(self) -> Kind:
        return find_kind(self.kind)

    @property
    def is_strict(self) -> bool:
        """Whether it is taught its boxes here, from the known classes alone."""
        return self.traits.track != "pretrained"

    @property
    def on_detectron(self) -> bool:
        return self.traits.code == DETECTRON.code
