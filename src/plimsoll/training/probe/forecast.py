"""Predicting a trial from the smaller ones before it, so that the probe never runs what might get it killed."""

from collections.abc import Sequence
from dataclasses import dataclass

_FIRST_LENGTH = 32
# Resident memory moves by whole pages and by what the interpreter allocates, so less than this is not a measurement.
_NOISE_BYTES = 1 << 20


@dataclass(frozen=True)
class Shape:
    samples: int
    length: int

    @property
    def tokens(self) -> int:
        return self.samples * self.length

    def lengths(self, at_least: int = 0) -> list[int]:
        """With the last sample cut into short ones, if that is what it takes to have this many."""
        pieces = min(at_least - self.samples + 1, self.length // 2) if self.samples > 1 else 1
        whole, rest = divmod(self.length, max(1, pieces))
        return [self.length] * (self.samples - 1) + [whole + (number < rest) for number in range(max(1, pieces))]


@dataclass(frozen=True)
class Trial:
    shape: Shape
    activations: int
    """The peak of a forward and a backward, above what is resident between two."""


def lengths_up_to(longest: int) -> list[Shape]:
    """Single samples, each twice as long as the one before, ending at the longest."""
    shapes = [Shape(1, longest)]
    while shapes[0].length > _FIRST_LENGTH:
        shapes.insert(0, Shape(1, -(-shapes[0].length // 2)))
    return shapes


def budgets_up_to(budget: int, longest: int, ragged: bool) -> list[Shape]:
    """The worst micro-batches of two, four, ... samples, ending at the worst that `budget` allows."""
    most = budget // longest
    counts = sorted({*(2**power for power in range(1, most.bit_length())), most} - {0, 1})
    shapes = [Shape(count, longest) for count in counts]
    # Shorter samples can fill what the longest ones leave of the budget.
    filled = Shape(most + 1, budget // (most + 1))
    if ragged and most and filled.length > 1 and filled.tokens > most * longest:
        shapes.append(filled)
    return shapes


def upper_bound(trial: Trial, shape: Shape) -> int:
    """Holds even if all of the trial's memory was attention that is quadratic in the length."""
    growth = max(1.0, shape.tokens / trial.shape.tokens) * max(1.0, shape.length / trial.shape.length)
    return round(max(trial.activations, _NOISE_BYTES) * growth)


def predict(trials: Sequence[Trial], shape: Shape) -> int:
    """The trend of the last trials, carried on. It bends upwards only while samples are getting longer."""
    last = trials[-1]
    if len(trials) == 1:
        return round(last.activations * shape.tokens / last.shape.tokens)
    slope = _slope(trials[-2], last)
    if len(trials) > 2 and shape.length > last.shape.length:
        bend = (slope - _slope(trials[-3], trials[-2])) / (last.shape.tokens - trials[-3].shape.tokens)
        slope += max(0.0, bend) * (shape.length - trials[-2].shape.length)
    return min(upper_bound(last, shape), round(last.activations + slope * (shape.tokens - last.shape.tokens)))


def _slope(first: Trial, second: Trial) -> float:
    return max(0, second.activations - first.activations) / (second.shape.tokens - first.shape.tokens)
