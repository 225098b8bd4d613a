"""Causal attention that is told where the samples end, so that none sees another and no batch-wide mask exists.

To the compiler it is one opaque operator, which looks at the samples' lengths only when it runs. So one graph serves
any lengths, and the same graph serves every kernel.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from plimsoll.memory.torch_private import autograd_inside_an_operator
from plimsoll.model.grouped_attention import Options, attend_by_group, layout_of
from plimsoll.model.varlen_attention import Efficient, Flash, Gradients, varlen_kernel

ATTENTION = "plimsoll"
"""The name under which transformers finds `attend`. It builds no mask for a name that has no mask function."""


class Boundaries(NamedTuple):
    """What a model hands down to `attend`."""

    on_device: Tensor
    on_host: Tensor
    eager: bool = False
    varlen: bool = False


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    boundaries: Boundaries,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    alibi: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, width], and gives [1, tokens, heads, width], as transformers expects."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options = Options(scale, dropout, sliding_window, softcap, alibi, boundaries.eager or softcap is not None)
    varlen = boundaries.varlen and not (options.eager or dropout or alibi)
    # Under autocast, rotary embeddings leave queries and keys in fp32.
    query, key, value = (tensor.to(value.dtype).squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    call = _Call(boundaries.on_device, boundaries.on_host, varlen, *options)
    if torch.compiler.is_compiling() or call.kernel(value) is not None:
        return _attention(query, key, value, *call)[0][None], None
    # Outside the operator, autograd keeps what backward needs, and nothing is computed twice.
    return call.by_group(query, key, value)[None], None


AttentionInterface.register(ATTENTION, attend)


class _Call(NamedTuple):
    """The arguments that both operators end with."""

    boundaries: Tensor
    host_boundaries: Tensor
    varlen: bool
    scale: float
    dropout: float
    window: int | None
    cap: float | None
    alibi: bool
    eager: bool

    def kernel(self, value: Tensor) -> Flash | Efficient | None:
        longest = layout_of(self.host_boundaries, value.device).longest
        return varlen_kernel(value, self.boundaries, longest, self.scale, self.window) if self.varlen else None

    def by_group(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend_by_group(query, key, value, layout_of(self.host_boundaries, value.device), Options(*self[3:]))


_CALL = (
    "Tensor boundaries, Tensor host_boundaries, bool varlen, "
    "float scale, float dropout, int? window, float? cap, bool alibi, bool eager"
)


@torch.library.custom_op(
    "plimsoll::attention",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_CALL}) -> (Tensor, Tensor, Tensor)",
)
def _attention(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and for backward the kernel's log-sum-exp and the seed of the dropout."""
    call = _Call(*arguments)
    seed = torch.randint(2**62, ()) if call.dropout else torch.zeros((), dtype=torch.int64)
    if kernel := call.kernel(value):
        return *kernel.forward(query.contiguous(), key.contiguous(), value.contiguous()), seed
    with _seeded(seed, query.device):
        return call.by_group(query, key, value), query.new_empty(0, dtype=torch.float32), seed


@_attention.register_fake
def _(query: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    log_sum_exp = query.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.float32)
    return query.new_empty(query.shape), log_sum_exp, torch.empty((), dtype=torch.int64)


@torch.library.custom_op(
    "plimsoll::attention_backward",
    mutates_args=(),
    schema=f"(Tensor upstream, Tensor q, Tensor k, Tensor v, Tensor[] outputs, {_CALL}) -> (Tensor, Tensor, Tensor)",
)
def _attention_backward(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, outputs: list[Tensor], *arguments: Any
) -> Gradients:
    call, (output, log_sum_exp, seed) = _Call(*arguments), outputs
    gradients: Sequence[Tensor]
    if kernel := call.kernel(value):
        upstream, query, key, value = (tensor.contiguous() for tensor in (upstream, query, key, value))
        gradients = kernel.backward(upstream, query, key, value, output, log_sum_exp)
    else:
        # An operator cannot keep an autograd graph, so the forward is done again.
        with _seeded(seed, query.device), autograd_inside_an_operator():
            inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
            gradients = torch.autograd.grad(call.by_group(*inputs), inputs, upstream)
    return gradients[0].contiguous(), gradients[1].contiguous(), gradients[2].contiguous()


@_attention_backward.register_fake
def _(upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Gradients:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.constants = inputs[5:]


def _differentiate(ctx: Any, upstream: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    query, key, value, boundaries, host_boundaries, *outputs = ctx.saved_tensors
    call = _Call(boundaries, host_boundaries, *ctx.constants)
    return *_attention_backward(upstream, query, key, value, outputs, *call), *[None] * len(call)


_attention.register_autograd(_differentiate, setup_context=_keep_for_backward)


@contextmanager
def _seeded(seed: Tensor, device: torch.device) -> Iterator[None]:
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    before = generator.get_state()
    generator.manual_seed(int(seed))
    try:
        yield
    finally:
        generator.set_state(before)
