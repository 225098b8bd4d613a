"""What each step trains on: a pure function of the data and the cursor.

The shuffle is computed, not stored, so any position costs the same, and no library's generator is involved.
"""

import hashlib
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import methodcaller
from typing import Literal

import numpy as np
import numpy.typing as npt

from plimsoll.data.sampling.bookmark import StreamState
from plimsoll.data.shards.corpus import Corpus, Entry, Ids, Numbers
from plimsoll.errors import InputError
from plimsoll.storage.files import Frozen, Record

ALGORITHM = "feistel8-splitmix64-v1"
_ROUNDS = 8
# With only a few bits a side, a Feistel network reaches few of the possible orders.
_MIN_HALF_BITS = 4

Positions = npt.NDArray[np.uint64]

_LOOKAHEAD = 128
_COUNTED_AT_ONCE = 1 << 14
_FEWEST_ORDERS, _MOST_ORDERS, _ROWS_IN_ALL_ORDERS = 16, 256, 1 << 19
MAX_STEP_TOKENS = 1 << 28
"""Of a step that is put together in memory."""


class Permutation:
    """A bijection of `range(size)`: a Feistel network over a power of four, walked until it lands within `size`."""

    def __init__(self, size: int, key: str) -> None:
        self.size = size
        self._half_bits = np.uint64(max(_MIN_HALF_BITS, ((size - 1).bit_length() + 1) // 2))
        self._round_keys = np.frombuffer(hashlib.shake_256(key.encode()).digest(8 * _ROUNDS), dtype="<u8")

    def at(self, positions: npt.ArrayLike) -> list[int]:
        values: list[int] = self.array_at(positions).tolist()
        return values

    def array_at(self, positions: npt.ArrayLike) -> Numbers:
        values = self._advance(np.asarray(positions, dtype=np.uint64))
        outside = np.flatnonzero(values >= self.size)
        while len(outside):
            values[outside] = self._advance(values[outside])
            outside = outside[values[outside] >= self.size]
        return values.astype(np.int64)

    def slabs(self) -> Iterator[Numbers]:
        """All values, a bounded number at a time."""
        for start in range(0, self.size, _COUNTED_AT_ONCE):
            yield self.array_at(np.arange(start, min(start + _COUNTED_AT_ONCE, self.size)))

    def _advance(self, values: Positions) -> Positions:
        # A size of a few takes a hundred turns through the smallest network, so that one is looked up.
        return self._table[values] if self._half_bits == _MIN_HALF_BITS else self._encrypt(values)

    @cached_property
    def _table(self) -> Positions:
        return self._encrypt(np.arange(4**_MIN_HALF_BITS, dtype=np.uint64))

    def _encrypt(self, values: Positions) -> Positions:
        mask = (np.uint64(1) << self._half_bits) - np.uint64(1)
        left, right = values >> self._half_bits, values & mask
        for key in self._round_keys:
            left, right = right, left ^ (_mix(right + key) & mask)
        encrypted: Positions = (left << self._half_bits) | right
        return encrypted


def epoch_order(size: int, seed: int, epoch: int) -> Permutation:
    return Permutation(size, f"{seed}/{epoch}")


def order_sha(size: int, seed: int) -> str:
    first = epoch_order(size, seed, 0).at(range(min(size, 64)))
    return hashlib.sha256(f"{ALGORITHM} {seed} {size} {first}".encode()).hexdigest()


def _mix(values: Positions) -> Positions:
    """The finaliser of SplitMix64, by which every input bit reaches every output bit."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


class Skip(Frozen):
    """The samples at positions `start` to `stop` are left out, because the run diverged on them."""

    kind: Literal["skip"] = "skip"
    step: int
    start: int
    stop: int


class Resize(Frozen):
    """From `step` on the windows have another length: by the run's plan, or because memory ran out."""

    kind: Literal["grow", "halve"]
    step: int
    seq_len: int


class Retokenize(Frozen):
    """From `step` on the rows give other samples, because a fault in the way from rows to tokens was mended."""

    kind: Literal["retokenize"] = "retokenize"
    step: int
    dataset_files_sha: str
    """As it was before."""


class Cursor(Record):
    """A position in the endless sequence of shuffled epochs, and what that position is relative to."""

    seq_len: int
    shuffle_seed: int
    shuffle_perm_sha: str
    dataset_files_sha: str
    step: int = 0
    samples_consumed: int = 0
    tokens_consumed: int = 0
    epoch: int = 0
    events: tuple[Skip | Resize | Retokenize, ...] = ()
    block_offset: int = 0
    """Where windows change in length, the position counts blocks, and this many tokens of the next one are used."""
    state: StreamState | None = None
    """Where a stream is. A fixed corpus needs no more than the position."""

    @property
    def skips(self) -> list[Skip]:
        return [event for event in self.events if isinstance(event, Skip)]

    def allowed_length(self, wanted: int) -> int:
        """A halving holds for the rest of the run."""
        return min([wanted, *(event.seq_len for event in self.events if event.kind == "halve")])

    @property
    def next_position(self) -> int:
        """Of the next sample to train on."""
        position = self.samples_consumed
        for skip in sorted(self.skips, key=lambda event: event.start):
            position = skip.stop if skip.start <= position < skip.stop else position
        return position

    def past(self, entries: list[Entry], epoch: int, state: StreamState | None = None) -> "Cursor":
        advanced = {
            "step": self.step + 1,
            "samples_consumed": self.next_position + len(entries),
            "tokens_consumed": self.tokens_consumed + sum(entry.length for entry in entries),
        }
        return self.model_copy(update=advanced | {"epoch": epoch, "state": state})


@dataclass(frozen=True)
class Step:
    entries: list[Entry]
    after: Cursor
    corpus: Corpus
    """Where the entries are read from."""
    first_position: int

    @property
    def number(self) -> int:
        return self.after.step

    @property
    def tokens(self) -> int:
        return sum(entry.length for entry in self.entries)

    @property
    def targets(self) -> int:
        return sum(entry.targets for entry in self.entries)


class Feed(ABC):
    """Steps of `batch_size` samples, or of whole samples up to `batch_tokens`. None spans two epochs."""

    def __init__(self, longest: int, packed: bool, batch_size: int | None, batch_tokens: int | None) -> None:
        if batch_tokens is not None and batch_tokens < longest:
            raise InputError(
                f"--batch-tokens {batch_tokens:,} cannot hold the longest sample, of {longest:,} tokens.",
                "Raise --batch-tokens, or lower --seq-len.",
            )
        if batch_tokens is not None and packed:
            batch_size, batch_tokens = batch_tokens // longest, None
        self.longest, self.packed = longest, packed
        self.batch_size, self.batch_tokens = batch_size, batch_tokens

    @abstractmethod
    def start(self, seq_len: int) -> Cursor: ...

    @abstractmethod
    def after(self, cursor: Cursor) -> Step:
        """All ranks call this together."""

    def alone(self) -> "Feed":
        """The same steps, for another thread. Its `after` raises a `LookupError` where it would need other ranks."""
        return self

    @abstractmethod
    def count_for_tokens(self, tokens: int) -> int: ...

    @property
    def epoch_tokens(self) -> int | None:
        """`None` for a stream, which cannot be measured in epochs."""
        return None

    def measure_epoch(self, up_to: float) -> int | None:
        """Its tokens. A stream is read to find them, and gives `None` if it goes on beyond `up_to`."""
        return self.epoch_tokens

    def count_for_epochs(self, epochs: float) -> int:
        assert self.epoch_tokens is not None
        return self.count_for_tokens(math.ceil(epochs * self.epoch_tokens))

    def epochs_at(self, cursor: Cursor) -> float:
        """The passes that are done, measured as `count_for_epochs` measures them."""
        assert self.epoch_tokens is not None
        return cursor.tokens_consumed / self.epoch_tokens

    @property
    def mean_length(self) -> float:
        """For a stream of rows, the longest."""
        return self.longest

    @property
    def typical_samples(self) -> float:
        """Of a step."""
        return self._most_samples() if self.batch_tokens is None else self.batch_tokens / self.mean_length

    def most_tokens_per_rank(self, world_size: int) -> int:
        """A micro-batch budget above this would buy nothing."""
        return math.ceil(self._most_samples() / world_size) * self.longest

    def close(self) -> None:  # noqa: B027 (a fixed corpus holds nothing open)
        pass

    def _most_samples(self) -> int:
        return self.batch_size or math.ceil((self.batch_tokens or 0) / self.longest)

    def _require_step_to_fit(self) -> None:
        if (tokens := self._most_samples() * self.longest) > MAX_STEP_TOKENS:
            raise InputError(
                f"A step would have up to {tokens:,} tokens, and the limit is {MAX_STEP_TOKENS:,} for a stream or "
                "for windows that change in length.",
                "Lower --batch-size, --batch-tokens or --seq-len.",
            )


class Steps(Feed):
    """The steps of a fixed corpus, in which any position can be reached at once."""

    def __init__(
        self, corpus: Corpus, seed: int, batch_size: int | None, batch_tokens: int | None = None, cycles: bool = True
    ) -> None:
        """Under `batch_tokens`, the steps of an epoch can be counted only by going through its order.

        So that a long run need not go through all, it `cycles` through a number of orders.
        """
        super().__init__(corpus.longest * corpus.sides, corpus.packed, batch_size, batch_tokens)
        self.corpus, self._seed = corpus, seed
        orders = min(max(_FEWEST_ORDERS, _ROWS_IN_ALL_ORDERS // corpus.size), _MOST_ORDERS)
        self._orders = orders if cycles and self.batch_tokens and not corpus.varies else sys.maxsize

    def start(self, seq_len: int) -> Cursor:
        return Cursor(
            seq_len=seq_len,
            shuffle_seed=self._seed,
            shuffle_perm_sha=order_sha(self.corpus.size, self._seed),
            dataset_files_sha=self.corpus.fingerprint,
        )

    def after(self, cursor: Cursor) -> Step:
        entries = self._entries_at(cursor.next_position)
        epoch = (cursor.next_position + len(entries)) // self.corpus.size
        return Step(entries, cursor.past(entries, epoch), self.corpus, cursor.next_position)

    @property
    def epoch_tokens(self) -> int:
        return self.corpus.tokens

    @property
    def mean_length(self) -> float:
        return self.corpus.tokens / self.corpus.size

    def count_for_epochs(self, epochs: float) -> int:
        whole, rest = divmod(max(1, round(epochs * self.corpus.size)), self.corpus.size)
        if self.batch_size is not None:
            return whole * math.ceil(self.corpus.size / self.batch_size) + math.ceil(rest / self.batch_size)
        return self._count(self._lengths_by_epoch(), whole, rest)

    def epochs_at(self, cursor: Cursor) -> float:
        return cursor.samples_consumed / self.corpus.size

    def count_for_tokens(self, tokens: int) -> int:
        """The fewest steps that hold `tokens` real tokens. Under weights, an epoch is taken to have its mean."""
        whole, rest = divmod(tokens, self.corpus.tokens)
        if self.batch_size is not None and self.packed:
            # Each pass over a weighted source ends in a short window.
            length = self.longest if self.corpus.basis is self.corpus else self.mean_length
            last = math.ceil(rest / (self.batch_size * length))
            return whole * math.ceil(self.corpus.size / self.batch_size) + last
        lengths = self._lengths_by_epoch()
        return self._count(lengths, whole, self._samples_holding(rest, lengths(whole), whole))

    def _most_samples(self) -> int:
        return min(super()._most_samples(), self.corpus.size)

    def _order(self, epoch: int) -> Permutation:
        return epoch_order(self.corpus.size, self._seed, epoch % self._orders)

    def _lengths_by_epoch(self) -> Callable[[int], Ids]:
        lengths_of = lru_cache(maxsize=1)(methodcaller("lengths"))
        return lambda epoch: lengths_of(self.corpus.in_epoch(epoch))

    def _count(self, lengths: Callable[[int], Ids], epochs: int, samples: int) -> int:
        """The steps of whole `epochs`, and of the first `samples` of the next."""
        if self.batch_size is not None:
            return epochs * math.ceil(self.corpus.size / self.batch_size) + math.ceil(samples / self.batch_size)
        size = self.corpus.size
        each = [self._count_within(epoch, lengths(epoch), size) for epoch in range(min(epochs, self._orders))]
        cycles, rest = divmod(epochs, self._orders)
        return cycles * sum(each) + sum(each[:rest]) + self._count_within(epochs, lengths(epochs), samples)

    def _count_within(self, epoch: int, lengths: Ids, samples: int) -> int:
        """The steps that begin among an epoch's first `samples`."""
        budget, steps, room = self.batch_tokens or 0, 0, 0
        for numbers in self._order(epoch).slabs():
            if samples <= 0:
                break
            for length in lengths[numbers[:samples]].tolist():
                if length > room:
                    steps, room = steps + 1, budget
                room -= length
            samples -= len(numbers)
        return steps

    def _samples_holding(self, tokens: int, lengths: Ids, epoch: int) -> int:
        """The fewest from the start of an epoch."""
        samples = 0
        for numbers in self._order(epoch).slabs():
            if tokens <= 0:
                break
            ends = np.cumsum(lengths[numbers], dtype=np.int64)
            samples += min(len(ends), int(ends.searchsorted(tokens)) + 1)
            tokens -= int(ends[-1])
        return samples

    def _entries_at(self, position: int) -> list[Entry]:
        entries: list[Entry] = []
        room = self.batch_tokens or math.inf
        for entry in self._rest_of_epoch(position):
            if entry.length > room:
                break
            entries.append(entry)
            room -= entry.length
            if len(entries) == self.batch_size:
                break
        return entries

    def _rest_of_epoch(self, position: int) -> Iterator[Entry]:
        epoch, offset = divmod(position, self.corpus.size)
        corpus, order = self.corpus.in_epoch(epoch), self._order(epoch)
        stride = self.batch_size or _LOOKAHEAD
        for start in range(offset, self.corpus.size, stride):
            yield from corpus.entries(order.at(range(start, min(start + stride, self.corpus.size))))
