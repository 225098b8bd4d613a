"""How the figures of a run on preferences move from its start to its end, in bounded memory."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

_MOST_STRETCHES = 128
_MOST_VALIDATIONS = 10_000


@dataclass(slots=True)
class Moments:
    """Of a stretch of neighbouring readings of one figure."""

    step: int | None
    """Of the last, if the log has steps."""
    count: int
    total: float
    squares: float

    @classmethod
    def joining(cls, parts: list["Moments"]) -> "Moments":
        total, squares = sum(each.total for each in parts), sum(each.squares for each in parts)
        return cls(parts[-1].step, sum(each.count for each in parts), total, squares)

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def spread(self) -> float:
        """The standard deviation of one reading."""
        return math.sqrt(max(0.0, self.squares - self.total * self.mean) / max(1, self.count - 1))

    @property
    def error(self) -> float:
        """That of the mean."""
        return self.spread / math.sqrt(self.count)


class Trend:
    """Stretches, which double in length when there are too many."""

    def __init__(self) -> None:
        self._stretches: list[Moments] = []
        self._length = 1

    def __len__(self) -> int:
        return sum(each.count for each in self._stretches)

    def add(self, step: int | None, value: float) -> None:
        stretches = self._stretches
        if not math.isfinite(value * value):
            return
        if stretches and (last := stretches[-1]).count < self._length:
            last.step, last.count = step, last.count + 1
            last.total, last.squares = last.total + value, last.squares + value * value
            return
        if len(stretches) == _MOST_STRETCHES:
            stretches[:] = [Moments.joining(stretches[at : at + 2]) for at in range(0, len(stretches), 2)]
            self._length *= 2
        stretches.append(Moments(step, 1, value, value * value))

    def go_back_to(self, step: int) -> None:
        self._stretches = [each for each in self._stretches if each.step is not None and each.step < step]

    @property
    def start(self) -> Moments:
        """The first tenth."""
        return Moments.joining(self._stretches[: max(2, len(self._stretches) // 10)])

    @property
    def end(self) -> Moments:
        """The last quarter."""
        return Moments.joining(self._stretches[-max(2, len(self._stretches) // 4) :])

    @property
    def is_past_its_peak(self) -> bool:
        """Whether it was at its highest in the first half."""
        means = [each.mean for each in self._stretches]
        return not means or max(means[: len(means) // 2 + 1]) >= max(means) * (1 - 1e-6)


class Validation(NamedTuple):
    step: int | None
    where: str
    loss: float


@dataclass
class Trends:
    loss: Trend = field(default_factory=Trend)
    lr: Trend = field(default_factory=Trend)
    accuracy: Trend = field(default_factory=Trend)
    margin: Trend = field(default_factory=Trend)
    chosen_reward: Trend = field(default_factory=Trend)
    chosen_log_prob: Trend = field(default_factory=Trend)
    validations: deque[Validation] = field(default_factory=lambda: deque(maxlen=_MOST_VALIDATIONS))

    def go_back_to(self, step: int) -> None:
        """The log does this step again, and so what it said of later ones is void."""
        for trend in self._trends:
            trend.go_back_to(step)
        while self.validations and (self.validations[-1].step or step) >= step:
            self.validations.pop()

    @property
    def _trends(self) -> Iterable[Trend]:
        return (each for each in vars(self).values() if isinstance(each, Trend))
