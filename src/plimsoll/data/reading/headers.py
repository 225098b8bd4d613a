"""Finding the line of a table that names its columns, and telling it from a row."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from plimsoll.data.reading.rows import FieldNames, RowLocation, key
from plimsoll.data.reading.schemas import NAME_THE_FIELDS, RowSchema, missing_fields, recognise
from plimsoll.errors import InputError

HEAD_LINES = 30
"""The header is one of so many first lines."""

_SENTENCE = re.compile(r".*\w[.?!]\s*|\s*(\S+\s+){2}\S.*", re.DOTALL)
_LABEL = re.compile(r"\s*\S{0,30}( \S{1,30})?\s*")
_ADD_ONE = "add a first line that names the columns, such as `text` or `prompt,completion`"


@dataclass(frozen=True)
class Header:
    """A line that may be one."""

    place: RowLocation
    names: list[str]
    separator: str = ""
    is_padded: bool = False

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


class HeaderError(InputError):
    def __init__(self, place: RowLocation, problem: str, fix: str) -> None:
        super().__init__(f"{place}: {problem}.", fix)
        self.place, self.problem = place, problem

    def __reduce__(self) -> tuple[type[InputError], tuple[str, str]]:
        """It is passed between ranks."""
        return InputError, (self.cause, self.fix)


def choose_header(candidates: list[Header], chosen: FieldNames, is_strict: bool = True) -> tuple[Header, RowSchema]:
    """The first line whose names are known ones. Those above it are a title."""
    known = [(header, schema) for header in candidates if (schema := recognise(header.names, chosen))]
    if not known:
        raise _no_header(candidates, chosen)
    # A title can be a known name too, as `Content` is. The very next line then names a pair.
    is_title = len(known) > 1 and len(known[0][0].names) == 1 and [known[0][0], known[1][0]] == candidates[:2]
    header, schema = known[1] if is_title and len(known[1][1].needs) > 1 else known[0]
    if is_strict:
        at = candidates.index(header)
        if not chosen.are_given and len(schema.needs) == 1 and _is_a_row(header, schema.needs[0], candidates[at + 1 :]):
            raise _missing(candidates[0]) if at == 0 else _no_header(candidates, chosen)
        _refuse_rows_above(header, candidates[:at])
    return header, schema


def _is_a_row(header: Header, name: str, below: Sequence[Header]) -> bool:
    """Whether the one known word is a label like those under it, while the text is in another column."""
    column = list(map(key, header.names)).index(name)
    rows = [each.names for each in below if len(each.names) == len(header.names) and each.names != header.names]
    if not all(_LABEL.fullmatch(row[column]) for row in rows) or len(rows) < len(below) / 2:
        return False
    recurs = any(key(row[column]) == name and list(map(key, row)) != list(map(key, header.names)) for row in rows)
    beside = [_has_a_sentence(row[:column] + row[column + 1 :]) for row in rows]
    return recurs or _has_a_sentence(header.names) or sum(beside) > len(beside) / 2


def _refuse_rows_above(header: Header, above: Sequence[Header]) -> None:
    """A title is narrower than its table, or stands apart from it. Sorting a file moves its header among the rows."""
    lines = {each.place.line: each for each in above if not each.names[0].startswith(("#", "//", "```"))}
    nearest = [lines.get(header.place.line - back) for back in range(1, 2 if header.width > 1 else 4)]
    if all(each and each.width >= header.width and each.separator == header.separator for each in nearest):
        raise HeaderError(
            header.place,
            "this looks like the header, but there are rows above it, which would not be read",
            f"Move it to the top, or leave an empty line under a title. If it is a row and the header is missing, "
            f"{_ADD_ONE}.",
        )


def _no_header(candidates: list[Header], chosen: FieldNames) -> HeaderError:
    likeliest = max(candidates[:5], key=lambda header: sum(0 < len(each) < 30 for each in header.names))
    if not chosen.are_given and _has_a_sentence(likeliest.names):
        return _missing(candidates[0])
    fix = f"{NAME_THE_FIELDS} If that is a row and the header is missing, {_ADD_ONE}."
    return HeaderError(likeliest.place, missing_fields(likeliest.names, chosen), fix)


def _missing(first: Header) -> HeaderError:
    fix = f"{_ADD_ONE.capitalize()}. If it does have one: {NAME_THE_FIELDS}"
    return HeaderError(first.place, "the header is missing, for this looks like a row", fix)


def _has_a_sentence(cells: Sequence[str]) -> bool:
    return any(_SENTENCE.fullmatch(cell[:200]) for cell in cells)
