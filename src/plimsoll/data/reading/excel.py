"""Excel workbooks: every sheet is a table, and every cell is text."""

import datetime
import itertools
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, BinaryIO

import openpyxl
from openpyxl.utils.escape import unescape

from plimsoll.data.reading.expansion import require_modest
from plimsoll.data.reading.headers import HEAD_LINES, Header, HeaderError, choose_header
from plimsoll.data.reading.rows import EveryField, FieldNames, ParsedRow, RowError, RowLocation
from plimsoll.data.reading.selection import names_a_held_out_split
from plimsoll.data.reading.tables import Cells, FaultyCell, examples_under, whole_rows
from plimsoll.errors import InputError, first_line

MOST_XML_BYTES = 1 << 30
"""A workbook's strings are all in memory at once."""
_EMPTY_ROW_BYTES = 32
_ABOUT_THE_DATA = re.compile(r"\s*(read ?me|notes?|about|info|cover|instructions|legend|summary)\s*", re.IGNORECASE)
"""Such a sheet is no data, unless it has known columns."""
_NEVER_CALCULATED = re.compile(rb'fullCalcOnLoad="(1|true)"')
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, SyntaxError, LookupError, ValueError, TypeError)


def excel_examples(file: BinaryIO, name: str, chosen: FieldNames) -> Iterator[ParsedRow]:
    """A sheet that cannot be read is a broken row, so that its absence is an error unless those are skipped."""
    with _explaining_damage(name):
        book = _Workbook(file, name)
        sheets = [sheet for sheet in book.sheets if any(any(cells) for _, cells in book.records(sheet))]
        for sheet in sheets:
            place = f"{name}, sheet {sheet.title}"
            try:
                if problem := len(sheets) > 1 and _reason_to_leave_out(sheet):
                    yield RowLocation(place, 1, "row"), RowError(f"{problem}: delete it, or save it as its own file")
                else:
                    yield from _sheet_examples(book.records(sheet), place, chosen)
            except HeaderError as error:
                if len(sheets) == 1:
                    raise
                if _ABOUT_THE_DATA.fullmatch(sheet.title):
                    continue
                yield error.place, RowError(f"{error.problem}. Every sheet is read: mend this one, or delete it")


def _reason_to_leave_out(sheet: Any) -> str | None:
    if sheet.sheet_state != "visible":
        return "this sheet is hidden"
    return "this sheet is held out by its name" if names_a_held_out_split([sheet.title], ()) else None


def _sheet_examples(records: Iterator[tuple[int, Cells]], place: str, chosen: FieldNames) -> Iterator[ParsedRow]:
    records = (record for record in records if any(record[1]))
    head = list(itertools.islice(records, HEAD_LINES))
    candidates = [Header(RowLocation(place, line, "row"), cells) for line, cells in head]
    records = itertools.chain(head, records)
    if isinstance(chosen, EveryField):
        return whole_rows(records, candidates[0])
    header, schema = choose_header(candidates, chosen)
    # A sheet does not store a row's last cells if they are empty, and a note beside the table has no column.
    width = len(header.names)
    below = ((line, (cells + [""] * width)[:width]) for line, cells in records if line > header.place.line)
    return examples_under(header, schema, below, chosen)


class _Workbook:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        with zipfile.ZipFile(file) as archive:
            parts = [each for each in archive.infolist() if "/media/" not in each.filename]
            self._stored, expanded = sum(each.compress_size for each in parts), sum(each.file_size for each in parts)
            require_modest(name, self._stored, expanded)
            if expanded > MOST_XML_BYTES:
                raise InputError(f"{name} unpacks to more than {MOST_XML_BYTES >> 30} GiB.", "Save it as CSV.")
            # Programs that write a formula store nothing, or a 0, for its result.
            books = (each for each in parts if each.filename.endswith("/workbook.xml"))
            self._is_calculated = not any(_NEVER_CALCULATED.search(archive.read(each)) for each in books)
        self.sheets: list[Any] = self._load(data_only=False).worksheets

    def records(self, sheet: Any) -> Iterator[tuple[int, Cells]]:
        results, passed, expanded = self._result_rows(sheet.title), 0, 0
        for number, row in enumerate(_rows(sheet), start=1):
            cells = [_text(cell) for cell in row]
            if formulas := [column for column, cell in enumerate(row) if cell.data_type == "f"]:
                values, passed = next(itertools.islice(results, number - passed - 1, None)), number
                for column in formulas:
                    cells[column] = self._result(values[column], row[column].coordinate)
            expanded += _EMPTY_ROW_BYTES + len(cells) + sum(map(len, cells))
            require_modest(RowLocation(f"{self._name}, sheet {sheet.title}", number, "row"), self._stored, expanded)
            yield number, cells

    def _result(self, cell: Any, coordinate: str) -> str:
        if self._is_calculated and (cell.value is not None or cell.data_type != "n"):
            return _text(cell)
        return FaultyCell(f"{coordinate} is a formula with no saved result: save the file in Excel, or make it text")

    def _result_rows(self, title: str) -> Iterator[Any]:
        """The library gives formulas or their results, so a workbook that has any is opened a second time."""
        yield from _rows(self._results[title])

    @cached_property
    def _results(self) -> Any:
        return self._load(data_only=True)

    def _load(self, data_only: bool) -> Any:
        # It warns of styles and extensions that it would lose in saving.
        with warnings.catch_warnings(action="ignore"):
            return openpyxl.load_workbook(self._file, read_only=True, data_only=data_only, keep_links=False)


def _rows(sheet: Any) -> Iterator[Any]:
    # Some programs state too small a size, at which the library would stop.
    sheet.reset_dimensions()
    yield from sheet.iter_rows()


def _text(cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":
        return FaultyCell(f"{cell.coordinate} holds the error {value}")
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def _number(value: float, number_format: str) -> str:
    """Excel shows 15 digits. It stores a typed `50%` as 0.5, and `007` in a column of codes as 7."""
    if number_format.endswith("%"):
        return f"{value * 100:.15g}%"
    digits = str(value) if isinstance(value, int) else f"{value:.15g}"
    return digits if number_format.strip("0") else digits.zfill(len(number_format))


@contextmanager
def _explaining_damage(name: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise InputError(
            f"Cannot read {name} as an Excel workbook: {first_line(error).rstrip('.')}.",
            "Save it again as .xlsx, with no password, or as CSV.",
        ) from None
