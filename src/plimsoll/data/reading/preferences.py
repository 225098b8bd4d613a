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
# What is longer is no word, but text in a script that has no spaces.
_LAST_WORD = re.compile(r" ?(?<=\s)\S{0,30}\Z")
_EMPTY = Preference(Chat([]), Chat([]))

ExchangeReader = Callable[[RawRow, str, str], Dialogue]
"""Of a row whose prompt and reply are text, by the names of those two fields."""


def read_preference(
    row: RawRow, sides: Sequence[str], prompts: Sequence[str], expected: str | None, exchange: ExchangeReader
) -> Preference:
    """The prompt is in the first of `prompts` that holds something, or else it is what the sides begin with.

    Where other rows of the file have theirs in `expected`, two replies that happen to begin alike make no prompt.
    """
    if flag := next((name for name in sides if isinstance(value_of(row, name), bool)), None):
        raise RowError(f"`{flag}` should be a reply, and is {row[flag]}")
    # Reasoning beside two replies belongs to neither. It is often the judge's.
    row = {name: value for name, value in row.items() if name not in REASONING_FIELDS}
    prompt = next((name for name in prompts if not is_blank(row.get(name))), None)
    if any(is_blank(row[name]) for name in sides):
        return _EMPTY
    if any(has_messages(row, name) for name in sides) or (prompt and has_messages(row, prompt)):
        turns = [_turns(row, name, "assistant") for name in sides]
        if prompt or not expected or all(map(_opens_a_chat, turns)):
            return Preference(*_chats(row, turns, prompt))
    elif prompt:
        return Preference(*(exchange(row, prompt, name) for name in sides))
    elif not expected:
        return Preference(*_continuations([string(row, name) for name in sides]))
    # A prompt that is missing is an error, and one that is null leaves the row out.
    value_of(row, expected)
    return _EMPTY


def read_labelled(row: RawRow, read: Callable[[RawRow], Example]) -> Preference:
    """Of a whole chat, the label judges what follows the user's last message."""
    name = next((name for name in LABEL_FIELDS if name in row), None)
    if name is None:
        raise RowError("--objective kto needs a `label`, or `chosen` and `rejected`, and this row has neither")
    if (is_good := _as_label(row[name])) is None:
        found = "empty" if is_blank(row[name]) else repr(str(row[name])[:40])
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
    if is_blank(row[prompt]) or not (side := _turns(row, reply, "assistant")):
        return Chat([])
    before = _prompt_turns(row, prompt, side)
    return chat_of(row, side if _opens_with(side, before) else before + side, len(before))


def read_to_imitate(row: RawRow, read: Callable[[RawRow], Example]) -> Example:
    """A `label` of false has emptied the row already. One of 0 may be a class, so it is only noted."""
    example = read(row)
    if not isinstance(example, Chat | Exchange):
        return example
    if "kto_tag" in row and _as_label(row["kto_tag"]) is False:
        return Chat([], judged="bad")
    if "label" in row and str(row["label"]).strip().lower() == "false":
        return replace(example, judged="bad")
    is_0 = "label" in row and str(row["label"]).strip() in ("0", "0.0")
    return replace(example, judged="label 0") if is_0 else example


def _as_label(value: object) -> bool | None:
    return _LABELS.get(str(value).strip().lower())


def is_blank(value: object) -> bool:
    return is_null(value) or value == [] or (isinstance(value, str) and not value.strip())


def _chats(row: RawRow, sides: list[list[Message]], prompt: str | None) -> list[Chat]:
    if prompt is None or (all(map(_opens_a_chat, sides)) and not _goes_on(row, prompt, sides[0])):
        context = _shared_turns(sides)
    else:
        before = _prompt_turns(row, prompt, sides[0])
        sides, context = [side if _opens_with(side, before) else before + side for side in sides], len(before)
    # Calls are given their ids in place.
    return [chat_of(row, copy.deepcopy(side), context) for side in sides]


def _turns(row: RawRow, name: str, speaker: str) -> list[Message]:
    if has_messages(row, name):
        return messages_in(row, name)
    return [] if is_blank(value_of(row, name)) else [{"role": speaker, "content": string(row, name)}]


def _opens_a_chat(side: list[Message]) -> bool:
    return side[0]["role"] in ("system", "user")


def _opens_with(side: list[Message], turns: list[Message]) -> bool:
    return side[: len(turns)] == turns


def _goes_on(row: RawRow, prompt: str, side: list[Message]) -> bool:
    """Whether a side that begins with the user's turn follows the prompt, and does not repeat it."""
    if prompt != "prompt":
        return False
    turns = _turns(row, prompt, "user")
    return turns[-1]["role"] != "user" and turns[0] not in side


def _prompt_turns(row: RawRow, prompt: str, chosen: list[Message]) -> list[Message]:
    if has_messages(row, prompt):
        turns = messages_in(row, prompt)
        # A `messages` column may be the chosen side, made ready for a supervised run.
        return turns[: -len(chosen)] if turns[-len(chosen) :] == chosen else turns
    asked = string(row, prompt)
    return [{"role": "user", "content": paragraphs(asked, "" if prompt == "input" else passage(row, "input", asked))}]


def _shared_turns(sides: Sequence[list[Message]]) -> int:
    """How many messages are the prompt. Where the sides are the same, or one goes on, the last of them is not."""
    shared = sum(1 for _ in itertools.takewhile(lambda both: both[0] == both[1], zip(*sides, strict=False)))
    if not any(each["role"] != "assistant" for each in sides[0][:shared]):
        raise RowError("the chosen and the rejected side do not begin with the same prompt")
    is_a_reply = shared == min(map(len, sides)) and sides[0][shared - 1]["role"] == "assistant"
    return shared - is_a_reply


def _continuations(texts: Sequence[str]) -> list[Exchange]:
    """The prompt stops before the word in which they part, and before the space that is one token with that."""
    shared = commonprefix(texts)  # noqa: RUF071 (they are not paths)
    if len(set(texts)) > 1 and not shared.strip():
        raise RowError("there is no `prompt`, and the chosen and the rejected text do not begin alike")
    prompt = _LAST_WORD.sub("", shared, count=1) or shared
    replies = [text[len(prompt) :] for text in texts]
    chats = (Chat([{"role": "user", "content": prompt}, {"role": "assistant", "content": each}]) for each in replies)
    return [Exchange(prompt, reply, chat=chat, is_one_text=True) for reply, chat in zip(replies, chats, strict=True)]
