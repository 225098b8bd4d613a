"""Plain text and Markdown: a document for each file, read in pieces, or one for each line."""

import itertools
import re
from collections.abc import Iterator
from typing import TextIO

from plimsoll.data.reading.fields import BAD_BYTES, MAX_ROW_CHARACTERS, TOO_LONG, has_bad_bytes
from plimsoll.data.reading.rows import Origin, Reading, RowError, Text

_PIECE_CHARACTERS = 1 << 14
# Tokenizers split at a single space between two words anyway, so cutting there changes no token.
_LAST_WORD_BREAK = re.compile(r".*\w(?= \w)", re.DOTALL)
_UNDECODED = f"this line has {BAD_BYTES}"


def lines_of(text: TextIO) -> Iterator[tuple[int, str | None]]:
    """Numbered lines, with `None` for one that is too long."""
    for number in itertools.count(1):
        line = text.readline(MAX_ROW_CHARACTERS)
        if not line:
            return
        yield number, line if len(line) < MAX_ROW_CHARACTERS else None
        while len(line) == MAX_ROW_CHARACTERS and not line.endswith("\n"):
            line = text.readline(MAX_ROW_CHARACTERS)


def line_examples(text: TextIO, name: str) -> Iterator[Reading]:
    for number, line in lines_of(text):
        if line is None or has_bad_bytes(line):
            yield Origin(name, number), RowError(_UNDECODED if line else TOO_LONG)
        elif line.strip():
            yield Origin(name, number), Text(line.removesuffix("\n"))


def document_examples(text: TextIO, name: str) -> Iterator[Reading]:
    line, opens, pending = 1, True, text.read(_PIECE_CHARACTERS)
    while more := text.read(_PIECE_CHARACTERS):
        word_break = _LAST_WORD_BREAK.match(pending)
        cut = word_break.end() if word_break else len(pending)
        yield from _sound(Text(pending[:cut], opens=opens, closes=False), name, line)
        line, opens, pending = line + pending.count("\n", 0, cut), False, pending[cut:] + more
    yield from _sound(Text(pending, opens=opens), name, line)


def _sound(piece: Text, name: str, first_line: int) -> Iterator[Reading]:
    """The piece less its damaged lines, each of which is a broken row."""
    if has_bad_bytes(piece.text):
        lines = [line + "\n" for line in piece.text.split("\n")]
        damaged = [number for number, line in enumerate(lines) if has_bad_bytes(line)]
        yield from ((Origin(name, first_line + number), RowError(_UNDECODED)) for number in damaged)
        rest = "".join(itertools.filterfalse(has_bad_bytes, lines)).removesuffix("\n")
        piece = Text(rest, piece.opens, piece.closes)
    yield Origin(name, first_line), piece
