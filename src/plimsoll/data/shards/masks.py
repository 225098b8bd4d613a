"""Shards seen without the rows that a mask excludes. Reaching a position takes one binary search more.

A mask holds (row, start in the stream, length) for each excluded row, in order, as little-endian int64.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt

from plimsoll.data.shards.corpus import Corpus, Entry, Sample, TokenFiles, fingerprint_of, joined

Mask = npt.NDArray[np.int64]


def as_mask(lines: npt.ArrayLike = ()) -> Mask:
    """In order, and with each row once."""
    return np.unique(np.asarray(lines, dtype="<i8").reshape(-1, 3), axis=0)


def read_mask(path: Path) -> Mask:
    return np.fromfile(path, dtype="<i8").reshape(-1, 3)


class MaskedStream:
    """The tokens of the kept rows, end to end."""

    def __init__(self, files: TokenFiles, mask: Mask, content: dict[str, str]) -> None:
        self.files, self.mask, self.content = files, mask, content
        self._dropped = np.concatenate([[0], np.cumsum(mask[:, 2])])
        self.tokens = files.tokens - int(self._dropped[-1])
        # Where each run of kept tokens ends, counted in kept tokens.
        self._run_ends = np.append(mask[:, 1] - self._dropped[:-1], self.tokens)

    def read(self, start: int, stop: int) -> Sample:
        return joined([self.files.read(*span) for span in self._spans(start, stop)])

    def count_labels(self, start: int, stop: int) -> int:
        return sum(self.files.count_labels(*span) for span in self._spans(start, stop))

    def _spans(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        while start < stop:
            run = self._run_ends.searchsorted(start, side="right")
            end, dropped = min(stop, int(self._run_ends[run])), int(self._dropped[run])
            yield start + dropped, end + dropped
            start = end


class MaskedRows(Corpus):
    """The kept rows, truncated at `seq_len`. A row that truncation leaves without a target is left out too."""

    packed = False

    def __init__(self, stream: MaskedStream, seq_len: int) -> None:
        files, mask = stream.files, stream.mask
        self._files, self._seq_len = files, seq_len
        self.longest = self.truncated = self._tokens = 0
        excluded = [mask[:, 0]]
        for slab in files.index():
            first, stop = mask[:, 0].searchsorted([slab[0, 0], slab[-1, 0] + 1])
            excluded.append(self._survey(np.delete(slab, mask[first:stop, 0] - slab[0, 0], axis=0)))
        gaps = np.sort(np.concatenate(excluded))
        self._kept_before_gap = gaps - np.arange(len(gaps))
        self.size = files.rows - len(gaps)
        self.without_targets = len(gaps) - len(mask)
        self.fingerprint = fingerprint_of(stream.content, "rows", self.longest, self.size)

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        kept = np.asarray(positions, dtype=np.int64)
        return [self._entry(row) for row in (kept + self._kept_before_gap.searchsorted(kept, side="right")).tolist()]

    def read(self, entry: Entry) -> Sample:
        start, _ = self._files.locate(entry.number)
        return self._files.read(start, start + entry.length)

    @property
    def tokens(self) -> int:
        return self._tokens

    def _entry(self, row: int) -> Entry:
        start, entry = self._files.locate(row)
        return entry if entry.length <= self._seq_len else Entry(row, self._seq_len, self._targets_within(start))

    def _targets_within(self, start: int) -> int:
        return self._files.count_labels(start + 1, start + self._seq_len)

    def _survey(self, slab: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
        """Add a slab of the index to the totals, and give its rows that have no target."""
        rows, starts, lengths, targets = slab.T
        useful = targets > 0
        # Only a row with enough positions that are not targets to fill the length needs its labels read.
        for doubtful in np.flatnonzero(useful & (lengths - targets >= self._seq_len)):
            useful[doubtful] = self._targets_within(int(starts[doubtful])) > 0
        kept = np.minimum(lengths[useful], self._seq_len)
        self._tokens += int(kept.sum())
        self.longest = max(self.longest, int(kept.max(initial=0)))
        self.truncated += int(np.count_nonzero(lengths[useful] > self._seq_len))
        targetless: npt.NDArray[np.int64] = rows[~useful]
        return targetless
