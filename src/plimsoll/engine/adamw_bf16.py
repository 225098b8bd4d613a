"""AdamW on weights and moments in bf16, with no masters. It computes in fp32, and rounds stochastically.

bf16 keeps 8 bits, so rounding to nearest drops any change below 0.2 to 0.4% of a value: most of a fine-tune's updates,
and all of the second moment's decay at a beta2 of 0.999. Here a value goes up with the probability that makes it right
on average. torchao's draws from the device's generator, so its ranks would drift apart, and a resume would differ.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from plimsoll.config.settings import Settings
from plimsoll.config.units import FP32_BYTES
from plimsoll.engine.specs import UPDATED_AT_ONCE
from plimsoll.model.network import seed_for

_MOMENTS = ("exp_avg", "exp_avg_sq")
# The weight, its moments and its gradient.
_WIDENED = 4
# A CPU's kernel rounds differently in what is left over after its last whole vector.
_VECTOR = 64
_DROPPED_BITS = 16


class Origin(NamedTuple):
    """Where a tensor lies in the model."""

    name: str
    start: int = 0
    """The place of its first element in that parameter."""


class AdamWBf16(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], settings: Settings, origins: Mapping[Tensor, Origin]) -> None:
        """A group's `first_element` says that it has only a piece of its tensor, from there on."""
        super().__init__(groups, {"lr": settings.lr, "betas": settings.betas, "eps": settings.eps, "first_element": 0})
        self._seed, self._origins = settings.seed, origins

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                state, (name, start) = self.state[parameter], self._origins[parameter]
                if not state:
                    state.update({key: torch.zeros_like(parameter) for key in _MOMENTS}, step=0)
                wholes = (parameter, *(state[key] for key in _MOMENTS), parameter.grad)
                for at in range(0, parameter.numel(), UPDATED_AT_ONCE):
                    pieces = [whole.view(-1)[at : at + UPDATED_AT_ONCE] for whole in wholes]
                    self._update(pieces, group, state["step"], Origin(name, start + group["first_element"] + at))
                state["step"] += 1

    def _update(self, pieces: list[Tensor], group: dict[str, Any], steps_done: int, origin: Origin) -> None:
        count = len(pieces[0])
        wide = pieces[0].new_empty((_WIDENED, _padded(count)), dtype=torch.float32)
        for row, piece in zip(wide, pieces, strict=True):
            row[:count] = piece
        weight, first, second, gradient = ([row] for row in wide)
        options = {key: group[key] for key in ("lr", "eps", "weight_decay")}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        adamw(weight, gradient, first, second, [], [wide.new_full((), steps_done)], fused=True, **options)
        # A bf16 is the upper half of an fp32. Noise in the lower half carries into it as often as that half is full.
        bits = wide.view(torch.int32)
        noise = _fill_with_noise(bits[-1], origin.start, self._seed, steps_done, origin.name)
        for row, piece in zip(bits[:-1].add_(noise).bitwise_right_shift_(_DROPPED_BITS), pieces[:-1], strict=True):
            piece.view(torch.int16).copy_(row[:count])


def scratch_bytes(largest: int) -> int:
    """Of a step, where the largest parameter has so many elements."""
    return _WIDENED * FP32_BYTES * _padded(min(largest, UPDATED_AT_ONCE))


def _fill_with_noise(out: Tensor, start: int, *key: object) -> Tensor:
    """Dietzfelbinger's multiply-add-shift hash of each element's place: uniform, and independent in pairs.

    No generator is involved, so the bits are the same on any device, and however the parameter is cut.
    """
    factor, offset = seed_for("factor", *key), seed_for("offset", *key)
    torch.arange(len(out), out=out).mul_(_as_int32(factor)).add_(_as_int32(factor * start + offset))
    return out.bitwise_right_shift_(32 - _DROPPED_BITS).bitwise_and_(2**_DROPPED_BITS - 1)


def _as_int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def _padded(count: int) -> int:
    return count + -count % _VECTOR
