"""JSON rows, one at a time, however a file lays them out: one per line, in an array, or over several lines."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, Self, TextIO, TypeGuard

from plimsoll.data.reading.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    EveryField,
    Example,
    FieldNames,
    ParsedRow,
    PlainText,
    RowError,
    RowLocation,
    as_row,
)
from plimsoll.data.reading.schemas import ROWS_TO_RECOGNISE, RowSchema, recognise, schema_of, unrecognised
from plimsoll.errors import InputError

_BLOCK_CHARACTERS = 1 << 18
# Concatenated files leave byte-order marks between rows, and hand-edited ones stray commas.
_ROW_START = re.compile("[^\\s,\ufeff]")
_REMARKS = ("/", "#", "`")
"""A line that begins with one of these, outside any row, is a comment or a Markdown fence."""
_NO_SCHEMA = RowSchema((), lambda row: PlainText(""))
"""Of a file that has no object to apply a schema to."""
_CHAT_START = re.compile(r'\[\s*\{\s*"(?:role|from)"\s*:\s*"(?:system|user|human)"\s*,\s*"(?:content|value)"')
_TRAILING_COMMA = re.compile(r",\s*[}\]]")

Values = Iterator[tuple[RowLocation, object]]

JsonObject = dict[str, Any]


def json_examples(text: TextIO, name: str, chosen: FieldNames, schema: RowSchema | None = None) -> Iterator[ParsedRow]:
    """Unless `schema` is given, the first row with known fields decides it. Memory is bounded by the largest row."""
    values = _values(text, name, may_be_array=schema is None, may_be_chats=not chosen.are_given)
    if schema is None:
        values = _as_objects(values, name, chosen)
        values, schema = _look_for_schema(values, chosen)
    for origin, value in values:
        if value not in (None, {}):
            yield origin, _example(value, schema)


def is_a_row(line: str | bytes, chosen: FieldNames) -> bool:
    """Whether a line is one whole row with known fields, as in a file that can be cut at any line end."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and recognise(value, chosen) is not None


def schema_of_lines(text: TextIO, name: str, chosen: FieldNames) -> RowSchema:
    """That of all the parts of such a file."""
    return _look_for_schema(_values(text, name, may_be_array=False, may_be_chats=False), chosen)[1]


def _example(value: object, schema: RowSchema) -> Example | RowError:
    try:
        return value if isinstance(value, RowError) else schema.read(as_row(value))
    except RowError as error:
        return error


def _as_objects(values: Values, name: str, chosen: FieldNames) -> Values:
    """The rows of a file whose values are bare strings or lists of messages, or whose only value holds them all."""
    head = list(itertools.islice(values, 2))
    if len(head) == 1 and (table := _table_within(head[0][1], chosen)):
        return ((RowLocation(name, number, "row"), row) for number, row in enumerate(table, start=1))
    values = itertools.chain(head, values)
    if head and isinstance(head[0][1], str):
        return ((origin, {"text": value} if isinstance(value, str) else value) for origin, value in values)
    if head and isinstance(first := head[0][1], list) and _CHAT_START.match(json.dumps(first[:1])):
        return ((origin, {"messages": value} if isinstance(value, list) else value) for origin, value in values)
    return values


def _look_for_schema(values: Values, chosen: FieldNames) -> tuple[Values, RowSchema]:
    """The first row may be a header, or lack a field. It is then a broken row, and not the end of the file."""
    head: list[tuple[RowLocation, object]] = []

    def objects_ahead() -> Iterator[dict[str, Any]]:
        for origin, value in itertools.islice(values, ROWS_TO_RECOGNISE):
            head.append((origin, value))
            if isinstance(value, dict):
                yield value

    ahead = objects_ahead()
    for row in ahead:
        if schema := schema_of(row, itertools.chain([row], ahead), chosen):
            return itertools.chain(head, values), schema
    if objects := [(origin, value) for origin, value in head if isinstance(value, dict) and value]:
        raise unrecognised(*objects[0], chosen)
    if len(head) == ROWS_TO_RECOGNISE:
        raise InputError(f"{head[0][0]}: the rows are not JSON objects.", "Name the file .txt if it is plain text.")
    return iter(head), _NO_SCHEMA


def _values(text: TextIO, name: str, may_be_array: bool, may_be_chats: bool) -> Values:
    """Each value, or the `RowError` that stands in its place."""
    scanner, in_array = _JsonScanner(text), False
    origin = RowLocation(name, 0)
    while character := scanner.peek():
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
            origin = RowLocation(name, scanner.line, nth=origin.nth + 1 if scanner.line == origin.line else 1)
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


class _JsonScanner:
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


def _table_within(value: object, chosen: FieldNames) -> list[JsonObject] | None:
    """The rows of `{"data": [rows]}`, or of a table as pandas writes it. `None` for one row, or nothing known."""
    if not isinstance(value, dict) or not value:
        return None
    if table := _split(value):
        return table
    if isinstance(chosen, EveryField):
        return _items(value)
    if schema := recognise(value, chosen):
        return _columns_in_use(value, schema)
    # Rows with unknown fields count too where they are plainly rows, so that the error names their fields.
    indexed = list(value.values())
    if all(isinstance(each, dict) for each in indexed) and (recognise(indexed[0], chosen) or _are_numbers(value)):
        return indexed
    lists = {name: each for name, each in value.items() if _are_objects(each)}
    tables = [rows for rows in lists.values() if recognise(rows[0], chosen)]
    return tables[0] if len(tables) == 1 else None if tables else lists.get("data")


def _split(value: JsonObject) -> list[JsonObject] | None:
    names, rows = value.get("columns"), value.get("data")
    if not (isinstance(names, list) and isinstance(rows, list)):
        return None
    if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
        return None
    return [dict(zip(map(str, names), row, strict=True)) for row in rows]


def _columns_in_use(value: JsonObject, schema: RowSchema) -> list[JsonObject] | None:
    table = _transposed({name: column for name, column in value.items() if schema.uses(name)})
    if table is None or not isinstance(schema.read(as_row(value)), RowError):
        return None
    # A chat's messages are no column of chats.
    return None if any(isinstance(cell, dict) for row in table[:1] for cell in row.values()) else table


def _items(value: JsonObject) -> list[JsonObject] | None:
    """With no names to go by, the shape decides. However it is cut, every string ends up in some row."""
    parts = list(value.values())
    if all(isinstance(each, dict) for each in parts):
        return (_transposed(value) if _are_numbers(parts[0]) else None) or parts
    lists = [name for name, each in value.items() if _are_objects(each)]
    if len(lists) != 1 or recognise(value, FieldNames()):
        return _transposed(value)
    rest = {name: each for name, each in value.items() if name != lists[0] and not isinstance(each, int | float)}
    return [*value[lists[0]], rest]


def _transposed(value: JsonObject) -> list[JsonObject] | None:
    columns = [[*each.values()] if isinstance(each, dict) else each for each in value.values()]
    if not all(isinstance(each, list) and len(each) == len(columns[0]) for each in columns):
        return None
    return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _are_objects(value: object) -> TypeGuard[list[JsonObject]]:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _are_numbers(names: Iterable[str]) -> bool:
    return all(name.isdigit() for name in names)
