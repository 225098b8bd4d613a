"""A run's metrics, thinned to what a chart can show. A spike survives, because each stretch keeps its extremes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

_MOST_STRETCHES = 600
_CHARTED = ("loss", "val_loss", "lr", "grad_norm", "peak_bytes")
_SUMMED = ("tokens", "seconds", "oom_retries", "skipped")


@dataclass(slots=True)
class Stretch:
    count: int
    step_sum: float
    value_sum: float
    low: float
    high: float

    def absorb(self, other: "Stretch") -> None:
        self.count += other.count
        self.step_sum += other.step_sum
        self.value_sum += other.value_sum
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)

    @property
    def step(self) -> float:
        return self.step_sum / self.count

    @property
    def mean(self) -> float:
        return self.value_sum / self.count


class Series:
    """Stretches of steps, which double in width whenever there are too many."""

    def __init__(self) -> None:
        self._width = 1
        self._stretches: dict[int, Stretch] = {}
        self.last: float | None = None

    def add(self, step: int, value: float) -> None:
        self.last = value
        self._put(step // self._width, Stretch(1, step, value, value, value))
        while len(self._stretches) > _MOST_STRETCHES:
            narrow, self._stretches, self._width = self._stretches, {}, 2 * self._width
            for index, stretch in narrow.items():
                self._put(index // 2, stretch)

    @property
    def stretches(self) -> list[Stretch]:
        return [self._stretches[index] for index in sorted(self._stretches)]

    def _put(self, index: int, stretch: Stretch) -> None:
        if index in self._stretches:
            self._stretches[index].absorb(stretch)
        else:
            self._stretches[index] = stretch


@dataclass
class Metrics:
    series: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    totals: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    last_step: int = 0


def summarise(rows: Iterable[Mapping[str, Any]]) -> Metrics:
    metrics = Metrics()
    for row in rows:
        step = metrics.last_step = row["step"]
        numbers = {name: row[name] for name in (*_CHARTED, *_SUMMED) if _is_finite(row.get(name))}
        for name in _SUMMED:
            metrics.totals[name] += numbers.get(name, 0)
        for name in _CHARTED:
            if name in numbers:
                metrics.series[name].add(step, numbers[name])
        if numbers.get("seconds") and "tokens" in numbers:
            metrics.series["tokens_per_sec"].add(step, numbers["tokens"] / numbers["seconds"])
        for name in ("oom_retries", "skipped"):
            if numbers.get(name):
                metrics.series[name].add(step, numbers[name])
    return metrics


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
