"""Causal attention that is told where the samples end, so that none sees another and no batch-wide mask exists.

To the compiler it is one opaque operator, which looks at the samples' lengths only when it runs. So one graph serves
any lengths, and the same graph serves every kernel.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface

from plimsoll.data.sampling.batches import to_device
from plimsoll.memory.torch_private import autograd_inside_an_operator
from plimsoll.model.alibi import alibi_bias
from plimsoll.model.ops.blockwise import BlockwiseKernel, scratch_bytes
from plimsoll.model.ops.sinks import gradient_of_sinks, with_sinks
from plimsoll.model.ops.varlen import EfficientKernel, FlashKernel, has_efficient, has_flash, repeat_heads

# A GPU pays for every launch, so samples that are nearly as long as a group's first join it, padded. A CPU pays for
# the padding instead.
_SHORTEST_SHARE = {"cuda": 0.875}

ATTENTION = "plimsoll"
"""The name under which transformers finds `attend`. It builds no mask for a name that has no mask function."""

# What a model hands down to all of its layers, and attention has no use for.
_HARMLESS = (
    "cache_position",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_embeddings",
    "position_ids",
    "use_cache",
)


class _Call(NamedTuple):
    """The arguments that both operators end with."""

    sinks: Tensor | None
    boundaries: Tensor
    host_boundaries: Tensor
    varlen: bool
    scale: float
    dropout: float
    window: int | None
    cap: float | None
    alibi: bool
    eager: bool

    def kernel(self, query: Tensor, value: Tensor) -> FlashKernel | EfficientKernel | BlockwiseKernel | None:
        """`None` stands for `sdpa`, on one group of samples at a time."""
        layout = lengths_of(self.host_boundaries, value.device)
        window = self.window if self.window and self.window < layout.longest else None
        may_fuse = not (self.eager or self.cap)
        if may_fuse and self.varlen and not (self.dropout or self.alibi):
            if has_flash(query, value):
                return FlashKernel(self.boundaries, layout.longest, self.scale, window)
            if has_efficient(query, value) and not window:
                return EfficientKernel(self.boundaries, layout.longest, self.scale, layout.places)
        if may_fuse and not window and self.sinks is None and self._sdpa_is_fused(query, value):
            return None
        ends = self.host_boundaries.tolist()
        return BlockwiseKernel(self.boundaries, ends, self.scale, window, self.cap, self.alibi, self.dropout)

    def _sdpa_is_fused(self, query: Tensor, value: Tensor) -> bool:
        """Otherwise it silently takes a kernel that needs quadratic memory."""
        if value.device.type == "cpu":
            return query.shape[-1] == value.shape[-1] and not self.dropout
        return has_efficient(query, value)

    def by_group(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _attend_by_group(query, key, value, lengths_of(self.host_boundaries, value.device), self)


@dataclass(frozen=True)
class SampleGroup:
    """Neighbouring samples that are attended to as one rectangular batch."""

    lengths: tuple[int, ...]
    device: torch.device

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    def to_rectangle(self, flat: Tensor) -> Tensor:
        """[tokens, ...] to [samples, longest, ...]. Causal attention never looks at the padding."""
        padded = flat if self._indices is None else flat.index_select(0, self._indices[0])
        return torch.unflatten(padded, 0, (len(self.lengths), self.lengths[0]))

    def to_flat(self, rectangle: Tensor) -> Tensor:
        padded = rectangle.flatten(0, 1)
        return padded if self._indices is None else padded.index_select(0, self._indices[1])

    @cached_property
    def _indices(self) -> list[Tensor] | None:
        """The token that fills each cell of the rectangle, and the cells that are real."""
        if len(set(self.lengths)) == 1:
            return None
        lengths, columns = np.array(self.lengths)[:, None], np.arange(self.lengths[0])
        sources = lengths.cumsum(axis=0) - lengths + np.minimum(columns, lengths - 1)
        both = (sources.ravel(), np.flatnonzero(columns < lengths))
        return [to_device(torch.from_numpy(each), self.device) for each in both]


@dataclass(frozen=True)
class SampleLengths:
    """What the layers of a micro-batch share."""

    lengths: list[int]
    device: torch.device
    _biases: dict[torch.dtype, Tensor] = field(default_factory=dict)

    @cached_property
    def longest(self) -> int:
        return max(self.lengths)

    @cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """Each token's sample, and its position in that."""
        lengths = np.array(self.lengths)
        samples = np.arange(len(lengths)).repeat(lengths)
        positions = np.arange(len(samples)) - (lengths.cumsum() - lengths)[samples]
        both = to_device(torch.from_numpy(np.stack([samples, positions])), self.device)
        return both[0], both[1]

    def alibi_bias(self, heads: int, dtype: torch.dtype) -> Tensor:
        """For the longest sample. It is causal itself, and a shorter sample's is its upper left corner."""
        if dtype not in self._biases:
            self._biases[dtype] = alibi_bias(heads, self.longest, self.longest, self.device).to(dtype)[None]
        return self._biases[dtype]

    @cached_property
    def groups(self) -> list[SampleGroup]:
        share = _SHORTEST_SHARE.get(self.device.type, 1.0)
        groups: list[list[int]] = []
        for length in self.lengths:
            if groups and share * groups[-1][0] <= length <= groups[-1][0]:
                groups[-1].append(length)
            else:
                groups.append([length])
        return [SampleGroup(tuple(lengths), self.device) for lengths in groups]


