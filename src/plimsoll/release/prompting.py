"""From a prompt, or a conversation, to the tokens that training would have put before the reply."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from transformers import PreTrainedTokenizerBase

from plimsoll.config.text import decode
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.reading.messages import chat_of, read_chat
from plimsoll.data.reading.rows import PROMPT_TEMPLATES, Chat, Message, PromptFormat, RawRow, RowError, as_row
from plimsoll.errors import InputError

_GIVE_MESSAGES = 'Give a text, or messages such as {"role": "user", "content": "Hello"} that end with a question.'
_GIVE_CALLS = "It may need the call before the result as `tool_calls`. `plimsoll.generate` takes such messages."
_GIVE_TOOLS = 'Give a JSON file such as [{"name": "depth", "description": "...", "parameters": {...}}].'


Manner = Literal["raw", "prompt", "dialogue"]


def read_tools(given: str | Sequence[RawRow] | None) -> list[Message] | None:
    """From a file or from Python, in any form that a row's `tools` may have."""
    if not given:
        return None
    try:
        listed = json.loads(decode(Path(given).expanduser().read_bytes(), given)) if isinstance(given, str) else given
        tools = chat_of({"tools": list(listed) if isinstance(listed, tuple) else listed}, []).tools
        if not all("name" in as_row(each["function"]) for each in tools or ()):
            raise RowError("a tool has no `name`")
    except OSError as error:
        raise InputError(f"--tools: cannot read {given}: {error.strerror}.", _GIVE_TOOLS) from None
    except (ValueError, RecursionError, RowError) as error:
        raise InputError(f"--tools does not hold definitions of tools: {error}.", _GIVE_TOOLS) from None
    return tools


class Prompter:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompts: PromptFormat,
        manner: Manner,
        system: str | None,
        tools: list[Message] | None = None,
    ) -> None:
        """`system` takes the place of the run's own, which a saved template adds where a chat has none."""
        if manner == "dialogue" and prompts.kind in ("text", "ids") and tokenizer.chat_template:
            # A chat model that has gone on to train on plain text.
            prompts = PromptFormat(kind="chat")
        if tools and prompts.kind != "chat":
            raise InputError(
                "This model was not trained on chats, so its prompts have no place for tools.", "Drop --tools."
            )
        self.prompts, self._system, self._tools = PromptFormat() if manner == "raw" else prompts, system, tools
        self._encoder, self._eos = Encoder(tokenizer), int(tokenizer.eos_token_id)

    def ids(self, prompt: str | Sequence[Message]) -> list[int]:
        if isinstance(prompt, str) and self._system is None and not self._tools:
            # With nothing to continue, a new text begins: in training, each came after the EOS of the one before.
            return self._encoder.prompt_ids(self.prompts, prompt) or [self._eos]
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        try:
            chat = self._read(messages)
            if self.prompts.kind == "chat":
                return self._in_template(chat)
        except RowError as error:
            fix = _GIVE_CALLS if messages and messages[-1].get("role") == "tool" else _GIVE_MESSAGES
            raise InputError(f"The conversation cannot be put to the model: {error}.", fix) from None
        return self._encoder.prompt_ids(PromptFormat(), self._as_paragraphs(chat))

    def _read(self, messages: list[Message]) -> Chat:
        """As a row of training data is read."""
        chat = read_chat({"messages": messages, "tools": self._tools}, "messages")
        if not chat.messages or chat.messages[-1]["role"] not in ("user", "tool"):
            raise RowError("it does not end with a message to answer")
        if self._system is None:
            return chat
        rest = chat.messages[chat.messages[0]["role"] == "system" :]
        return Chat([{"role": "system", "content": self._system}, *rest], chat.tools)

    def _in_template(self, chat: Chat) -> list[int]:
        """Some templates write a result into the turn that has its call, and without one say nothing."""
        ids, (*before, last) = self._encoder.chat_prompt_ids(chat), chat.messages
        with_other_result = Chat([*before, last | {"content": f"{last['content']}?"}], chat.tools)
        if last["role"] == "tool" and self._encoder.chat_prompt_ids(with_other_result) == ids:
            raise RowError("the chat template drops the tool's result")
        return ids

    def _as_paragraphs(self, chat: Chat) -> str:
        """As a pair with a history is trained on, where there is no chat template."""
        kind, stored = self.prompts.kind, self.prompts.options.system
        template = PROMPT_TEMPLATES["question" if kind == "text" or kind == "ids" else kind]
        opening = f"{stored}\n\n" if stored and chat.messages[0]["role"] != "system" else ""
        return opening + "".join(
            template.format(prompt=each["content"]) if each["role"] == "user" else Chat([each]).plain_text + "\n\n"
            for each in chat.messages
        )
