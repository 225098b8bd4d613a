"""Rows that a program holds become a file of JSON lines in the cache, which is then read as any other."""

import datetime
import decimal
import io
import json
import math
import os
import re
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from plimsoll.config.given_rows import file_of_rows, name_of_rows, rows_folder
from plimsoll.data.reading.data_files import format_of
from plimsoll.errors import InputError, first_line
from plimsoll.storage.files import aside, move_into_place, sha256_of

_FEW = 8
_LONGEST_PATH = 4096
_WORD = re.compile(r"[!-~]+")


@dataclass(frozen=True)
class GivenRows:
    setting: str
    table: Any
    """A list, a Dataset or a DataFrame."""


def with_rows_apart(setting: str, value: object) -> object:
    """What was given as `setting`. If it has rows, it becomes a list of `GivenRows` and paths."""
    if _is_table(value):
        return [GivenRows(setting, value)]
    _refuse_what_has_no_rows(setting, value)
    if not isinstance(value, Iterable) or isinstance(value, str | bytes):
        return value
    if not (items := list(value)):
        raise InputError(f"`{setting}` is empty.", "Give it rows, or the path of a file.")
    if any(isinstance(each, os.PathLike) or _holds_rows(each) for each in items):
        return [GivenRows(setting, each) if _holds_rows(each) else each for each in items]
    return items if _are_paths(setting, items) else [GivenRows(setting, items)]


def with_names(keywords: Mapping[str, object], name: Callable[[GivenRows], str]) -> dict[str, object]:
    return {
        key: [name(each) if isinstance(each, GivenRows) else each for each in value] if type(value) is list else value
        for key, value in keywords.items()
    }


def stored(rows: GivenRows, cache: str | None = None) -> str:
    """The name of the rows, which only this user can read. They are written a row at a time."""
    # Imported late, since it loads transformers.
    from plimsoll.data.shards.cache import cache_folder

    setting, table, root = rows.setting, rows.table, cache_folder(cache)
    try:
        rows_folder(root).mkdir(0o700, parents=True, exist_ok=True)
        with aside(rows_folder(root)) as partial:
            partial.touch(0o600)
            with partial.open("w", encoding="ascii") as file:
                file.writelines(_line(setting, index, row) for index, row in enumerate(_rows_of(setting, table)))
            sha256 = sha256_of(partial)
            path = file_of_rows(name := name_of_rows(setting, sha256), root)
            if not (path.exists() and sha256_of(path) == sha256):
                move_into_place(partial, path)
    except OSError as error:
        fix = "Check the permissions and the free space, or give another cache_dir."
        raise InputError(f"Cannot write the rows of `{setting}` into {root}: {first_line(error)}.", fix) from None
    return name


