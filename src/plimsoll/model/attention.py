"""Causal attention that is told where the samples end, so that none sees another and no batch-wide mask exists."""

import inspect
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from plimsoll.model.layout import Layout

ATTENTION = "plimsoll"
"""The name under which transformers finds `attend`. It builds no mask for a name that has no mask function."""


@dataclass(frozen=True)
class _Options:
    scale: float
    dropout: float
    window: int | None
    cap: float | None
    eager: bool
    bias: Tensor | None
    """ALiBi's, for the longest sample. It is causal itself, and a shorter sample's is its upper left corner."""


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    alibi: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [rows, heads, positions, width], and gives [rows, positions, heads, width], as transformers expects."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    bias = layout.alibi_bias(query.shape[1], query.shape[2], value.dtype) if alibi else None
    options = _Options(scale, dropout, sliding_window, softcap, layout.eager or softcap is not None, bias)
    # Under autocast, rotary embeddings leave queries and keys in fp32.
    tensors = [tensor.to(value.dtype).transpose(1, 2) for tensor in (query, key, value)]
    if layout.flat_lengths is None:
        return _rectangular(tensors[0], tensors[1], tensors[2], options).contiguous(), None
    query, key, value = (tensor.squeeze(0) for tensor in tensors)
    if _has_flash(value) and _varlen_takes_windows() and not (options.eager or dropout or alibi):
        return _variable_length(query, key, value, layout, options)[None], None
    return _by_group(query, key, value, layout, options)[None], None


AttentionInterface.register(ATTENTION, attend)


def _by_group(query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: _Options) -> Tensor:
    # `split`, not slicing: the backward of each slice would fill a tensor of the whole batch's size.
    sizes = [group.tokens for group in layout.groups]
    parts = zip(layout.groups, query.split(sizes), key.split(sizes), value.split(sizes), strict=True)
    return torch.cat(
        [
            group.to_flat(_rectangular(group.to_rectangle(q), group.to_rectangle(k), group.to_rectangle(v), options))
            for group, q, k, v in parts
        ]
    )


def _variable_length(query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: _Options) -> Tensor:
    key, value = (_share_heads(tensor, query.shape[-2]) for tensor in (key, value))
    longest, window = max(layout.flat_lengths or ()), (-1 if options.window is None else options.window - 1, 0)
    ends = layout.boundaries
    output = varlen_attn(query, key, value, ends, ends, longest, longest, scale=options.scale, window_size=window)
    assert isinstance(output, Tensor)
    return output


def _rectangular(query: Tensor, key: Tensor, value: Tensor, options: _Options) -> Tensor:
    """Takes and gives [samples, positions, heads, width]."""
    length, heads = query.shape[1:3]
    windowed = options.window is not None and length > options.window
    visible = _visible(length, options.window, query.device) if windowed or options.eager else None
    mask = visible if options.bias is None else options.bias[..., :length, :length]
    if options.eager or not _fuses_grouped_queries(value, masked=mask is not None):
        key, value = _share_heads(key, heads), _share_heads(value, heads)
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if visible is not None and options.eager:
        return _eager(query, key, value, visible, options).transpose(1, 2)
    return functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=mask,
        dropout_p=options.dropout,
        is_causal=mask is None,
        scale=options.scale,
        enable_gqa=key.shape[1] != heads,
    ).transpose(1, 2)


def _eager(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, options: _Options) -> Tensor:
    scores = (query * options.scale) @ key.transpose(2, 3)
    if options.cap is not None:
        scores = options.cap * torch.tanh(scores / options.cap)
    if options.bias is not None:
        scores = scores + options.bias[..., : len(visible), : len(visible)]
    weights = scores.masked_fill(~visible, -torch.inf).softmax(dim=-1, dtype=torch.float32).to(value.dtype)
    return functional.dropout(weights, options.dropout) @ value


def _visible(length: int, window: int | None, device: torch.device) -> Tensor:
    causal = torch.ones(length, length, dtype=torch.bool, device=device).tril()
    return causal if window is None else causal.triu(1 - window)


def _share_heads(tensor: Tensor, heads: int) -> Tensor:
    repeats = heads // tensor.shape[-2]
    return tensor if repeats == 1 else tensor.repeat_interleave(repeats, dim=-2)


def _fuses_grouped_queries(value: Tensor, masked: bool) -> bool:
    """Without FlashAttention, as on a T4, `enable_gqa` silently selects the kernel that needs quadratic memory."""
    return value.device.type == "cpu" or (_has_flash(value) and not masked)


def _has_flash(value: Tensor) -> bool:
    supported_shape = value.dtype != torch.float32 and value.shape[-1] % 8 == 0 and value.shape[-1] <= 128
    return value.is_cuda and supported_shape and torch.cuda.get_device_capability(value.device)[0] >= 8


@cache
def _varlen_takes_windows() -> bool:
    """The first releases of `varlen_attn` had neither a scale nor a window."""
    return {"scale", "window_size"} <= inspect.signature(varlen_attn).parameters.keys()
