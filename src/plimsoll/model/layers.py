"""Llama's norm and gated feed-forward layer, with backward passes that keep less and walk memory fewer times.

Only the arithmetic between the linear layers is replaced. Those are still called as modules, so adapters, FP8 and
ZeRO-3's hooks work as they do in the model's own forward.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Forward = Callable[[Tensor], Tensor]

# transformers gives each family a class of its own. These compute the same as Llama's.
_NORMS = {f"{family}RMSNorm" for family in ("Granite", "Llama", "Mistral", "Phi3", "Qwen2", "Qwen3", "SmolLM3")}
_GATED = {f"{family}MLP" for family in ("Cohere", "Granite", "Llama", "Mistral", "Olmo2", "Qwen2", "Qwen3", "SmolLM3")}


def fused_forward(layer: Any) -> Forward | None:
    """What may stand in for this layer's forward, if anything."""
    # A model that brings its own code may use the same names for other layers.
    kind = type(layer).__name__ if type(layer).__module__.startswith("transformers.models.") else None
    if kind in _NORMS:
        return partial(_norm, layer)
    if kind in _GATED and layer.config.hidden_act == "silu":
        return partial(_feed_forward, layer)
    return None


def _norm(layer: Any, hidden: Tensor) -> Tensor:
    normed: Tensor = _RmsNorm.apply(hidden.contiguous(), layer.weight, layer.variance_epsilon)
    return normed


def _feed_forward(layer: Any, hidden: Tensor) -> Tensor:
    output: Tensor = layer.down_proj(_SwiGlu.apply(layer.gate_proj(hidden), layer.up_proj(hidden)))
    return output


class _RmsNorm(torch.autograd.Function):
    """Computes in fp32, and keeps only its input as it came. torch's `rms_norm` is fused on a GPU alone."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight).to(torch.promote_types(hidden.dtype, weight.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, scale = ctx.saved_tensors
        upstream, hidden, weight = upstream.float().contiguous(), hidden.float(), weight.float()
        # A layer norm whose mean is zero is this norm, and its backward is one kernel on every device. That kernel also
        # takes off the gradient that flows through the mean, which is put back.
        wanted = [True, ctx.needs_input_grad[1], False]
        of_hidden, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            upstream, hidden, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        with torch.autocast(upstream.device.type, enabled=False):
            through_mean = (upstream @ weight).unsqueeze(-1) * scale / len(weight)
        return of_hidden.add_(through_mean), of_weight, None


class _SwiGlu(torch.autograd.Function):
    """`silu(gate) * up`. Backward computes the activation again, which saves one of a block's four widest tensors."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        of_gate = upstream * up
        torch.ops.aten.silu_backward(of_gate, gate, grad_input=of_gate)
        return of_gate, functional.silu(gate).mul_(upstream)
