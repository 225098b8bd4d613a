"""JSON rows, one at a time, however a file lays them out: one per line, in an array, or over several lines."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, Self, TextIO

from plimsoll.data.reading.fields import MAX_ROW_CHARACTERS, TOO_LONG, as_row
from plimsoll.data.reading.json_tables import table_within
from plimsoll.data.reading.layouts import ROWS_TO_RECOGNISE, Layout, layout_of, recognise, unrecognised
from plimsoll.data.reading.rows import Example, FieldNames, Origin, Reading, RowError, Text
from plimsoll.errors import InputError

_BLOCK_CHARACTERS = 1 << 18
# Concatenated files leave byte-order marks between rows, and hand-edited ones stray commas.
_ROW_START = re.compile("[^\\s,\ufeff]")
_REMARKS = ("/", "#", "`")
"""A line that begins with one of these, outside any row, is a comment or a Markdown fence."""
_NO_LAYOUT = Layout((), lambda row: Text(""))
"""Of a file that has no object to apply a layout to."""
_CHAT_START = re.compile(r'\[\s*\{\s*"(?:role|from)"\s*:\s*"(?:system|user|human)"\s*,\s*"(?:content|value)"')
_TRAILING_COMMA = re.compile(r",\s*[}\]]")

Values = Iterator[tuple[Origin, object]]


def json_examples(text: TextIO, name: str, chosen: FieldNames, layout: Layout | None = None) -> Iterator[Reading]:
    """Unless `layout` is given, the first row with known fields decides it. Memory is bounded by the largest row."""
    values = _values(text, name, may_be_array=layout is None, may_be_chats=not chosen.are_given)
    if layout is None:
        values = _as_objects(values, name, chosen)
        values, layout = _look_for_layout(values, chosen)
    for origin, value in values:
        if value not in (None, {}):
            yield origin, _example(value, layout)


def is_a_row(line: str | bytes, chosen: FieldNames) -> bool:
    """Whether a line is one whole row with known fields, as in a file that can be cut at any line end."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and recognise(value, chosen) is not None


def layout_of_lines(text: TextIO, name: str, chosen: FieldNames) -> Layout:
    """That of all the parts of such a file."""
    return _look_for_layout(_values(text, name, may_be_array=False, may_be_chats=False), chosen)[1]


def _example(value: object, layout: Layout) -> Example | RowError:
    try:
        return value if isinstance(value, RowError) else layout.read(as_row(value))
    except RowError as error:
        return error


def _as_objects(values: Values, name: str, chosen: FieldNames) -> Values:
    """The rows of a file whose values are bare strings or lists of messages, or whose only value holds them all."""
    head = list(itertools.islice(values, 2))
    if len(head) == 1 and (table := table_within(head[0][1], chosen)):
        return ((Origin(name, number, "row"), row) for number, row in enumerate(table, start=1))
    values = itertools.chain(head, values)
    if head and isinstance(head[0][1], str):
        return ((origin, {"text": value} if isinstance(value, str) else value) for origin, value in values)
    if head and isinstance(first := head[0][1], list) and _CHAT_START.match(json.dumps(first[:1])):
        return ((origin, {"messages": value} if isinstance(value, list) else value) for origin, value in values)
    return values


def _look_for_layout(values: Values, chosen: FieldNames) -> tuple[Values, Layout]:
    """The first row may be a header, or lack a field. It is then a broken row, and not the end of the file."""
    head: list[tuple[Origin, object]] = []

    def objects_ahead() -> Iterator[dict[str, Any]]:
        for origin, value in itertools.islice(values, ROWS_TO_RECOGNISE):
            head.append((origin, value))
            if isinstance(value, dict):
                yield value

    ahead = objects_ahead()
    for row in ahead:
        if layout := layout_of(row, itertools.chain([row], ahead), chosen):
            return itertools.chain(head, values), layout
    if objects := [(origin, value) for origin, value in head if isinstance(value, dict) and value]:
        raise unrecognised(*objects[0], chosen)
    if len(head) == ROWS_TO_RECOGNISE:
        raise InputError(f"{head[0][0]}: the rows are not JSON objects.", "Name the file .txt if it is plain text.")
    return iter(head), _NO_LAYOUT


