"""CSV and TSV as spreadsheets save them. Every cell is text: `NA`, `null` and `007` stay what they are."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TextIO

from plimsoll.data.reading.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    EveryField,
    FieldNames,
    ParsedRow,
    RowError,
    RowLocation,
    key,
    lines_of,
    structure,
)
from plimsoll.data.reading.schemas import ROWS_TO_RECOGNISE, WHOLE_ROW, RowSchema, recognise, schema_of, unrecognised
from plimsoll.errors import InputError

_SEPARATORS = (",", ";", "\t", "|")
_NO_SEPARATOR = "\x1f"
"""For a single column. Which character its writer would have quoted cannot be known, and none separates anything."""
_LINES_ABOVE_THE_HEADER = 30
_EXCEL_HINT = re.compile(r'"?sep=."?\s*', re.IGNORECASE)
_NAME = re.compile(r"\s*[\w.:-]*( [\w.:-]+)?\s*")

Line = tuple[int, str | None]


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    separator: str
    is_padded: bool


def table_examples(text: TextIO, name: str, chosen: FieldNames) -> Iterator[ParsedRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = lines_of(text)
    head = list(itertools.islice(lines, _LINES_ABOVE_THE_HEADER))
    if not (candidates := list(_possible_headers(head))):
        return
    if isinstance(chosen, EveryField):
        yield from _whole_rows(itertools.chain(head, lines), candidates, name)
        return
    header, schema = _choose(candidates, name, chosen)
    keys = [key(each) for each in header.names]
    records = iter(_Records(itertools.chain(head[header.line :], lines), header))
    first = list(itertools.islice(records, ROWS_TO_RECOGNISE))
    rows = (dict(zip(keys, cells, strict=False)) for _, cells in first if not isinstance(cells, RowError))
    schema = schema_of(keys, rows, chosen) or schema
    if twice := next((each for each in keys if each in schema.needs and keys.count(each) > 1), None):
        raise InputError(f"{name}, line {header.line}: two columns are called `{twice}`.", "Rename one of them.")
    for line, cells in itertools.chain(first, records):
        if isinstance(cells, RowError):
            yield RowLocation(name, line), cells
        elif any(cell.strip() for cell in cells[len(keys) :]):
            problem = f"this row has {len(cells)} cells under a header of {len(keys)}: a cell may lack its quotes"
            yield RowLocation(name, line), RowError(problem)
        elif not _is_filler(cells, header):
            yield RowLocation(name, line), schema.read(dict(zip(keys, map(_messages_or_text, cells), strict=False)))


def _whole_rows(lines: Iterator[Line], candidates: list[_Header], name: str) -> Iterator[ParsedRow]:
    """There may be no header, as in MMLU's files. A first line is taken for one only if it has no text to lose."""
    first = candidates[0]
    has_header = all(_NAME.fullmatch(each) for each in first.names)
    keys = [key(each) for each in first.names]
    for line, cells in _Records(lines, first):
        if isinstance(cells, RowError):
            yield RowLocation(name, line), cells
        elif "".join(cells).strip() and not (has_header and line == first.line):
            names = keys if has_header and len(set(keys)) == len(cells) == len(keys) else map(str, range(len(cells)))
            yield RowLocation(name, line), WHOLE_ROW.read(dict(zip(names, map(structure, cells), strict=True)))


def _messages_or_text(cell: str) -> object:
    """A table has no other way to hold a chat. Any other cell that happens to be JSON stays text."""
    turns = structure(cell) if cell.startswith("[") else None
    if not (isinstance(turns, list) and turns and isinstance(turns[0], dict)):
        return cell
    return turns if turns[0].keys() >= {"role", "content"} or turns[0].keys() >= {"from", "value"} else cell


def _is_filler(cells: list[str], header: _Header) -> bool:
    """An empty row, the end of a Markdown fence, or the header again where files were joined end to end."""
    return "".join(cells).strip() in ("", "```") or [cell.lstrip("\ufeff") for cell in cells] == header.names


def _possible_headers(lines: Iterable[Line]) -> Iterator[_Header]:
    for number, line in lines:
        if not line or not line.strip() or _EXCEL_HINT.fullmatch(line):
            continue
        splits = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True)) for each in _SEPARATORS}
        separator = max(splits, key=lambda each: len(splits[each]))
        names = splits[separator]
        yield _Header(number, names, separator if len(names) > 1 else _NO_SEPARATOR, f"{separator} " in line)


def _choose(candidates: list[_Header], name: str, chosen: FieldNames) -> tuple[_Header, RowSchema]:
    """The first line whose names are known ones. Those above it are a title."""
    known = [(header, schema) for header in candidates if (schema := recognise(header.names, chosen))]
    if not known:
        likeliest = max(candidates[:5], key=lambda header: sum(0 < len(each) < 30 for each in header.names))
        raise unrecognised(RowLocation(name, likeliest.line), likeliest.names, chosen)
    # A title can be a known name too, as `Content` is. The very next line then names a pair.
    if len(known) > 1 and len(known[0][0].names) == 1 and [known[0][0], known[1][0]] == candidates[:2]:
        return known[1] if len(known[1][1].needs) > 1 else known[0]
    return known[0]


class _Records:
    """The cells of each record. A quote that does not close as it should spoils one line, and not those after it."""

    def __init__(self, lines: Iterator[Line], header: _Header) -> None:
        self._lines, self._header = lines, header
        self._taken: list[Line] = []
        self._returned: deque[Line] = deque()

    def __iter__(self) -> Iterator[tuple[int, list[str] | RowError]]:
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
