"""From a prompt, or a conversation, to the tokens that training would have put before the reply."""

from collections.abc import Sequence
from typing import Literal

from transformers import PreTrainedTokenizerBase

from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.reading.messages import read_chat
from plimsoll.data.reading.rows import PROMPT_TEMPLATES, Chat, Message, PromptFormat, RowError
from plimsoll.errors import InputError

_GIVE_MESSAGES = 'Give a text, or messages such as {"role": "user", "content": "Hello"} that end with a question.'


Manner = Literal["raw", "prompt", "dialogue"]


class Prompter:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, prompts: PromptFormat, manner: Manner, system: str | None
    ) -> None:
        """`system` takes the place of the run's own, which a saved template adds where a chat has none."""
        if manner == "dialogue" and prompts.kind in ("text", "ids") and tokenizer.chat_template:
            # A chat model that has gone on to train on plain text.
            prompts = PromptFormat(kind="chat")
        self.prompts, self._system = PromptFormat() if manner == "raw" else prompts, system
        self._encoder, self._eos = Encoder(tokenizer), int(tokenizer.eos_token_id)

    def ids(self, prompt: str | Sequence[Message]) -> list[int]:
        if isinstance(prompt, str) and self._system is None:
            # With nothing to continue, a new text begins: in training, each came after the EOS of the one before.
            return self._encoder.prompt_ids(self.prompts, prompt) or [self._eos]
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        try:
            chat = self._read(messages)
            if self.prompts.kind == "chat":
                return self._encoder.chat_prompt_ids(chat)
        except RowError as error:
            raise InputError(f"The conversation cannot be put to the model: {error}.", _GIVE_MESSAGES) from None
        return self._encoder.prompt_ids(PromptFormat(), self._as_paragraphs(chat))

    def _read(self, messages: list[Message]) -> Chat:
        """As a row of training data is read."""
        chat = read_chat({"messages": messages}, "messages")
        if not chat.messages or chat.messages[-1]["role"] not in ("user", "tool"):
            raise RowError("it does not end with a message to answer")
        if self._system is None:
            return chat
        rest = chat.messages[chat.messages[0]["role"] == "system" :]
        return Chat([{"role": "system", "content": self._system}, *rest], chat.tools)

    def _as_paragraphs(self, chat: Chat) -> str:
        """As a pair with a history is trained on, where there is no chat template."""
        kind, stored = self.prompts.kind, self.prompts.options.system
        template = PROMPT_TEMPLATES["question" if kind == "text" or kind == "ids" else kind]
        opening = f"{stored}\n\n" if stored and chat.messages[0]["role"] != "system" else ""
        return opening + "".join(
            template.format(prompt=each["content"]) if each["role"] == "user" else Chat([each]).plain_text + "\n\n"
            for each in chat.messages
        )
