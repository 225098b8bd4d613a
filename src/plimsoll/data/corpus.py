"""Shards seen as numbered samples: a row each, or a window of the packed stream each."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Protocol

from plimsoll.data.order import Permutation
from plimsoll.data.sample import Entry, Sample
from plimsoll.data.shards import Shards
from plimsoll.errors import InputError

_SLAB = 1024


class Corpus(ABC):
    size: int
    longest: int
    packed: bool
    """Whether every sample, but for one at the stream's end, has the longest length."""
    fingerprint: str

    @abstractmethod
    def entries(self, positions: Sequence[int]) -> list[Entry]:
        """Lengths and target counts, from the index."""

    @abstractmethod
    def read(self, entry: Entry) -> Sample: ...

    @property
    @abstractmethod
    def tokens(self) -> int: ...

    def slabs(self) -> Iterator[list[Entry]]:
        """All entries, a bounded number at a time."""
        for start in range(0, self.size, _SLAB):
            yield self.entries(range(start, min(start + _SLAB, self.size)))


class Rows(Corpus):
    packed = False

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self.size = shards.rows
        self.longest = shards.manifest.census.longest
        self.fingerprint = fingerprint_of(shards.content, "rows")

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        return [self._shards.locate(row)[1] for row in positions]

    def read(self, entry: Entry) -> Sample:
        start, _ = self._shards.locate(entry.number)
        return self._shards.read(start, start + entry.length)

    @property
    def tokens(self) -> int:
        return self._shards.tokens


class TokenStream(Protocol):
    """Tokens end to end, which can be read from any position."""

    tokens: int

    @property
    def content(self) -> dict[str, str]:
        """The hashes of the files that decide the tokens."""

    def read(self, start: int, stop: int) -> Sample: ...

    def count_labels(self, start: int, stop: int) -> int: ...


class Windows(Corpus):
    packed = True

    def __init__(self, stream: TokenStream, seq_len: int) -> None:
        self.stream = stream
        self.longest = min(seq_len, stream.tokens)
        whole, rest = divmod(stream.tokens, self.longest)
        # A last window of one token would have nothing to predict.
        self.size = whole + (rest > 1)
        self.fingerprint = fingerprint_of(stream.content, "windows", self.longest)

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        spans = ((window, *self._span(window)) for window in positions)
        return [Entry(n, stop - start, self.stream.count_labels(start + 1, stop)) for n, start, stop in spans]

    def read(self, entry: Entry) -> Sample:
        return self.stream.read(*self._span(entry.number))

    @property
    def tokens(self) -> int:
        return self._span(self.size - 1)[1]

    def _span(self, window: int) -> tuple[int, int]:
        return window * self.longest, min((window + 1) * self.longest, self.stream.tokens)


class _Part(Corpus):
    """A range of a fixed shuffle of another corpus."""

    def __init__(self, whole: Corpus, first: int, size: int, other_part: Corpus | None = None) -> None:
        self._whole, self._first, self._other_part = whole, first, other_part
        self._shuffle = Permutation(whole.size, "held out")
        self.size, self.longest, self.packed = size, whole.longest, whole.packed
        self.fingerprint = fingerprint_of(whole.fingerprint, first, size)

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        return self._whole.entries(self._shuffle.at([self._first + position for position in positions]))

    def read(self, entry: Entry) -> Sample:
        return self._whole.read(entry)

    @cached_property
    def tokens(self) -> int:
        if self._other_part is not None:
            return self._whole.tokens - self._other_part.tokens
        return sum(entry.length for slab in self.slabs() for entry in slab)


def open_corpus(shards: Shards, seq_len: int) -> Corpus:
    return Windows(shards, seq_len) if shards.manifest.census.packed else Rows(shards)


def hold_out(corpus: Corpus, share: float) -> tuple[Corpus, Corpus]:
    """The samples to train on and those to validate on. No seed is involved, so runs on one file are comparable."""
    held = max(1, round(share * corpus.size))
    if held >= corpus.size:
        raise InputError(
            f"--val-frac {share:g} leaves none of the {corpus.size:,} samples to train on.",
            "Lower --val-frac, or use more data.",
        )
    validation = _Part(corpus, 0, held)
    return _Part(corpus, held, corpus.size - held, other_part=validation), validation


def fingerprint_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
