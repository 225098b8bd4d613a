"""Shards on disk, read as numbered samples: a row each, or a window of the packed stream each.

A shard is a `.tokens` file, an `.index` file and, if its labels are not simply its tokens, a `.labels` file. All hold
little-endian int32: one for each token, or (start, length, targets) for each row. A mix may store its tokens as uint16.
"""

import bisect
import hashlib
import itertools
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
from pydantic import Field

from plimsoll.data.reading.rows import IGNORE
from plimsoll.storage.files import FileEntry, Frozen, Record, RelativePath

Ids = npt.NDArray[np.int32]
Numbers = npt.NDArray[np.int64]

SHARD_MANIFEST = "shards.json"
INT32 = np.dtype("<i4")
_INDEX_FIELDS = 3
_INDEX_SLAB = 1 << 16
_SCAN_TOKENS = 1 << 18

_SLAB = 1024


@dataclass(frozen=True)
class Sample:
    tokens: Ids
    labels: Ids
    """Unshifted, as in transformers: position `i` is trained to predict `labels[i + 1]`."""

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def targets(self) -> Ids:
        return np.extract(self.labels[1:] != IGNORE, self.labels[1:])

    def part(self, start: int, stop: int) -> "Sample":
        """A copy, so that it does not keep the whole in memory."""
        tokens = self.tokens[start:stop].copy()
        return Sample(tokens, tokens if self.labels is self.tokens else self.labels[start:stop].copy())

    def entry(self, number: int) -> "Entry":
        return Entry(number, len(self), len(self.targets))

    def digest(self) -> bytes:
        return hashlib.sha256(self.tokens.astype("<i4").tobytes() + self.labels[1:].astype("<i4").tobytes()).digest()


class Entry(NamedTuple):
    """A sample's line in the index."""

    number: int
    length: int
    targets: int


class StoredRow(NamedTuple):
    number: int
    tokens: Ids
    is_plain: bool
    """Whether all its tokens are targets."""