def _values(text: TextIO, name: str, may_be_array: bool, may_be_chats: bool) -> Values:
    """Each value, or the `RowError` that stands in its place."""
    scanner, in_array = _Scanner(text), False
    while character := scanner.peek():
        origin = Origin(name, scanner.line)
        # A list of messages is one row, and no array of rows.
        if character == "[" and not in_array and may_be_chats and scanner.is_at(_CHAT_START):
            may_be_array = False
        if character == ("]" if in_array else "[") and may_be_array:
            in_array = not in_array
            scanner.skip_character()
        elif character in _REMARKS:
            scanner.skip_line()
        else:
            may_be_array = in_array
            value = scanner.read_value()
            yield origin, value
            if isinstance(value, RowError) and not scanner.skip_row() and in_array:
                raise InputError(f"{origin}: {value}, and no row can be found after it.", "Mend the row.")
    if in_array:
        raise InputError(
            f"{name}, line {scanner.line}: the file ends inside its JSON array.",
            "It looks cut off: copy it again, or close the array with `]`.",
        )


class _Decimal(float):
    """As text, it is what the file says: `2.50`, not `2.5`."""

    _written: str

    def __new__(cls, written: str) -> Self:
        number = super().__new__(cls, written)
        number._written = written
        return number

    def __str__(self) -> str:
        return self._written


class _Scanner:
    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._decoder = json.JSONDecoder(strict=False, parse_float=_Decimal)
        self._buffer, self._position, self._indent = "", 0, 0
        self.line = 1

    def peek(self) -> str:
        """The first character of what comes next, or nothing at the end of the file."""
        while not (match := _ROW_START.search(self._buffer, self._position)):
            if not self._read_more(keep_line_end=True):
                return ""
        if (line_end := self._buffer.rfind("\n", self._position, match.start())) >= 0:
            self._indent = match.start() - line_end - 1
        self._advance(match.start())
        return match[0]

    def is_at(self, pattern: re.Pattern[str]) -> bool:
        return pattern.match(self._buffer, self._position) is not None

    def skip_character(self) -> None:
        self._advance(self._position + 1)

    def skip_line(self) -> None:
        self._skip_to(re.compile("\n"))

    def skip_row(self) -> bool:
        """Go to the next line that could begin a row, being indented no further than this one. Is there one?"""
        return self._skip_to(re.compile(rf"\n[ \t]{{0,{self._indent}}}[^\s}}\]]"))

    def read_value(self) -> object:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                # A row that merely runs past the buffer fails within the length of an escape from its end.
                cut_short = error.pos >= len(self._buffer) - 12 or error.msg.startswith("Unterminated string")
                if cut_short and len(self._buffer) - self._position >= MAX_ROW_CHARACTERS:
                    return RowError(TOO_LONG)
                if not (self._drop_trailing_comma(error.pos) or (cut_short and self._read_more())):
                    return RowError(f"this row is not valid JSON ({error.msg.removesuffix(' at')})")
            except (RecursionError, ValueError):
                return RowError("this row is nested too deeply, or has a number that is too long")
            else:
                self._advance(end)
                return value

    def _drop_trailing_comma(self, failed_at: int) -> bool:
        """People leave one after the last item. Python blames the comma or the bracket, depending on its version."""
        comma = self._buffer.rfind(",", self._position, failed_at + 1)
        if comma < 0 or not (match := _TRAILING_COMMA.match(self._buffer, comma)) or match.end() <= failed_at:
            return False
        self._buffer = f"{self._buffer[:comma]} {self._buffer[comma + 1 :]}"
        return True

    def _skip_to(self, pattern: re.Pattern[str]) -> bool:
        while not (match := pattern.search(self._buffer, self._position)):
            if not self._read_more(keep_line_end=True):
                self._advance(len(self._buffer))
                return False
        self._advance(match.start())
        return True

    def _read_more(self, keep_line_end: bool = False) -> bool:
        """With `keep_line_end`, what is pending is dropped, but for a last line end and the indent after it."""
        if keep_line_end:
            line_end = self._buffer.rfind("\n", max(self._position, len(self._buffer) - 256))
            self._advance(line_end if line_end >= 0 else len(self._buffer))
        pending = self._buffer[self._position :]
        block = self._text.read(max(_BLOCK_CHARACTERS, len(pending)))
        self._buffer, self._position = pending + block, 0
        return bool(block)

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position
