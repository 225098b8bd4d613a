"""The values of a row, whichever format they were stored in."""

import ast
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from plimsoll.config.settings import plain_name
from plimsoll.data.reading.rows import RowError

MAX_ROW_CHARACTERS = 32 << 20
TOO_LONG = f"this row is longer than {MAX_ROW_CHARACTERS:,} characters"
BAD_BYTES = "bytes that are not UTF-8 (or not what --encoding NAME says)"
_SURROGATE = re.compile("[\ud800-\udfff]")

Row = Mapping[str, Any]


def key(name: object) -> str:
    """A field's name, with case, separators and stray spaces ignored."""
    return plain_name(str(name).replace("\ufeff", ""))


def as_row(value: object) -> Row:
    if not isinstance(value, dict):
        raise RowError(f"expected an object with named fields, and found {str(value)[:40]!r}")
    row = {key(name): each for name, each in value.items()}
    # Of `Text` and `text`, the one that needs no tidying is meant.
    return row if len(row) == len(value) else row | {name: value[name] for name in row if name in value}


def field(row: Row, name: str) -> Any:
    if name not in row:
        raise RowError(f"there is no field `{name}`, only {', '.join(f'`{each}`' for each in row) or 'an empty row'}")
    return row[name]


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def string(row: Row, name: str) -> str:
    """A null is an empty text, and so is never trained on as "None"."""
    value = field(row, name)
    if isinstance(value, list | dict):
        raise RowError(f"`{name}` should be text, and is a {type(value).__name__}")
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    text = "" if is_null(value) else json.dumps(value) if isinstance(value, bool) else str(value)
    return checked(text, f"`{name}`")


def checked(text: str, what: str) -> str:
    if len(text) > MAX_ROW_CHARACTERS:
        raise RowError(TOO_LONG)
    if has_bad_bytes(text):
        raise RowError(f"{what} has {BAD_BYTES}, or half of a surrogate pair")
    return text


def has_bad_bytes(text: str) -> bool:
    """Where broken rows are skipped, such bytes come through as lone surrogates, and so spoil only their own row."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def structure(value: Any) -> Any:
    """A list or an object, also where it is stored as text: in JSON, or as pandas writes it into a cell."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            parsed = parse(value.strip())
            json.dumps(parsed)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return parsed
    return value


def integers(row: Row, name: str, also: int | None = None) -> list[int]:
    values = structure(field(row, name))
    if not isinstance(values, list) or not all(type(v) is int and (0 <= v < 2**31 or v == also) for v in values):
        raise RowError(f"`{name}` should be a list of token ids" + (f" and {also}s" if also else ""))
    return values