_layouts = WeakIdKeyDictionary()


def lengths_of(host_boundaries: Tensor, device: torch.device) -> SampleLengths:
    """Compiled code passes on nothing but tensors, so the layout is found by its tensor, and lives as long."""
    if host_boundaries not in _layouts:
        lengths = [stop - start for start, stop in itertools.pairwise(host_boundaries.tolist())]
        _layouts[host_boundaries] = SampleLengths(lengths, device)
    layout: SampleLengths = _layouts[host_boundaries]
    return layout


def _attend_by_group(query: Tensor, key: Tensor, value: Tensor, layout: SampleLengths, options: _Call) -> Tensor:
    """Takes and gives [tokens, heads, width]."""
    bias = layout.alibi_bias(query.shape[1], value.dtype) if options.alibi else None

    def attend(group: SampleGroup, *tensors: Tensor) -> Tensor:
        query, key, value = map(group.to_rectangle, tensors)
        return group.to_flat(_rectangular(query, key, value, bias, options))

    if len(layout.groups) == 1:
        return attend(layout.groups[0], query, key, value).contiguous()
    # `split`, not slicing: the backward of each slice would fill a tensor of the whole batch's size.
    sizes = [group.tokens for group in layout.groups]
    return torch.cat(list(map(attend, layout.groups, query.split(sizes), key.split(sizes), value.split(sizes))))


def _rectangular(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, options: _Call) -> Tensor:
    """Takes and gives [samples, positions, heads, width]."""
    length, heads = query.shape[1:3]
    if not _shares_keys(value):
        key, value = repeat_heads(key, heads), repeat_heads(value, heads)
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=None if bias is None else bias[..., :length, :length],
        dropout_p=options.dropout,
        is_causal=bias is None,
        scale=options.scale,
        enable_gqa=key.shape[1] != heads,
    ).transpose(1, 2)


def _shares_keys(value: Tensor) -> bool:
    """Where FlashAttention declines a call, `enable_gqa` silently selects the kernel that needs quadratic memory."""
    return value.device.type == "cpu"


