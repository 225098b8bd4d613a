"""Rows that judge replies: a chosen and a rejected one to the same prompt, or a single one with a label."""

import copy
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from os.path import commonprefix

from plimsoll.data.reading.messages import REASONING_FIELDS, chat_of, has_messages, messages_in, paragraphs, passage
from plimsoll.data.reading.rows import (
    Chat,
    Dialogue,
    Example,
    Exchange,
    Message,
    Preference,
    RawRow,
    RowError,
    is_null,
    string,
    value_of,
)

SIDE_FIELDS = (("chosen", "rejected"), ("chosen_response", "rejected_response"))
PROMPT_FIELDS = ("prompt", "instruction", "question", "query", "conversations", "conversation", "messages", "input")
LABEL_FIELDS = ("kto_tag", "label")
_LABELS = dict.fromkeys(("true", "1", "1.0"), True) | dict.fromkeys(("false", "0", "0.0"), False)
_UP_TO_A_SPACE = re.compile(r".*\S(?=\s)", re.DOTALL)

ExchangeReader = Callable[[RawRow, str, str], Dialogue]
"""Of a row whose prompt and reply are text, by the names of those two fields."""


def read_preference(row: RawRow, sides: Sequence[str], prompts: Sequence[str], exchange: ExchangeReader) -> Preference:
    """The prompt is in the first of `prompts` that holds something, or else it is what the sides begin with."""
    # Reasoning beside two replies belongs to neither. It is often the judge's.
    row = {name: value for name, value in row.items() if name not in REASONING_FIELDS}
    present = [name for name in prompts if name in row]
    prompt = next((name for name in present if not _is_blank(row[name])), None)
    if any(has_messages(row, name) for name in sides) or (prompt and has_messages(row, prompt)):
        return Preference(*_chats(row, sides, prompt))
    if prompt:
        return Preference(*(exchange(row, prompt, name) for name in sides))
    if present or any(_is_blank(row[name]) for name in sides):
        return Preference(Chat([]), Chat([]))
    return Preference(*_continuations([string(row, name) for name in sides]))


def read_labelled(row: RawRow, read: Callable[[RawRow], Example]) -> Preference:
    """Of a whole chat, the label judges what follows the user's last message."""
    name = next((name for name in LABEL_FIELDS if name in row), None)
    if name is None:
        raise RowError("--objective kto needs a `label` of true or false, or `chosen` and `rejected`, and has neither")
    if (is_good := _as_label(row[name])) is None:
        found = "empty" if _is_blank(row[name]) else repr(str(row[name])[:40])
        raise RowError(f"`{name}` should be true or false, and is {found}")
    side = read({each: value for each, value in row.items() if each not in LABEL_FIELDS})
    if not isinstance(side, Chat | Exchange):
        raise RowError("--objective kto needs a prompt and its reply, or a chat, beside the label")
    if isinstance(side, Chat):
        asked = [number for number, each in enumerate(side.messages, start=1) if each["role"] == "user"]
        side = replace(side, context=max([side.context, *asked]))
    return Preference(side, None) if is_good else Preference(None, side)


def read_reply(row: RawRow, prompt: str, reply: str) -> Chat:
    """One side, of which the prompt or the reply is messages."""
    if _is_blank(row[prompt]) or not (side := _turns(row, reply, "assistant")):
        return Chat([])
    before = _prompt_turns(row, prompt, side)
    return chat_of(row, side if _opens_with(side, before) else before + side, len(before))


def unless_tagged_bad(row: RawRow, read: Callable[[RawRow], Example]) -> Example:
    example = read(row)
    return Chat([]) if isinstance(example, Chat | Exchange) and _as_label(row.get("kto_tag")) is False else example


def _as_label(value: object) -> bool | None:
    return _LABELS.get(str(value).strip().lower())


def _is_blank(value: object) -> bool:
    return is_null(value) or value == [] or (isinstance(value, str) and not value.strip())


def _chats(row: RawRow, names: Sequence[str], prompt: str | None) -> list[Chat]:
    sides = [_turns(row, name, "assistant") for name in names]
    if not all(sides):
        return [Chat([]), Chat([])]
    if all(map(_opens_a_chat, sides)) and not (prompt == "prompt" and _goes_on(row, prompt, sides[0])):
        context = _shared_turns(sides, names)
    elif prompt:
        before = _prompt_turns(row, prompt, sides[0])
        sides, context = [side if _opens_with(side, before) else before + side for side in sides], len(before)
    elif any(name in row for name in PROMPT_FIELDS):
        return [Chat([]), Chat([])]
    else:
        context = _shared_turns(sides, names)
    # Calls are given their ids in place.
    return [chat_of(row, copy.deepcopy(side), context) for side in sides]


def _turns(row: RawRow, name: str, speaker: str) -> list[Message]:
    if has_messages(row, name):
        return messages_in(row, name)
    return [] if _is_blank(value_of(row, name)) else [{"role": speaker, "content": string(row, name)}]


def _opens_a_chat(side: list[Message]) -> bool:
    return side[0]["role"] in ("system", "user")


def _opens_with(side: list[Message], turns: list[Message]) -> bool:
    return side[: len(turns)] == turns


def _goes_on(row: RawRow, prompt: str, side: list[Message]) -> bool:
    """Whether a side that begins with the user's turn follows the prompt, and does not repeat it."""
    turns = _turns(row, prompt, "user")
    return turns[-1]["role"] != "user" and turns[0] not in side


def _prompt_turns(row: RawRow, prompt: str, chosen: list[Message]) -> list[Message]:
    if has_messages(row, prompt):
        turns = messages_in(row, prompt)
        # A `messages` column may be the chosen side, made ready for a supervised run.
        return turns[: -len(chosen)] if turns[-len(chosen) :] == chosen else turns
    asked = string(row, prompt)
    return [{"role": "user", "content": paragraphs(asked, "" if prompt == "input" else passage(row, "input", asked))}]


def _shared_turns(sides: Sequence[list[Message]], names: Sequence[str]) -> int:
    """How many messages are the prompt. Where the sides are the same, or one goes on, the last of them is not."""
    shared = sum(1 for _ in itertools.takewhile(lambda both: both[0] == both[1], zip(*sides, strict=False)))
    if not any(each["role"] != "assistant" for each in sides[0][:shared]):
        raise RowError(f"`{names[0]}` and `{names[1]}` do not begin with the same prompt")
    is_a_reply = shared == min(map(len, sides)) and sides[0][shared - 1]["role"] == "assistant"
    return shared - is_a_reply


def _continuations(texts: Sequence[str]) -> list[Exchange]:
    """The prompt ends with the last whole word that they share. The space after it is a token with the next."""
    shared = commonprefix(texts)  # noqa: RUF071 (they are not paths)
    if len(set(texts)) > 1 and not shared.strip():
        raise RowError("there is no `prompt`, and the chosen and the rejected text do not begin alike")
    prompt = words[0] if (words := _UP_TO_A_SPACE.match(shared)) else shared
    replies = [text[len(prompt) :] for text in texts]
    chats = (Chat([{"role": "user", "content": prompt}, {"role": "assistant", "content": each}]) for each in replies)
    return [Exchange(prompt, reply, chat=chat, is_one_text=True) for reply, chat in zip(replies, chats, strict=True)]
