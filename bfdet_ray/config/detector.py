"""Settings that say which detector to build, and which host goes with which."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from bfdet_ray.config.fields import Count, ModelSource, Section
from bfdet_ray.config.labelling import CLIP_RESNET, CLIP_VIT

OWL = "google/owlvit-base-patch32"
HOSTS = {
    "owl": ("base",),
    "frozen_clip": ("base",),
    "faster_rcnn_c4": ("base", "detic", "vldet", "baron"),
    "centernet2": ("base", "detic", "vldet"),
    "mask_rcnn_fpn": ("base", "vild", "baron"),
    "clip_c4": ("base", "regionclip"),
}
IMAGENET_WEIGHTS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.tv_in1k",
    "swin_t": "timm/swin_tiny_patch4_window7_224.ms_in1k",
    "swin_b": "timm/swin_base_patch4_window7_224.ms_in22k",
}
# The settings that the two kinds in plain torch read. The others describe a detectron2 detector.
OWL_KEYS = {"kind", "host", "weights", "proposals", "batch_size", "detections"}
KEYS = {"owl": OWL_KEYS, "frozen_clip": OWL_KEYS | {"clip", "image_size", "channels", "rois", "merge"}}
FROZEN_CLIP = {"clip": CLIP_RESNET, "image_size": 576, "channels": 128, "rois": 40, "proposals": 48}


class DetectorConfig(Section):
    kind: Literal["owl", "frozen_clip", "faster_rcnn_c4", "centernet2", "mask_rcnn_fpn", "clip_c4"] = "owl"
    """The detector family. All but `owl` and `frozen_clip` need detectron2."""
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
        kind, host = given.get("kind", "owl"), given.get("host")
        defaults: dict[str, Any] = {"weights": OWL}
        if kind == "frozen_clip":
            defaults = FROZEN_CLIP
        elif kind != "owl":
            defaults = {
                "variant": "lvis" if kind == "centernet2" else "coco",
                "masks": kind in ("centernet2", "mask_rcnn_fpn"),
                "clip": CLIP_RESNET if kind == "clip_c4" or host == "vldet" else CLIP_VIT,
                "backbone_weights": IMAGENET_WEIGHTS.get(str(given.get("backbone", "resnet50"))),
            }
        return defaults | {key: value for key, value in given.items() if value is not None}

    @model_validator(mode="after")
    def _goes_together(self) -> Self:
        if self.host not in HOSTS[self.kind]:
            kinds = " or ".join(kind for kind, hosts in HOSTS.items() if self.host in hosts)
            raise ValueError(f"the host {self.host} does not go with {self.kind}: it needs kind {kinds}")
        for key, field in type(self).model_fields.items():
            applies = key in KEYS[self.kind] if self.kind in KEYS else key != "merge"
            if not applies and getattr(self, key) != field.default:
                raise ValueError(f"{key} does not apply to kind {self.kind}")
        if self.kind == "frozen_clip" and self.image_size % 32:
            raise ValueError("frozen_clip needs an image_size that is a multiple of 32")
        if self.backbone.startswith("swin") and self.kind != "centernet2":
            raise ValueError(f"the backbone {self.backbone} needs kind centernet2")
        if self.proposer and self.kind != "clip_c4":
            raise ValueError("only kind clip_c4 has a separate proposer")
        return self

    @property
    def is_strict(self) -> bool:
        """Whether it learns its boxes from the known classes alone."""
        return self.kind != "owl"

    @property
    def on_detectron(self) -> bool:
        return self.kind not in ("owl", "frozen_clip")