class Boundaries(NamedTuple):
    """What a model hands down to `attend`."""

    on_device: Tensor
    on_host: Tensor
    eager: bool = False
    varlen: bool = False
    shared: tuple[Tensor, Tensor] | None = None
    """A batch's `computed` and `sources`, if the model is given only the former. The boundaries are of all."""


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
    s_aux: Tensor | None = None,
    alibi: bool = False,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, width], and gives [1, tokens, heads, width], as transformers expects."""
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise NotImplementedError("the model's attention is not causal")
    for name, argument in {"attention_mask": attention_mask, **others}.items():
        if argument is not None and name not in _HARMLESS:
            raise NotImplementedError(f"the model gives its attention `{name}`, which Plimsoll's would leave out")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # Under autocast, rotary embeddings leave queries and keys in fp32.
    query, key, value = (tensor.to(value.dtype).squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    on_device, on_host, eager, varlen, shared = boundaries
    if shared is not None:
        query, key, value = (tensor.index_select(0, shared[1]) for tensor in (query, key, value))
    call = _Call(s_aux, on_device, on_host, varlen, scale, dropout, sliding_window, softcap, alibi, eager)
    if torch.compiler.is_compiling() or call.kernel(query, value) is not None:
        output = _attention(query, key, value, *call)[0]
    else:
        # Outside the operator, autograd keeps what backward needs, and nothing is computed twice.
        output = call.by_group(query, key, value)
    return (output if shared is None else output.index_select(0, shared[0]))[None], None


AttentionInterface.register(ATTENTION, attend)


_CALL = (
    "Tensor? sinks, Tensor boundaries, Tensor host_boundaries, bool varlen, "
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
    with _repeatably(call, seed, query.device):
        if not (kernel := call.kernel(query, value)):
            return call.by_group(query, key, value), _empty_log_sum_exp(query), seed
        results = kernel.forward(query.contiguous(), key.contiguous(), value.contiguous())
    return *(results if call.sinks is None else with_sinks(*results, call.sinks)), seed


@_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    output = query.new_empty(*query.shape[:2], value.shape[2])
    return output, _empty_log_sum_exp(query), torch.empty((), dtype=torch.int64)


def _empty_log_sum_exp(query: Tensor) -> Tensor:
    return query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


@torch.library.custom_op(
    "plimsoll::attention_backward",
    mutates_args=(),
    schema=f"(Tensor upstream, Tensor q, Tensor k, Tensor v, Tensor[] outputs, {_CALL}) -> Tensor[]",
)
def _attention_backward(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, outputs: list[Tensor], *arguments: Any
) -> list[Tensor]:
    """The gradients of the queries, the keys, the values, and the sinks if there are any."""
    call, (output, log_sum_exp, seed) = _Call(*arguments), outputs
    of_sinks = [] if call.sinks is None else [gradient_of_sinks(upstream, output, log_sum_exp, call.sinks)]
    gradients: Sequence[Tensor]
    with _repeatably(call, seed, query.device):
        if kernel := call.kernel(query, value):
            upstream, query, key, value = (tensor.contiguous() for tensor in (upstream, query, key, value))
            gradients = kernel.backward(upstream, query, key, value, output, log_sum_exp)
        else:
            # An operator cannot keep an autograd graph, so the forward is done again.
            with autograd_inside_an_operator():
                inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
                gradients = torch.autograd.grad(call.by_group(*inputs), inputs, upstream)
    return [gradient.contiguous() for gradient in gradients] + of_sinks


@_attention_backward.register_fake
def _(upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, outputs: list[Tensor], *call: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (query, key, value, _Call(*call).sinks) if each is not None]


def backward_scratch(longest: int, upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> int:
    """The bytes that the operator above works in, given its arguments, if it goes block by block."""
    call = _Call(*rest[1:])
    matrices = 2 + bool(call.cap) + bool(call.dropout)
    return scratch_bytes(query, key, value, min(longest, call.window or longest), matrices)


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.constants = inputs[6:]


def _differentiate(ctx: Any, upstream: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    query, key, value, sinks, boundaries, host_boundaries, *outputs = ctx.saved_tensors
    call = _Call(sinks, boundaries, host_boundaries, *ctx.constants)
    gradients = _attention_backward(upstream, query, key, value, outputs, *call)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_attention.register_autograd(_differentiate, setup_context=_keep_for_backward)


@contextmanager
def _repeatably(call: _Call, seed: Tensor, device: torch.device) -> Iterator[None]:
    """Forward and backward drop the same weights, and compute in the same types."""
    with torch.autocast(device.type, enabled=False), _seeded(seed, device) if call.dropout else nullcontext():
        yield


@contextmanager
def _seeded(seed: Tensor, device: torch.device) -> Iterator[None]:
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    before = generator.get_state()
    generator.manual_seed(int(seed))
    try:
        yield
    finally:
        generator.set_state(before)
