"""Tokenized rows on disk.

A shard is a `.tokens` file, an `.index` file and, if its labels are not simply its tokens, a `.labels` file. All hold
little-endian int32: one for each token, or (start, length, targets) for each row. A mix may store its tokens as uint16.
"""

import bisect
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, Literal, Self

import numpy as np
import numpy.typing as npt

from plimsoll.data.rows import IGNORE
from plimsoll.data.sample import Entry, Ids, Sample
from plimsoll.store.records import FileEntry, Frozen, Record, RelativePath

SHARD_MANIFEST = "shards.json"
_SHARD_TOKENS = 1 << 26
_INT32 = np.dtype("<i4")
_INDEX_FIELDS = 3
_INDEX_SLAB = 1 << 16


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


class Census(Frozen):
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
    census: Census


class ShardWriter:
    def __init__(self, folder: Path, labelled: bool) -> None:
        self._folder = folder
        self._labelled = labelled
        self._shards: list[Shard] = []
        self._open_files = ExitStack()
        self._files: dict[str, BinaryIO] = {}
        self._rows = self._tokens = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open_files.close()

    def add(self, sample: Sample) -> None:
        self._append("index", np.array([self._tokens, len(sample), len(sample.targets)], dtype=np.int32))
        self._append("tokens", sample.tokens)
        if self._labelled:
            self._append("labels", sample.labels)
        self._rows += 1
        self._tokens += len(sample)
        if self._tokens >= _SHARD_TOKENS:
            self._close_shard()

    def finish(self, census: Census) -> None:
        self._close_shard()
        files = {path.name: FileEntry.of(path) for path in sorted(self._folder.iterdir())}
        manifest = ShardManifest(labelled=self._labelled, shards=self._shards, files=files, census=census)
        (self._folder / SHARD_MANIFEST).write_bytes(manifest.to_bytes())

    @property
    def _name(self) -> str:
        return f"shard-{len(self._shards):05d}"

    def _append(self, kind: str, values: Ids) -> None:
        if kind not in self._files:
            self._files[kind] = self._open_files.enter_context((self._folder / f"{self._name}.{kind}").open("wb"))
        self._files[kind].write(values.astype(_INT32).tobytes())

    def _close_shard(self) -> None:
        self._open_files.close()
        if self._rows:
            self._shards.append(Shard(name=self._name, rows=self._rows, tokens=self._tokens))
        self._files, self._rows, self._tokens = {}, 0, 0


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

    def index(self) -> Iterator[npt.NDArray[np.int64]]:
        """(row, start in the stream, length, targets) for all rows, a bounded number at a time."""
        for shard, (first, stop) in enumerate(itertools.pairwise(self._first_row)):
            for row in range(first, stop, _INDEX_SLAB):
                count = min(_INDEX_SLAB, stop - row)
                lines = self._read(shard, "index", (row - first) * _INDEX_FIELDS, count * _INDEX_FIELDS)
                slab = np.column_stack([np.arange(row, row + count), lines.reshape(count, -1)]).astype(np.int64)
                slab[:, 1] += self._first_token[shard]
                yield slab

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
        stored = np.dtype(self._shards[shard].token_type) if kind == "tokens" else _INT32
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
    """The shards of one tokenized source, as `ShardWriter` left them."""

    def __init__(self, folder: Path) -> None:
        self.manifest = ShardManifest.read(folder / SHARD_MANIFEST)
        labelled = self.manifest.labelled
        super().__init__(folder, [LaidOutShard(**dict(shard), labelled=labelled) for shard in self.manifest.shards])

    @property
    def content(self) -> dict[str, str]:
        """The hashes in the manifest. Its line numbers are left out: reformatting a file makes no other data."""
        return {name: entry.sha256 for name, entry in self.manifest.files.items()}
