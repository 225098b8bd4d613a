"""A test file that is left out by its name stays held out only if the other files do not have its rows too."""

import hashlib
import itertools
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace

from plimsoll.data.reading.rows import BrokenRows, Example, RowLocation
from plimsoll.data.reading.source import Listing
from plimsoll.errors import InputError

_ROWS_OF_A_PART = 100_000
_FIX = "Remove such copies, or give --val-data {}, which leaves them out. To train on them, give --data-split train."


def require_no_held_out_rows(training: Listing, is_read_in_part: bool, fix: str = _FIX) -> None:
    """Leaving the copies out instead would make a run's samples depend on files that it was never given."""
    if not (held := dict(_held_out_rows(training))):
        return
    with closing(training.examples(BrokenRows(skip=True))) as rows:
        for origin, example in itertools.islice(rows, _ROWS_OF_A_PART if is_read_in_part else None):
            if twin := held.get(_key(example)):
                raise InputError(
                    f"{origin} would be trained on, and is a copy of {twin}, which is held out.",
                    fix.format(twin.file),
                )


def _held_out_rows(training: Listing) -> Iterator[tuple[bytes, RowLocation]]:
    source = replace(training.source, is_trained_on=False, max_rows=None)
    named = {file.identity for file in training.files}
    for file in (each for each in training.held_out if each.identity not in named):
        # A test file may lack the answers, and then has no row that training could have.
        with suppress(InputError):
            for origin, example in Listing(source, [file]).examples(BrokenRows(skip=True)):
                if example.plain_text.strip():
                    yield _key(example), origin


def _key(example: Example) -> bytes:
    return hashlib.blake2b(example.plain_text.encode(errors="surrogatepass"), digest_size=12).digest()
