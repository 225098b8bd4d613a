"""Where a row comes from, and what becomes of one that cannot be used."""

from dataclasses import dataclass
from typing import NamedTuple

from plimsoll.data.rows import Example
from plimsoll.errors import InputError


class Origin(NamedTuple):
    file: str
    line: int
    unit: str = "line"
    """What `line` counts, from 1: "row" where a file has no lines, as in Parquet."""

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"


class RowError(Exception):
    """A row cannot be used. Whoever knows the row's origin passes it to `BrokenRows`."""


Reading = tuple[Origin, Example | RowError]
"""What a reader makes of one row."""


@dataclass
class BrokenRows:
    """Stops at a broken row, or counts it if the user chose to skip them."""

    skip: bool = False
    count: int = 0
    first: str | None = None

    def add(self, origin: Origin, error: RowError) -> None:
        problem = f"{origin}: {error}"
        if not self.skip:
            raise InputError(f"{problem}.", "Mend the row, or leave such rows out with --skip-broken-rows.") from None
        self.count += 1
        self.first = self.first or problem
