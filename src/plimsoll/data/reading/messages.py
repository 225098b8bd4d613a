"""Chats as OpenAI and ShareGPT store them, brought into the one form that chat templates take."""

import json
import re
from collections import deque
from typing import Any

from plimsoll.data.reading.rows import (
    Chat,
    Message,
    RawRow,
    RowError,
    as_row,
    checked,
    is_null,
    key,
    string,
    structure,
    value_of,
)

_CALL_ROLES = ("function_call", "tool_call")
_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", *_CALL_ROLES),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_PASSED_ON = ("name", "tool_call_id")
_TEXT_NAMES = ("content", "value", "text")
_REASONING_PARTS = ("thinking", "reasoning")
_AS_MESSAGES = re.compile(r"""(?s)\s*\[\s*\{\s*['"](role|from|content)['"]\s*:.*['"](user|human|assistant|gpt)['"]""")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
MARKS = ("weight", "train", "training", "loss", "label")
"""Where one of these is false, the reply is not to be learned."""
BESIDE_MESSAGES = ("system", "system_prompt", "history", "context", "tools", "functions", *MARKS)


def read_chat(row: RawRow, name: str) -> Chat:
    return chat_of(row, messages_in(row, name))


def read_chat_exchange(row: RawRow, prompt: str, reply: str) -> Chat:
    """A prompt that is itself a list of messages. Only what comes after it is a target."""
    context = messages_in(row, prompt)
    replies = messages_in(row, reply) if isinstance(value_of(row, reply), list) else [reply_of(row, string(row, reply))]
    return chat_of(row, context + replies, len(context))


def has_messages(row: RawRow, name: str) -> bool:
    """A message or a list of them, perhaps stored as text. A reply may be JSON of its own, which is text."""
    stored = value_of(row, name)
    if not isinstance(stored, str):
        return isinstance(stored, list | dict)
    value = structure(stored)
    if isinstance(value, str) and _AS_MESSAGES.match(value):
        raise RowError(f"`{name}` begins as a list of messages, and is not valid JSON")
    first = value[0] if isinstance(value, list) and value else value
    turn = as_row(first) if isinstance(first, dict) else {}
    has_words = any(each in turn for each in (*_TEXT_NAMES, "tool_calls"))
    return has_words and key(turn.get("role") or turn.get("from")) in _ROLES


def reply_of(row: RawRow, text: str) -> Message:
    return {"role": "assistant", "content": text} | _reasoning(row)


def chat_of(row: RawRow, messages: list[Message], context: int = 0) -> Chat:
    """With what lies beside them. A row that is marked as bad, or asks a null, is empty, and is counted as such."""
    if _is_bad_row(row) or any(each["content"] is None for each in messages):
        return Chat([])
    own_system = [each for each in messages[:1] if each["role"] == "system"]
    before = _system(row, own_system) + _history(row)
    context = len(before) + max(0, context - len(own_system)) if context or len(before) > 1 else 0
    messages = before + _with_passage(row, messages[len(own_system) :])
    link_calls(messages)
    tools = [_tool(each) for each in _objects(row.get("tools") or row.get("functions"), "`tools`")]
    checked(_json([messages, tools]), "the chat")
    return Chat(messages, tools or None, context)


def passage(row: RawRow, name: str, unless_in: str = "") -> str:
    """A field that a prompt refers to, unless the prompt quotes it already."""
    value = row.get(name)
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        text = "\n\n".join(value)
    else:
        text = _json(value) if isinstance(value, list | dict) else string(row, name) if name in row else ""
    is_quoted = len(text.split()) > 1 and text.strip() in unless_in
    return "" if is_quoted or not text.strip() else text


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _system(row: RawRow, own: list[Message]) -> list[Message]:
    text = own[0]["content"] if own else ""
    for name in ("system_prompt", "system"):
        if (beside := passage(row, name)).strip() not in text:
            text = paragraphs(beside, text)
    return [{"role": "system", "content": text}] if text else own


def _history(row: RawRow) -> list[Message]:
    """Earlier rounds: as messages, or as pairs of a question and its reply."""
    rounds = structure(row.get("history"))
    if not (isinstance(rounds, list) and all(isinstance(each, list) and len(each) == 2 for each in rounds)):
        return [each | {"content": each["content"] or ""} for each in messages_in(row, "history")] if rounds else []
    said = (dict(zip(("user", "assistant"), each, strict=True)) for each in rounds)
    return [{"role": role, "content": string(each, role)} for each in said for role in each]


def _with_passage(row: RawRow, messages: list[Message]) -> list[Message]:
    first = next((index for index, each in enumerate(messages) if each["role"] == "user"), None)
    if first is not None and (text := passage(row, "context", "\n".join(each["content"] for each in messages))):
        messages[first] = messages[first] | {"content": paragraphs(text, messages[first]["content"])}
    return messages


