"""A network's own tensors under a checkpoint's names, so that a fault is reported by the name in the user's file."""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bfdet_ray.detectors.detectron.network import Network
from bfdet_ray.detectors.detectron.regions import IMAGENET
from bfdet_ray.detectors.detectron.released.checkpoint import Checkpoint
from bfdet_ray.detectors.tensors import load_exactly
from bfdet_ray.errors import BFDetError

# Patterns and their replacements, applied in turn to each of our names.
Renames = Sequence[tuple[str, str]]
# These share the network's memory: to fill them is to load it.
Slots = dict[str, Tensor]

# Batch norms beside their convolutions, as torchvision, timm, CLIP and MMDetection have them.
NORMS_OUTSIDE: Renames = [(r"\bconv(\d)\.norm\.", r"bn\1."), (r"downsample\.0\.norm\.", "downsample.1.")]
TORCHVISION_RESNET: Renames = [
    (r"\bstem\.", ""),
    *((rf"\bres{stage}\.", f"layer{stage - 1}.") for stage in range(2, 6)),
    (r"\bshortcut\.", "downsample.0."),
    *NORMS_OUTSIDE,
]
# Counters, and constants that older versions of detectron2 stored.
ALWAYS_UNUSED = (r"\.num_batches_tracked$", r"\.anchor_generator\.cell_anchors\.\d$", r"^(offline_)?pixel_(mean|std)$")


def slots_of(network: Network, renames: Renames, only: str | tuple[str, ...] = "") -> Slots:
    """The tensors whose names start with `only`, but never the text tower's, which come from `detector.clip`."""
    slots = {}
    for name, tensor in network.state_dict().items():
        if name.startswith(only) and not name.startswith("host.text."):
            for pattern, replacement in renames:
                name = re.sub(pattern, replacement, name)
            slots[name] = tensor
    return slots


def fill(slots: Slots, checkpoint: Checkpoint, unused: Sequence[str]) -> None:
    """Every slot, from all of the checkpoint's tensors but those that match a pattern in `unused`."""
    mirror = nn.Module()
    for name, tensor in slots.items():
        owner, (*path, leaf) = mirror, name.split(".")
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        owner.register_buffer(leaf, tensor)
    skipped = re.compile("|".join([*ALWAYS_UNUSED, *unused]))
    used = {name: tensor for name, tensor in checkpoint.tensors.items() if not skipped.search(name)}
    try:
        load_exactly(mirror, used, checkpoint.source)
    except BFDetError as error:
        raise BFDetError(f"{error}. Are detector.host, kind, backbone, clip and masks those of this file?") from None


def fold_caffe_input(first: Tensor) -> None:
    """Make the first convolution's weights [C, 3, H, W] take our pixels in the place of Caffe's.

    Those are BGR from 0 to 255, less ImageNet's mean, and not divided. Zero is the same colour in both, so the padding
    is too.
    """
    first.copy_(first.flip(1) * 255 * torch.tensor(IMAGENET["std"])[:, None, None])
