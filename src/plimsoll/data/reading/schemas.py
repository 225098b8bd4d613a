"""Telling from the names of a file's fields what its rows mean."""

import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

from plimsoll.data.reading.messages import read_chat, read_chat_exchange
from plimsoll.data.reading.rows import (
    IGNORE,
    PROMPT_TEMPLATES,
    EveryField,
    Example,
    Exchange,
    FieldNames,
    PlainText,
    RawRow,
    RowError,
    Style,
    TokenIds,
    checked,
    integers,
    is_null,
    key,
    string,
    value_of,
)
from plimsoll.errors import InputError

log = logging.getLogger(__name__)

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_BESIDE_A_CHAT = ("system", "tools", "functions")
_BEFORE_A_PROMPT = ("system", "system_prompt", "history", "context", "input")
_PAIRS: tuple[tuple[str, str, Style], ...] = (
    ("prompt", "completion", "completion"),
    ("prompt", "response", "completion"),
    ("question", "answer", "question"),
    ("question", "response", "question"),
    ("input", "output", "question"),
)
_READING_ORDER = ("instruction", "prompt", "question", "input", "completion", "response", "output", "answer")
ROWS_TO_RECOGNISE = 100
NAME_THE_FIELDS = "Name the text with --text-field, or a pair with --prompt-field and --response-field."


@dataclass(frozen=True)
class RowSchema:
    needs: tuple[str, ...]
    """With none, it reads whatever fields there are."""
    reader: Callable[[RawRow], Example]
    may_use: tuple[str, ...] = ()

    def uses(self, name: str) -> bool:
        return not self.needs or key(name) in self.needs + self.may_use

    def read(self, row: RawRow) -> Example | RowError:
        try:
            return self.reader(row)
        except RowError as error:
            return error


def recognise(names: Collection[str], chosen: FieldNames) -> RowSchema | None:
    """By the names alone."""
    return next(_fitting(names, chosen), None)


def schema_of(names: Collection[str], rows: Iterable[RawRow], chosen: FieldNames) -> RowSchema | None:
    """Where several fit the names, the first rows are read, to pass over those whose fields hold nothing."""
    if isinstance(chosen, EveryField):
        return WHOLE_ROW
    fitting = list(_fitting(names, chosen))
    filled: set[str] = set()
    for row in itertools.islice(rows, ROWS_TO_RECOGNISE if len(fitting) > 1 else 0):
        filled |= {key(name) for name, value in row.items() if not is_null(value) and value not in ("", [])}
        if filled.issuperset(fitting[0].needs):
            break
    return next(itertools.chain((each for each in fitting if filled.issuperset(each.needs)), fitting), None)


def deciding(names: Collection[str], chosen: FieldNames) -> list[str]:
    """Those of `names` that `schema_of` looks at."""
    needed = {name for schema in _fitting(names, chosen) for name in schema.needs}
    return [name for name in names if key(name) in needed]


def _fitting(names: Collection[str], chosen: FieldNames) -> Iterator[RowSchema]:
    keys = {key(name) for name in names}
    # A lone message has a `content` too, and is no document.
    keys -= {"content"} if "role" in keys and not chosen.are_given else set()
    return (schema for schema in _candidates(chosen) if keys.issuperset(schema.needs))


def unrecognised(where: object, names: Collection[str], chosen: FieldNames) -> InputError:
    return InputError(f"{where}: {missing_fields(names, chosen)}.", NAME_THE_FIELDS)


def missing_fields(names: Collection[str], chosen: FieldNames) -> str:
    found = ", ".join(name[:40] for name in list(names)[:30] if name.strip())
    wanted = [f"`{name}`" for name in vars(chosen).values() if name and key(name) not in map(key, names)]
    problem = f"there is no {' or '.join(wanted)}" if wanted else "cannot tell what to train on"
    return f"{problem} among the fields {found}"


