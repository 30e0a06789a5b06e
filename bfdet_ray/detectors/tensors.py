"""Loading tensors into a module, all of them or none."""

from __future__ import annotations

from collections.abc import Mapping

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor, nn

from bfdet_ray.errors import BFDetError, one_line

MOST_NAMED = 5


def read_safetensors(file: str) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(file)
    except (OSError, SafetensorError) as error:
        raise BFDetError(f"the checkpoint {file} is missing or damaged: {one_line(error)}") from None


def below(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def prefixed(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {prefix + key: tensor for key, tensor in tensors.items()}


def text_half(clip: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in clip.items() if not key.startswith(("visual.", "logit_"))}


def load_exactly(module: nn.Module, tensors: Mapping[str, Tensor], source: str) -> None:
    wanted = module.state_dict()
    faults = {
        "missing": [key for key in wanted if key not in tensors],
        "unexpected": [key for key in tensors if key not in wanted],
        "mis-shaped": [
            f"{key} is {list(tensors[key].shape)}, not {list(tensor.shape)}"
            for key, tensor in wanted.items()
            if key in tensors and tensors[key].shape != tensor.shape
        ],
    }
    named = [
        f"{len(keys)} {fault} ({'; '.join(keys[:MOST_NAMED])}{'; ...' * (len(keys) > MOST_NAMED)})"
        for fault, keys in faults.items()
        if keys
    ]
    if named:
        raise BFDetError(f"the tensors of {source} do not fit this detector: {', '.join(named)}")
    module.load_state_dict(tensors)
