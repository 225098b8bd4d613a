"""What each step trains on: a pure function of the data and the cursor."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from plimsoll.data.bookmark import StreamState
from plimsoll.data.corpus import Corpus
from plimsoll.data.order import epoch_order, order_sha
from plimsoll.data.sample import Entry
from plimsoll.errors import InputError
from plimsoll.store.records import Frozen, Record

_LOOKAHEAD = 128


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
    events: tuple[Skip | Resize, ...] = ()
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

    def count_for_epochs(self, epochs: float) -> int:
        assert self.epoch_tokens is not None
        return self.count_for_tokens(math.ceil(epochs * self.epoch_tokens))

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


class Steps(Feed):
    """The steps of a fixed corpus, in which any position can be reached at once."""

    def __init__(self, corpus: Corpus, seed: int, batch_size: int | None, batch_tokens: int | None = None) -> None:
        super().__init__(corpus.longest, corpus.packed, batch_size, batch_tokens)
        self.corpus = corpus
        self._seed = seed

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
        samples = max(1, round(epochs * self.corpus.size))
        if self.batch_size is None:
            return self._walk(0, samples=samples)
        whole, rest = divmod(samples, self.corpus.size)
        return whole * math.ceil(self.corpus.size / self.batch_size) + math.ceil(rest / self.batch_size)

    def count_for_tokens(self, tokens: int) -> int:
        """The fewest steps that hold `tokens` real tokens."""
        if self.batch_size is None:
            return self._walk(0, tokens=tokens)
        whole, rest = divmod(tokens, self.corpus.tokens)
        if self.corpus.packed:
            last = math.ceil(rest / (self.batch_size * self.corpus.longest))
        else:
            last = self._walk(whole * self.corpus.size, tokens=rest)
        return whole * math.ceil(self.corpus.size / self.batch_size) + last

    def _most_samples(self) -> int:
        return min(super()._most_samples(), self.corpus.size)

    def _walk(self, position: int, samples: float = math.inf, tokens: float = math.inf) -> int:
        """Count steps through the index, where their number depends on the order."""
        steps = 0
        while samples > 0 and tokens > 0:
            entries = self._entries_at(position)
            steps, position = steps + 1, position + len(entries)
            samples, tokens = samples - len(entries), tokens - sum(entry.length for entry in entries)
        return steps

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
        order = epoch_order(self.corpus.size, self._seed, epoch)
        stride = self.batch_size or _LOOKAHEAD
        for start in range(offset, self.corpus.size, stride):
            yield from self.corpus.entries(order.at(range(start, min(start + stride, self.corpus.size))))
