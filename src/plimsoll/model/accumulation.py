"""Linear layers and embeddings that add their weight's gradient straight into its fp32 total.

Left to autocast and autograd, every micro-batch would cast each weight, and then write its gradient, widen it, and add
it. Here the 16-bit copies last from one update to the next, and the matmul that makes a gradient also adds it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D


def accumulate(total: Tensor, left: Tensor, right: Tensor, fp32_output: bool, factor: float = 1.0) -> None:
    """`total += factor * left @ right`. Only CUDA has a matmul with 16-bit inputs and an `fp32_output`."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, alpha=factor)
    elif fp32_output:
        torch.addmm(total, left, right, out_dtype=total.dtype, alpha=factor, out=total)
    else:
        total.add_(left @ right, alpha=factor)


# For the compiler, `left` comes untransposed, or it would be written out twice: once for this, and once for its other
# matmul. Not a `custom_op`, whose wrappers cost more than the launch that they wrap.
_OPERATOR = "plimsoll::accumulate_transposed"
torch.library.define(_OPERATOR, "(Tensor(a!) total, Tensor left, Tensor right, bool fp32_output) -> ()")
torch.library.impl(_OPERATOR, "default", lambda total, left, *rest: accumulate(total, left.T, *rest))
torch.library.register_fake(_OPERATOR, lambda *_: None)


class Accumulator(NamedTuple):
    cast: Tensor
    """The weight in the precision that is computed in. In fp32 it is the weight itself."""
    total: Tensor
    """Its gradient."""
    fp32_output: bool


class Accumulators:
    """For the trainable weights of a model whose gradients exist, and are never replaced."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, fp32_output: bool) -> None:
        # By their exact types: a subclass, such as a scaled embedding or an FP8 layer, computes something else.
        layers: list[Any] = [layer for layer in model.modules() if type(layer) in _STAND_INS]
        self._layers = {layer: type(layer) for layer in layers if layer.weight.grad is not None}
        self._casts: dict[Tensor, Tensor] = {}
        for layer, kind in self._layers.items():
            # The compiler shares a graph between layers of one class, but not if each has a `forward` of its own.
            layer.__class__ = _STAND_INS[kind]
            if kind is not nn.Embedding:
                layer.accumulator = Accumulator(self._cast(layer.weight, dtype), layer.weight.grad, fp32_output)

    @torch.no_grad()
    def cast_weights(self) -> None:
        """Call this whenever the weights have changed."""
        if self._casts:
            torch._foreach_copy_(list(self._casts.values()), list(self._casts))

    def remove(self) -> None:
        for layer, kind in self._layers.items():
            layer.__class__ = kind
            vars(layer).pop("accumulator", None)

    def _cast(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return weight.detach() if weight.dtype == dtype else self._casts.setdefault(weight, weight.detach().to(dtype))


class AccumulatingLinear(nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        return _project(self, hidden, is_transposed=False)


class AccumulatingConv1D(Conv1D):
    def forward(self, hidden: Tensor) -> Tensor:
        return _project(self, hidden, is_transposed=True)


class AccumulatingEmbedding(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        embedded: Tensor = _Embedding.apply(ids, self.weight, self.padding_idx)
        return embedded


_STAND_INS = {nn.Linear: AccumulatingLinear, Conv1D: AccumulatingConv1D, nn.Embedding: AccumulatingEmbedding}


def _project(layer: Any, hidden: Tensor, is_transposed: bool) -> Tensor:
    cast, total, fp32_output = layer.accumulator
    if cast.dtype != layer.weight.dtype and not torch.is_autocast_enabled(hidden.device.type):
        # The model has turned autocast off for this layer, as some do for a router.
        cast = layer.weight.detach()
    bias = None if layer.bias is None else layer.bias.to(cast.dtype)
    output: Tensor = _Linear.apply(hidden.to(cast.dtype), layer.weight, bias, cast, total, fp32_output, is_transposed)
    return output


class _Linear(torch.autograd.Function):
    """`weight` is passed only so that autograd calls backward, even where `hidden` needs no gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cast: Tensor,
        total: Tensor,
        fp32_output: bool,
        is_transposed: bool,
    ) -> Tensor:
        ctx.save_for_backward(hidden, cast)
        # Not among the saved tensors, which autograd expects to find unchanged.
        ctx.total, ctx.fp32_output, ctx.is_transposed = total, fp32_output, is_transposed
        return functional.linear(hidden, cast.T if is_transposed else cast, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, cast = ctx.saved_tensors
        inputs, errors = hidden.reshape(-1, hidden.shape[-1]), upstream.reshape(-1, upstream.shape[-1])
        left, right = (inputs, errors) if ctx.is_transposed else (errors, inputs)
        torch.ops.plimsoll.accumulate_transposed.default(ctx.total, left, right, ctx.fp32_output)
        matrix = cast.T if ctx.is_transposed else cast
        of_hidden = (errors @ matrix).view(hidden.shape) if ctx.needs_input_grad[0] else None
        of_bias = errors.sum(dim=0) if ctx.needs_input_grad[2] else None
        return of_hidden, None, of_bias, None, None, None, None


class _Embedding(torch.autograd.Function):
    """Autograd would make a gradient as large as the table, nearly all zeros, and add that."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.total, ctx.padding_id = weight.grad, padding_id
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None, None]:
        ids, rows = ctx.saved_tensors[0].flatten(), upstream.reshape(-1, upstream.shape[-1])
        if ctx.padding_id is not None:
            rows = rows.masked_fill((ids == ctx.padding_id)[:, None], 0)
        ctx.total.index_add_(0, ids, rows)
        return None, None, None
