"""A frozen transformer layer in 8-bit integers, which an x86 CPU multiplies about twice as fast as float32."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bfdet_ray.runtime.devices import autocast

LEVELS, ZERO = 127, 128
# The rotation mixes channels in groups of this many. Larger groups are no more exact.
GROUP = 16
# x sigmoid(1.702 x) is SiLU between two scalings, which go into the weights on either side.
QUICK_GELU = 1.702


class Int8Layer(nn.Module):
    """Stands in for one of transformers' CLIP-like encoder layers. Attention and the sums stay in float32."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.norms, self.heads = (layer.layer_norm1, layer.layer_norm2), attention.num_heads
        parts = attention.q_proj, attention.k_proj, attention.v_proj
        self.qkv = Int8Linear(torch.cat([each.weight for each in parts]), torch.cat([each.bias for each in parts]))
        self.out = Int8Linear(attention.out_proj.weight, attention.out_proj.bias)
        is_quick = mlp.config.hidden_act == "quick_gelu"
        scale = QUICK_GELU if is_quick else 1
        self.activation: nn.Module = nn.SiLU(inplace=True) if is_quick else mlp.activation_fn
        self.widen = Int8Linear(mlp.fc1.weight * scale, mlp.fc1.bias * scale)
        self.narrow = Int8Linear(mlp.fc2.weight / scale, mlp.fc2.bias)

    def forward(self, tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        with autocast(tokens.device, "float32"):
            tokens = tokens.float()
            heads = self.qkv(self.norms[0](tokens)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            tokens = self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)).add_(tokens)
            return self.narrow(self.activation(self.widen(self.norms[1](tokens)))).add_(tokens)


class Int8Linear:
    """Each token has its own scale, so that neither an outlier nor a neighbour in the batch changes the others.

    A few channels of a token are far larger than the rest, and would take most of the 8 bits. One rotation of inputs
    and weights spreads them out, and cancels in the product. That halves the error, and needs no calibration.
    """

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        pair, size = torch.tensor([[1.0, 1], [1, -1]]) / math.sqrt(2), math.gcd(GROUP, weight.shape[1])
        self.rotation, self.bias = reduce(torch.kron, [pair] * int(math.log2(size)), torch.ones(1, 1)), bias
        weight = self._rotated(weight)
        # Without VNNI a CPU adds each two neighbours' products in 16 bits, so their sum must fit the levels too.
        pairs = F.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2)).sum(2)
        scales = _scales(weight).maximum(_scales(pairs))
        packed = torch.ops.onednn.qlinear_prepack(weight.div_(scales).round_().to(torch.int8), None)
        self.weights = packed, scales[:, 0], torch.zeros(len(scales), dtype=torch.long)

    def __call__(self, inputs: Tensor) -> Tensor:
        scales = _scales(rows := self._rotated(inputs.flatten(0, -2)))
        # The cast rounds down, and is five times as fast by way of 16 bits.
        levels = rows.mul_(1 / scales).add_(ZERO + 0.5).short().to(torch.uint8)
        products = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, ZERO, *self.weights, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return products.mul_(scales).add_(self.bias).unflatten(0, inputs.shape[:-1])

    def _rotated(self, rows: Tensor) -> Tensor:
        return (rows.reshape(-1, len(self.rotation)) @ self.rotation).view(rows.shape)


def _scales(rows: Tensor) -> Tensor:
    """What one level is worth in each row."""
    return torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp(min=1e-9) / LEVELS
