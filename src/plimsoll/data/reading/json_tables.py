"""The rows of a JSON file that is one object: `{"data": [rows]}`, or a table in one of pandas' orientations."""

from collections.abc import Iterable
from typing import Any, TypeGuard

from plimsoll.data.reading.fields import as_row
from plimsoll.data.reading.layouts import Layout, recognise
from plimsoll.data.reading.rows import EveryField, FieldNames, RowError

Object = dict[str, Any]


def table_within(value: object, chosen: FieldNames) -> list[Object] | None:
    """`None` if the object is itself a row, or nothing that is known."""
    if not isinstance(value, dict) or not value:
        return None
    if table := _split(value):
        return table
    if isinstance(chosen, EveryField):
        return _items(value)
    if layout := recognise(value, chosen):
        return _columns_in_use(value, layout)
    # Rows with unknown fields count too where they are plainly rows, so that the error names their fields.
    indexed = list(value.values())
    if all(isinstance(each, dict) for each in indexed) and (recognise(indexed[0], chosen) or _are_numbers(value)):
        return indexed
    lists = {name: each for name, each in value.items() if _are_objects(each)}
    tables = [rows for rows in lists.values() if recognise(rows[0], chosen)]
    return tables[0] if len(tables) == 1 else None if tables else lists.get("data")


def _split(value: Object) -> list[Object] | None:
    names, rows = value.get("columns"), value.get("data")
    if not (isinstance(names, list) and isinstance(rows, list)):
        return None
    if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
        return None
    return [dict(zip(map(str, names), row, strict=True)) for row in rows]


def _columns_in_use(value: Object, layout: Layout) -> list[Object] | None:
    table = _transposed({name: column for name, column in value.items() if layout.uses(name)})
    if table is None or not isinstance(layout.read(as_row(value)), RowError):
        return None
    # A chat's messages are no column of chats.
    return None if any(isinstance(cell, dict) for row in table[:1] for cell in row.values()) else table


def _items(value: Object) -> list[Object] | None:
    """With no names to go by, the shape decides. However it is cut, every string ends up in some row."""
    parts = list(value.values())
    if all(isinstance(each, dict) for each in parts):
        return (_transposed(value) if _are_numbers(parts[0]) else None) or parts
    lists = [name for name, each in value.items() if _are_objects(each)]
    if len(lists) != 1 or recognise(value, FieldNames()):
        return _transposed(value)
    rest = {name: each for name, each in value.items() if name != lists[0] and not isinstance(each, int | float)}
    return [*value[lists[0]], rest]


def _transposed(value: Object) -> list[Object] | None:
    columns = [[*each.values()] if isinstance(each, dict) else each for each in value.values()]
    if not all(isinstance(each, list) and len(each) == len(columns[0]) for each in columns):
        return None
    return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _are_objects(value: object) -> TypeGuard[list[Object]]:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _are_numbers(names: Iterable[str]) -> bool:
    return all(name.isdigit() for name in names)
