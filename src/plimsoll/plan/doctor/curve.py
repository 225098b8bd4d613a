"""Following a loss curve in constant memory, and keeping only the moments that a rule could ask about."""

import math
from dataclasses import dataclass
from typing import NamedTuple

SPIKING_NORM = 50.0

_LEVEL_MEMORY = 0.9
# A spike longer ago than this, in readings, has nothing to do with a rise.
_SPIKE_REACH = 10
_READINGS_TO_DIVERGE = 5


class Reading(NamedTuple):
    where: str
    loss: float
    grad_norm: float | None


@dataclass(frozen=True)
class Divergence:
    """The curve ends in NaN, or far above its level."""

    lowest: float | None
    last_finite: Reading | None
    first_nan: Reading | None
    spike: Reading | None
    """A gradient spike that came first, while the loss was still at its level."""

    @property
    def climbed(self) -> bool:
        return self.last_finite is not None and self.lowest is not None and self.last_finite.loss > 1.1 * self.lowest


class Curve:
    def __init__(self) -> None:
        self.last: Reading | None = None
        self.jump: tuple[Reading, Reading] | None = None
        """The first gradient spike that the loss jumped after, and that jump."""
        self.restart()

    def restart(self) -> None:
        """The log goes back to an earlier step, whose higher loss is no rise."""
        self.last = None
        self._level: float | None = None
        self._lowest: float | None = None
        self._last_finite: Reading | None = None
        self._first_nan: Reading | None = None
        self._spike: Reading | None = None
        self._calm_since_spike = self._raised = 0

    def add(self, reading: Reading) -> None:
        before, self.last = self.last, reading
        if self.jump is None and before and _spikes(before) and _is_above(reading, max(before.loss, self._level or 0)):
            self.jump = (before, reading)
        if not math.isfinite(reading.loss):
            self._first_nan = self._first_nan or reading
            return
        self._first_nan, self._last_finite = None, reading
        if self._level is not None and _is_above(reading, self._level):
            self._raised += 1
        else:
            self._settle(reading)

    @property
    def divergence(self) -> Divergence | None:
        last, level = self._last_finite, self._level or 0
        is_far = last is not None and self._raised >= _READINGS_TO_DIVERGE and last.loss > max(1.5 * level, level + 1)
        if self._first_nan is None and not is_far:
            return None
        spike = self._spike if self._calm_since_spike <= _SPIKE_REACH else None
        return Divergence(self._lowest, last, self._first_nan, spike)

    def _settle(self, reading: Reading) -> None:
        loss, level = reading.loss, self._level
        self._level = loss if level is None else _LEVEL_MEMORY * level + (1 - _LEVEL_MEMORY) * loss
        self._lowest = self._level if self._lowest is None else min(self._lowest, self._level)
        self._raised = 0
        self._calm_since_spike += 1
        if _spikes(reading):
            self._spike, self._calm_since_spike = reading, 0


def _spikes(reading: Reading) -> bool:
    # A norm that is not finite is an overflow, and such a step is skipped.
    return reading.grad_norm is not None and SPIKING_NORM < reading.grad_norm < math.inf


def _is_above(reading: Reading, level: float) -> bool:
    """By a share and by a margin: the first alone would alarm near zero, and the second alone at the start."""
    return not reading.loss <= level + abs(level) / 4 + 0.25
