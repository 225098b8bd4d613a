"""JSON rows, one at a time, however a file lays them out: one per line, in an array, or over several lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from plimsoll.errors import InputError

MAX_ROW_CHARACTERS = 32 << 20
_BLOCK_CHARACTERS = 1 << 18
# Concatenated files leave byte-order marks between rows, and hand-edited ones stray commas.
_ROW_START = re.compile("[^\\s,\ufeff]")


def json_rows(file: TextIO, path: Path) -> Iterator[tuple[int, object]]:
    """Each row with the line that it starts on. Memory is bounded by the largest row."""
    scanner = _Scanner(file, path)
    in_array = False
    while character := scanner.peek():
        if character == ("]" if in_array else "["):
            in_array = not in_array
            scanner.skip_character()
        else:
            yield scanner.line, scanner.read_value()
    if in_array:
        raise InputError(
            f"{path}, line {scanner.line}: the file ends inside its JSON array.",
            "It looks cut off: copy it again, or close the array with `]`.",
        )


class _Scanner:
    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._decoder = json.JSONDecoder(strict=False)
        self._buffer, self._position = "", 0
        self.line = 1

    def peek(self) -> str:
        """The first character of what comes next, or nothing at the end of the file."""
        while not (match := _ROW_START.search(self._buffer, self._position)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match[0]

    def skip_character(self) -> None:
        self._advance(self._position + 1)

    def read_value(self) -> object:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                # A row that merely runs past the buffer fails within the length of an escape from its end.
                cut_short = error.pos >= len(self._buffer) - 12 or error.msg.startswith("Unterminated string")
                if not (cut_short and self._read_more()):
                    raise self._broken(f"not valid JSON ({error.msg.removesuffix(' at')})") from None
            except (RecursionError, ValueError):
                raise self._broken("nested too deeply, or has a number that is too long") from None
            else:
                self._advance(end)
                return value

    def _read_more(self) -> bool:
        pending = self._buffer[self._position :]
        if len(pending) >= MAX_ROW_CHARACTERS:
            raise self._broken(f"longer than {MAX_ROW_CHARACTERS:,} characters")
        block = self._file.read(max(_BLOCK_CHARACTERS, len(pending)))
        self._buffer, self._position = pending + block, 0
        return bool(block)

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _broken(self, reason: str) -> InputError:
        return InputError(f"{self._path}, line {self.line}: this row is {reason}.", "Mend the row, or remove it.")
