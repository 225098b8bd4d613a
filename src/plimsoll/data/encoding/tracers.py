"""Chats in which everything that is said is a tracer: a word that can be looked for in what a template writes.

Whether a template drops something depends on the shape of a chat, and not on its words, which it may escape or trim.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, Self

from plimsoll.data.encoding.preambles import END_THINK, THINK
from plimsoll.data.reading.messages import link_calls
from plimsoll.data.reading.rows import Chat, Message

_PARTS = ("text", "reasoning", "thought", "tool call")


class TurnShape(NamedTuple):
    role: str
    has_text: bool = True
    calls: int = 0
    has_reasoning: bool = False
    has_thought: bool = False
    """Reasoning that is in the text, between tags."""

    @classmethod
    def of(cls, message: Message) -> Self:
        role, text = message["role"], message["content"]
        has_thought = role == "assistant" and END_THINK in text
        has_text = bool((text.partition(END_THINK)[2] if has_thought else text).strip())
        return cls(role, has_text, len(message.get("tool_calls", ())), "reasoning_content" in message, has_thought)


class ChatShape(NamedTuple):
    turns: tuple[TurnShape, ...]
    has_tools: bool = False

    @classmethod
    def of(cls, chat: Chat) -> Self:
        return cls(tuple(map(TurnShape.of, chat.messages)), bool(chat.tools))

    def traced(self) -> Chat:
        messages = list(itertools.starmap(_traced, enumerate(self.turns)))
        link_calls(messages)
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        tool = {"type": "function", "function": {"name": "f", "description": DEFINITION, "parameters": parameters}}
        return Chat(messages, [tool] if self.has_tools else None)

    def said(self, index: int) -> Iterator[tuple[str, str]]:
        """Each tracer of a message, and what to call it."""
        turn = self.turns[index]
        for part, count in zip(_PARTS, (turn.has_text, turn.has_reasoning, turn.has_thought, turn.calls), strict=True):
            name = f"the {'reasoning' if part == 'thought' else part} of message {index + 1}"
            yield from ((tracer(index, part, number), name) for number in range(count))


def tracer(index: int, part: str = "text", number: int = 0) -> str:
    return f"Qz{index}x{_PARTS.index(part)}x{number}zQ"


DEFINITION, STAND_IN = "QzdefinitionzQ", "QzstandinzQ"


def _traced(index: int, turn: TurnShape) -> Message:
    thought = f"{THINK}\n{tracer(index, 'thought')}\n{END_THINK}\n\n" * turn.has_thought
    message: Message = {"role": turn.role, "content": thought + tracer(index) * turn.has_text}
    if turn.has_reasoning:
        message["reasoning_content"] = tracer(index, "reasoning")
    if turn.calls:
        functions = ({"name": "f", "arguments": {"x": tracer(index, "tool call", n)}} for n in range(turn.calls))
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    return message | {"name": "f"} if turn.role == "tool" else message
