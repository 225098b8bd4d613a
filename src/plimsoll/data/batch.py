"""A micro-batch as tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from plimsoll.config.settings import Batching
from plimsoll.data.rows import IGNORE
from plimsoll.data.sample import Sample


@dataclass(frozen=True)
class Batch:
    batching: Batching
    lengths: tuple[int, ...]
    input_ids: torch.Tensor
    """One row of samples end to end, or a row for each sample, padded on the right."""
    position_ids: torch.Tensor
    attention_mask: torch.Tensor
    target_positions: torch.Tensor
    """The positions that predict a target, as indices into the flattened `input_ids`."""
    target_ids: torch.Tensor


def collate(samples: Sequence[Sample], batching: Batching, device: torch.device) -> Batch:
    """Targets are found here on the host, so that the device is never asked how many there are."""
    lengths = tuple(len(sample) for sample in samples)
    widths = lengths if batching == "flat" else (max(lengths),) * len(samples)
    # Any id serves as padding: it comes after every real token, and it is never a target.
    ids, real = np.zeros((2, sum(widths)), dtype=np.int64)
    next_ids = np.full(sum(widths), IGNORE)
    start = 0
    for sample, width in zip(samples, widths, strict=True):
        ids[start : start + len(sample)] = sample.tokens
        real[start : start + len(sample)] = 1
        next_ids[start : start + len(sample) - 1] = sample.labels[1:]
        start += width
    rows = 1 if batching == "flat" else len(samples)
    positions = np.concatenate([np.arange(width) for width in widths]) if rows == 1 else np.arange(widths[0])
    targets = np.flatnonzero(next_ids != IGNORE)
    return Batch(
        batching=batching,
        lengths=lengths,
        input_ids=to_device(ids.reshape(rows, -1), device),
        position_ids=to_device(positions[None], device),
        attention_mask=to_device(real.reshape(rows, -1), device),
        target_positions=to_device(targets, device),
        target_ids=to_device(next_ids[targets], device),
    )


def to_device(values: npt.NDArray[np.integer], device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(values)
    # From pageable memory the copy would wait for all the work that is queued on the device.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def synthetic_samples(lengths: Sequence[int], vocabulary: int) -> list[Sample]:
    """Samples in which every position is a target, the same on every call."""
    generator = np.random.default_rng(0)
    ids = (generator.integers(vocabulary, size=length, dtype=np.int32) for length in lengths)
    return [Sample(tokens, tokens) for tokens in ids]


def filler(device: torch.device) -> Batch:
    """The smallest batch, for a rank that has to take part in a collective and has no samples to bring."""
    return collate(synthetic_samples([2], vocabulary=1), "pad", device)
