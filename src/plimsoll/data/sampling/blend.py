"""--data-weights: an epoch that has each source so many times. No sample is copied, and any position costs the same."""

import bisect
import copy
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np

from plimsoll.data.sampling.steps import Permutation
from plimsoll.data.shards.corpus import Corpus, Entry, Ids, Numbers, Sample, fingerprint_of


class _Portion:
    """What an epoch has of a source: whole passes, and then some more samples, which take turns by epoch."""

    def __init__(self, source: Corpus, weight: float, seed: int) -> None:
        self.source, self.size = source, max(1, round(weight * source.size))
        self._passes, self._extra = divmod(self.size, source.size)
        self._turns = Permutation(source.size, f"{seed}/turns")

    def at(self, epoch: int, places: Numbers) -> tuple[Numbers, Numbers]:
        """Which pass over the source each is of, and its position there."""
        passes, positions = np.divmod(places, self.source.size)
        is_extra, first = passes == self._passes, epoch * self._extra % self.source.size
        positions[is_extra] = self._turns.array_at((first + positions[is_extra]) % self.source.size)
        return passes, positions

    @cached_property
    def lengths(self) -> Ids:
        return self.source.lengths()


class Blend(Corpus):
    """A step may have a sample twice. Its entries are told apart by number, so each pass has numbers of its own."""

    def __init__(self, whole: Corpus, sources: Sequence[Corpus], weights: Sequence[float], seed: int) -> None:
        """`sources` are the parts of `whole`, and none is empty."""
        self._whole, self._epoch = whole, 0
        self._portions = [_Portion(source, weight, seed) for source, weight in zip(sources, weights, strict=True)]
        self._starts = [0, *itertools.accumulate(each.size for each in self._portions)]
        self.size, self.longest, self.packed, self.sides = self._starts[-1], whole.longest, whole.packed, whole.sides
        self.weights = [each.size / each.source.size for each in self._portions]
        """As they are, in whole samples."""
        self._first_pass = [0, *itertools.accumulate(map(math.ceil, self.weights))]
        self.varies = any(weight % 1 for weight in self.weights)
        self.fingerprint = fingerprint_of([(each.source.fingerprint, each.size) for each in self._portions], "blend")

    def in_epoch(self, epoch: int) -> Self:
        if not self.varies:
            return self
        moved = copy.copy(self)
        moved._epoch = epoch
        return moved

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        wanted, found = np.asarray(positions, np.int64), dict[int, Entry]()
        for index, portion in enumerate(self._portions):
            own = wanted[(self._starts[index] <= wanted) & (wanted < self._starts[index + 1])]
            passes, within = portion.at(self._epoch, own - self._starts[index])
            entries, passes = portion.source.entries(within.tolist()), passes + self._first_pass[index]
            for position, entry, its_pass in zip(own.tolist(), entries, passes.tolist(), strict=True):
                found[position] = entry._replace(number=entry.number * self._first_pass[-1] + its_pass)
        return [found[position] for position in positions]

    def read(self, entry: Entry) -> Sample:
        number, its_pass = divmod(entry.number, self._first_pass[-1])
        source = self._portions[bisect.bisect_right(self._first_pass, its_pass) - 1].source
        return source.read(entry._replace(number=number))

    @cached_property
    def tokens(self) -> int:
        """The mean over the epochs."""
        return round(
            sum(each.source.tokens * weight for each, weight in zip(self._portions, self.weights, strict=True))
        )

    def lengths(self) -> Ids:
        return np.concatenate([each.lengths[each.at(self._epoch, np.arange(each.size))[1]] for each in self._portions])

    @property
    def basis(self) -> Corpus:
        return self._whole

    def number_in_basis(self, number: int) -> int:
        return number // self._first_pass[-1]
