"""Where a strict-track detector's first weights come from. The driver pins and checks them without importing torch."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from bfdet_ray.config import Config
from bfdet_ray.config.kinds import is_plugin
from bfdet_ray.data.names import without
from bfdet_ray.detectors import import_kind
from bfdet_ray.detectors.blueprint import SETTINGS, Blueprint, read_blueprint
from bfdet_ray.detectors.plugin_source import plugin_source
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.hub import ModelFiles, pin
from bfdet_ray.runtime.model_folder import CARD

if TYPE_CHECKING:
    from bfdet_ray.detectors.protocol import Detector

# Weights trained under other values of these would load, or fail to, and mean something else.
STRUCTURE = ("kind", "backbone", "clip", "masks", "channels")
# These hosts have one and the same classifier.
SIGMOID_HOSTS = {"base", "detic", "vldet"}


@dataclass(frozen=True)
class Origin:
    blueprint: Blueprint
    clip: ModelFiles
    weights: ModelFiles | None
    backbone: ModelFiles | None
    proposer: ModelFiles | None
    trust_pickle: bool
    seed: int
    precision: str

    @property
    def key(self) -> list[object]:
        files = (self.clip, self.weights, self.backbone, self.proposer)
        code = [plugin_source(self.blueprint.kind).hex()] if is_plugin(self.blueprint.kind) else []
        return [asdict(self.blueprint), [each and each.revision for each in files], *code]

    def build(self) -> Detector:
        return import_kind(self.blueprint.kind).new_detector(self)


def find_origin(config: Config, held_out: Sequence[str] = ()) -> Origin:
    detector = config.detector
    clip = (
        pin_resnet("detector.clip", str(detector.clip)) if detector.kind == "frozen_clip" else pin(str(detector.clip))
    )
    captioned = detector.host == "baron" and bool(config.data.captions)
    settings = detector.model_dump(include=set(SETTINGS))
    blueprint = Blueprint(**settings, clip_config=_clip_config(clip, config), captioned=captioned)
    weights, proposer = (pin(source) if source else None for source in (detector.weights, detector.proposer))
    if weights and proposer:
        raise BFDetError("detector.weights holds its own proposer, so leave detector.proposer unset")
    for key, files in (("weights", weights), ("proposer", proposer)):
        if files and not files.is_file:
            _check_unseen(f"detector.{key}", files, held_out, config.provenance["mode"])
    if proposer and not proposer.is_file:
        stored = read_blueprint(proposer.source)
        found = f"{stored.kind} on {stored.backbone}"
        if not stored.kind.endswith("_c4") or stored.backbone != detector.backbone:
            raise BFDetError(f"detector.proposer must be a C4 detector on {detector.backbone}, not {found}")
    if weights and not weights.is_file:
        _check_fit(read_blueprint(weights.source), blueprint)
    if weights and weights.is_file and detector.host == "vild":
        raise BFDetError("ViLD released no PyTorch checkpoint: leave detector.weights unset, or give a run's model/")
    if weights and weights.is_file and not detector.on_detectron:
        raise BFDetError(f"detector.weights for {detector.kind} must be a run's model/, not a checkpoint file")
    is_needed = not (weights or proposer) and detector.backbone_weights not in (None, "random")
    backbone = pin(str(detector.backbone_weights)) if is_needed else None
    if backbone and backbone.is_file:
        raise BFDetError("detector.backbone_weights must be a timm name or folder; a host's file is detector.weights")
    return Origin(blueprint, clip, weights, backbone, proposer, detector.trust_pickle, config.seed, config.precision)


def pin_resnet(key: str, source: str) -> ModelFiles:
    if not _is_resnet(_open_clip_config(key, clip := pin(source))):
        raise BFDetError(f"{key}={source} is not a ResNet CLIP, which a pass over the whole photo needs")
    return clip


def _is_resnet(settings: dict) -> bool:
    return isinstance(settings["model_cfg"]["vision_cfg"].get("layers"), list)


def _open_clip_config(key: str, clip: ModelFiles) -> dict:
    try:
        settings: dict = json.loads(Path(clip.folder, "open_clip_config.json").read_bytes())
        _ = settings["model_cfg"]["text_cfg"], settings["model_cfg"]["vision_cfg"]
    except (OSError, ValueError, KeyError):
        raise BFDetError(f"{key}={clip.source} is not an open_clip model") from None
    return settings


def _clip_config(clip: ModelFiles, config: Config) -> dict:
    settings = _open_clip_config("detector.clip", clip)
    text, vision = settings["model_cfg"]["text_cfg"], settings["model_cfg"]["vision_cfg"]
    if set(text) - {"context_length", "vocab_size", "width", "heads", "layers"}:
        raise BFDetError(f"detector.clip={clip.source} has another kind of text tower than OpenAI's CLIP")
    is_resnet, detector = _is_resnet(settings), config.detector
    if detector.kind == "clip_c4" and not (is_resnet and vision.get("image_size") == 224):
        raise BFDetError(f"clip_c4 needs a 224-pixel ResNet CLIP, and detector.clip={clip.source} is not one")
    if detector.host == "baron" and not config.data.captions and is_resnet:
        raise BFDetError(f"baron learns from a ViT's patches, and detector.clip={clip.source} is a ResNet")
    return settings


def _check_unseen(key: str, files: ModelFiles, held_out: Sequence[str], mode: str) -> None:
    """Names that it was given count too, unless this run's results will say that they were given in the same way."""
    if not storage.exists(location := f"{files.source}/{CARD}"):
        return
    card = storage.read_json(location)
    known = card["known"] + card["learned"] * (card["mode"] not in ("discover", mode))
    if seen := sorted(set(known) - set(without(known, held_out))):
        raise BFDetError(f"{key} was trained on boxes of {', '.join(seen[:5])}, which this run holds out as novel")


def _check_fit(stored: Blueprint, wanted: Blueprint) -> None:
    for key in (*STRUCTURE, *["host", "variant"] * (not {stored.host, wanted.host} <= SIGMOID_HOSTS)):
        if getattr(stored, key) != getattr(wanted, key):
            raise BFDetError(f"detector.weights was trained with detector.{key}={getattr(stored, key)}: set the same")
    if stored.captioned != wanted.captioned:
        raise BFDetError(f"detector.weights was trained {'with' if stored.captioned else 'without'} data.captions")
