"""The values of a 4-bit weight, whatever its width.

bitsandbytes cuts the flattened weight into blocks, each with a scale. Its decoder for CPUs with AVX-512 (in 0.50) takes
every row to begin a block, and gives wrong values where one does not. So such a weight is decoded as a single row.

It imports nothing of Plimsoll, so that `checkpoint/plain_loading.py` can run it in the clean room.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def decoded(packed: Tensor, state: Any, dtype: torch.dtype | None = None) -> Tensor:
    """In place of `dequantize_4bit`."""
    from bitsandbytes.functional import QuantState, dequantize_4bit

    shape = (1, torch.Size(state.shape).numel()) if _rows_share_blocks(state) else state.shape
    dtype = dtype or state.dtype
    recast = QuantState(
        state.absmax, shape, state.code, state.blocksize, state.quant_type, dtype, state.offset, state.state2
    )
    weight: Tensor = dequantize_4bit(packed, recast)
    return weight.view(state.shape)


def make_exact_on_cpu(layer: Any) -> None:
    """Have a `Linear4bit` compute with the values of its weight, in its `compute_dtype`."""
    # That kernel computes in bf16 whatever the precision, and has no backward.
    layer.support_avx512bf16_for_cpu = False
    if layer.weight.is_cpu and _rows_share_blocks(layer.weight.quant_state):
        layer.forward = partial(_forward, layer)


def _rows_share_blocks(state: Any) -> bool:
    return bool(state.shape[-1] % state.blocksize)


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    dtype = layer.compute_dtype
    bias = None if layer.bias is None else layer.bias.to(dtype)
    outputs: Tensor = _Product.apply(inputs.to(dtype), bias, layer.weight, layer.weight.quant_state)
    return outputs.to(inputs.dtype)


class _Product(torch.autograd.Function):
    """Backward decodes the weight again, so that it is not kept meanwhile."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, bias: Tensor | None, packed: Tensor, state: Any) -> Tensor:
        ctx.packed, ctx.state = packed, state
        return nn.functional.linear(inputs, decoded(packed, state, inputs.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        of_bias = gradient.flatten(end_dim=-2).sum(0) if ctx.needs_input_grad[1] else None
        return gradient @ decoded(ctx.packed, ctx.state).to(gradient.dtype), of_bias, None, None
