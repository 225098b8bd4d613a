"""Parquet and Arrow. Only the columns that are trained on are read, a few rows at a time."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from plimsoll.data.reading.rows import FieldNames, ParsedRow, RowLocation, as_row
from plimsoll.data.reading.schemas import RowSchema, deciding, schema_of, unrecognised
from plimsoll.errors import InputError, first_line

_ROWS_AT_A_TIME = 128
_BUFFER_BYTES = 4 << 20


class Parquet:
    def __init__(self, file: BinaryIO, name: str, chosen: FieldNames) -> None:
        self._name = name
        with _explaining_damage(name, "Parquet"):
            self._file = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            names = self._file.schema_arrow.names
            self._schema, self._columns = _columns(names, self._batches_of(deciding(names, chosen)), name, chosen)
        sizes = (self._file.metadata.row_group(group).num_rows for group in range(self._file.num_row_groups))
        self._rows_before = [0, *itertools.accumulate(sizes)]
        self.row_groups: int = self._file.num_row_groups

    def examples(self, row_group: int) -> Iterator[ParsedRow]:
        with _explaining_damage(self._name, "Parquet"):
            batches = self._file.iter_batches(_ROWS_AT_A_TIME, [row_group], self._columns, use_threads=False)
            yield from _examples(batches, self._schema, self._name, self._rows_before[row_group])

    def _batches_of(self, columns: list[str]) -> Iterator[Any]:
        """Nothing is fetched until one is asked for."""
        yield from self._file.iter_batches(_ROWS_AT_A_TIME, columns=columns, use_threads=False)


def arrow_examples(file: BinaryIO, name: str, chosen: FieldNames) -> Iterator[ParsedRow]:
    """Both the stream that `datasets` saves, and the file format, which is also Feather's."""
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    with _explaining_damage(name, "Arrow"):
        reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        batches = iter(batches)
        head = list(itertools.islice(batches, 1))
        schema, columns = _columns(reader.schema.names, head, name, chosen)
        batches = itertools.chain(head, batches)
        yield from _examples((batch.select(columns) for batch in batches), schema, name, 0)


def _columns(names: list[str], head: Iterable[Any], name: str, chosen: FieldNames) -> tuple[RowSchema, list[str]]:
    schema = schema_of(names, _rows(head), chosen)
    if schema is None:
        raise unrecognised(name, names, chosen)
    return schema, list(filter(schema.uses, names))


def _rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    slices = (batch.slice(at, _ROWS_AT_A_TIME) for batch in batches for at in range(0, len(batch), _ROWS_AT_A_TIME))
    return (row for each in slices for row in each.to_pylist())


def _examples(batches: Iterable[Any], schema: RowSchema, name: str, rows_before: int) -> Iterator[ParsedRow]:
    for number, row in enumerate(_rows(batches), start=rows_before + 1):
        cells = {column: _without_absent_keys(cell) for column, cell in row.items()}
        yield RowLocation(name, number, "row"), schema.read(as_row(cells))


def _without_absent_keys(value: Any) -> Any:
    """A struct has the keys of all its column's rows, and a null for each that this row lacks."""
    if isinstance(value, dict):
        return {
            name: _without_absent_keys(each) for name, each in value.items() if each is not None or name == "content"
        }
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_absent_keys(each) for each in value]
    return value


@contextmanager
def _explaining_damage(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"Cannot read {name} as {kind}: {first_line(error).rstrip('.')}.", "It looks damaged: copy it again."
        ) from None
