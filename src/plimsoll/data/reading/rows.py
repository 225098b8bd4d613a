"""A row of data: what it means (a text, a prompt with its reply, a chat, a preference, token ids), and its values."""

import ast
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self, TextIO, get_args

from pydantic import Field, JsonValue

from plimsoll.config.given_rows import names_rows
from plimsoll.config.settings import PREFERENCES, Settings, plain_name
from plimsoll.errors import InputError
from plimsoll.storage.files import Frozen, Record

IGNORE = -100
"""The label of a position that is not a target, as in transformers."""

Style = Literal["completion", "question", "alpaca", "chat"]
"""A prompt in the style `chat` came with the markers of the chat template in it."""
PROMPT_TEMPLATES: dict[Style, str] = {
    "completion": "{prompt}",
    "question": "{prompt}\n",
    "alpaca": "### Instruction:\n{prompt}\n\n### Response:\n",
    "chat": "{prompt}",
}
Feature = Literal["system", "reasoning", "tools"]
"""What a chat may have, and a template may have no form for."""
FEATURES: tuple[Feature, ...] = get_args(Feature)
TrainOn = Literal["replies", "last", "all"]
NO_TEMPLATE = "none"
Feedback = Literal["unread", "chosen", "pairs", "labels"]
"""What is taken of rows that judge replies: nothing, the good reply to imitate, both sides, or replies with labels."""
Judged = Literal["chosen", "label 0", "bad"] | None
"""What a row says of a reply that is imitated: that it is one side of a pair, may be bad, or is bad."""

Message = dict[str, Any]

MAX_ROW_CHARACTERS = 32 << 20
TOO_LONG = f"this row is longer than {MAX_ROW_CHARACTERS:,} characters"
MAX_DIALOGUE_CHARACTERS = 4 << 20
"""Of a prompt with its reply, or a chat. That is a million tokens, and unlike a text it is tokenized in one go."""
BAD_BYTES = "bytes that are not UTF-8 (or not what --encoding NAME says)"
_SURROGATE = re.compile("[\ud800-\udfff]")

RawRow = Mapping[str, Any]


@dataclass(frozen=True)
class PlainText:
    text: str
    opens: bool = True
    closes: bool = True
    """A long document is read in pieces, of which only the first opens it and only the last closes it."""

    @property
    def plain_text(self) -> str:
        return self.text


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    """As transformers' chat templates take them: `role`, `content`, and perhaps `tool_calls` and `reasoning_content`.

    An assistant's turn with a `weight` of 0 is no target.
    """
    tools: list[dict[str, Any]] | None = None
    context: int = 0
    """How many of the messages are the row's prompt, even if they are the assistant's."""
    judged: Judged = field(default=None, compare=False)
    shared: tuple[Feature, ...] = field(default=(), compare=False)
    """Features of the other side of its pair. They may switch the template, and both sides need one prompt."""

    @property
    def plain_text(self) -> str:
        parts = (
            (each.get("reasoning_content"), each["content"], *map(json.dumps, each.get("tool_calls", ())))
            for each in self.messages
        )
        return "\n".join(part for message in parts for part in message if part)

    @property
    def features(self) -> tuple[Feature, ...]:
        roles = {each["role"] for each in self.messages}
        replies = [each for each in self.messages if each["role"] == "assistant"]
        reasons = any("reasoning_content" in each or "</think>" in each["content"] for each in replies)
        calls = bool(self.tools) or "tool" in roles or any("tool_calls" in each for each in replies)
        own = zip(FEATURES, ("system" in roles, reasons, calls), strict=True)
        return tuple(feature for feature, has in own if has or feature in self.shared)


@dataclass(frozen=True)
class Exchange:
    prompt: str
    """For a model that takes no chat template."""
    reply: str
    style: Style = field(default="completion", compare=False)
    """Which of the `PROMPT_TEMPLATES` the prompt has been through."""
    chat: Chat | None = field(default=None, compare=False)
    """The same row, for a chat model. A completion of nothing has none."""
    has_extras: bool = field(default=False, compare=False)
    """Whether the row says more than a prompt and a reply."""
    judged: Judged = field(default=None, compare=False)
    is_one_text: bool = field(default=False, compare=False)
    """Whether the prompt is only where two texts begin alike. That is no user's turn."""

    @property
    def plain_text(self) -> str:
        return f"{self.prompt}\n{self.reply}"


