"""For a template that has no form for tools or for a system message: the same chat, with those written as text."""

import json
from typing import Any

from plimsoll.data.reading.rows import Chat


def with_tools_as_text(chat: Chat) -> Chat:
    """In the tags of the Hermes and Qwen models, which inference servers can parse."""
    messages: list[dict[str, Any]] = []
    for previous, message in zip([None, *chat.messages], chat.messages, strict=False):
        if message["role"] != "tool":
            calls = (_tagged("tool_call", _json(call["function"])) for call in message.get("tool_calls", ()))
            plain = {name: value for name, value in message.items() if name != "tool_calls"}
            messages.append(plain | {"content": "\n".join(filter(None, [message["content"], *calls]))})
        elif previous is not None and previous["role"] == "tool":
            messages[-1]["content"] += "\n" + _tagged("tool_response", message["content"])
        else:
            messages.append({"role": "user", "content": _tagged("tool_response", message["content"])})
    if chat.tools:
        system = [messages.pop(0)["content"]] if messages and messages[0]["role"] == "system" else []
        tools = _tagged("tools", "\n".join(map(_json, chat.tools)))
        messages.insert(0, {"role": "system", "content": "\n\n".join([*system, tools])})
    return Chat(messages)


def with_system_as_user(chat: Chat) -> Chat:
    system, *rest = chat.messages
    question = [rest.pop(0)["content"]] if rest and rest[0]["role"] == "user" else []
    return Chat([{"role": "user", "content": "\n\n".join([system["content"], *question])}, *rest], chat.tools)


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
