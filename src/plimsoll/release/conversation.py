"""`plimsoll chat`: each reply is given all that was said before, as far as the model has positions for it."""

import logging
import re
from collections.abc import Callable

from plimsoll.data.reading.rows import Message
from plimsoll.errors import InputError
from plimsoll.model.configs import last_position
from plimsoll.release.generation import Replier

log = logging.getLogger(__name__)

_RESULT = re.compile(r"(?:^|\s)/tool(?:\s|$)")


class Conversation:
    def __init__(self, replier: Replier, max_new_tokens: int) -> None:
        if replier.prompter.prompts.kind in ("text", "ids"):
            log.warning("This model was not trained on prompts or chats, so it may continue a message, not answer it.")
        replier.load()
        end = last_position(replier.config)
        self._replier, self._longest_prompt = replier, end - min(max_new_tokens, end // 2)
        self._history: list[Message] = []

    def say(self, text: str, write: Callable[[str], None]) -> None:
        """A message that is refused or interrupted leaves the conversation as it was."""
        pieces = []

        def keep_and_write(piece: str) -> None:
            pieces.append(piece)
            write(piece)

        whole = [*self._history, *self._messages_in(text)]
        messages, ids = self._last_rounds(whole)
        length = self._replier.room_after(ids)
        if len(messages) < len(whole):
            log.warning("The conversation is longer than the model's positions, so its start is left out.")
        self._replier.reply(ids, length, keep_and_write)
        self._history = [*messages, self._as_message("".join(pieces))]

    def _messages_in(self, text: str) -> list[Message]:
        """The user's, or of `/tool RESULT /tool RESULT`, one for each call."""
        if not _RESULT.match(text):
            return [{"role": "user", "content": text}]
        if not self._history:
            raise InputError("/tool gives the result of a call, and the model has made none.", "Ask it first.")
        return [{"role": "tool", "content": result} for result in _RESULT.split(text)[1:]]

    def _last_rounds(self, messages: list[Message]) -> tuple[list[Message], list[int]]:
        """Those that fit, and their tokens. Each begins with the user's message, and the very last always stays."""
        for start in (index for index, message in enumerate(messages) if message["role"] == "user"):
            if len(ids := self._replier.prompter.ids(messages[start:])) <= self._longest_prompt:
                break
        return messages[start:], ids

    def _as_message(self, reply: str) -> Message:
        """A template that refuses its own markers in a reply, as gpt-oss's does, gets the answer after the last."""
        question, message = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": reply}
        try:
            self._replier.prompter.ids([question, message, question])
        except InputError:
            markers = "|".join(map(re.escape, self._replier.tokenizer.get_added_vocab()))
            return message | {"content": re.split(markers or "(?!)", reply)[-1]}
        return message
