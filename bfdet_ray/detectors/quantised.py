"""Linear layers in 8-bit integers, which a CPU multiplies about twice as fast as bfloat16."""

from __future__ import annotations

import torch
from torch import Tensor, nn


def quantise(module: nn.Module) -> None:
    """Replace every linear layer below `module`, for inference."""
    for parent in list(module.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear):
                setattr(parent, name, Int8Linear(layer))


class Int8Linear(nn.Module):
    """Each token has its own scale, so that neither an outlier nor a neighbour in the batch changes the others."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weights, self.scales = _rows_in_int8(layer.weight.detach())
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        rows, scales = _rows_in_int8(inputs.flatten(0, -2))
        products = torch._int_mm(rows, self.weights.T).float().mul_(scales)
        return torch.addcmul(self.bias, products, self.scales.T, out=products).unflatten(0, inputs.shape[:-1])


def _rows_in_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-9) / 127
    return (rows / scales).round_().to(torch.int8), scales