def batch_sha(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()


class Shard(Frozen):
    name: RelativePath
    rows: int
    tokens: int


class LaidOutShard(Shard):
    labelled: bool
    token_type: Literal["<u2", "<i4"] = "<i4"

    @property
    def files(self) -> list[str]:
        return [f"{self.name}.{kind}" for kind in ("index", "tokens", "labels") if self.labelled or kind != "labels"]


class ShardStats(Frozen):
    """What tokenizing found."""

    packed: bool
    rows_read: int
    rows_without_targets: int
    rows_truncated: int
    longest: int
    highest_id: int


class ShardManifest(Record):
    labelled: bool
    shards: list[Shard]
    files: dict[RelativePath, FileEntry]
    stats: ShardStats = Field(alias="census")


class TokenFiles:
    """Random access by row, or by position in the stream of all tokens."""

    def __init__(self, folder: Path, shards: Sequence[LaidOutShard]) -> None:
        self._folder, self._shards = folder, shards
        self._first_row = [0, *itertools.accumulate(shard.rows for shard in shards)]
        self._first_token = [0, *itertools.accumulate(shard.tokens for shard in shards)]
        self.rows, self.tokens = self._first_row[-1], self._first_token[-1]

    def locate(self, row: int) -> tuple[int, Entry]:
        """Where a row starts in the stream, and its entry."""
        shard = bisect.bisect_right(self._first_row, row) - 1
        offset = (row - self._first_row[shard]) * _INDEX_FIELDS
        start, length, targets = self._read(shard, "index", offset, _INDEX_FIELDS).tolist()
        return self._first_token[shard] + start, Entry(row, length, targets)

    def index(self) -> Iterator[Numbers]:
        """(row, start in the stream, length, targets) for all rows, a bounded number at a time."""
        for shard, (first, stop) in enumerate(itertools.pairwise(self._first_row)):
            for row in range(first, stop, _INDEX_SLAB):
                count = min(_INDEX_SLAB, stop - row)
                lines = self._read(shard, "index", (row - first) * _INDEX_FIELDS, count * _INDEX_FIELDS)
                slab = np.column_stack([np.arange(row, row + count), lines.reshape(count, -1)]).astype(np.int64)
                slab[:, 1] += self._first_token[shard]
                yield slab

    def scan(self) -> Iterator[StoredRow]:
        for slab in self.index():
            for lines in np.split(slab, np.flatnonzero(np.diff(slab[:, 1] // _SCAN_TOKENS)) + 1):
                first, stop = int(lines[0, 1]), int(lines[-1, 1] + lines[-1, 2])
                tokens = self.read(first, stop).tokens
                for row, start, length, targets in lines.tolist():
                    yield StoredRow(row, tokens[start - first : start - first + length], targets == length - 1)

    def read(self, start: int, stop: int) -> Sample:
        return joined([self._read_span(*span) for span in self._spans(start, stop)])

    def count_labels(self, start: int, stop: int) -> int:
        return sum(self._count_span(*span) for span in self._spans(start, stop))

    def _spans(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The shard, offset and count of each piece of a range."""
        while start < stop:
            shard = bisect.bisect_right(self._first_token, start) - 1
            count = min(stop, self._first_token[shard + 1]) - start
            yield shard, start - self._first_token[shard], count
            start += count

    def _read_span(self, shard: int, offset: int, count: int) -> Sample:
        tokens = self._read(shard, "tokens", offset, count)
        return Sample(tokens, self._read(shard, "labels", offset, count) if self._shards[shard].labelled else tokens)

    def _count_span(self, shard: int, offset: int, count: int) -> int:
        if not self._shards[shard].labelled:
            return count
        return int(np.count_nonzero(self._read(shard, "labels", offset, count) != IGNORE))

    def _read(self, shard: int, kind: str, offset: int, count: int) -> Ids:
        stored = np.dtype(self._shards[shard].token_type) if kind == "tokens" else INT32
        # Not mmap: random reads of a mapped file add ten times their size to resident memory.
        descriptor = os.open(f"{self._folder}/{self._shards[shard].name}.{kind}", os.O_RDONLY)
        try:
            content = os.pread(descriptor, count * stored.itemsize, offset * stored.itemsize)
        finally:
            os.close(descriptor)
        return np.frombuffer(content, dtype=stored, count=count).astype(np.int32, copy=False)


def joined(pieces: Sequence[Sample]) -> Sample:
    if len(pieces) == 1:
        return pieces[0]
    return Sample(np.concatenate([each.tokens for each in pieces]), np.concatenate([each.labels for each in pieces]))


class Shards(TokenFiles):
    """The shards of one tokenized source, as the cache has them."""

    def __init__(self, folder: Path) -> None:
        self.manifest = ShardManifest.read(folder / SHARD_MANIFEST)
        labelled = self.manifest.labelled
        super().__init__(folder, [LaidOutShard(**dict(shard), labelled=labelled) for shard in self.manifest.shards])

    @property
    def content(self) -> dict[str, str]:
        """The hashes in the manifest. Its line numbers are left out: reformatting a file makes no other data."""
        return {name: entry.sha256 for name, entry in self.manifest.files.items()}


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

    def lengths(self) -> Ids:
        """Of all samples."""
        return np.fromiter((entry.length for slab in self.slabs() for entry in slab), INT32)

    def scan(self) -> Iterator[StoredRow]:
        """All rows in order: the samples, or what was packed into them."""
        for entry in itertools.chain.from_iterable(self.slabs()):
            yield StoredRow(entry.number, self.read(entry).tokens, entry.targets == entry.length - 1)


class Rows(Corpus):
    packed = False

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self.size = shards.rows
        self.longest = shards.manifest.stats.longest
        self.fingerprint = fingerprint_of(shards.content, "rows")

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        return [self._shards.locate(row)[1] for row in positions]

    def read(self, entry: Entry) -> Sample:
        start, _ = self._shards.locate(entry.number)
        return self._shards.read(start, start + entry.length)

    @property
    def tokens(self) -> int:
        return self._shards.tokens

    def lengths(self) -> Ids:
        return np.concatenate([slab[:, 2].astype(INT32) for slab in self._shards.index()])

    def scan(self) -> Iterator[StoredRow]:
        return self._shards.scan()


class Tokens(Protocol):
    """Rows end to end, which can be read from any position."""

    tokens: int

    def read(self, start: int, stop: int) -> Sample: ...

    def count_labels(self, start: int, stop: int) -> int: ...

    def scan(self) -> Iterator[StoredRow]: ...


class TokenStream(Tokens, Protocol):
    @property
    def content(self) -> dict[str, str]:
        """The hashes of all that decides the tokens."""


class Excerpt:
    """Some spans of tokens, end to end. Reaching a position takes one binary search more."""

    def __init__(self, whole: Tokens, edges: Numbers, content: dict[str, str]) -> None:
        """`edges` are the start and the stop of each span, in order."""
        self._whole, self._edges, self.content = whole, edges, content
        self._ends = np.cumsum(edges[1::2] - edges[::2])
        self.tokens = int(self._ends[-1])

    def read(self, start: int, stop: int) -> Sample:
        return joined([self._whole.read(*span) for span in self._spans(start, stop)])

    def count_labels(self, start: int, stop: int) -> int:
        return sum(self._whole.count_labels(*span) for span in self._spans(start, stop))

    def scan(self) -> Iterator[StoredRow]:
        """The rows that begin within a span."""
        start = 0
        for row in self._whole.scan():
            if self._edges.searchsorted(start, side="right") % 2:
                yield row
            start += len(row.tokens)

    def _spans(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        while start < stop:
            span = self._ends.searchsorted(start, side="right")
            end, shift = min(stop, int(self._ends[span])), int(self._edges[2 * span + 1] - self._ends[span])
            yield start + shift, end + shift
            start = end


def edges_of(starts: Numbers, lengths: Numbers) -> Numbers:
    return np.column_stack([starts, starts + lengths]).ravel()


def edges_around(starts: Numbers, lengths: Numbers, tokens: int) -> Numbers:
    """Of all that lies outside those spans."""
    return np.concatenate([[0], edges_of(starts, lengths), [tokens]])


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

    def scan(self) -> Iterator[StoredRow]:
        return self.stream.scan()

    def _span(self, window: int) -> tuple[int, int]:
        return window * self.longest, min((window + 1) * self.longest, self.stream.tokens)


def open_corpus(shards: Shards, seq_len: int) -> Corpus:
    return Windows(shards, seq_len) if shards.manifest.stats.packed else Rows(shards)


def fingerprint_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
