"""Where the samples of a micro-batch lie, arranged for the attention kernel that the device has."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from plimsoll.data.batch import to_device
from plimsoll.model.alibi import alibi_bias

# A GPU pays for every launch, so samples that are nearly as long as a group's first join it, padded. A CPU pays for
# the padding instead.
_SHORTEST_SHARE = {"cuda": 0.875}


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
    def _indices(self) -> tuple[Tensor, Tensor] | None:
        """The token that fills each cell of the rectangle, and the cells that are real."""
        if len(set(self.lengths)) == 1:
            return None
        lengths, columns = np.array(self.lengths)[:, None], np.arange(self.lengths[0])
        sources = lengths.cumsum(axis=0) - lengths + np.minimum(columns, lengths - 1)
        return to_device(sources.ravel(), self.device), to_device(np.flatnonzero(columns < lengths), self.device)


@dataclass(frozen=True)
class Layout:
    """Built once for a micro-batch, and shared by its layers."""

    flat_lengths: Sequence[int] | None
    """`None` when each sample has a row of its own."""
    device: torch.device
    eager: bool = False
    _biases: dict[torch.dtype, Tensor] = field(default_factory=dict)

    def alibi_bias(self, heads: int, positions: int, dtype: torch.dtype) -> Tensor:
        if dtype not in self._biases:
            longest = max(self.flat_lengths or [positions])
            self._biases[dtype] = alibi_bias(heads, longest, longest, self.device).to(dtype)[None]
        return self._biases[dtype]

    @cached_property
    def groups(self) -> list[Group]:
        share = _SHORTEST_SHARE.get(self.device.type, 1.0)
        groups: list[list[int]] = []
        for length in self.flat_lengths or ():
            if groups and share * groups[-1][0] <= length <= groups[-1][0]:
                groups[-1].append(length)
            else:
                groups.append([length])
        return [Group(tuple(lengths), self.device) for lengths in groups]

    @cached_property
    def boundaries(self) -> Tensor:
        return to_device(np.array([0, *itertools.accumulate(self.flat_lengths or ())], dtype=np.int32), self.device)
