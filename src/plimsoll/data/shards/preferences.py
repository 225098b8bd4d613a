"""Preferences in shards. Each side is a stored row, and its `RowKind` says which side it is."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from plimsoll.data.shards.corpus import (
    INT32,
    Corpus,
    Entry,
    Ids,
    RowKind,
    Rows,
    Sample,
    Shards,
    StoredRow,
    fingerprint_of,
    joined,
)


def stored_sides(sample: Sample) -> list[tuple[Sample, RowKind]]:
    if len(sides := sample.documents()) == 2:
        return list(zip(sides, (RowKind.WHOLE, RowKind.REJECTED), strict=True))
    return [(sample, RowKind.WHOLE if sample.is_good else RowKind.BAD)]


class Pairs(Corpus):
    packed, sides = False, 2

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self.size, self.longest = shards.rows // 2, shards.manifest.stats.longest
        self.fingerprint = fingerprint_of(shards.content, "pairs")

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        return [Entry(pair, *self._shards.lines(2 * pair, 2)[:, 2:4].sum(0).tolist()) for pair in positions]

    def read(self, entry: Entry) -> Sample:
        spans = self._shards.lines(2 * entry.number, 2)[:, 1:3].tolist()
        return Sample.pair(*(self._shards.read(start, start + length) for start, length in spans))

    @property
    def tokens(self) -> int:
        return self._shards.tokens

    def lengths(self) -> Ids:
        lengths: Ids = Rows(self._shards).lengths().reshape(-1, 2).sum(1, dtype=INT32)
        return lengths

    def scan(self) -> Iterator[StoredRow]:
        sides = self._shards.scan()
        for number, both in enumerate(zip(sides, sides, strict=True)):
            pair = joined([Sample(side.tokens, cast(Ids, side.labels)) for side in both])
            yield StoredRow(number, pair.tokens, is_plain=False, labels=pair.labels)


class LabelledRows(Rows):
    """A pair is two of them."""

    def __init__(self, shards: Shards) -> None:
        super().__init__(shards)
        kinds = [entry.sha256 for name, entry in sorted(shards.manifest.files.items()) if name.endswith(".kinds")]
        self.fingerprint = fingerprint_of(shards.content, kinds, "labelled rows")

    def read(self, entry: Entry) -> Sample:
        _, start, length, _, kind = self._shards.lines(entry.number, 1)[0].tolist()
        return replace(self._shards.read(start, start + length), is_good=kind == RowKind.WHOLE)

    def count_good(self) -> int:
        return sum(int(np.count_nonzero(slab[:, 4] == RowKind.WHOLE)) for slab in self._shards.index())
