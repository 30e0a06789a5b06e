"""The hosts' released checkpoints, with an adapter for each format. docs/released.md lists what they assume."""

from __future__ import annotations

from bfdet_ray.detectors.blueprint import Blueprint
from bfdet_ray.detectors.detectron.network import Network
from bfdet_ray.detectors.detectron.released import baron, detic, regionclip
from bfdet_ray.detectors.detectron.released.checkpoint import read_checkpoint
from bfdet_ray.detectors.origin import SIGMOID_HOSTS
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime.hub import ModelFiles

ADAPTERS = {
    **{(host, kind): detic.load for host in SIGMOID_HOSTS for kind in ("faster_rcnn_c4", "centernet2")},
    ("regionclip", "clip_c4"): regionclip.load,
    ("baron", "faster_rcnn_c4"): baron.load,
}


def load_released(blueprint: Blueprint, files: ModelFiles, trust_pickle: bool) -> Network:
    """The whole network but for its text tower. Its blueprint says how the checkpoint was built."""
    if (blueprint.host, blueprint.kind) == ("baron", "mask_rcnn_fpn"):
        raise BFDetError(
            "BARON's released FPN model has other heads and norms than mask_rcnn_fpn: give one of its C4 models "
            "with detector.kind=faster_rcnn_c4, or leave detector.weights unset"
        )
    if not (adapter := ADAPTERS.get((blueprint.host, blueprint.kind))):
        raise BFDetError(
            f"no checkpoint was released for the host {blueprint.host} on {blueprint.kind}: "
            f"set detector.host and detector.kind to those of {files.source}"
        )
    return adapter(blueprint, read_checkpoint(files.source, trust_pickle))


def load_released_proposer(blueprint: Blueprint, files: ModelFiles, trust_pickle: bool) -> Network:
    """A `clip_c4` in which only `proposer_backbone` and `proposer` are loaded."""
    return regionclip.load_proposer(blueprint, read_checkpoint(files.source, trust_pickle))
