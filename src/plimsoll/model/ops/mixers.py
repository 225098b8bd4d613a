"""Convolutions and recurrences in a flat batch, where nothing may run on from one sample into the next."""

from typing import Any

import torch
from torch import Tensor, nn

from plimsoll.model.ops.attention import Boundaries, lengths_of


def mix_by_group(layer: nn.Module, hidden_states: Tensor, *, boundaries: Boundaries, **_: Any) -> Tensor:
    """The layer's own forward, on rows of like length. It is causal, so the padding on their right changes nothing."""
    groups = lengths_of(boundaries.on_host, hidden_states.device).groups
    pieces = hidden_states[0].split([group.tokens for group in groups])
    rows = (type(layer).forward(layer, group.to_rectangle(piece)) for group, piece in zip(groups, pieces, strict=True))
    return torch.cat([group.to_flat(mixed) for group, mixed in zip(groups, rows, strict=True)])[None]
