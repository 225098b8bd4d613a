"""Chats as OpenAI and ShareGPT store them, brought into the one form that chat templates take."""

import json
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
_PASSED_ON = ("name", "tool_call_id", "reasoning_content", "reasoning", "thinking")


def read_chat(row: RawRow, name: str) -> Chat:
    return _chat(row, _messages(row, name))


def read_chat_exchange(row: RawRow, prompt: str, reply: str) -> Chat:
    """A prompt that is itself a list of messages. Only what comes after it is a target."""
    context = [each | {"weight": 0} if each["role"] == "assistant" else each for each in _messages(row, prompt)]
    if isinstance(value_of(row, reply), list):
        return _chat(row, context + _messages(row, reply))
    return _chat(row, [*context, {"role": "assistant", "content": string(row, reply)}])


def _chat(row: RawRow, messages: list[Message]) -> Chat:
    system = string(row, "system") if "system" in row else ""
    if system.strip() and messages and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    _link_calls(messages)
    tools = [_tool(each) for each in _objects(row.get("tools") or row.get("functions"), "`tools`")]
    checked(json.dumps([messages, tools], ensure_ascii=False, default=_refuse), "the chat")
    return Chat(messages, tools or None)


def _messages(row: RawRow, name: str) -> list[Message]:
    return [_message(as_row(each)) for each in _objects(value_of(row, name), f"`{name}`")]


def _message(turn: RawRow) -> Message:
    spelling = key(string(turn, "from" if "role" not in turn and "from" in turn else "role"))
    if spelling not in _ROLES:
        raise RowError(f"a message has the role {spelling!r}, which is none of {', '.join(_SPELLINGS)}")
    message: Message = {"role": _ROLES[spelling]}
    calls = turn.get("tool_calls") or turn.get("function_call")
    name = next((name for name in ("content", "value", "text") if name in turn), None)
    if spelling in _CALL_ROLES:
        calls, name = value_of(turn, name or "content"), None
    elif name is None and not calls:
        raise RowError(f"a message has no `content` or `value`, only {', '.join(f'`{each}`' for each in turn)}")
    message["content"] = "" if name is None else _content(turn, name)
    if calls:
        message["tool_calls"] = [_call(each) for each in _objects(calls, "a tool call")]
    if turn.get("weight") == 0:
        message["weight"] = 0
    return message | {name: string(turn, name) for name in _PASSED_ON if turn.get(name)}


def _content(turn: RawRow, name: str) -> str:
    value = turn[name]
    if not isinstance(value, list | dict):
        return string(turn, name)
    if isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
        if other := next((part["type"] for part in value if "text" not in part), None):
            raise RowError(f"a message has a part of type {other!r}, and only text can be trained on")
        return "".join(string(part, "text") for part in value)
    return json.dumps(value, ensure_ascii=False, default=_refuse)


def _call(call: RawRow) -> Message:
    function = as_row(call.get("function", call))
    # OpenAI stores the arguments as text, which a template would quote a second time.
    arguments = structure(function.get("arguments", function.get("parameters")) or {})
    known_id = {"id": string(call, "id")} if call.get("id") else {}
    return {"type": "function", "function": {"name": string(function, "name"), "arguments": arguments}} | known_id


def _tool(tool: RawRow) -> Message:
    return dict(tool) if "function" in tool else {"type": "function", "function": tool}


def _link_calls(messages: list[Message]) -> None:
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
