"""CSV and TSV as spreadsheets save them. Every cell is text: `NA`, `null` and `007` stay what they are."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TextIO

from plimsoll.data.reading.headers import HEAD_LINES, Header, choose_header
from plimsoll.data.reading.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    EveryField,
    Example,
    FieldNames,
    ParsedRow,
    RowError,
    RowLocation,
    key,
    lines_of,
    structure,
)
from plimsoll.data.reading.schemas import ROWS_TO_RECOGNISE, WHOLE_ROW, RowSchema, schema_of
from plimsoll.errors import InputError

_MOST_COLUMNS = 1 << 14
_SEPARATORS = (",", ";", "\t", "|")
_NO_SEPARATOR = "\x1f"
"""For a single column. Which character its writer would have quoted cannot be known, and none separates anything."""
_EXCEL_HINT = re.compile(r'"?sep=."?\s*', re.IGNORECASE)
_NAME = re.compile(r"\s*[\w.:-]*( [\w.:-]+)?\s*")

Line = tuple[int, str | None]
Cells = list[str]
NumberedCells = tuple[int, Cells | RowError]


class FaultyCell(str):
    """Says what is wrong with a cell. It spoils its row only if its column is used."""


def table_examples(text: TextIO, name: str, chosen: FieldNames, is_strict: bool) -> Iterator[ParsedRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = lines_of(text)
    head = list(itertools.islice(lines, HEAD_LINES))
    candidates = list(_possible_headers(head, name))
    # Lines that are too long are no candidates, and so would pass for a title.
    start = candidates[0].place.line if candidates else len(head)
    yield from ((RowLocation(name, number), RowError(TOO_LONG)) for number, line in head[:start] if line is None)
    if not candidates:
        return
    if len(candidates[0].names) > _MOST_COLUMNS:
        raise InputError(f"{candidates[0].place} has over {_MOST_COLUMNS:,} columns.", "Keep those to train on.")
    if isinstance(chosen, EveryField):
        yield from whole_rows(_Records(itertools.chain(head[start - 1 :], lines), candidates[0]), candidates[0])
        return
    header, schema = choose_header(candidates, chosen, is_strict)
    records = _Records(itertools.chain(head[header.place.line :], lines), header)
    yield from examples_under(header, schema, iter(records), chosen)


def examples_under(
    header: Header, schema: RowSchema, records: Iterator[NumberedCells], chosen: FieldNames
) -> Iterator[ParsedRow]:
    keys = [key(each) for each in header.names]
    first = list(itertools.islice(records, ROWS_TO_RECOGNISE))
    rows = (dict(zip(keys, cells, strict=False)) for _, cells in first if not isinstance(cells, RowError))
    schema = schema_of(keys, rows, chosen) or schema
    if twice := next((each for each in keys if each in schema.needs and keys.count(each) > 1), None):
        raise InputError(f"{header.place}: two columns are called `{twice}`.", "Rename one of them.")
    file, unit = header.place.file, header.place.unit
    for line, cells in itertools.chain(first, records):
        if isinstance(cells, RowError):
            yield RowLocation(file, line, unit), cells
        elif not _is_filler(cells, header):
            yield RowLocation(file, line, unit), _example(keys, cells, schema)


def _example(keys: list[str], cells: Cells, schema: RowSchema) -> Example | RowError:
    if any(cell.strip() for cell in cells[len(keys) :]):
        return RowError(f"this row has {len(cells)} cells under a header of {len(keys)}: a cell may lack its quotes")
    for name, cell in zip(keys, cells, strict=False):
        if isinstance(cell, FaultyCell) and schema.uses(name):
            return RowError(cell)
    return schema.read(dict(zip(keys, map(_messages_or_text, cells), strict=False)))


def whole_rows(records: Iterable[NumberedCells], first: Header) -> Iterator[ParsedRow]:
    """There may be no header, as in MMLU's files. A first line is taken for one only if it has no text to lose."""
    has_header = all(_NAME.fullmatch(each) for each in first.names)
    keys = [key(each) for each in first.names]
    for line, cells in records:
        place = first.place._replace(line=line)
        if isinstance(cells, RowError):
            yield place, cells
        elif "".join(cells).strip() and not (has_header and place == first.place):
            names = keys if has_header and len(set(keys)) == len(cells) == len(keys) else map(str, range(len(cells)))
            yield place, WHOLE_ROW.read(dict(zip(names, map(structure, cells), strict=True)))


def _messages_or_text(cell: str) -> object:
    """A table has no other way to hold a chat. Any other cell that happens to be JSON stays text."""
    turns = structure(cell) if cell.startswith("[") else None
    if not (isinstance(turns, list) and turns and isinstance(turns[0], dict)):
        return cell
    return turns if turns[0].keys() >= {"role", "content"} or turns[0].keys() >= {"from", "value"} else cell


def _is_filler(cells: list[str], header: Header) -> bool:
    """An empty row, the end of a Markdown fence, or the header again where files were joined end to end."""
    return "".join(cells).strip() in ("", "```") or [cell.lstrip("\ufeff") for cell in cells] == header.names


def _possible_headers(lines: Iterable[Line], name: str) -> Iterator[Header]:
    for number, line in lines:
        if not line or not line.strip() or _EXCEL_HINT.fullmatch(line):
            continue
        splits = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True)) for each in _SEPARATORS}
        separator = max(splits, key=lambda each: len(splits[each]))
        names = splits[separator]
        place = RowLocation(name, number)
        yield Header(place, names, separator if len(names) > 1 else _NO_SEPARATOR, f"{separator} " in line)


class _Records:
    """The cells of each record. A quote that does not close as it should spoils one line, and not those after it."""

    def __init__(self, lines: Iterator[Line], header: Header) -> None:
        self._lines, self._header = lines, header
        self._taken: list[Line] = []
        self._returned: deque[Line] = deque()

    def __iter__(self) -> Iterator[NumberedCells]:
        separator, is_padded = self._header.separator, self._header.is_padded
        while True:
            self._taken = []
            cells: list[str] | RowError | None
            try:
                reader = csv.reader(self._feed(), delimiter=separator, skipinitialspace=is_padded, strict=True)
                cells = next(reader, None)
                if cells is not None and self._joins_whole_cells(cells):
                    raise RowError("the quotes are part of the text")
            except (csv.Error, RowError) as error:
                self._returned.extendleft(reversed(self._taken[1:]))
                cells = self._without_quoting(self._taken[0][1], error)
            if cells is None:
                return
            yield self._taken[0][0], cells

    def _feed(self) -> Iterator[str]:
        size = 0
        while line := (self._returned.popleft() if self._returned else next(self._lines, None)):
            self._taken.append(line)
            if line[1] is None or (size := size + len(line[1])) > MAX_ROW_CHARACTERS:
                raise RowError(TOO_LONG)
            yield line[1]

    def _joins_whole_cells(self, cells: list[str]) -> bool:
        """In a TSV with no quoting, a cell may begin with a quote and a later one end with one."""
        width = len(self._header.names)
        if self._header.separator != "\t" or (len(self._taken) == 1 and len(cells) == width):
            return False
        return all(line.count("\t") == width - 1 for _, line in self._taken if line and line != "\n")

    def _without_quoting(self, line: str | None, error: Exception) -> list[str] | RowError:
        """Tabs and single columns are often written with no quoting at all, so that a quote is just a character."""
        if line is not None and self._header.separator in ("\t", _NO_SEPARATOR):
            return line.removesuffix("\n").split(self._header.separator)
        return error if isinstance(error, RowError) else RowError(f"a quote in this row does not close ({error})")
