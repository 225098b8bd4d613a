"""`plimsoll chat`: each reply is given all that was said before, as far as the model has positions for it."""

import logging
import re
from collections.abc import Callable

from plimsoll.data.reading.rows import Message
from plimsoll.errors import InputError
from plimsoll.release.generation import Replier
from plimsoll.release.loading import last_position

log = logging.getLogger(__name__)


class Conversation:
    def __init__(self, replier: Replier, max_new_tokens: int) -> None:
        if replier.prompter.prompts.kind in ("text", "ids"):
            log.warning("This model was not trained on prompts or chats, so it may continue a message, not answer it.")
        replier.load()
        end = last_position(replier.config)
        self._replier, self._longest_prompt = replier, end - min(max_new_tokens, end // 2)
        self._history: list[Message] = []

    def say(self, text: str, write: Callable[[str], None]) -> None:
        """A round that is interrupted is forgotten."""
        question, pieces = {"role": "user", "content": text}, []

        def keep_and_write(piece: str) -> None:
            pieces.append(piece)
            write(piece)

        ids = self._prompt(question)
        self._replier.reply(ids, self._replier.room_after(ids), keep_and_write)
        self._history += [question, self._as_message(question, "".join(pieces))]

    def _prompt(self, question: Message) -> list[int]:
        prompter, before = self._replier.prompter, len(self._history)
        while len(ids := prompter.ids([*self._history, question])) > self._longest_prompt and self._history:
            del self._history[:2]
        if len(self._history) < before:
            log.warning("The conversation is longer than the model's positions, so its start is left out.")
        return ids

    def _as_message(self, question: Message, reply: str) -> Message:
        """A template that refuses its own markers in a reply, as gpt-oss's does, gets the answer after the last."""
        message = {"role": "assistant", "content": reply}
        try:
            self._replier.prompter.ids([question, message, question])
        except InputError:
            markers = "|".join(map(re.escape, self._replier.tokenizer.get_added_vocab()))
            return message | {"content": re.split(markers or "(?!)", reply)[-1]}
        return message