def _candidates(chosen: FieldNames) -> Iterator[RowSchema]:
    """In order of precedence: a `text` beside other known fields is usually those, formatted for another model."""
    if chosen.text is not None:
        yield _text(key(chosen.text))
    elif chosen.prompt is not None and chosen.response is not None:
        yield _pair(key(chosen.prompt), key(chosen.response), "completion")
    else:
        yield RowSchema(("input_ids",), _read_token_ids, ("labels", "attention_mask"))
        yield from (RowSchema((name,), partial(read_chat, name=name), _BESIDE_A_CHAT) for name in _CHAT_FIELDS)
        for reply in ("output", "response"):
            yield RowSchema(("instruction", reply), partial(_read_alpaca, reply=reply), _BEFORE_A_PROMPT)
        yield from (_pair(*pair) for pair in _PAIRS)
        yield from map(_text, ("text", "content"))


def _text(name: str) -> RowSchema:
    return RowSchema((name,), partial(_read_text, name=name), _BESIDE_A_CHAT)


def _pair(prompt: str, reply: str, style: Style) -> RowSchema:
    reader = partial(_read_pair, prompt=prompt, reply=reply, style=style)
    return RowSchema((prompt, reply), reader, _BESIDE_A_CHAT + _BEFORE_A_PROMPT)


def _read_text(row: RawRow, name: str) -> Example:
    return read_chat(row, name) if _holds_messages(value_of(row, name)) else PlainText(string(row, name))


def _read_pair(row: RawRow, prompt: str, reply: str, style: Style) -> Example:
    if _holds_messages(value_of(row, prompt)):
        return read_chat_exchange(row, prompt, reply)
    _mention_unused(row, prompt, reply)
    # A completion of nothing is a known way to store plain text, and an answer to nothing is a mistake.
    is_missing = is_null(row[prompt]) or (style == "question" and not string(row, prompt).strip())
    return _exchange(None if is_missing else string(row, prompt), string(row, reply), style)


def _read_alpaca(row: RawRow, reply: str) -> Example:
    name = next((name for name in ("input", "context") if name in row and string(row, name).strip()), None)
    _mention_unused(row, name)
    prompt = string(row, "instruction") + (f"\n\n### Input:\n{string(row, name)}" if name else "")
    return _exchange(prompt or None, string(row, reply), "alpaca")


def _mention_unused(row: RawRow, *used: str | None) -> None:
    """A reply may make no sense without these, and a pair has no place for them."""
    for name in _BEFORE_A_PROMPT:
        if name not in used and not is_null(row.get(name)) and row[name] not in ("", [], "[]"):
            _warn_once(name)


@cache
def _warn_once(name: str) -> None:
    log.warning("The field `%s` is not trained on. To keep it, put it into the prompt, or write `messages`.", name)


def _exchange(prompt: str | None, reply: str, style: Style) -> Exchange:
    """The reply to a null would teach nonsense, so such a row is empty, and is counted as one."""
    if prompt is None:
        return Exchange("", "", style)
    return Exchange(PROMPT_TEMPLATES[style].format(prompt=prompt), reply, style)


def _holds_messages(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _read_token_ids(row: RawRow) -> Example:
    input_ids = integers(row, "input_ids")
    labels = input_ids if row.get("labels") in (None, "") else integers(row, "labels", also=IGNORE)
    mask = [1] * len(input_ids) if row.get("attention_mask") in (None, "") else integers(row, "attention_mask")
    if not len(input_ids) == len(labels) == len(mask):
        raise RowError(f"`labels` and `attention_mask` must be as long as `input_ids`, which has {len(input_ids)}")
    real = [position for position, attended in enumerate(mask) if attended]
    return TokenIds([input_ids[position] for position in real], [labels[position] for position in real])


def _read_whole_row(row: RawRow) -> Example:
    """A question is followed by its answer, as in a text that quotes them, whatever order the file has them in."""
    ordered = {name: row[name] for name in _READING_ORDER if name in row} | dict(row)
    return PlainText(checked("\n".join(_strings(ordered)), "this row"))


def _strings(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            # The speaker of a message is no part of what is said.
            speaker = "role" if "content" in value else "from" if "value" in value else None
            pending += reversed([each for name, each in value.items() if name != speaker])
        elif isinstance(value, list | tuple):
            pending += reversed(value)
        elif isinstance(value, str):
            yield value
        elif isinstance(value, bytes):
            with suppress(UnicodeDecodeError):  # A picture or a sound.
                yield value.decode()


WHOLE_ROW = RowSchema((), _read_whole_row)
