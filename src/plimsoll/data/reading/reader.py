"""One open file's examples: all in order, or those of a part that can be read without what comes before it."""

import itertools
import logging
import math
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cache, cached_property
from typing import TYPE_CHECKING, BinaryIO, TextIO, cast

from plimsoll.config.text import BLOCK_BYTES, text_stream, unless_utf_8
from plimsoll.data.reading.data_files import DataFile, Format, encoding_of_old_run, format_of, is_compressed, unpacked
from plimsoll.data.reading.json_rows import is_a_row, json_examples, schema_of_lines
from plimsoll.data.reading.rows import (
    BAD_BYTES,
    MAX_DIALOGUE_CHARACTERS,
    TOO_LONG,
    Chat,
    Example,
    Exchange,
    FieldNames,
    HeldOutRowError,
    ParsedRow,
    PlainText,
    Preference,
    RowError,
    RowLocation,
    has_bad_bytes,
    lines_of,
)
from plimsoll.data.reading.schemas import RowSchema, recognise
from plimsoll.data.reading.tables import table_examples
from plimsoll.errors import InputError

_PIECE_CHARACTERS = 1 << 14
# Tokenizers split at a single space between two words anyway, so cutting there changes no token.
_LAST_WORD_BREAK = re.compile(r".*\w(?= \w)", re.DOTALL)
_LONG_DIALOGUE = (
    f"this row is longer than {MAX_DIALOGUE_CHARACTERS:,} characters, the limit for a pair, a chat or unpacked text"
)
_NO_PAIR = "this row has no `chosen` and `rejected`, and the run's objective compares two replies"
_GIVE_PAIRS = (
    "Give only files of pairs. --objective kto takes replies with a true or false `label`, and --objective lm takes "
    "any rows, and of a pair its chosen side."
)
_UNDECODED = f"this line has {BAD_BYTES}"

if TYPE_CHECKING:
    from plimsoll.data.reading.columnar import Parquet

PART_BYTES = 2 << 20
_HEAD_BYTES = 1 << 18
_STUB = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s|/annex/objects/\S+\s*$")
_STUB_BYTES = 1 << 10
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


