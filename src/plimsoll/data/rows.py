"""What a row of data means: a text, a prompt with its reply, or ready token ids."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from plimsoll.data.origin import RowError

IGNORE = -100
"""The label of a position that is not a target, as in transformers."""

ALPACA_PROMPT = "### Instruction:\n{instruction}\n\n### Response:\n"
ALPACA_PROMPT_WITH_INPUT = "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"


@dataclass(frozen=True)
class Text:
    text: str
    opens: bool = True
    closes: bool = True
    """A long document is read in pieces, of which only the first opens it and only the last closes it."""

    @property
    def plain_text(self) -> str:
        return self.text


@dataclass(frozen=True)
class Exchange:
    prompt: str
    reply: str

    @property
    def plain_text(self) -> str:
        return f"{self.prompt}\n{self.reply}"


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    """As transformers' chat templates take them: `role`, `content`, and perhaps `tool_calls`."""
    tools: list[dict[str, Any]] | None = None

    @property
    def plain_text(self) -> str:
        parts = ((message["content"], *map(json.dumps, message.get("tool_calls", ()))) for message in self.messages)
        return "\n".join(part for message in parts for part in message if part)


@dataclass(frozen=True)
class TokenIds:
    input_ids: list[int]
    labels: list[int]

    @property
    def plain_text(self) -> str:
        """The ids in decimal: equal rows give equal text, but only a tokenizer can give the words."""
        return " ".join(map(str, self.input_ids))


Example = Text | Exchange | Chat | TokenIds
Row = Mapping[str, Any]


@dataclass(frozen=True)
class FieldNames:
    """The user's choice of fields, which overrides recognition."""

    text: str | None = None
    prompt: str | None = None
    response: str | None = None


def normalised(row: object) -> Row:
    """The row, with names that ignore case and stray spaces."""
    if not isinstance(row, dict):
        raise RowError(f"expected an object with named fields, and found {str(row)[:40]!r}")
    return {_key(name): value for name, value in row.items()}


def recognise(row: Row, fields: FieldNames) -> Callable[[Row], Example] | None:
    """The reader for rows like this one, or `None` if its fields are not known ones."""
    if fields.text is not None:
        return _text_reader(_key(fields.text))
    if fields.prompt is not None and fields.response is not None:
        return _exchange_reader(_key(fields.prompt), _key(fields.response))
    if "input_ids" in row:
        return _read_token_ids
    if "instruction" in row and "output" in row:
        return _read_alpaca
    for prompt, reply in (("prompt", "completion"), ("prompt", "response")):
        if prompt in row and reply in row:
            return _exchange_reader(prompt, reply)
    return _text_reader("text") if "text" in row else None


def _key(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def _text_reader(name: str) -> Callable[[Row], Example]:
    return lambda row: Text(_string(row, name))


def _exchange_reader(prompt: str, reply: str) -> Callable[[Row], Example]:
    return lambda row: Exchange(_string(row, prompt), _string(row, reply))


def _read_alpaca(row: Row) -> Example:
    context = _string(row, "input") if "input" in row else ""
    template = ALPACA_PROMPT_WITH_INPUT if context.strip() else ALPACA_PROMPT
    return Exchange(template.format(instruction=_string(row, "instruction"), input=context), _string(row, "output"))


def _read_token_ids(row: Row) -> Example:
    input_ids = _integers(row, "input_ids")
    labels = input_ids if row.get("labels") is None else _integers(row, "labels", also=IGNORE)
    mask = [1] * len(input_ids) if row.get("attention_mask") is None else _integers(row, "attention_mask")
    if not len(input_ids) == len(labels) == len(mask):
        raise RowError(f"`labels` and `attention_mask` must be as long as `input_ids`, which has {len(input_ids)}")
    real = [position for position, attended in enumerate(mask) if attended]
    return TokenIds([input_ids[position] for position in real], [labels[position] for position in real])


def _field(row: Row, name: str) -> Any:
    if name not in row:
        raise RowError(f"there is no field `{name}`, only {', '.join(f'`{key}`' for key in row) or 'an empty row'}")
    return row[name]


def _string(row: Row, name: str) -> str:
    value = _field(row, name)
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise RowError(f"`{name}` should be text, and is a {type(value).__name__}")
    try:
        str(value).encode()
    except UnicodeEncodeError:
        raise RowError(f"`{name}` has half of a surrogate pair, which is not a character") from None
    return str(value)


def _integers(row: Row, name: str, also: int | None = None) -> list[int]:
    values = _field(row, name)
    if not isinstance(values, list) or not all(type(v) is int and (0 <= v < 2**31 or v == also) for v in values):
        raise RowError(f"`{name}` should be a list of token ids" + (f" and {also}s" if also else ""))
    return values
