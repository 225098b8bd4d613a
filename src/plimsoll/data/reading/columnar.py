"""Parquet and Arrow. Only the columns that are trained on are read, a few rows at a time."""

import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from plimsoll.data.reading.expansion import Stretch, modest, require_modest
from plimsoll.data.reading.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    FieldNames,
    ParsedRow,
    RowError,
    RowLocation,
    as_row,
)
from plimsoll.data.reading.schemas import RowSchema, deciding, schema_of, unrecognised
from plimsoll.errors import InputError, first_line

_ROWS_AT_A_TIME = 128
_BYTES_AT_A_TIME = 32 << 20
_BUFFER_BYTES = 4 << 20
_MOST_ROW_BYTES = 4 * MAX_ROW_CHARACTERS
_LEAST_VALUE_BYTES = 2
"""What a value takes in JSON. Parquet stores a run of equal ones in next to nothing."""
_FRAME_MARKS = (0xFD2FB528, 0x184D2204)
"""Of zstd and LZ4."""

_STRINGS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_VIEWS = (pa.string_view(), pa.binary_view())


class Parquet:
    def __init__(self, file: BinaryIO, name: str, chosen: FieldNames) -> None:
        self._name = name
        with _explaining_damage(name, "Parquet"):
            options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False}
            self._file = pq.ParquetFile(file, **options)
            metadata = self._file.metadata
            self._paths = [column.path for column in self._file.schema]
            self._unexpanded = pq.ParquetFile(file, metadata=metadata, read_dictionary=self._paths, **options)
            self.row_groups: int = metadata.num_row_groups
            sizes = (metadata.row_group(group).num_rows for group in range(self.row_groups))
            self._rows_before = [0, *itertools.accumulate(sizes)]
            names = self._file.schema_arrow.names
            head = self._batches(range(self.row_groups), deciding(names, chosen))
            self._schema, self._columns = _columns(names, head, name, chosen)

    def examples(self, row_groups: range) -> Iterator[ParsedRow]:
        with _explaining_damage(self._name, "Parquet"):
            batches = self._batches(row_groups, self._columns)
            yield from _examples(batches, self._schema, self._name, self._rows_before[row_groups.start])

    def _batches(self, row_groups: range, columns: list[str]) -> Iterator[Any]:
        """Nothing is fetched until one is asked for."""
        for group, rows in modest(self._measured(group, columns) for group in row_groups):
            yield from self._file.iter_batches(rows, [group], columns, use_threads=False)

    def _measured(self, number: int, columns: list[str]) -> Stretch[tuple[int, int]]:
        """A row group, with how many of its rows to read at a time."""
        group = self._file.metadata.row_group(number)
        place = RowLocation(self._name, self._rows_before[number] + 1, "row")
        within = tuple(f"{column}." for column in columns)
        chunks = [group.column(at) for at, path in enumerate(self._paths) if f"{path}.".startswith(within)]
        stored = sum(group.column(at).total_compressed_size for at in range(group.num_columns))
        expanded = sum(chunk.total_uncompressed_size + _LEAST_VALUE_BYTES * chunk.num_values for chunk in chunks)
        require_modest(place, stored, expanded)
        longest = 1
        for lengths in itertools.chain.from_iterable(self._shared_strings(number, chunk) for chunk in chunks):
            expanded, longest = expanded + int(lengths.sum()), max(longest, int(lengths.max(initial=0)))
            require_modest(place, stored, expanded)
        rows = _BYTES_AT_A_TIME // max(longest, expanded // max(1, group.num_rows))
        return Stretch((number, min(max(rows, 1), _ROWS_AT_A_TIME)), place, stored, expanded)

    def _shared_strings(self, group: int, chunk: Any) -> Iterator[npt.NDArray[Any]]:
        """The lengths of the strings that are stored by reference, to a dictionary or to the string before."""
        is_shared = chunk.has_dictionary_page or "DELTA_BYTE_ARRAY" in chunk.encodings
        if chunk.physical_type != "BYTE_ARRAY" or not is_shared:
            return
        has_deltas = any(encoding.startswith("DELTA") for encoding in chunk.encodings)
        file, rows = (self._file, 1) if has_deltas else (self._unexpanded, _ROWS_AT_A_TIME)
        entries = 0
        for batch in file.iter_batches(rows, [group], [chunk.path_in_schema], use_threads=False):
            for leaf in _leaves(batch.columns):
                yield _lengths(leaf)
                if pa.types.is_dictionary(leaf.type):
                    entries = entries or len(leaf.dictionary)
                    # The writer has given up on its dictionary, so the rest is as long as the file says.
                    if len(leaf.dictionary) > entries:
                        return


