"""A chat as the model's own template writes it, and where in that text the assistant's turns lie.

A turn is found by writing the chat again with a stand-in for that turn, and seeing what changes. That needs no
generation markers, is not misled by a message that quotes a role's marker, and allows a template to rewrite old turns.
"""

import json
import logging
import os
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cache, cached_property
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from plimsoll.data.reading.rows import Chat, Message, RowError
from plimsoll.errors import InputError, first_line

log = logging.getLogger(__name__)
Span = tuple[int, int]

# It needs no new token, and ends a reply with the EOS that the model already stops at.
_DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{{ '### Assistant:\\n' if add_generation_prompt }}"
)
_TODAY = datetime(2025, 1, 1)
_CLOCK_READING = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# Private-use characters: no template treats them specially, and no reply begins or ends as they do.
_STAND_IN, _TRACER = "\ue000\ue001\ue002", "\ue003\ue004\ue005"
_QUESTION, _REPLY = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": _STAND_IN}


def default_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """For a model that has none. It begins with a BOS if the tokenizer puts one before a text."""
    adds_bos: bool = tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
    return "{{ bos_token }}" * adds_bos + _DEFAULT_TEMPLATE


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._fallback = None if tokenizer.chat_template else default_template(tokenizer)
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._added_token = re.compile(rf"\s*(?:{'|'.join(map(re.escape, added)) or '(?!)'})")
        try:
            asked, prompted = (self._render(Chat([_QUESTION]), prompting) for prompting in (False, True))
            opening, stand_in, closing = self._render(Chat([_QUESTION, _REPLY])).partition(_STAND_IN)
            if not stand_in:
                raise RowError("the chat template leaves the assistant's reply out")
        except RowError as error:
            fix = "Give a --tokenizer whose template works with `apply_chat_template`."
            raise InputError(f"Even for a chat of one question and one reply, {error}.", fix) from None
        self._header = prompted[_agreement(asked, prompted) :]
        self._frame = len(opening) - _agreement(asked, opening)
        """How many characters the template puts between a question and its reply."""
        token = self._added_token.search(closing)
        self.end_marker = closing[: token.end()] if token else closing.rstrip() or closing
        """What ends a reply. White space and further tokens after it are not the model's to write."""
        if not self.end_marker.strip():
            log.warning("The chat template puts no marker after a last reply, so the model may not learn to stop.")

    def prompt(self, messages: Sequence[Message]) -> str:
        """The text that the model is to continue with its next turn."""
        return self._render(self._adapted(Chat(list(messages))), prompting=True)

    def write(self, chat: Chat) -> tuple[str, list[Span]]:
        """The text, and the spans of it that are targets. Raises `RowError` for a chat that the template refuses."""
        return self._write(self._adapted(chat))

    def _write(self, chat: Chat) -> tuple[str, list[Span]]:
        turns = [index for index, message in enumerate(chat.messages) if _is_target(message)]
        text = self._render(chat) if turns else ""
        return text, [self._locate(chat, index, text) for index in turns]

    def _locate(self, chat: Chat, index: int, text: str) -> Span:
        earlier, later = chat.messages[:index], chat.messages[index + 1 :]
        # A template may write a tool's result from its call, so where it can be, the chat is cut off after the call.
        if "tool_calls" in chat.messages[index]:
            so_far = self._render(Chat(chat.messages[: index + 1], chat.tools)).rstrip()
            if text.startswith(so_far):
                before, _ = self._around_stand_in(Chat([*earlier, _REPLY], chat.tools), index)
                marker = "" if self.end_marker.strip() else self._marker_at_start_of(text[len(so_far) :])
                return self._start(before, text, index), len(so_far + marker)
        before, after = self._around_stand_in(Chat([*earlier, _REPLY, *later], chat.tools), index)
        after = after.removeprefix(self._marker_at_start_of(after))
        start, stop = self._start(before, text, index), len(text) - len(after)
        if start > stop or not text.endswith(after):
            raise _lost(index)
        return start, stop

    def _around_stand_in(self, chat: Chat, index: int) -> tuple[str, str]:
        before, stand_in, after = self._render(chat).partition(_STAND_IN)
        if not stand_in:
            raise _lost(index)
        return before, after

    def _start(self, before: str, text: str, index: int) -> int:
        if text.startswith(before):
            return len(before)
        # Reasoning and tool calls are framed otherwise than a plain reply. The model writes all after the header.
        earliest, agreed = max(0, len(before) - self._frame), _agreement(before, text)
        if agreed < earliest:
            raise _lost(index)
        header = before.rfind(self._header, earliest, agreed)
        return agreed if header < 0 else header + len(self._header)

    def _marker_at_start_of(self, text: str) -> str:
        if self.end_marker and text.startswith(self.end_marker):
            return self.end_marker
        return token[0] if (token := self._added_token.match(text)) else ""

    def _render(self, chat: Chat, prompting: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                chat_template=_timeless(self._tokenizer.get_chat_template(self._fallback, chat.tools)),
                add_generation_prompt=prompting,
                tokenize=False,
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise RowError(f"the chat template fails: {first_line(error).rstrip('.')}") from None
        return text

    def _adapted(self, chat: Chat) -> Chat:
        """What the template would drop or refuse is moved to where it is kept."""
        uses_tools = chat.tools or any("tool_calls" in each or each["role"] == "tool" for each in chat.messages)
        if uses_tools and not self._writes_tools:
            chat = _with_tools_as_text(chat)
        if chat.messages and chat.messages[0]["role"] == "system" and not self._writes_system:
            chat = _with_system_as_user(chat)
        return chat

    @cached_property
    def _writes_system(self) -> bool:
        trial = Chat([{"role": "system", "content": _TRACER}, _QUESTION, {"role": "assistant", "content": "Yes"}])
        return self._keeps(trial, [_TRACER], "system message, so that is put before the user's first one")

    @cached_property
    def _writes_tools(self) -> bool:
        described, argument, result = tracers = [f"{_TRACER}{number}" for number in range(3)]
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        tool = {"type": "function", "function": {"name": "f", "description": described, "parameters": parameters}}
        call = {"type": "function", "id": "call00001", "function": {"name": "f", "arguments": {"x": argument}}}
        messages: list[Message] = [
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": result, "tool_call_id": "call00001"},
            {"role": "assistant", "content": "Yes"},
        ]
        return self._keeps(Chat(messages, [tool]), tracers, "tools, so they are written into the messages as text")

    def _keeps(self, trial: Chat, tracers: list[str], otherwise: str) -> bool:
        """Whether all the tracers are written. The last is not the assistant's, and so must be no target."""
        try:
            text, spans = self._write(trial)
        except RowError:
            text, spans = "", []
        # Python's own spelling of an object, which some templates print, escapes these characters.
        is_kept = all(tracer in text or ascii(tracer)[1:-1] in text for tracer in tracers)
        is_kept &= not any(tracers[-1] in text[start:stop] for start, stop in spans)
        if not is_kept and self._fallback is None:
            log.warning("The model's chat template has no usable form for %s.", otherwise)
        return is_kept


@cache
def _timeless(template: str) -> str:
    """Some templates write today's date, and a run has to get the same tokens when it is resumed tomorrow."""
    return _CLOCK_READING.sub(lambda reading: repr(_TODAY.strftime(reading[2])), template)


def _lost(index: int) -> RowError:
    return RowError(f"the chat template drops or moves message {index + 1}, so its tokens cannot be told apart")


def _agreement(first: str, second: str) -> int:
    """The length of their common start."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (they are not paths)


def _is_target(message: Message) -> bool:
    has_substance = bool(message["content"].strip() or message.get("tool_calls"))
    return message["role"] == "assistant" and has_substance and message.get("weight") != 0


def _with_tools_as_text(chat: Chat) -> Chat:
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


def _with_system_as_user(chat: Chat) -> Chat:
    system, *rest = chat.messages
    question = [rest.pop(0)["content"]] if rest and rest[0]["role"] == "user" else []
    return Chat([{"role": "user", "content": "\n\n".join([system["content"], *question])}, *rest], chat.tools)


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
