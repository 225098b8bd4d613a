"""The micro-batches that stand for a run's worst, and how many of them fit."""

from collections.abc import Iterable
from dataclasses import dataclass

from plimsoll.config.settings import Batching
from plimsoll.data.sampling.batches import MOST_SAMPLES_PER_LONGEST
from plimsoll.training.memory_use import MemoryUse

_FIRST_LENGTH = 32


@dataclass(frozen=True)
class BatchShape:
    samples: int
    length: int

    @property
    def tokens(self) -> int:
        return self.samples * self.length

    def uneven_lengths(self, batching: Batching, is_varlen: bool) -> list[int]:
        """Uneven samples take more than even ones: a mask for the padding, or a copy that joins their groups."""
        lengths = [self.length] * self.samples
        if is_varlen and batching == "flat":
            # Beside short ones fewer will do: each brings a token, which takes far more than is kept for a sample.
            return lengths + [1] * min(MOST_SAMPLES_PER_LONGEST - 1, self.length // 16) * self.samples
        if batching == "flat":
            return [*lengths[1:], self.length - 1, 1] if self.length > 2 else lengths
        return [*lengths[1:], self.length - 1] if self.samples > 1 else lengths


def lengths_up_to(longest: int, knees: Iterable[int | None] = ()) -> list[BatchShape]:
    """Single samples, each about twice as long as the one before, ending at the longest.

    Past a knee, which is the size of a tile or a chunk, memory grows more slowly. Two lengths at it show how slowly.
    """
    lengths = [longest]
    while lengths[0] > _FIRST_LENGTH:
        lengths.insert(0, -(-lengths[0] // 2))
    for knee in sorted(knee for knee in knees if knee and 1.5 * knee <= longest):
        lengths = [knee, knee + knee // 4, *(each for each in lengths if not 0.8 * knee < each < 1.5 * knee)]
    return [BatchShape(1, length) for length in sorted(set(lengths))]


def budgets_up_to(budget: int, longest: int, ragged: bool) -> list[BatchShape]:
    """The worst micro-batches of two, four, ... samples, ending at the worst that `budget` allows."""
    most = budget // longest
    counts = sorted({*(2**power for power in range(1, most.bit_length())), most} - {0, 1})
    shapes = [BatchShape(count, longest) for count in counts]
    # Shorter samples can fill what the longest ones leave of the budget.
    filled = BatchShape(most + 1, budget // (most + 1))
    if ragged and most and filled.length > 1 and filled.tokens > most * longest:
        shapes.append(filled)
    return shapes


@dataclass(frozen=True)
class Sweep:
    """How far a series of growing micro-batches got."""

    fitting: BatchShape | None
    """The largest that fits."""
    parts: MemoryUse
    """The need of the worst that fits."""
    wanted: MemoryUse | None = None
    """The need of the last of the series, if that does not fit: measured if it could be, or else predicted."""
