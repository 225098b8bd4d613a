"""The samples of each source, in a corpus that has several end to end: repeated --data, or a mix.

It is divided only after rows were held out or left out, so its sources together have exactly its tokens and targets.
"""

import bisect
import itertools
from collections.abc import Sequence

from plimsoll.data.sampling.holdout import RowRange, in_file_order
from plimsoll.data.shards.corpus import Corpus, Entry, Sample, SourceEnd, Windows, fingerprint_of
from plimsoll.data.shards.excerpt import position_in


def by_source(corpus: Corpus, ends: Sequence[SourceEnd]) -> list[Corpus]:
    """One for each of `ends`, and empty where nothing of a source is left."""
    if isinstance(corpus, Windows):
        edges = [min(position_in(corpus.stream, end.tokens), corpus.tokens) for end in ends]
        return [_WindowsWithin(corpus, *span) for span in itertools.pairwise([0, *edges])]
    rows = in_file_order(corpus)

    def number_at(position: int) -> int:
        return rows.entries([position])[0].number

    edges = [bisect.bisect_left(range(rows.size), end.rows // rows.sides, key=number_at) for end in ends]
    return [RowRange(rows, *span) for span in itertools.pairwise([0, *edges])]


class _WindowsWithin(Corpus):
    """A window that two sources share is divided where the second begins. That is never within a document."""

    packed = True

    def __init__(self, windows: Windows, start: int, stop: int) -> None:
        self._windows, self._start, self._stop = windows, start, stop
        self.longest, self.fingerprint = windows.longest, fingerprint_of(windows.fingerprint, "within", start, stop)
        self._numbers = range(0)
        # A piece of one token has nothing to predict.
        if stop > start + 1:
            self._numbers = range(self._window_at(start + 1), self._window_at(stop - 2) + 1)
        self.size = len(self._numbers)

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        entries = self._windows.entries([self._numbers[each] for each in positions])
        return [self.read(each).entry(each.number) if self._is_shared(each) else each for each in entries]

    def read(self, entry: Entry) -> Sample:
        window = self._windows.read(entry)
        if not self._is_shared(entry):
            return window
        first = self._windows.start_of(entry.number)
        return window.part(max(0, self._start - first), self._stop - first)

    @property
    def tokens(self) -> int:
        return self._stop - self._start

    def _is_shared(self, entry: Entry) -> bool:
        return entry.number in (self._numbers[0], self._numbers[-1])

    def _window_at(self, token: int) -> int:
        number = min(token // self.longest, self._windows.size - 1)
        return number - (self._windows.start_of(number) > token)
