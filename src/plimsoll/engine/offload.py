"""An optimizer whose state lies in host memory. The update still runs on the device, so it gives the same bits.

The state passes through a piece at a time: while one is updated, the next arrives and the last leaves, each on a stream
of its own. A CPU's streams do nothing, so there the same code runs in turn.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from plimsoll.engine.specs import UPDATED_AT_ONCE
from plimsoll.memory.pinned import host_empty

_State = dict[str, Any]
_Copies = list[tuple[Tensor, Tensor]]
"""Each is a target and its source."""


def on_host(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that can be streamed to `device`."""
    return host_empty(tensor.shape, tensor.dtype, device).copy_(tensor.detach())


@dataclass(frozen=True)
class Piece:
    parameter: Tensor
    group: dict[str, Any]
    span: slice | None = None
    """Of its elements, unless it is the whole."""

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.span is None else tensor.view(-1)[self.span]


@dataclass(frozen=True)
class _Visit:
    """A piece, with what it has on the device."""

    piece: Piece
    state: _State
    master: Tensor | None


class Offloaded(Optimizer):
    """Its `state` is what `inner` would have: whole tensors, by parameter. Only the counters are not on the host."""

    def __init__(self, inner: Optimizer, parameters: Mapping[Tensor, Tensor], masters: Mapping[Tensor, Tensor]) -> None:
        """`inner` is built on stand-ins, which take the place of each piece in turn. `parameters` has them as keys.

        A 16-bit parameter that has one of the `masters`, on the host, is only a copy, which the update renews.
        """
        groups = [group | {"params": [parameters[each] for each in group["params"]]} for group in inner.param_groups]
        super().__init__(groups, inner.defaults)
        self._inner, self.masters = inner, masters
        self._stand_ins = {parameter: stand_in for stand_in, parameter in parameters.items()}
        self._device = groups[0]["params"][0].device
        self._backend = torch.get_device_module(self._device)
        self._inbound, self._outbound = self._backend.Stream(), self._backend.Stream()

    def pieces(self) -> Iterator[Piece]:
        for group in self.param_groups:
            for parameter in group["params"]:
                if self.defaults.get("elementwise") and parameter.numel() > UPDATED_AT_ONCE:
                    starts = range(0, parameter.numel(), UPDATED_AT_ONCE)
                    yield from (Piece(parameter, group, slice(start, start + UPDATED_AT_ONCE)) for start in starts)
                else:
                    yield Piece(parameter, group)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        # A parameter's first piece has left, and moved its counters, before its third arrives.
        before = {parameter: dict(state) for parameter, state in self.state.items()}
        current = leaving = None
        try:
            for piece in [*self.pieces(), None, None]:
                arriving = None if piece is None else self._make_room(piece, before.get(piece.parameter, {}))
                self._advance(arriving, current, leaving)
                leaving, current = current, arriving
        finally:
            # A save reads the host's tensors, and a failure frees them.
            self._backend.synchronize()

    def _advance(self, arriving: _Visit | None, current: _Visit | None, leaving: _Visit | None) -> None:
        """All device memory is the main stream's, and is freed only after that has waited for the copies."""
        main = self._backend.current_stream()
        if leaving:
            self._keep(leaving)
            self._copy(self._outbound, self._homes(leaving))
        if arriving:
            self._copy(self._inbound, [(visitor, home) for home, visitor in self._homes(arriving)])
        if current:
            self._update(current)
        main.wait_stream(self._inbound)
        main.wait_stream(self._outbound)

    def _copy(self, stream: Any, copies: _Copies) -> None:
        stream.wait_stream(self._backend.current_stream())
        with self._backend.stream(stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)

    def _make_room(self, piece: Piece, state: _State) -> _Visit:
        def room_for(value: Any) -> Any:
            if _is_streamed(value):
                return torch.empty_like(piece.of(value), device=self._device)
            return value.clone() if isinstance(value, Tensor) else value

        master = self.masters.get(piece.parameter)
        return _Visit(piece, {key: room_for(value) for key, value in state.items()}, room_for(master))

    def _homes(self, visit: _Visit) -> _Copies:
        """The place on the host of each of its tensors, and that tensor."""
        piece, homes = visit.piece, self.state[visit.piece.parameter]
        pairs = [(homes[key], value) for key, value in visit.state.items() if _is_streamed(value)]
        pairs += [] if visit.master is None else [(self.masters[piece.parameter], visit.master)]
        return [(piece.of(home), visitor) for home, visitor in pairs]

    def _keep(self, visit: _Visit) -> None:
        """The counters, and a place for the state that the first step has made."""
        piece, homes = visit.piece, self.state[visit.piece.parameter]
        for key, value in visit.state.items():
            if not _is_streamed(value):
                homes[key] = value
            elif key not in homes:
                shape = value.shape if piece.span is None else piece.parameter.shape
                homes[key] = host_empty(shape, value.dtype, self._device)

    def _update(self, visit: _Visit) -> None:
        piece, parameter = visit.piece, visit.piece.parameter
        assert parameter.grad is not None
        stand_in, weight = self._stand_ins[parameter], piece.of(parameter.detach())
        stand_in.data = weight if visit.master is None else visit.master
        stand_in.grad_dtype, stand_in.grad = None, piece.of(parameter.grad)
        first_element = piece.span.start if piece.span else 0
        self._inner.param_groups = [piece.group | {"params": [stand_in], "first_element": first_element}]
        self._inner.state[stand_in] = visit.state
        self._inner.step()
        del self._inner.state[stand_in]
        stand_in.grad, stand_in.data = None, weight
        if visit.master is not None:
            weight.copy_(visit.master)


def _is_streamed(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0
