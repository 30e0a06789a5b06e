"""A detector with its weights: a saved one, or a new one from the settings."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from transformers.initialization import no_init_weights

from bfdet_ray.detectors import blueprint as blueprints
from bfdet_ray.detectors.detectron import backbones
from bfdet_ray.detectors.detectron.detector import WEIGHTS_FILE, TwoStageDetector
from bfdet_ray.detectors.detectron.network import Network
from bfdet_ray.detectors.detectron.released import load_released, load_released_proposer
from bfdet_ray.detectors.origin import Origin
from bfdet_ray.detectors.tensors import below, load_exactly, prefixed, read_safetensors, text_half
from bfdet_ray.runtime.devices import best_device
from bfdet_ray.runtime.hub import ModelFiles

CLIP_WEIGHTS = "open_clip_model.safetensors"


def open_detector(folder: str, precision: str = "mixed") -> TwoStageDetector:
    with no_init_weights():
        network = Network(blueprints.read_blueprint(folder))
    load_exactly(network, read_safetensors(f"{folder}/{WEIGHTS_FILE}"), folder)
    return TwoStageDetector(network, precision)


def new_detector(origin: Origin) -> TwoStageDetector:
    """The same on every worker, on this process's best device."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(origin.seed)
        network = _network(origin)
    return TwoStageDetector(network, origin.precision).to(best_device()).eval()


def _network(origin: Origin) -> Network:
    if origin.weights and not origin.weights.is_file:
        stored = blueprints.read_blueprint(origin.weights.folder)
        network = Network(origin.blueprint.built_like(stored))
        load_exactly(network, read_safetensors(f"{origin.weights.folder}/{WEIGHTS_FILE}"), origin.weights.source)
        return network
    clip = read_safetensors(f"{origin.clip.folder}/{CLIP_WEIGHTS}")
    if origin.weights:
        network = load_released(origin.blueprint, origin.weights, origin.trust_pickle)
    else:
        network = _untrained(origin, below(clip, "visual."))
    load_exactly(network.host.text.model, text_half(clip), origin.clip.source)
    return network


def _untrained(origin: Origin, visual: dict[str, torch.Tensor]) -> Network:
    network = _with_proposer(origin, origin.proposer) if origin.proposer else Network(origin.blueprint)
    if network.proposer_backbone:
        visual = backbones.with_norms_inside(visual)
        head = {"res5." + key: tensor for key, tensor in below(visual, "layer4.").items()}
        head |= prefixed(below(visual, "attnpool."), "attnpool.")
        body = {key: tensor for key, tensor in visual.items() if not key.startswith(("layer4.", "attnpool."))}
        load_exactly(network.backbone, prefixed(body, "body."), origin.clip.source)
        load_exactly(network.stages[0].head, head, origin.clip.source)
    if origin.backbone:
        _load_imagenet(network, origin.backbone)
    return network


def _with_proposer(origin: Origin, files: ModelFiles) -> Network:
    """A `clip_c4` whose proposer is loaded and frozen."""
    if files.is_file:
        return load_released_proposer(replace(origin.blueprint, frozen_proposer=True), files, origin.trust_pickle)
    stored, tensors = blueprints.read_blueprint(files.folder), read_safetensors(f"{files.folder}/{WEIGHTS_FILE}")
    network = Network(replace(origin.blueprint.built_like(stored), frozen_proposer=True))
    assert network.proposer_backbone
    body = below(tensors, "proposer_backbone.") or below(tensors, "backbone.")
    load_exactly(network.proposer_backbone, body, files.source)
    load_exactly(network.proposer, below(tensors, "proposer."), files.source)
    return network


def _load_imagenet(network: Network, files: ModelFiles) -> None:
    tensors = read_safetensors(f"{files.folder}/model.safetensors")
    body: Any = network.proposer_backbone or getattr(network.backbone, "bottom_up", network.backbone)
    if isinstance(body, backbones.Swin):
        return load_exactly(body, backbones.swin_names(tensors, body), files.source)
    tensors = backbones.resnet_names(tensors)
    if network.c4:
        if not network.proposer_backbone:
            load_exactly(network.stages[0].head, prefixed(below(tensors, "res5."), "res5."), files.source)
        tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith("res5.")}
    return load_exactly(body, tensors, files.source)
