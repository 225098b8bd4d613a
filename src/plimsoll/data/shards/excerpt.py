"""A stream of tokens less some spans: rows that are masked, held out or truncated."""

from collections.abc import Iterator

import numpy as np

from plimsoll.data.shards.corpus import BEGINS, Numbers, Sample, Seams, StoredRow, Tokens, joined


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

    def seams(self, start: int, stop: int) -> Seams:
        """What follows a gap begins anew."""
        seams = np.concatenate([self._whole.seams(*span) for span in self._spans(start, stop)])
        first, last = self._ends.searchsorted([start, stop])
        seams[self._ends[first:last] - start] = BEGINS
        return seams

    def scan(self) -> Iterator[StoredRow]:
        """The rows that begin within a span, up to its end."""
        start = 0
        for row in self._whole.scan():
            if (edge := self._edges.searchsorted(start, side="right")) % 2:
                room = self._edges[edge] - start
                yield row if len(row.tokens) <= room else row._replace(tokens=row.tokens[:room])
            start += len(row.tokens)

    def position_of(self, stored: int) -> int:
        edges = self._edges.clip(max=position_in(self._whole, stored))
        return int((edges[1::2] - edges[::2]).sum())

    def _spans(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        while start < stop:
            span = self._ends.searchsorted(start, side="right")
            end, shift = min(stop, int(self._ends[span])), int(self._edges[2 * span + 1] - self._ends[span])
            yield start + shift, end + shift
            start = end


def position_in(stream: Tokens, stored: int) -> int:
    """How many of the first `stored` tokens of the shards are in `stream`."""
    return stream.position_of(stored) if isinstance(stream, Excerpt) else stored


def edges_of(starts: Numbers, lengths: Numbers) -> Numbers:
    return np.column_stack([starts, starts + lengths]).ravel()


def edges_around(starts: Numbers, lengths: Numbers, tokens: int) -> Numbers:
    """Of all that lies outside those spans."""
    return np.concatenate([[0], edges_of(starts, lengths), [tokens]])
