"""How a run's prompts were formatted, recorded so that the model can be prompted as it was trained."""

from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar, Literal, Self

from plimsoll.data.reading.rows import PROMPT_TEMPLATES, Chat, Example, Exchange, Text
from plimsoll.storage.files import Record


class PromptFormat(Record):
    FILE: ClassVar[str] = "prompt_format.json"

    kind: Literal["text", "ids", "completion", "question", "alpaca", "chat"] = "text"
    template: str = "{prompt}"
    """What a user's prompt is put into. In a chat, the result is the user's message."""

    @classmethod
    def of(cls, example: Example) -> Self:
        if isinstance(example, Exchange):
            return cls(kind=example.style, template=PROMPT_TEMPLATES[example.style])
        return cls(kind="chat" if isinstance(example, Chat) else "text" if isinstance(example, Text) else "ids")

    @classmethod
    def leading(cls, formats: Iterable[Self]) -> Self:
        """Of data that has several: a chat if there is any, and otherwise the first that has prompts."""
        return min(formats, key=lambda each: {"chat": 0, "text": 2, "ids": 2}.get(each.kind, 1), default=cls())

    @classmethod
    def in_folder(cls, folder: Path) -> Self | None:
        """Of a checkpoint or an export. A model from elsewhere has none."""
        return cls.read(folder / cls.FILE) if (folder / cls.FILE).exists() else None
