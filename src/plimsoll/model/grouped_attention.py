"""Attention for any device and any option: one call of torch's own for each group of samples of like length."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from plimsoll.data.batch import to_device
from plimsoll.model.alibi import alibi_bias
from plimsoll.model.varlen_attention import has_flash, repeat_heads

# A GPU pays for every launch, so samples that are nearly as long as a group's first join it, padded. A CPU pays for
# the padding instead.
_SHORTEST_SHARE = {"cuda": 0.875}


class Options(NamedTuple):
    scale: float
    dropout: float
    window: int | None
    cap: float | None
    alibi: bool
    eager: bool


@dataclass(frozen=True)
class Group:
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
class Layout:
    """What the layers of a micro-batch share."""

    lengths: list[int]
    device: torch.device
    _biases: dict[torch.dtype, Tensor] = field(default_factory=dict)

    @cached_property
    def longest(self) -> int:
        return max(self.lengths)

    def alibi_bias(self, heads: int, dtype: torch.dtype) -> Tensor:
        """For the longest sample. It is causal itself, and a shorter sample's is its upper left corner."""
        if dtype not in self._biases:
            self._biases[dtype] = alibi_bias(heads, self.longest, self.longest, self.device).to(dtype)[None]
        return self._biases[dtype]

    @cached_property
    def groups(self) -> list[Group]:
        share = _SHORTEST_SHARE.get(self.device.type, 1.0)
        groups: list[list[int]] = []
        for length in self.lengths:
            if groups and share * groups[-1][0] <= length <= groups[-1][0]:
                groups[-1].append(length)
            else:
                groups.append([length])
        return [Group(tuple(lengths), self.device) for lengths in groups]


_layouts = WeakIdKeyDictionary()


def layout_of(host_boundaries: Tensor, device: torch.device) -> Layout:
    """Compiled code passes on nothing but tensors, so the layout is found by its tensor, and lives as long."""
    if host_boundaries not in _layouts:
        lengths = [stop - start for start, stop in itertools.pairwise(host_boundaries.tolist())]
        _layouts[host_boundaries] = Layout(lengths, device)
    layout: Layout = _layouts[host_boundaries]
    return layout


def attend_by_group(query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Options) -> Tensor:
    """Takes and gives [tokens, heads, width]."""
    bias = layout.alibi_bias(query.shape[1], value.dtype) if options.alibi else None

    def attend(group: Group, *tensors: Tensor) -> Tensor:
        query, key, value = map(group.to_rectangle, tensors)
        return group.to_flat(_rectangular(query, key, value, bias, options))

    if len(layout.groups) == 1:
        return attend(layout.groups[0], query, key, value).contiguous()
    # `split`, not slicing: the backward of each slice would fill a tensor of the whole batch's size.
    sizes = [group.tokens for group in layout.groups]
    return torch.cat(list(map(attend, layout.groups, query.split(sizes), key.split(sizes), value.split(sizes))))


def _rectangular(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    """Takes and gives [samples, positions, heads, width]."""
    length, heads = query.shape[1:3]
    windowed = options.window is not None and length > options.window
    visible = _visible(length, options.window, query.device) if windowed or options.eager else None
    bias = None if bias is None else bias[..., :length, :length]
    mask = visible if bias is None else bias
    if options.eager or not _shares_keys(value, masked=mask is not None):
        key, value = repeat_heads(key, heads), repeat_heads(value, heads)
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if visible is not None and options.eager:
        return _eager(query, key, value, visible, bias, options).transpose(1, 2)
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


def _eager(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    scores = (query * options.scale) @ key.transpose(2, 3)
    if options.cap is not None:
        scores = options.cap * torch.tanh(scores / options.cap)
    if bias is not None:
        scores = scores + bias
    weights = scores.masked_fill(~visible, -torch.inf).softmax(dim=-1, dtype=torch.float32).to(value.dtype)
    return functional.dropout(weights, options.dropout) @ value


def _visible(length: int, window: int | None, device: torch.device) -> Tensor:
    causal = torch.ones(length, length, dtype=torch.bool, device=device).tril()
    return causal if window is None else causal.triu(1 - window)


def _shares_keys(value: Tensor, masked: bool) -> bool:
    """Without FlashAttention, as on a T4, `enable_gqa` silently selects the kernel that needs quadratic memory."""
    return value.device.type == "cpu" or (has_flash(value) and not masked)
