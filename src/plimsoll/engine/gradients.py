"""The gradients of `ddp`: one fp32 buffer that exists from the start, and is summed over the ranks in place.

It is sent in buckets, one for each block, the last block's first. In a rank's last backward each goes as soon as its
block is done, so it travels while the earlier blocks compute. Every rank sends every bucket, in the same order, and
sending allocates nothing. So a rank that has run out of memory can still send the rest, and nobody waits in vain.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from plimsoll.data.batch import to_device
from plimsoll.engine.ranks import Ranks
from plimsoll.model.compile import compiled

_MOST_ELEMENTS_SENT = 1 << 24
# Fused kernels take their fast path only on tensors that start at an aligned address. The norm is summed over rows of
# this length first, since one running sum over all elements would lose digits.
_ALIGNMENT = 256


class Gradients:
    def __init__(self, parameters: Sequence[Tensor], blocks: Sequence[nn.Module], ranks: Ranks) -> None:
        self._blocks, self._ranks = blocks, ranks
        in_blocks: list[list[Tensor]] = [[p for p in block.parameters() if p.requires_grad] for block in blocks]
        placed = set(itertools.chain(*in_blocks))
        groups = [*reversed(in_blocks), [p for p in parameters if p not in placed]]
        sizes = [sum(map(_aligned_size, group)) for group in groups]
        # The loss rides at the end of the last bucket.
        sizes[-1] += _ALIGNMENT
        self._buffer = torch.zeros(sum(sizes), device=ranks.device)
        self._buckets, self.loss = self._buffer.split(sizes), self._buffer[-1]
        start = 0
        for parameter in itertools.chain(*groups):
            parameter.grad = _alias(self._buffer, start, parameter.shape)
            start += _aligned_size(parameter)
        self._sent = 0
        self._in_flight: list[dist.Work] = []
        self.is_compiled = False

    @property
    def has_sent(self) -> bool:
        return self._sent > 0

    @contextmanager
    def sending_when_ready(self, enabled: bool) -> Iterator[None]:
        """Around a forward and its backward."""
        with ExitStack() as stack:
            if enabled and self._ranks.world_size > 1:
                for count, block in enumerate(reversed(self._blocks), start=1):
                    stack.enter_context(block.register_forward_pre_hook(partial(self._send_after_backward, count)))
            yield

    def send(self, buckets: int | None = None) -> None:
        """Start on those of the first `buckets`, or of all, that have not gone."""
        if self._ranks.world_size == 1:
            return
        for bucket in self._buckets[self._sent : buckets]:
            self._sent += 1
            pieces = bucket.split(_MOST_ELEMENTS_SENT) if len(bucket) else ()
            self._in_flight += [dist.all_reduce(piece, async_op=True) for piece in pieces]

    def reduce(self) -> None:
        """On a GPU it is the stream that waits, and not the host."""
        self.send()
        while self._in_flight:
            self._in_flight.pop(0).wait()

    def clear(self) -> None:
        if self.has_sent:
            self.reduce()
        self._sent = 0
        self._buffer.zero_()

    def clip(self, scale: float, limit: float) -> tuple[float, float]:
        """Unscale and clip. Gives the loss and the norm, which is a step's one read from the device."""
        rows = self._buffer[:-_ALIGNMENT].view(-1, _ALIGNMENT)
        # As a tensor, because a number would be compiled in.
        given = to_device(torch.tensor([scale, limit]), rows.device)
        norm = (self._compiled_clip if self.is_compiled else _clip)(rows, given)
        loss, norm_on_host = torch.stack([self.loss, norm]).tolist()
        return loss, norm_on_host

    @cached_property
    def _compiled_clip(self) -> Callable[[Tensor, Tensor], Tensor]:
        return compiled(_clip)

    def _send_after_backward(self, buckets: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # Autograd has added a block's gradients by the time that it turns to that of the block's input.
        if inputs[0].requires_grad:
            inputs[0].register_hook(lambda _: self.send(buckets))


def _clip(rows: Tensor, scale_and_limit: Tensor) -> Tensor:
    scale, limit = scale_and_limit.unbind()
    norm: Tensor = torch.linalg.vector_norm(rows, dim=1).square().sum().sqrt() / scale
    rows.mul_((limit / (norm + 1e-6)).clamp(max=1) / scale)
    return norm


def _aligned_size(parameter: Tensor) -> int:
    return math.ceil(parameter.numel() / _ALIGNMENT) * _ALIGNMENT


def _alias(buffer: Tensor, start: int, shape: torch.Size) -> Tensor:
    """Not a view: autograd and the compiler would take a write to one gradient for a write to all."""
    storage = buffer.untyped_storage()[start * buffer.itemsize : (start + shape.numel()) * buffer.itemsize]
    return buffer.new_empty(0).set_(storage).view(shape)
