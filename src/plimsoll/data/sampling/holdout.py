"""Dividing a corpus into what is trained on and what is not. Both sides read the same shards."""

import hashlib
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from plimsoll.data.sampling.documents import Documents, held_out_order
from plimsoll.data.shards.corpus import (
    BOUND,
    Corpus,
    Entry,
    Ids,
    Numbers,
    Sample,
    Windows,
    fingerprint_of,
)
from plimsoll.data.shards.excerpt import Excerpt, edges_around, edges_of
from plimsoll.data.shards.packing import DocumentWindows
from plimsoll.errors import InputError

_SLAB = 1 << 16


class _Part(Corpus):
    """Some samples of another corpus."""

    def __init__(self, whole: Corpus, size: int, *identity: object, other_part: Corpus | None = None) -> None:
        self._whole, self._other_part = whole, other_part
        self.size, self.longest, self.packed = size, whole.longest, whole.packed
        self.sides = whole.sides
        self.fingerprint = fingerprint_of(whole.fingerprint, *identity, size)

    @abstractmethod
    def _in_whole(self, positions: Numbers) -> Numbers: ...

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        return self._whole.entries(self._in_whole(np.asarray(positions, np.int64)).tolist())

    def read(self, entry: Entry) -> Sample:
        return self._whole.read(entry)

    @cached_property
    def tokens(self) -> int:
        if self._other_part is not None:
            return self._whole.tokens - self._other_part.tokens
        return sum(entry.length for slab in self.slabs() for entry in slab)

    def lengths(self) -> Ids:
        lengths = self._whole.lengths()
        slabs = (np.arange(start, min(start + _SLAB, self.size)) for start in range(0, self.size, _SLAB))
        return np.concatenate([lengths[self._in_whole(slab)] for slab in slabs])


class _Drawn(_Part):
    """A range of the order in which samples are held out."""

    def __init__(self, whole: Corpus, first: int, size: int, other_part: Corpus | None = None) -> None:
        super().__init__(whole, size, first, other_part=other_part)
        self._first, self._order = first, held_out_order(whole.size)

    def _in_whole(self, positions: Numbers) -> Numbers:
        return self._order.array_at(self._first + positions)

    def in_file_order(self) -> Corpus:
        if self._first:
            return _AllBut(self._whole, np.sort(self._order.array_at(np.arange(self._first))))
        return _Only(self._whole, np.sort(self._in_whole(np.arange(self.size))))


class _Only(_Part):
    def __init__(self, whole: Corpus, rows: Numbers) -> None:
        super().__init__(whole, len(rows), "only", _sha(rows))
        self._rows = rows

    def _in_whole(self, positions: Numbers) -> Numbers:
        return self._rows[positions]


class _AllBut(_Part):
    def __init__(self, whole: Corpus, rows: Numbers) -> None:
        super().__init__(whole, whole.size - len(rows), "all but", _sha(rows), other_part=_Only(whole, rows))
        self._kept_before = rows - np.arange(len(rows))

    def _in_whole(self, positions: Numbers) -> Numbers:
        return positions + self._kept_before.searchsorted(positions, side="right")


class RowRange(_Part):
    """The rows at some positions in a row."""

    def __init__(self, whole: Corpus, start: int, stop: int) -> None:
        super().__init__(whole, stop - start, "from", start)
        self._start = start

    def _in_whole(self, positions: Numbers) -> Numbers:
        return self._start + positions

    @cached_property
    def tokens(self) -> int:
        return int(self.lengths().sum())

    def lengths(self) -> Ids:
        return self._whole.lengths()[self._start : self._start + self.size].copy()

    @property
    def basis(self) -> Corpus:
        return self._whole


def in_file_order(rows: Corpus) -> Corpus:
    return rows.in_file_order() if isinstance(rows, _Drawn) else rows


def without(corpus: Corpus, documents: Documents) -> Corpus | None:
    """`None` if nothing is left."""
    if not len(documents):
        return corpus
    if isinstance(corpus, Windows):
        return _windows(corpus, edges_around(documents["start"], documents["length"], corpus.stream.tokens))
    rows = _rows_of(documents)
    return _AllBut(corpus, rows) if len(rows) < corpus.size else None


def hold_out(corpus: Corpus, documents: Documents, share: float) -> tuple[Corpus, Corpus]:
    """The samples to train on, and those of `documents` to validate on."""
    if not len(documents) or _divides_a_row(corpus, documents) or (training := without(corpus, documents)) is None:
        raise _nothing_left(share)
    if isinstance(corpus, Windows):
        if (validation := _windows(corpus, edges_of(documents["start"], documents["length"]))) is None:
            raise InputError(f"--val-frac {share:g} holds out a single token.", "Raise --val-frac.")
        return training, validation
    # Rows that have no copies are split and ordered as under every `split_version`, so such runs stay comparable.
    first_drawn = held_out_order(corpus.size).array_at(np.arange(_count(corpus, share)))
    if np.array_equal(np.sort(first_drawn), rows := _rows_of(documents)):
        return hold_out_samples(corpus, share)
    return training, _Only(corpus, rows)


def hold_out_samples(corpus: Corpus, share: float) -> tuple[Corpus, Corpus]:
    """With no regard for documents or copies, as under `split_version` 1."""
    held = _count(corpus, share)
    if held >= corpus.size:
        raise _nothing_left(share)
    validation = _Drawn(corpus, 0, held)
    return _Drawn(corpus, held, corpus.size - held, other_part=validation), validation


def hold_out_rows(corpus: Corpus, share: float) -> tuple[Corpus, Corpus]:
    """The rows that `hold_out_samples` drew when each was one sample, now with all their rounds."""
    row_of = np.cumsum([not each.is_round for each in corpus.scan()]) - 1
    if (rows := int(row_of[-1]) + 1) == corpus.size:
        return hold_out_samples(corpus, share)
    drawn = held_out_order(rows).array_at(np.arange(max(1, round(share * rows))))
    held = np.flatnonzero(np.isin(row_of, drawn))
    return _AllBut(corpus, held), _Only(corpus, held)


def _rows_of(documents: Documents) -> Numbers:
    counts = documents["rows"]
    rows: Numbers = np.repeat(documents["number"] - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
    return rows


def _divides_a_row(corpus: Corpus, documents: Documents) -> bool:
    """One that stays whole. Only of a single document is the end held out however short it is."""
    start = int(documents["start"][0])
    return isinstance(corpus, DocumentWindows) and corpus.stream.seams(start, start + 1)[0] == BOUND


def _count(corpus: Corpus, share: float) -> int:
    return max(1, round(share * corpus.size))


def _windows(corpus: Windows, edges: Numbers) -> Windows | None:
    excerpt = Excerpt(corpus.stream, edges, corpus.stream.content | {"excerpt": _sha(edges)})
    return type(corpus)(excerpt, corpus.longest) if excerpt.tokens > 1 else None


def _sha(numbers: Numbers) -> str:
    return hashlib.sha256(numbers.astype("<i8").tobytes()).hexdigest()


def _nothing_left(share: float) -> InputError:
    return InputError(
        f"--val-frac {share:g} leaves nothing to train on, since a row is held out with all its copies.",
        "Lower --val-frac, or use more data. If the rows differ only beyond --seq-len, raise that.",
    )
