"""The inputs of recomputed blocks, kept in host memory from forward to backward.

They are copied on a stream of their own. The computing stream waits for each copy before the device's tensor can be
freed, so that tensor's memory is free at once. With `record_stream` it would stay taken as long as the host is ahead.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from plimsoll.memory.pinned import host_empty


class HostInputs:
    """Its buffers serve one forward and its backward at a time, and then the next."""

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}
        self._stored: list[weakref.ref[_Input]] = []

    def keep_at_most(self, count: int) -> None:
        self._buffers = {place: buffer for place, buffer in self._buffers.items() if place < count}

    def begin(self) -> None:
        """Before a forward. An OOM may have left the inputs of the one before."""
        while self._stored:
            if earlier := self._stored.pop()():
                earlier.discard()

    @contextmanager
    def storing(self, hidden: Tensor) -> Iterator[Callable[[], Tensor]]:
        """Around the block's forward, which hides the copy. Gives what fetches `hidden` again."""
        on_host = self._buffer(len(self._stored), hidden)[: hidden.nbytes].view(hidden.dtype).view(hidden.shape)
        stored = _Input(on_host, hidden.device, self._stored[-1] if self._stored else lambda: None)
        self._stored.append(weakref.ref(stored))
        stored.copy(on_host, hidden.detach())
        try:
            yield stored.fetch
        finally:
            stored.wait()

    def _buffer(self, place: int, hidden: Tensor) -> Tensor:
        if place not in self._buffers or len(self._buffers[place]) < hidden.nbytes:
            # First, or the host would hold both.
            self._buffers.pop(place, None)
            self._buffers[place] = host_empty([hidden.nbytes], torch.uint8, hidden.device)
        return self._buffers[place]


class _Input:
    def __init__(self, on_host: Tensor, device: torch.device, earlier: Callable[[], "_Input | None"]) -> None:
        self._on_host: Tensor | None = on_host
        self._arriving: Tensor | None = None
        self._device, self._earlier = device, earlier
        self._computing, self._copying = torch.get_device_module(device).current_stream(device), _side_stream(device)

    def copy(self, target: Tensor, source: Tensor) -> None:
        self._copying.wait_stream(self._computing)
        with torch.get_device_module(self._device).stream(self._copying):
            target.copy_(source, non_blocking=True)

    def wait(self) -> None:
        """It is the computing stream that waits, and not the host."""
        self._computing.wait_stream(self._copying)

    def fetch(self) -> Tensor:
        """Also sends for the input of the block before, which arrives during this one's backward."""
        hidden = self._send_for()
        self.discard()
        if earlier := self._earlier():
            earlier._send_for()
        return hidden

    def discard(self) -> None:
        if self._arriving is not None:
            self.wait()
        self._on_host = self._arriving = None

    __del__ = discard

    def _send_for(self) -> Tensor:
        assert self._on_host is not None, "Another forward has come between this backward and its own."
        if self._arriving is None:
            self._arriving = torch.empty_like(self._on_host, device=self._device)
            self.copy(self._arriving, self._on_host)
        return self._arriving


@cache
def _side_stream(device: torch.device) -> Any:
    """A CPU's does nothing."""
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()