def arrow_examples(file: BinaryIO, name: str, chosen: FieldNames) -> Iterator[ParsedRow]:
    """Both the stream that `datasets` saves, and the file format, which is also Feather's."""
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    watched = _WatchedArrow(file, name)
    with _explaining_damage(name, "Arrow"):
        reader = pa.ipc.open_stream(watched) if is_stream else pa.ipc.open_file(watched)
        read = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        batches = modest(map(watched.measured, read))
        head = list(itertools.islice(batches, 1))
        schema, columns = _columns(reader.schema.names, head, name, chosen)
        yield from _examples((batch.select(columns) for batch in itertools.chain(head, batches)), schema, name, 0)


class _WatchedArrow(io.RawIOBase):
    """pyarrow decompresses a whole batch as soon as it has read it, and has no limit for that."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._place, self._stored = file, RowLocation(name, 1, "row"), 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int | None = -1) -> bytes:
        """A compressed buffer begins at a multiple of 8 bytes, with the size of its content and then a frame's mark."""
        content = self._file.read(-1 if size is None else size)
        words = np.frombuffer(content, "<u8", len(content) // 8)
        sizes = words[:-1][np.isin(words.view("<u4")[2::2], _FRAME_MARKS)]
        # Any larger number is no size, but bytes that happen to lie before such a mark.
        require_modest(self._place, len(content), int(sizes[sizes < 1 << 40].sum()))
        self._stored += len(content)
        return content

    def measured(self, batch: Any) -> Stretch[Any]:
        stretch = Stretch(batch, self._place, self._stored, _size(batch))
        self._place, self._stored = self._place._replace(line=self._place.line + len(batch)), 0
        return stretch


def _size(batch: Any) -> int:
    """In bytes, once each row has its own copy of the strings that it shares with others."""
    return sum(int(_lengths(leaf).sum()) + _LEAST_VALUE_BYTES * len(leaf) for leaf in _leaves(batch.columns))


def _leaves(arrays: Iterable[Any]) -> Iterator[Any]:
    for array in arrays:
        if isinstance(array, pa.StructArray):
            yield from _leaves(array.flatten())
        elif isinstance(array, pa.ListArray | pa.LargeListArray) and not isinstance(array, pa.MapArray):
            yield from _leaves([array.flatten()])
        else:
            yield array


def _lengths(leaf: Any) -> npt.NDArray[Any]:
    """Of its strings, if it has any."""
    if pa.types.is_dictionary(leaf.type) and len(lengths := _lengths(leaf.dictionary)):
        return np.asarray(lengths.take(leaf.indices.drop_null().to_numpy(), mode="clip"))
    if leaf.type in _STRINGS:
        return np.asarray(pc.binary_length(leaf).fill_null(0))
    if leaf.type in _VIEWS and len(leaf):
        return np.frombuffer(leaf.buffers()[1], "<u4")[::4][leaf.offset :][: len(leaf)]
    return np.zeros(0, int)


def _columns(names: list[str], head: Iterable[Any], name: str, chosen: FieldNames) -> tuple[RowSchema, list[str]]:
    schema = schema_of(names, filter(None, _rows(head)), chosen)
    if schema is None:
        raise unrecognised(name, names, chosen)
    return schema, list(filter(schema.uses, names))


def _rows(batches: Iterable[Any]) -> Iterator[dict[str, Any] | None]:
    """With `None` for one that is too long."""
    for batch in batches:
        for rows in (batch.slice(at, _ROWS_AT_A_TIME) for at in range(0, len(batch), _ROWS_AT_A_TIME)):
            if _size(rows) <= _BYTES_AT_A_TIME:
                yield from rows.to_pylist()
            else:
                singles = (rows.slice(at, 1) for at in range(len(rows)))
                yield from (None if _is_too_long(row) else row.to_pylist()[0] for row in singles)


def _is_too_long(row: Any) -> bool:
    """A character takes up to four bytes, so a string is judged exactly once it is decoded."""
    values = sum(map(len, _leaves(row.columns)))
    return _size(row) > _MOST_ROW_BYTES or _LEAST_VALUE_BYTES * values > MAX_ROW_CHARACTERS


def _examples(batches: Iterable[Any], schema: RowSchema, name: str, rows_before: int) -> Iterator[ParsedRow]:
    for number, row in enumerate(_rows(batches), start=rows_before + 1):
        cells = {column: without_absent_keys(cell) for column, cell in (row or {}).items()}
        yield RowLocation(name, number, "row"), RowError(TOO_LONG) if row is None else schema.read(as_row(cells))


def without_absent_keys(value: Any) -> Any:
    """A struct has the keys of all its column's rows, and a null for each that this row lacks."""
    if isinstance(value, dict):
        return {
            name: without_absent_keys(each) for name, each in value.items() if each is not None or name == "content"
        }
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [without_absent_keys(each) for each in value]
    return value


@contextmanager
def _explaining_damage(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"Cannot read {name} as {kind}: {first_line(error).rstrip('.')}.", "It looks damaged: copy it again."
        ) from None
