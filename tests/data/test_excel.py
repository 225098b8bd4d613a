"""Workbooks, as the library writes them and as Excel does."""

import datetime
import zipfile
from pathlib import Path

import openpyxl
import pytest

from plimsoll import InputError
from plimsoll.data.reading.rows import BrokenRows, EveryField, Exchange, PlainText
from plimsoll.data.reading.source import Listing, Source
from support.runs import write_jsonl

PAIRS = [["prompt", "completion"], ["Fruit 1?", " plum 1"], ['a, "b"\nc', "007"]]
EXPECTED = [Exchange(*row) for row in PAIRS[1:]]


def save(name="a.xlsx", edit=lambda book: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    edit(book)
    book.save(name)
    return name


def replace_in(name, replacements):
    with zipfile.ZipFile(name) as archive:
        parts = {part: archive.read(part) for part in archive.namelist()}
    for old, new in replacements.items():
        assert any(old in content for content in parts.values())
        parts = {part: content.replace(old, new) for part, content in parts.items()}
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for part, content in parts.items():
            archive.writestr(part, content)
    return name


def read(name, broken=None, **options):
    return [example for _, example in Listing.of(Source(name, **options)).examples(broken)]


def test_a_workbook_has_the_rows_of_its_jsonl_and_is_read_beside_it():
    Path("d").mkdir()
    write_jsonl("d/a.jsonl", [dict(zip(PAIRS[0], row, strict=True)) for row in PAIRS[1:]])
    assert read(save("d/b.xlsx", Fruit=PAIRS)) == read("d/a.jsonl") == EXPECTED
    assert read("d") == EXPECTED * 2


def test_titles_empty_rows_notes_and_a_wrong_size_change_nothing():
    rows = [["Fruit"], [], [None, *PAIRS[0]], [None, *PAIRS[1], None, "check"], [], ["#N/A", *PAIRS[2]]]
    name = save(Notes=[["Ask Ann first."]], Fruit=rows, Empty=[])
    assert read(replace_in(name, {b'ref="A1:E6"': b'ref="A1:B2"'})) == EXPECTED
    assert read(save(Fruit=[PAIRS[0], ["No reply"]])) == [Exchange("No reply", "")]


def test_cells_are_text_as_they_were_typed():
    cells = {4: "4", 0.1 + 0.2: "0.3", True: "TRUE", "a_x000D_\nb": "a\nb", datetime.date(2024, 2, 1): "2024-02-01"}

    def add_formats(book):
        for row, value, form in ((7, 0.07, "0%"), (8, 7, "000")):
            book["Cells"].cell(row, 1, value).number_format = form

    name = save(edit=add_formats, Cells=[["text"], *([each] for each in cells)])
    assert read(name) == [PlainText(each) for each in (*cells.values(), "7%", "007")]


def test_a_formula_is_its_saved_result_and_is_broken_without_one():
    name = save(Sums=[["text", "other"], ["plain", "=1/0"], ["=1+1"], ["#N/A"]])
    broken = BrokenRows(skip=True)
    assert read(name, broken) == [PlainText("plain")]
    assert (broken.count, broken.first[:43]) == (2, "a.xlsx, sheet Sums, row 3: A3 is a formula ")
    replace_in(name, {b"<f>1+1</f>": b"<f>1+1</f><v>2</v>", b' fullCalcOnLoad="1"': b""})
    assert read(name, BrokenRows(skip=True)) == [PlainText("plain"), PlainText("2")]


def hide(book):
    book["More"].sheet_state = "hidden"


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"More": [["Ask Ann first."]]}, "sheet More, row 1: the header is missing"),
        ({"Test": PAIRS}, "sheet Test, row 1: this sheet is held out"),
        ({"More": PAIRS, "edit": hide}, "sheet More, row 1: this sheet is hidden"),
    ],
)
def test_every_sheet_is_read_or_its_absence_is_an_error(second, message):
    assert read(save(Fruit=PAIRS, More=[row[::-1] for row in PAIRS])) == EXPECTED * 2
    with pytest.raises(InputError, match=message):
        read(save(Fruit=PAIRS, **second))
    assert read("a.xlsx", BrokenRows(skip=True)) == EXPECTED


def test_only_a_benchmark_may_lack_its_header():
    with pytest.raises(InputError, match="row 1: the header is missing"):
        read(save(Fruit=PAIRS[1:]))
    assert read("a.xlsx", fields=EveryField()) == [PlainText("\n".join(row)) for row in PAIRS[1:]]


def test_a_workbook_that_expands_is_refused(monkeypatch):
    monkeypatch.setattr("plimsoll.data.reading.expansion.FREE_BYTES", 1 << 20)
    with pytest.raises(InputError, match=r"a.xlsx: .* expands"):
        read(replace_in(save(Fruit=[["text"], ["plum"]]), {b"plum": b"a" * (8 << 20)}))
