"""Frozen linear layers in bfloat16 on a CPU. Autocast would convert and lay out their weights again on every call."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bfdet_ray.runtime.devices import autocast

Model = TypeVar("Model", bound=nn.Module)


def can_pack(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()


def with_packed_linears(model: Model, part: nn.Module, rows: int) -> Model:
    """A twin of `model` with packed copies of the linear layers below `part`.

    Some builds of torch round a packed layer differently, so each shape is tried first, on an input of `rows` rows.
    """
    layers = [each for each in part.modules() if isinstance(each, nn.Linear)]
    samples = {each.weight.shape: each for each in layers}
    exact = {shape for shape, layer in samples.items() if _packs_exactly(layer, rows)}
    return twin(model, {each: PackedLinear(each) for each in layers if each.weight.shape in exact})


def twin(model: Model, replaced: Mapping[nn.Module, nn.Module]) -> Model:
    """`model` with some modules replaced. It shares every other tensor."""
    copies: dict[int, Any] = {id(each): each for each in (*model.parameters(), *model.buffers())}
    return deepcopy(model, copies | {id(old): new for old, new in replaced.items()})


def _packs_exactly(layer: nn.Linear, rows: int) -> bool:
    inputs = torch.randn(1, rows, layer.in_features, generator=torch.Generator().manual_seed(0))
    with autocast(inputs.device, "mixed"):
        return torch.equal(PackedLinear(layer)(inputs), layer(inputs))


class PackedLinear(nn.Module):
    """`layer` in bfloat16, with its weights as oneDNN reads them."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.bfloat16())
        self.bias = layer.bias.bfloat16()

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs.bfloat16(), self.weight, self.bias, "none", [], "")