@dataclass(frozen=True)
class TokenIds:
    input_ids: list[int]
    labels: list[int]
    has_extras: bool = field(default=False, compare=False)
    """Whether a mask has chosen the labels."""

    @property
    def plain_text(self) -> str:
        """The ids in decimal: equal rows give equal text, but only a tokenizer can give the words."""
        return " ".join(map(str, self.input_ids))


Dialogue = Exchange | Chat


@dataclass(frozen=True)
class Preference:
    """Two replies to one prompt, each with that prompt. A row with a label has only the side that it stands for."""

    chosen: Dialogue | None
    rejected: Dialogue | None

    @property
    def sides(self) -> list[Dialogue]:
        return [side for side in (self.chosen, self.rejected) if side is not None]

    @property
    def plain_text(self) -> str:
        return "\n".join(side.plain_text for side in self.sides)


Example = PlainText | Exchange | Chat | Preference | TokenIds


def ends_a_row(example: Example) -> bool:
    return not isinstance(example, PlainText) or example.closes


def judged(example: Example) -> Judged:
    return example.judged if isinstance(example, Exchange | Chat) else None


def feedback_for(settings: Settings) -> Feedback:
    if settings.objective in PREFERENCES:
        return "labels" if settings.objective == "kto" else "pairs"
    return "chosen" if settings.split_version > 3 else "unread"


@dataclass(frozen=True)
class FieldNames:
    """The user's choice of fields, which overrides recognition."""

    text: str | None = None
    prompt: str | None = None
    response: str | None = None
    feedback: Feedback = "chosen"

    @property
    def names(self) -> dict[str, str | None]:
        return {"text": self.text, "prompt": self.prompt, "response": self.response}

    @property
    def are_given(self) -> bool:
        return any(name is not None for name in self.names.values())

    @property
    def are_preferences(self) -> bool:
        return self.feedback in ("pairs", "labels")


@dataclass(frozen=True)
class EveryField(FieldNames):
    """A row of any schema is read as one text, of all its strings. That is for comparing, not for training."""


@dataclass(frozen=True)
class IgnoringMedia(FieldNames):
    """As a run with `split_version` 1 reads its rows: without the images, sounds and videos in their other fields."""


@dataclass(frozen=True)
class MindingSplits(FieldNames):
    """A row whose `split` says that it is held out gives a `HeldOutRowError`."""


class RowLocation(NamedTuple):
    file: str
    line: int
    unit: str = "line"
    """What `line` counts, from 1: "row" where a file has no lines, as in Parquet."""
    nth: int = 1
    """Its place among the rows that begin on that line. `json.dump` writes a whole array on one."""

    def __str__(self) -> str:
        if names_rows(self.file):
            return f"{self.file}, row {self.line} (index {self.line - 1})"
        return f"{self.file}, {self.unit} {self.line}" + f", row {self.nth}" * (self.nth > 1)


class RowError(Exception):
    """A row cannot be used. Whoever knows the row's origin passes it to `BrokenRows`."""


class HeldOutRowError(RowError):
    """Nothing is wrong with the row, but it is not for training."""


ParsedRow = tuple[RowLocation, Example | RowError]
"""What a reader makes of one row."""


@dataclass
class BrokenRows:
    """Stops at a broken row, or counts it if the user chose to skip them."""

    skip: bool = False
    count: int = 0
    first: str | None = None

    def add(self, origin: RowLocation, error: RowError) -> None:
        problem = f"{origin}: {error}"
        if not self.skip:
            raise InputError(f"{problem}.", "Mend the row, or leave such rows out with --skip-broken-rows.") from None
        self.count += 1
        self.first = self.first or problem


