"""A micro-batch as tensors, so that it can be made ahead, moved without waiting, and passed to compiled code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from plimsoll.config.settings import Batching
from plimsoll.data.rows import IGNORE
from plimsoll.data.sample import Sample


@dataclass(frozen=True)
class Batch:
    input_ids: Tensor
    """One row of samples end to end, or a row for each sample, padded on the right."""
    position_ids: Tensor
    attention_mask: Tensor
    target_positions: Tensor
    """The positions that predict a target, as indices into the flattened `input_ids`."""
    target_ids: Tensor
    boundaries: Tensor
    """Where each sample begins in the flattened `input_ids`, and where the last ends. A sample includes its padding."""
    host_boundaries: Tensor
    """The same, and never moved, so that the host can read it without waiting for the device."""

    def pinned(self) -> Self:
        """From pageable memory, a copy to the device would wait for all the work that is queued there."""
        return self.moved(Tensor.pin_memory)

    def to(self, device: torch.device) -> Self:
        return self.moved(lambda tensor: to_device(tensor, device))

    def moved(self, move: Callable[[Tensor], Tensor]) -> Self:
        names = (field.name for field in fields(self) if field.name != "host_boundaries")
        return replace(self, **{name: move(getattr(self, name)) for name in names})


def collate(samples: Sequence[Sample], batching: Batching) -> Batch:
    """Targets are found here on the host, so that the device is never asked how many there are."""
    lengths = [len(sample) for sample in samples]
    widths = lengths if batching == "flat" else [max(lengths)] * len(samples)
    boundaries = np.cumsum([0, *widths], dtype=np.int32)
    # Any id serves as padding: it comes after every real token, and it is never a target.
    ids, next_ids = np.zeros(sum(widths), dtype=np.int64), np.full(sum(widths), IGNORE)
    for sample, start in zip(samples, boundaries, strict=False):
        ids[start : start + len(sample)] = sample.tokens
        next_ids[start : start + len(sample) - 1] = sample.labels[1:]
    rows = 1 if batching == "flat" else len(samples)
    positions = np.arange(sum(widths)) - np.repeat(boundaries[:-1], widths)
    targets = np.flatnonzero(next_ids != IGNORE)
    return Batch(
        input_ids=torch.from_numpy(ids.reshape(rows, -1)),
        position_ids=torch.from_numpy(positions.reshape(rows, -1)),
        attention_mask=torch.from_numpy((positions < np.repeat(lengths, widths)).astype(np.int64).reshape(rows, -1)),
        target_positions=torch.from_numpy(targets),
        target_ids=torch.from_numpy(next_ids[targets]),
        boundaries=torch.from_numpy(boundaries),
        host_boundaries=torch.from_numpy(boundaries.copy()),
    )


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def synthetic_samples(lengths: Sequence[int], vocabulary: int) -> list[Sample]:
    """Samples in which every position is a target, the same on every call."""
    generator = np.random.default_rng(0)
    ids = (generator.integers(vocabulary, size=length, dtype=np.int32) for length in lengths)
    return [Sample(tokens, tokens) for tokens in ids]


def filler() -> Batch:
    """The smallest batch, for a rank that has to take part in a collective and has no samples to bring."""
    return collate(synthetic_samples([2], vocabulary=1), "pad")
