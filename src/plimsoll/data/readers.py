"""The examples in a user's file, in order, in bounded memory."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from plimsoll.config.text import open_text
from plimsoll.data.json_stream import MAX_ROW_CHARACTERS, json_rows
from plimsoll.data.origin import RowError
from plimsoll.data.rows import Example, FieldNames, Text, normalised, recognise
from plimsoll.errors import InputError

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TEXT_SUFFIXES = (".txt", ".text", ".md", "")
_PIECE_CHARACTERS = 1 << 14
# Tokenizers split at a single space between two words anyway, so cutting there changes no token.
_LAST_WORD_BREAK = re.compile(r".*\w(?= \w)", re.DOTALL)


def check_readable(path: Path) -> None:
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "is not a file here"
        raise InputError(f"{path} {problem}.", "Give the path of a JSONL, JSON or plain text file.")
    if path.suffix.lower() not in _JSON_SUFFIXES + _TEXT_SUFFIXES:
        raise InputError(
            f"Cannot read {path}: {path.suffix} is not a known kind of data file.",
            "Convert it to JSONL, or name it .txt if it is plain text.",
        )


def read_examples(path: Path, fields: FieldNames, by_line: bool) -> Iterator[tuple[int, Example]]:
    """Each example with its line. A plain text file is one document, or with `by_line` one for each line."""
    with open_text(path) as file:
        if path.suffix.lower() in _JSON_SUFFIXES:
            yield from _json_examples(file, path, fields)
        elif fields != FieldNames():
            raise InputError(f"{path} is plain text, which has no fields.", "Drop the field flags, or name it .jsonl.")
        elif by_line:
            yield from _lines(file, path)
        else:
            yield from _pieces(file)


def _json_examples(file: TextIO, path: Path, fields: FieldNames) -> Iterator[tuple[int, Example]]:
    read = None
    for line, value in json_rows(file, path):
        try:
            row = normalised(value)
            read = read or recognise(row, fields)
            if read is None:
                raise InputError(
                    f"{path}, line {line}: cannot tell what to train on among the fields {', '.join(row)}.",
                    "Name the text with --text-field, or a pair with --prompt-field and --response-field.",
                )
            yield line, read(row)
        except RowError as error:
            raise InputError(f"{path}, line {line}: {error}.", "Mend the row, or check the field flags.") from None


def _lines(file: TextIO, path: Path) -> Iterator[tuple[int, Example]]:
    for line, text in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), start=1):
        if len(text) == MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, line {line}: longer than {MAX_ROW_CHARACTERS:,} characters.", "Use --pack.")
        if text.strip():
            yield line, Text(text.removesuffix("\n"))


def _pieces(file: TextIO) -> Iterator[tuple[int, Example]]:
    line, opens, text = 1, True, file.read(_PIECE_CHARACTERS)
    while more := file.read(_PIECE_CHARACTERS):
        word_break = _LAST_WORD_BREAK.match(text)
        cut = word_break.end() if word_break else len(text)
        yield line, Text(text[:cut], opens=opens, closes=False)
        line, opens, text = line + text.count("\n", 0, cut), False, text[cut:] + more
    yield line, Text(text, opens=opens)