class ChatOptions(Frozen):
    """What the user has chosen about the way from dialogues to tokens, beside the tokenizer's template."""

    raw_pairs: bool = False
    """Whether prompts and replies stay out of the template. On a model that has none, they always do."""
    template_args: dict[str, JsonValue] = Field(default_factory=dict)
    system: str | None = None
    train_on: TrainOn = "replies"

    @classmethod
    def of(cls, settings: Settings) -> Self:
        chosen = {"template_args": settings.template_args or {}, "system": settings.system}
        return cls(raw_pairs=settings.chat_template == NO_TEMPLATE, train_on=settings.train_on, **chosen)


class PromptFormat(Record):
    """Recorded with a run, so that the model can be prompted and scored as it was trained."""

    FILE: ClassVar[str] = "prompt_format.json"

    format: int = Field(default=2, ge=1)
    kind: Literal["text", "ids", "completion", "question", "alpaca", "chat"] = "text"
    template: str = "{prompt}"
    """What a user's prompt is put into. In a chat, the result is the user's message."""
    features: tuple[Feature, ...] = ()
    options: ChatOptions = ChatOptions(raw_pairs=True)
    """Format 1 has none, and never put a pair through a chat template."""

    @classmethod
    def of(cls, example: Example) -> Self:
        if isinstance(example, Preference):
            return cls.leading(map(cls.of, example.sides))
        if isinstance(example, Exchange):
            return cls(kind=example.style, template=PROMPT_TEMPLATES[example.style])
        if isinstance(example, Chat):
            return cls(kind="chat", features=example.features)
        return cls(kind="text" if isinstance(example, PlainText) else "ids")

    @classmethod
    def leading(cls, formats: Iterable[Self]) -> Self:
        """Of data that has several: a chat if there is any, and otherwise the first that has prompts."""
        formats = list(formats)
        first = min(formats, key=lambda each: {"chat": 0, "text": 2, "ids": 2}.get(each.kind, 1), default=cls())
        return first.covering(formats)

    def covering(self, others: Iterable["PromptFormat"]) -> Self:
        """With their features too."""
        features = set(self.features).union(*(each.features for each in others))
        return self.model_copy(update={"features": tuple(each for each in FEATURES if each in features)})

    @classmethod
    def in_folder(cls, folder: Path) -> Self | None:
        """Of a checkpoint or an export. A model from elsewhere has none."""
        return cls.read(folder / cls.FILE) if (folder / cls.FILE).exists() else None


def kind_of(example: Example) -> object:
    """Equal for examples that have the same `PromptFormat`, and quicker to find."""
    if isinstance(example, Preference):
        return tuple(map(kind_of, example.sides))
    if isinstance(example, Chat):
        return example.features
    return example.style if isinstance(example, Exchange) else type(example)


def key(name: object) -> str:
    """A field's name, with case, separators and stray spaces ignored."""
    return plain_name(str(name).replace("\ufeff", ""))


def as_row(value: object) -> RawRow:
    if not isinstance(value, dict):
        raise RowError(f"expected an object with named fields, and found {str(value)[:40]!r}")
    row = {key(name): each for name, each in value.items()}
    # Of `Text` and `text`, the one that needs no tidying is meant.
    return row if len(row) == len(value) else row | {name: value[name] for name in row if name in value}


def value_of(row: RawRow, name: str) -> Any:
    if name not in row:
        raise RowError(f"there is no field `{name}`, only {', '.join(f'`{each}`' for each in row) or 'an empty row'}")
    return row[name]


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def string(row: RawRow, name: str) -> str:
    """A null is an empty text, and so is never trained on as "None"."""
    value = value_of(row, name)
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


def integers(row: RawRow, name: str, also: int | None = None) -> list[int]:
    values = structure(value_of(row, name))
    if not isinstance(values, list) or not all(type(v) is int and (0 <= v < 2**31 or v == also) for v in values):
        raise RowError(f"`{name}` should be a list of token ids" + (f" and {also}s" if also else ""))
    return values


def lines_of(text: TextIO) -> Iterator[tuple[int, str | None]]:
    """Numbered lines, with `None` for one that is too long."""
    for number in itertools.count(1):
        line = text.readline(MAX_ROW_CHARACTERS)
        if not line:
            return
        yield number, line if len(line) < MAX_ROW_CHARACTERS else None
        while len(line) == MAX_ROW_CHARACTERS and not line.endswith("\n"):
            line = text.readline(MAX_ROW_CHARACTERS)