def _is_bad_row(row: RawRow) -> bool:
    """A `label` of 0 may be a class."""
    return any(_is_false(row[name], or_zero=name != "label") for name in MARKS if name in row)


def _is_false(value: object, or_zero: bool = True) -> bool:
    return str(value).strip().lower() in (("false", "0", "0.0") if or_zero else ("false",))


def messages_in(row: RawRow, name: str) -> list[Message]:
    return [_message(as_row(each)) for each in _objects(value_of(row, name), f"`{name}`")]


def _message(turn: RawRow) -> Message:
    spelling = key(string(turn, _first_filled(turn, ("role", "from")) or "role"))
    if spelling not in _ROLES:
        raise RowError(f"a message has the role {spelling!r}, which is none of {', '.join(_SPELLINGS)}")
    role, name = _ROLES[spelling], _first_filled(turn, _TEXT_NAMES)
    calls = turn.get("tool_calls") or turn.get("function_call")
    if spelling in _CALL_ROLES:
        calls, name = value_of(turn, name or "content"), None
    elif name is None and not (calls or _reasoning(turn)):
        raise RowError(f"a message has no `content` or `value`, only {', '.join(f'`{each}`' for each in turn)}")
    message: Message = {"role": role, "content": ""} | _reasoning(turn) | (_content(turn, name) if name else {})
    if role == "user" and name and is_null(turn[name]):
        message["content"] = None
    if calls:
        message["tool_calls"] = [_call(each) for each in _objects(calls, "a tool call")]
    if role == "assistant" and _is_bad_turn(turn):
        message["weight"] = 0
    return message | {name: string(turn, name) for name in _PASSED_ON if turn.get(name)}


def _first_filled(turn: RawRow, names: tuple[str, ...]) -> str | None:
    """In a table, a message has the keys of all the others, with a null for each that it does not use."""
    return min((name for name in names if name in turn), key=lambda name: is_null(turn[name]), default=None)


def _is_bad_turn(turn: RawRow) -> bool:
    if turn.get("train_detail"):
        raise RowError("a message has `train_detail`, and a reply is trained on whole or not at all")
    if not is_null(weight := turn.get("weight")) and weight not in (0, 1, "0", "1"):
        raise RowError(f"a message has a `weight` of {str(weight)[:40]}, and only 0 and 1 are possible")
    return any(_is_false(turn[name]) for name in MARKS if name in turn)


def _reasoning(fields: RawRow) -> Message:
    texts = (passage(fields, name) for name in REASONING_FIELDS if not isinstance(fields.get(name), bool | None))
    return {"reasoning_content": text} if (text := paragraphs(*dict.fromkeys(texts))) else {}


def _content(turn: RawRow, name: str) -> Message:
    value = turn[name]
    if not isinstance(value, list | dict):
        return {"content": string(turn, name)}
    are_parts = isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)
    if not are_parts:
        return {"content": _json(value)}
    thoughts = [part for part in value if part["type"] in _REASONING_PARTS]
    said = [part for part in value if part not in thoughts]
    if other := next((part["type"] for part in said if "text" not in part), None):
        raise RowError(f"a message has a part of type {other!r}, and only text can be trained on")
    thought = "".join(string(part, _first_filled(part, (*_REASONING_PARTS, "text")) or "text") for part in thoughts)
    return {"content": "".join(string(part, "text") for part in said)} | _reasoning({"reasoning": thought})


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=_refuse)


def _call(call: RawRow) -> Message:
    function = as_row(call.get("function", call))
    # OpenAI stores the arguments as text, which a template would quote a second time.
    arguments = structure(function.get("arguments", function.get("parameters")) or {})
    known_id = {"id": string(call, "id")} if call.get("id") else {}
    return {"type": "function", "function": {"name": string(function, "name"), "arguments": arguments}} | known_id


def _tool(tool: RawRow) -> Message:
    return dict(tool) if "function" in tool else {"type": "function", "function": tool}


def link_calls(messages: list[Message]) -> None:
    """Some templates insist on ids, Mistral's on ids of nine characters. ShareGPT has none."""
    unanswered: deque[str] = deque()
    count = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            count += 1
            unanswered.append(call.setdefault("id", f"call{count:05d}"))
        if message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.popleft())
        elif message["role"] == "user":
            unanswered.clear()


def _objects(value: Any, what: str) -> list[RawRow]:
    value = structure(value)
    if is_null(value) or value == "":
        return []
    objects = [structure(each) for each in value] if isinstance(value, list) else [value]
    if not all(isinstance(each, dict) for each in objects):
        raise RowError(f"{what} should be a list of objects, and is {str(value)[:40]!r}")
    return objects


def _refuse(value: object) -> None:
    raise RowError(f"the chat holds a {type(value).__name__}, which has no form in JSON")
