"""Where a stream is, in a form that a cursor can hold. It has nothing of ranks, buffers or library versions."""

from plimsoll.data.encoding.fitting import RowCounts
from plimsoll.storage.files import Frozen


class Lane(Frozen):
    """How far one of the open files has been read."""

    file: int
    """Its place in the epoch's order of files."""
    parts_done: int = 0
    rows_done: int = 0
    """Of the part after those."""


class Copies(Frozen):
    """The copies of validation rows that have been left out."""

    rows: int = 0
    checksum: int = 0

    def plus(self, keys: list[int]) -> "Copies":
        return Copies(rows=self.rows + len(keys), checksum=(self.checksum + sum(keys)) % 2**53)


class StreamPosition(Frozen):
    """All that decides a pool's samples, given the data and the seed."""

    epoch: int = 0
    pool: int = 0
    files_begun: int = 0
    lanes: tuple[Lane, ...] = ()
    remainder: str = ""
    """The tokens, labels and any seams, in Base64, that were too few for another window of the pool before."""
    losses: RowCounts = RowCounts()
    copies: Copies = Copies()
    """Of the first epoch."""


class StreamState(Frozen):
    bookmark: StreamPosition = StreamPosition()
    taken: int = 0
    """How many of that pool's samples have been used."""
    pool_sha: str | None = None
    """Of all its samples, once any have been used."""
