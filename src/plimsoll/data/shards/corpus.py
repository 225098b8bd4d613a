"""Shards on disk, read as numbered samples: a row each, or a window of the packed stream each.

A shard is a `.tokens` file, an `.index` file and, if its labels are not simply its tokens, a `.labels` file. All hold
little-endian int32: one for each token, or (start, length, targets) for each row. A mix may store its tokens as uint16.
A `.kinds` file has a `RowKind` for each row, in one byte.
"""

import bisect
import hashlib
import itertools
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
from pydantic import Field

from plimsoll.data.reading.rows import IGNORE, Example, PlainText, TokenIds
from plimsoll.storage.files import FileEntry, Frozen, Record, RelativePath

Ids = npt.NDArray[np.int32]
Numbers = npt.NDArray[np.int64]
Seams = npt.NDArray[np.uint8]

SHARD_MANIFEST = "shards.json"
INT32 = np.dtype("<i4")
_INDEX_FIELDS = 3
_INDEX_SLAB = 1 << 16
_SCAN_TOKENS = 1 << 18

_SLAB = 1024


class RowKind(IntEnum):
    TEXT = 0
    PIECE = 1
    """The text of the row before goes on."""
    WHOLE = 2
    """It has a prompt, so no window's edge may divide it."""
    ROUND = 3
    """The same, and it is of one chat with the row before."""
    REJECTED = 4
    """The other side of the row before."""
    BAD = 5
    """A reply whose label is false."""

    @classmethod
    def of(cls, example: Example, follows: bool) -> "RowKind":
        """`follows` says that the stored row before it is of the same document or chat."""
        if isinstance(example, PlainText | TokenIds):
            return cls.PIECE if follows else cls.TEXT
        return cls.ROUND if follows else cls.WHOLE


_OF_THE_ROW_BEFORE = (RowKind.ROUND, RowKind.REJECTED)

# How a packed token stands to the one before: the text goes on, a document begins, or a row goes on that stays whole.
GOES_ON, BEGINS, BOUND = range(3)
_NOT_BOUND = re.compile(b"[^%c]" % BOUND)


@dataclass(frozen=True)
class Sample:
    tokens: Ids
    labels: Ids
    """Unshifted, as in transformers: position `i` is trained to predict `labels[i + 1]`."""
    seams: Seams | None = None
    """One for each token, if it is made of documents that must not see each other."""
    is_good: bool = True
    """False for a reply that is labelled as undesirable."""

    @classmethod
    def pair(cls, chosen: "Sample", rejected: "Sample") -> "Sample":
        """Its two documents are the sides, each with the prompt."""
        seams = np.full(len(chosen) + len(rejected), BOUND, np.uint8)
        seams[[0, len(chosen)]] = BEGINS
        return replace(joined([chosen, rejected]), seams=seams)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def targets(self) -> Ids:
        is_target = self.labels[1:] != IGNORE
        return np.extract(is_target if self.seams is None else is_target & (self.seams[1:] != BEGINS), self.labels[1:])

    @property
    def prompt(self) -> Ids:
        """The tokens before the first that has a label."""
        return self.tokens[: np.argmax(self.labels != IGNORE)]

    def part(self, start: int, stop: int) -> "Sample":
        """A copy, so that it does not keep the whole in memory."""
        tokens = self.tokens[start:stop].copy()
        labels = tokens if self.labels is self.tokens else self.labels[start:stop].copy()
        return Sample(tokens, labels, None if self.seams is None else self.seams[start:stop].copy())

    def window(self, start: int, stop: int) -> "Sample":
        """That part, but a row that stays whole goes with its first token."""
        return self.part(self.edge_from(start), self.edge_from(stop))

    def edge_from(self, position: int) -> int:
        """The first place from there on at which it may be divided."""
        if self.seams is None or position >= len(self):
            return position
        return found.start() if (found := _NOT_BOUND.search(self.seams.data, position)) else len(self)

    def as_a_start(self) -> "Sample":
        """For joining it to what it does not follow."""
        if self.seams is None or not len(self):
            return self
        return replace(self, seams=np.insert(self.seams[1:], 0, BEGINS))

    def documents(self) -> list["Sample"]:
        if self.seams is None:
            return [self]
        edges = [0, *(np.flatnonzero(self.seams[1:] == BEGINS) + 1).tolist(), len(self)]
        return [Sample(self.tokens[start:stop], self.labels[start:stop]) for start, stop in itertools.pairwise(edges)]

    def entry(self, number: int) -> "Entry":
        return Entry(number, len(self), len(self.targets))

    def digest(self) -> bytes:
        return hashlib.sha256(self.tokens.astype("<i4").tobytes() + self.labels[1:].astype("<i4").tobytes()).digest()