class Reader:
    """Only one of its iterators may be in use at a time. A library is imported only for a file that needs it."""

    def __init__(
        self,
        file: DataFile,
        chosen: FieldNames,
        by_line: bool,
        encoding: str | None,
        skip_broken: bool,
        split_version: int,
        drops_held_out: bool = False,
    ) -> None:
        """Under an earlier `split_version`, it reads what a run may have begun on then, and a new one may not."""
        self._file, self._name, self._chosen, self._by_line = file, file.name, chosen, by_line
        self._named_encoding, self._is_strict = encoding, split_version > 1
        self._refuses_stubs, self._drops_held_out = split_version > 2, drops_held_out
        self._errors = "surrogateescape" if skip_broken or encoding is None else "strict"
        self._open_files = ExitStack()

    def close(self) -> None:
        self._open_files.close()

    def examples(self) -> Iterator[ParsedRow]:
        if self._format in ("parquet", "arrow", "excel"):
            return self._checked(self._binary_examples())
        return self._checked(self._text_examples(self._whole_text(), self._name))

    @cached_property
    def parts(self) -> int:
        """Row groups, or stretches of whole lines. What is compressed, or has rows over several lines, is one part."""
        if self._format == "parquet":
            return self._parquet.row_groups
        has_lines = self._format == "text" or self._json_schema is not None
        if not has_lines or is_compressed(self._head) or "\n".encode(self._encoding) != b"\n":
            return 1
        return math.ceil(self._file.size / PART_BYTES)

    def part(self, number: int) -> Iterator[ParsedRow]:
        if self._format == "parquet":
            return self._checked(self._parquet.examples(range(number, number + 1)))
        if self.parts == 1:
            return self.examples()
        start = number * PART_BYTES
        name = f"{self._name} from byte {start:,}" if start else self._name
        # Before the part is read, since this moves the position in the file.
        schema = self._json_schema
        first_byte, blocks = _lines_beginning_in(self._bytes, start, start + PART_BYTES)
        return self._checked(self._text_examples(self._text(blocks, name, first_byte), name, schema))

    def _checked(self, rows: Iterator[ParsedRow]) -> Iterator[ParsedRow]:
        # Text that is packed may be a book. A row that is one sample cannot be.
        limited = (Exchange, Chat, Preference) + (PlainText,) * self._by_line
        for origin, example in rows:
            if isinstance(example, HeldOutRowError):
                if self._drops_held_out:
                    continue
                raise InputError(
                    f"{origin}: {example}, so it seems to be held out.",
                    "Leave such rows out with --data-split train, or read every row with --data-split all.",
                )
            if self._chosen.are_preferences and not isinstance(example, Preference | RowError):
                raise InputError(f"{origin}: {_NO_PAIR}.", _GIVE_PAIRS)
            is_limited = self._is_strict and isinstance(example, limited)
            too_long = is_limited and len(cast(Example, example).plain_text) > MAX_DIALOGUE_CHARACTERS
            yield origin, RowError(_LONG_DIALOGUE) if too_long else example

    def _binary_examples(self) -> Iterator[ParsedRow]:
        with self._file.open_whole() as whole:
            file = self._uncompressed(whole)
            if self._format == "excel":
                from plimsoll.data.reading.excel import excel_examples

                yield from excel_examples(file, self._name, self._chosen)
                return
            from plimsoll.data.reading.columnar import Parquet, arrow_examples

            if self._format == "arrow":
                yield from arrow_examples(file, self._name, self._chosen)
            else:
                parquet = Parquet(file, self._name, self._chosen)
                yield from parquet.examples(range(parquet.row_groups))

    def _text_examples(self, text: TextIO, name: str, schema: RowSchema | None = None) -> Iterator[ParsedRow]:
        if self._format == "json":
            return json_examples(text, name, self._chosen, schema)
        if self._format == "table":
            return table_examples(text, name, self._chosen, self._is_strict)
        if self._chosen.are_given:
            raise InputError(f"{name} is plain text, which has no fields.", "Drop the field flags, or name it .jsonl.")
        return _line_examples(text, name) if self._by_line else _document_examples(text, name)

    def _whole_text(self) -> TextIO:
        return self._text(unpacked(self._bytes, self._name), self._name)

    def _text(self, blocks: Iterable[bytes], name: str, start: int = 0) -> TextIO:
        blocks = unless_utf_8(blocks, name, self._encoding) if self._is_strict else blocks
        return text_stream(blocks, name, self._encoding, self._errors, start)

    @cached_property
    def _encoding(self) -> str:
        encoding = self._named_encoding or encoding_of_old_run(self._file, self._bytes)
        if self._named_encoding is None and encoding == "cp1252":
            _warn_of_a_guess(self._name)
        return encoding

    @cached_property
    def _bytes(self) -> BinaryIO:
        return self._open_files.enter_context(self._file.open())

    @cached_property
    def _head(self) -> bytes:
        self._bytes.seek(0)
        return self._bytes.read(_HEAD_BYTES)

    @cached_property
    def _format(self) -> Format:
        """The name decides, unless it says nothing or `.txt`, which is also how Excel saves a table with tabs."""
        if self._refuses_stubs and self._file.size <= _STUB_BYTES and _STUB.match(self._head):
            raise InputError(
                f"{self._name} is a pointer of Git LFS or git-annex, and has none of the data that it stands for.",
                "Fetch that with `git lfs pull` or `git annex get`. A data set on the Hub can be given as OWNER/NAME.",
            )
        named = format_of(self._name)
        if named is not None and named != "text":
            return named
        if self._head.startswith(b"PAR1"):
            return "parquet"
        start = self._whole_text().read(_HEAD_BYTES)
        line = start.partition("\n")[0]
        if is_a_row(line, self._chosen) or (named is None and _JSON_START.match(start)):
            return "json"
        return "table" if "\t" in line and recognise(line.split("\t"), self._chosen) else "text"

    @cached_property
    def _json_schema(self) -> RowSchema | None:
        if self._format != "json" or not is_a_row(self._head.partition(b"\n")[0], self._chosen):
            return None
        return schema_of_lines(self._whole_text(), self._name, self._chosen)

    @cached_property
    def _parquet(self) -> "Parquet":
        from plimsoll.data.reading.columnar import Parquet

        return Parquet(self._uncompressed(self._bytes), self._name, self._chosen)

    def _uncompressed(self, stored: BinaryIO) -> BinaryIO:
        """For the formats that are read out of order."""
        file = stored
        stored.seek(0)
        if is_compressed(stored.read(8)):
            file = cast(BinaryIO, self._open_files.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
            file.writelines(unpacked(stored, self._name))
        file.seek(0)
        return file


def _lines_beginning_in(file: BinaryIO, start: int, stop: int) -> tuple[int, Iterable[bytes]]:
    """Where they begin, and their bytes. Each line belongs to the stretch that holds the line end before it."""
    file.seek(start)
    block = file.read(stop - start)
    first = block.find(b"\n") + 1 if start else 0
    return start + first, itertools.chain([block[first:]], _rest_of_line(file)) if first or not start else []


def _rest_of_line(file: BinaryIO) -> Iterator[bytes]:
    while block := file.read(BLOCK_BYTES):
        rest_of_line, line_end, _ = block.partition(b"\n")
        yield rest_of_line + line_end
        if line_end:
            return


def _line_examples(text: TextIO, name: str) -> Iterator[ParsedRow]:
    for number, line in lines_of(text):
        if line is None or has_bad_bytes(line):
            yield RowLocation(name, number), RowError(_UNDECODED if line else TOO_LONG)
        elif line.strip():
            yield RowLocation(name, number), PlainText(line.removesuffix("\n"))


def _document_examples(text: TextIO, name: str) -> Iterator[ParsedRow]:
    """Plain text or Markdown as one document, in pieces."""
    line, opens, pending = 1, True, text.read(_PIECE_CHARACTERS)
    while more := text.read(_PIECE_CHARACTERS):
        word_break = _LAST_WORD_BREAK.match(pending)
        cut = word_break.end() if word_break else len(pending)
        yield from _sound(PlainText(pending[:cut], opens=opens, closes=False), name, line)
        line, opens, pending = line + pending.count("\n", 0, cut), False, pending[cut:] + more
    yield from _sound(PlainText(pending, opens=opens), name, line)


def _sound(piece: PlainText, name: str, first_line: int) -> Iterator[ParsedRow]:
    """The piece less its damaged lines, each of which is a broken row."""
    if has_bad_bytes(piece.text):
        lines = [line + "\n" for line in piece.text.split("\n")]
        damaged = [number for number, line in enumerate(lines) if has_bad_bytes(line)]
        yield from ((RowLocation(name, first_line + number), RowError(_UNDECODED)) for number in damaged)
        rest = "".join(itertools.filterfalse(has_bad_bytes, lines)).removesuffix("\n")
        piece = PlainText(rest, piece.opens, piece.closes)
    yield RowLocation(name, first_line), piece


@cache
def _warn_of_a_guess(name: str) -> None:
    logging.getLogger(__name__).warning(
        "%s is read as cp1252, as this run began. If its accents are wrong, start a new run with --encoding NAME.", name
    )
