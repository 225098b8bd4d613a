"""What a row of data means: a text, a prompt with its reply, a chat, or ready token ids."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from plimsoll.errors import InputError

IGNORE = -100
"""The label of a position that is not a target, as in transformers."""

Style = Literal["completion", "question", "alpaca"]
PROMPT_TEMPLATES: dict[Style, str] = {
    "completion": "{prompt}",
    "question": "{prompt}\n",
    "alpaca": "### Instruction:\n{prompt}\n\n### Response:\n",
}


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
    style: Style = field(default="completion", compare=False)
    """Which of the `PROMPT_TEMPLATES` the prompt has been through."""

    @property
    def plain_text(self) -> str:
        return f"{self.prompt}\n{self.reply}"


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    """As transformers' chat templates take them: `role`, `content`, and perhaps `tool_calls`.

    An assistant's turn with a `weight` of 0 is no target.
    """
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


@dataclass(frozen=True)
class FieldNames:
    """The user's choice of fields, which overrides recognition."""

    text: str | None = None
    prompt: str | None = None
    response: str | None = None

    @property
    def are_given(self) -> bool:
        return any(name is not None for name in vars(self).values())


@dataclass(frozen=True)
class EveryField(FieldNames):
    """A row of any layout is read as one text, of all its strings. That is for comparing, not for training."""


class Origin(NamedTuple):
    file: str
    line: int
    unit: str = "line"
    """What `line` counts, from 1: "row" where a file has no lines, as in Parquet."""

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"


class RowError(Exception):
    """A row cannot be used. Whoever knows the row's origin passes it to `BrokenRows`."""


Reading = tuple[Origin, Example | RowError]
"""What a reader makes of one row."""


@dataclass
class BrokenRows:
    """Stops at a broken row, or counts it if the user chose to skip them."""

    skip: bool = False
    count: int = 0
    first: str | None = None

    def add(self, origin: Origin, error: RowError) -> None:
        problem = f"{origin}: {error}"
        if not self.skip:
            raise InputError(f"{problem}.", "Mend the row, or leave such rows out with --skip-broken-rows.") from None
        self.count += 1
        self.first = self.first or problem