class Entry(NamedTuple):
    """A sample's line in the index."""

    number: int
    length: int
    targets: int
    document: int = 0
    """Which of the sample's, if it stands for only one."""


class SourceEnd(NamedTuple):
    """Where one of several sources ends, in the stored rows and tokens of them all."""

    name: str
    rows: int
    tokens: int
    rows_read: int = 0
    """Of this source alone, as its files count them."""


class StoredRow(NamedTuple):
    number: int
    tokens: Ids
    is_plain: bool
    """Whether it has no prompt, and all its tokens are targets."""
    is_round: bool = False
    labels: Ids | None = None

    @property
    def prompt(self) -> Ids:
        return self.tokens if self.labels is None else Sample(self.tokens, self.labels).prompt


def batch_sha(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()


class Shard(Frozen):
    name: RelativePath
    rows: int
    tokens: int


class LaidOutShard(Shard):
    labelled: bool
    token_type: Literal["<u2", "<i4"] = "<i4"
    has_kinds: bool = False

    @property
    def files(self) -> list[str]:
        has = {"index": True, "tokens": True, "labels": self.labelled, "kinds": self.has_kinds}
        return [f"{self.name}.{suffix}" for suffix in has if has[suffix]]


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

    def lines(self, first: int, count: int) -> Numbers:
        """Those of `index` for some rows in a row."""
        shard = bisect.bisect_right(self._first_row, first) - 1
        here = min(count, self._first_row[shard + 1] - first)
        lines = self._lines(shard, first - self._first_row[shard], here)
        return lines if here == count else np.concatenate([lines, self.lines(first + here, count - here)])

    def index(self) -> Iterator[Numbers]:
        """(row, start in the stream, length, targets, kind) for all rows, a bounded number at a time."""
        for shard, stored in enumerate(self._shards):
            for first in range(0, stored.rows, _INDEX_SLAB):
                yield self._lines(shard, first, min(_INDEX_SLAB, stored.rows - first))

    def scan(self) -> Iterator[StoredRow]:
        for slab in self.index():
            for lines in np.split(slab, np.flatnonzero(np.diff(slab[:, 1] // _SCAN_TOKENS)) + 1):
                first, stop = int(lines[0, 1]), int(lines[-1, 1] + lines[-1, 2])
                span = self.read(first, stop)
                for row, start, length, targets, kind in lines.tolist():
                    own = slice(start - first, start - first + length)
                    is_plain = targets == length - 1 and kind < RowKind.WHOLE
                    yield StoredRow(row, span.tokens[own], is_plain, kind in _OF_THE_ROW_BEFORE, span.labels[own])

    def seams(self, start: int, stop: int) -> Seams:
        lines = np.concatenate([self._lines_over(*span) for span in self._spans(start, stop)])
        starts = lines[:, 1] - start
        within = np.where(stays_whole(lines), BOUND, GOES_ON).astype(np.uint8)
        seams = np.repeat(within, np.diff(starts.clip(0), append=stop - start))
        seams[starts[(starts >= 0) & ~self._are_pieces(lines)]] = BEGINS
        return seams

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

    def _are_pieces(self, lines: Numbers) -> npt.NDArray[np.bool_]:
        return np.equal(lines[:, 4], RowKind.PIECE)

    def _lines(self, shard: int, first: int, count: int) -> Numbers:
        stored = self._read(shard, "index", first * _INDEX_FIELDS, count * _INDEX_FIELDS).reshape(count, -1)
        kinds = self._read(shard, "kinds", first, count) if self._shards[shard].has_kinds else np.zeros(count, INT32)
        lines = np.column_stack([self._first_row[shard] + np.arange(first, first + count), stored, kinds])
        lines[:, 1] += self._first_token[shard]
        return lines

    def _lines_over(self, shard: int, offset: int, count: int) -> Numbers:
        """Of the rows that have any of these tokens, by a binary search of the index."""
        rows, line = range(self._shards[shard].rows), _INDEX_FIELDS * INT32.itemsize
        with Path(self._path(shard, "index")).open("rb", buffering=0) as index:

            def start_of(row: int) -> int:
                return int.from_bytes(os.pread(index.fileno(), INT32.itemsize, row * line), "little")

            first = bisect.bisect_right(rows, offset, key=start_of) - 1
            stop = bisect.bisect_left(rows, offset + count, first, min(len(rows), first + count), key=start_of)
        return self._lines(shard, first, stop - first)

    def _read_span(self, shard: int, offset: int, count: int) -> Sample:
        tokens = self._read(shard, "tokens", offset, count)
        return Sample(tokens, self._read(shard, "labels", offset, count) if self._shards[shard].labelled else tokens)

    def _count_span(self, shard: int, offset: int, count: int) -> int:
        if not self._shards[shard].labelled:
            return count
        return int(np.count_nonzero(self._read(shard, "labels", offset, count) != IGNORE))

    def _path(self, shard: int, suffix: str) -> str:
        return f"{self._folder}/{self._shards[shard].name}.{suffix}"

    def _read(self, shard: int, suffix: str, offset: int, count: int) -> Ids:
        stored = np.dtype({"tokens": self._shards[shard].token_type, "kinds": "u1"}.get(suffix, "<i4"))
        # Not mmap: random reads of a mapped file add ten times their size to resident memory.
        descriptor = os.open(self._path(shard, suffix), os.O_RDONLY)
        try:
            content = os.pread(descriptor, count * stored.itemsize, offset * stored.itemsize)
        finally:
            os.close(descriptor)
        return np.frombuffer(content, dtype=stored, count=count).astype(np.int32, copy=False)


def stays_whole(lines: Numbers) -> npt.NDArray[np.bool_]:
    """Whether each of these rows of an index has a prompt or masked labels."""
    return np.logical_or(lines[:, 4] >= RowKind.WHOLE, lines[:, 3] < lines[:, 2] - 1)


def joined(pieces: Sequence[Sample]) -> Sample:
    if len(pieces) == 1:
        return pieces[0]
    tokens, labels = np.concatenate([each.tokens for each in pieces]), np.concatenate([each.labels for each in pieces])
    seams = [each.seams for each in pieces if each.seams is not None]
    return Sample(tokens, labels, np.concatenate(seams) if seams else None)


def content_of(files: dict[str, FileEntry]) -> dict[str, str]:
    """The hashes that identify the data. Kinds are not among them, so that it is the same data without any."""
    return {name: entry.sha256 for name, entry in files.items() if not name.endswith(".kinds")}


class Shards(TokenFiles):
    """The shards of one tokenized source, as the cache has them."""

    def __init__(self, folder: Path) -> None:
        self.manifest = ShardManifest.read(folder / SHARD_MANIFEST)
        shards = self.manifest.shards
        layout = {"labelled": self.manifest.labelled, "has_kinds": f"{shards[0].name}.kinds" in self.manifest.files}
        super().__init__(folder, [LaidOutShard.model_validate(dict(shard) | layout) for shard in shards])

    @property
    def content(self) -> dict[str, str]:
        """The hashes in the manifest. Its line numbers are left out: reformatting a file makes no other data."""
        return content_of(self.manifest.files)


class Corpus(ABC):
    size: int
    longest: int
    packed: bool
    """Whether its samples are windows of the longest length, give or take a row that stays whole at an edge."""
    fingerprint: str
    sides = 1
    """2 if each sample is a `Sample.pair`. An entry then counts both sides, and `longest` is the longest side."""
    varies = False
    """Whether its epochs have different samples."""

    @abstractmethod
    def entries(self, positions: Sequence[int]) -> list[Entry]:
        """Lengths and target counts, from the index."""

    @abstractmethod
    def read(self, entry: Entry) -> Sample: ...

    @property
    @abstractmethod
    def tokens(self) -> int: ...

    def in_epoch(self, epoch: int) -> "Corpus":
        """With that epoch's samples. Their entries can be read from any epoch's."""
        return self

    @property
    def basis(self) -> "Corpus":
        """If this is some sources of a corpus, or has them several times: that corpus."""
        return self

    def number_in_basis(self, number: int) -> int:
        return number

    def slabs(self) -> Iterator[list[Entry]]:
        """All entries, a bounded number at a time."""
        for start in range(0, self.size, _SLAB):
            yield self.entries(range(start, min(start + _SLAB, self.size)))

    def lengths(self) -> Ids:
        """Of all samples."""
        return np.fromiter((entry.length for slab in self.slabs() for entry in slab), INT32)

    def longest_sides(self) -> Ids:
        """For each sample, the length that --seq-len limits."""
        if self.sides == 1:
            return self.lengths()
        samples = (self.read(entry) for slab in self.slabs() for entry in slab)
        return np.fromiter((max(map(len, sample.documents())) for sample in samples), INT32)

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

    def seams(self, start: int, stop: int) -> Seams: ...

    def scan(self) -> Iterator[StoredRow]: ...


class TokenStream(Tokens, Protocol):
    @property
    def content(self) -> dict[str, str]:
        """The hashes of all that decides the tokens."""


class Windows(Corpus):
    """Plain ones, which know nothing of the documents in them."""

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

    def start_of(self, window: int) -> int:
        return window * self.longest

    def _span(self, window: int) -> tuple[int, int]:
        return window * self.longest, min((window + 1) * self.longest, self.stream.tokens)


def open_corpus(shards: Shards, seq_len: int) -> Corpus:
    return Windows(shards, seq_len) if shards.manifest.stats.packed else Rows(shards)


def fingerprint_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
