"""Windows that know where their documents begin, and that divide no row which has a prompt or masked labels.

Window `n` is still the tokens from `n * seq_len` on, so any costs the same to reach. But a row that stays whole belongs
to the window of its first token, which is then longer by what the next one is shorter.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from plimsoll.config.units import counted
from plimsoll.data.shards.corpus import (
    Corpus,
    Entry,
    Numbers,
    Sample,
    Shards,
    TokenFiles,
    TokenStream,
    Windows,
    fingerprint_of,
    stays_whole,
)
from plimsoll.data.shards.excerpt import Excerpt, edges_around
from plimsoll.data.shards.mix import Mask, MaskedStream, as_mask
from plimsoll.errors import InputError

log = logging.getLogger(__name__)


class DocumentWindows(Windows):
    def __init__(self, stream: TokenStream, seq_len: int) -> None:
        """No row that stays whole is longer than `seq_len`."""
        super().__init__(stream, seq_len)
        self.fingerprint = fingerprint_of(self.fingerprint, "documents")
        self.size = -(-stream.tokens // self.longest)
        self.size -= self.size > 1 and len(self._window(self.size - 1)) < 2

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        return [self._window(number).entry(number) for number in positions]

    def read(self, entry: Entry) -> Sample:
        return self._window(entry.number)

    @cached_property
    def tokens(self) -> int:
        start, stop = self._reach(self.size - 1)
        return start + min(stop - start, self._read(start, stop).edge_from(self.longest))

    def start_of(self, window: int) -> int:
        return window * self.longest + self._read(*self._reach(window)).edge_from(0)

    def _window(self, number: int) -> Sample:
        return self._read(*self._reach(number)).window(0, self.longest)

    def _reach(self, number: int) -> tuple[int, int]:
        return number * self.longest, min((number + 2) * self.longest, self.stream.tokens)

    def _read(self, start: int, stop: int) -> Sample:
        return replace(self.stream.read(start, stop), seams=self.stream.seams(start, stop))


def by_document(corpus: Corpus, name: str) -> Corpus:
    """Plain windows of a cache or a mix, with their documents kept apart. Rows are that already."""
    if not isinstance(corpus, Windows):
        return corpus
    (files, mask), seq_len = _stored(corpus), corpus.longest
    long = _whole_rows(files, mask, longer_than=seq_len)
    if not len(long):
        return DocumentWindows(corpus.stream, seq_len)
    starts, lengths = long[:, 1], long[:, 2]
    kept = seq_len * np.array([files.count_labels(start + 1, start + seq_len) > 0 for start in starts.tolist()])
    gaps = as_mask(np.concatenate([mask, np.column_stack([long[:, 0], starts + kept, lengths - kept])]))
    stream = Excerpt(files, edges_around(gaps[:, 1], gaps[:, 2], files.tokens), corpus.stream.content)
    if stream.tokens < 2:
        raise InputError(f"No row of {name} has a target token within --seq-len {seq_len}.", "Raise --seq-len.")
    cut = f"{name}: --seq-len {seq_len} truncates {counted(len(long), 'row')} with a prompt"
    lost = np.count_nonzero(kept == 0)
    log.warning("%s.", cut + f", and leaves out {lost:,} of them, for having no target within it" * bool(lost))
    return DocumentWindows(stream, seq_len)


def longest_whole_row(windows: Windows) -> int:
    """The --seq-len at which `by_document` truncates nothing."""
    return int(_whole_rows(*_stored(windows), longer_than=windows.longest)[:, 2].max(initial=windows.longest))


def _stored(windows: Windows) -> tuple[TokenFiles, Mask]:
    if isinstance(windows.stream, MaskedStream):
        return windows.stream.files, windows.stream.mask
    assert isinstance(windows.stream, Shards)
    return windows.stream, as_mask()


def _whole_rows(files: TokenFiles, mask: Mask, longer_than: int) -> Numbers:
    lines = np.concatenate([slab[stays_whole(slab) & (slab[:, 2] > longer_than)] for slab in files.index()])
    return np.compress(~np.isin(lines[:, 0], mask[:, 0]), lines, axis=0)