def _is_a(value: object, library: str, kind: str) -> bool:
    """A library that has not been imported has made no value."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind))


def _is_table(value: object) -> bool:
    return _is_a(value, "datasets", "Dataset") or _is_a(value, "pandas", "DataFrame")


def _holds_rows(item: object) -> bool:
    """Whether an item of a list is one of several data sets, and not a row. A list of messages is a row."""
    return _is_table(item) or (isinstance(item, list) and bool(item) and _is_row(item[0]))


def _is_row(value: object) -> bool:
    return isinstance(value, Mapping) and not ("role" in value or "from" in value)


def _refuse_what_has_no_rows(setting: str, value: object) -> None:
    if isinstance(value, Mapping):
        keys = ", ".join(map(repr, list(value)[:_FEW]))
        fix = "Of a DatasetDict, give one split. Of columns, make a DataFrame. Put a single row into a list."
        raise InputError(f"`{setting}` is a {type(value).__name__} with the keys {keys}, and not a list of rows.", fix)
    if _is_a(value, "datasets", "IterableDataset"):
        fix = "Give its name on the Hub with streaming=True, or some of its rows: list(dataset.take(100_000))."
        raise InputError(f"`{setting}` is an IterableDataset, which may have no end.", fix)
    if isinstance(value, io.IOBase):
        raise InputError(f"`{setting}` is an open file, whose lines would pass for texts.", "Give the file's path.")
    if isinstance(value, set | frozenset):
        raise InputError(f"`{setting}` is a set, which has another order in each process.", "Give it sorted.")


def _are_paths(setting: str, items: list[object]) -> bool:
    """A mistyped path must not be trained on as a text, and one `and/or` must not make paths of a corpus."""
    strings = [each for each in items if isinstance(each, str)]
    paths = list(filter(_looks_like_a_path, strings))
    if len(strings) < len(items):
        # Among rows, only the name of a file of data is in doubt.
        paths = [each for each in paths if format_of(each)]
    if len(items) > _FEW and 2 * len(paths) < len(items):
        return False
    if len(strings) == len(items) and all(_WORD.fullmatch(each) for each in {*strings} - {*paths}):
        return True
    if paths:
        raise InputError(
            f"`{setting}` has {paths[0]!r}, which looks like a path, among items that do not.",
            'Give each path as a pathlib.Path, or each text as {"text": ...}.',
        )
    return False


def _looks_like_a_path(text: str) -> bool:
    if not 0 < len(text) < _LONGEST_PATH or not text.isprintable():
        return False
    is_name = _WORD.fullmatch(text) is not None and any(sign in text for sign in "/*@")
    return is_name or format_of(text) is not None or os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111


def _rows_of(setting: str, table: Any) -> Iterable[object]:
    if not len(table):
        raise InputError(f"`{setting}` has no rows.", "Check that it is the right data.")
    if _is_a(table, "pandas", "DataFrame"):
        return _rows_of_frame(setting, table)
    return _rows_of_dataset(table) if _is_a(table, "datasets", "Dataset") else cast(list[object], table)


def _rows_of_frame(setting: str, frame: Any) -> Iterator[object]:
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"`{setting}` has two columns called {twice!r}.", "Drop or rename one of them.")
    # `set_index` and `groupby` move columns into the index, where they keep their names.
    if moved := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(moved)
    columns = (_cells_of(column) for _, column in frame.items())
    return (dict(zip(frame.columns, row, strict=True)) for row in zip(*columns, strict=True))


def _cells_of(column: Any) -> Iterable[object]:
    if _is_a(column.dtype, "pandas", "ArrowDtype"):
        return map(_from_arrow, column)
    # For one missing value, pandas makes floats of a column of integers. The answer 42 must not become "42.0".
    was_widened = column.dtype == "float64" and column.hasnans
    return cast(Iterable[object], column.convert_dtypes() if was_widened else column)


def _rows_of_dataset(dataset: Any) -> Iterator[object]:
    # A transform is part of what the rows are, and so is a choice of columns. A format for torch or pandas is not.
    if (form := dataset.format)["type"] != "custom":
        dataset = dataset.with_format(None, form["columns"], form["output_all_columns"])
    # Objects with unlike keys are stored as JSON, and then their nulls are the user's own.
    as_json = {name for name, feature in dataset.features.items() if "Json(" in repr(feature)}
    return ({name: cell if name in as_json else _from_arrow(cell) for name, cell in row.items()} for row in dataset)


def _from_arrow(cell: object) -> object:
    from plimsoll.data.reading.columnar import without_absent_keys

    return without_absent_keys(cell)


def _line(setting: str, index: int, row: Any) -> str:
    fields = {"text": row} if isinstance(row, str) else {"messages": row} if isinstance(row, list) else row
    where = f"`{setting}`, row {index + 1} (index {index})"
    if not isinstance(fields, Mapping):
        raise InputError(f"{where} is {repr(row)[:40]}, not a dict or a text.", "Mend the row, or leave it out.")
    cells = {str(name): None if isinstance(cell, float) and math.isnan(cell) else cell for name, cell in fields.items()}
    try:
        return json.dumps(cells, default=_plain) + "\n"
    except (TypeError, ValueError, RecursionError) as error:
        field = next(name for name, cell in cells.items() if not _is_plain(cell))
        fix = "Drop that field, or make it a text, a number, a list or a dict."
        raise InputError(f"{where}: `{field}` cannot be read: {first_line(error)}.", fix) from None


def _is_plain(cell: object) -> bool:
    try:
        json.dumps(cell, default=_plain)
    except (TypeError, ValueError, RecursionError):
        return False
    return True


def _plain(value: Any) -> object:
    """For what JSON has no form of: as the same value is read from Parquet."""
    if "pandas" in sys.modules and any(value is each for each in (sys.modules["pandas"].NA, sys.modules["pandas"].NaT)):
        return None
    if hasattr(value, "tolist"):
        # pandas gives Arrow's lists as arrays.
        return _from_arrow(value.tolist())
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | uuid.UUID | Path):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")
