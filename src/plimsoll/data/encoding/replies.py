"""A reply as inference meets it: the prompt that a chat template gives, and all that the model must then write."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from plimsoll.data.encoding.preambles import END_THINK, THINK
from plimsoll.data.encoding.tracers import DEFINITION, STAND_IN, ChatShape, TurnShape, tracer
from plimsoll.data.reading.rows import Chat, Message, RowError
from plimsoll.errors import first_line

USER, REPLY, CALL, RESULT = (
    TurnShape("user"),
    TurnShape("assistant"),
    TurnShape("assistant", False, 1),
    TurnShape("tool"),
)
_PRINTED_PART = re.compile(r"""type['"]: ['"]thinking""")
_SHAPES_REMEMBERED = 4096


class Reply(NamedTuple):
    prompt: str
    written: str
    """It ends with the stop token."""
    trailer: str
    """What the template puts after that, and the model never writes."""


class Ending(NamedTuple):
    marker: str
    """The end of a reply, whose last token is the one to stop at."""
    trailer: str = ""
    replaces: str | None = None
    """If the template does not end a last reply with the marker, what it writes in its place."""


class ReplyWriter:
    """One template, with one choice of its variables."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, source: str, variables: Mapping[str, object], needs_tools: bool
    ) -> None:
        self._tokenizer, self._source, self._variables, self._needs_tools = tokenizer, source, variables, needs_tools
        self.fault = lru_cache(_SHAPES_REMEMBERED)(self._fault)

    def render(self, chat: Chat, count: int | None = None, prompting: bool = False) -> str:
        """The first `count` messages."""
        try:
            text: str = self._tokenizer.apply_chat_template(
                chat.messages[:count],
                tools=chat.tools,
                chat_template=self._source,
                add_generation_prompt=prompting,
                tokenize=False,
                **self._variables,
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise RowError(f"the chat template fails: {first_line(error).rstrip('.')}") from None
        return text

    def trial(self, *turns: TurnShape) -> ChatShape:
        return ChatShape(turns, self._needs_tools or any(turn.calls for turn in turns))

    def reply(self, chat: Chat, index: int) -> Reply:
        prompt, rest = self._divide(chat, index)
        own = self.call_ending if "tool_calls" in chat.messages[index] else self.ending
        for marker, trailer, replaces in (own, self.ending):
            if replaces is None and rest.endswith(marker + trailer):
                return Reply(prompt, rest.removesuffix(trailer), trailer)
            if replaces is None and (written := rest.rstrip()).endswith(marker):
                return Reply(prompt, written, rest[len(written) :])
        return Reply(prompt, rest.removesuffix(own.replaces or "") + own.marker, "")

    @cached_property
    def closing(self) -> str:
        """All that follows the text of a last reply."""
        return self.render(self.trial(USER, REPLY).traced()).rpartition(tracer(1))[2]

    @cached_property
    def ending(self) -> Ending:
        """The first added token after a reply, and any that follow at once, in mid-chat too, and only after replies."""
        closing, following = self.closing, ""
        with suppress(RowError):
            following = self.render(self.trial(USER, REPLY, USER).traced()).rpartition(tracer(1))[2]
        if not (token := self._added_token.search(closing)):
            return self._opening_of(following, closing)
        marker, eos = closing[: token.end()], self._tokenizer.eos_token
        prompt = self.render(self.trial(USER).traced(), prompting=True)
        while not marker.endswith(eos) and (token := self._added_token.match(closing, len(marker))):
            is_own = token[0] == eos or not (token[0][0].isspace() or token[0] in prompt)
            if not (is_own and following.startswith(marker + token[0])):
                break
            marker += token[0]
        return Ending(marker, closing[len(marker) :])

    @cached_property
    def call_ending(self) -> Ending:
        chat, argument = self.trial(USER, CALL, RESULT).traced(), tracer(1, "tool call")
        try:
            closing, following = (self.render(chat, count).rpartition(argument)[2] for count in (2, 3))
        except RowError:
            return self.ending
        if self.ending.replaces is None:
            if self.ending.marker.strip() in closing:
                return self.ending._replace(marker=self.ending.marker.strip())
            tokens = list(self._added_token.finditer(closing))
            if shared := next((token for token in tokens if token[0].strip() in self.closing), None):
                return Ending(shared[0].strip(), closing[shared.end() :])
            if tokens and not closing[tokens[-1].end() :].strip():
                return Ending(tokens[-1][0].strip(), closing[tokens[-1].end() :])
        body = closing.rstrip()
        return self._opening_of(following.removeprefix(body), closing[len(body) :])

    def _opening_of(self, following: str, closing: str) -> Ending:
        """With no token to close a turn, the model stops at the one that opens the next, or else at the EOS."""
        body = closing.rstrip()
        token = self._added_token.match(following.removeprefix(body))
        return Ending(body + (token[0] if token else self._tokenizer.eos_token), replaces=closing)

    @cached_property
    def _added_token(self) -> re.Pattern[str]:
        added = {self._tokenizer.eos_token, *filter(str.strip, self._tokenizer.get_added_vocab())}
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, sorted(added, key=len, reverse=True)))})")

    def _divide(self, chat: Chat, index: int) -> tuple[str, str]:
        prompt, whole = self.render(chat, index, prompting=True), self.render(chat, index + 1)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        if whole.startswith(trimmed := prompt.rstrip()):
            return prompt, whole[len(trimmed) :].lstrip()
        # What comes before a finished reply is not its prompt: a system message has moved, say, or an empty thought
        # has gone. The model only ever sees the prompt, so the reply is put after that.
        stand_in: Message = {"role": "assistant", "content": STAND_IN}
        opening = self.render(Chat([*chat.messages[:index], stand_in], chat.tools)).rpartition(STAND_IN)[0].rstrip()
        if not (opening and whole.startswith(opening)):
            raise RowError(f"the chat template writes message {index + 1} after another text than its own prompt")
        rest = whole[len(opening) :]
        if prompt.rstrip().endswith(THINK) and END_THINK not in rest:
            return prompt, f"\n{END_THINK}\n\n{rest.lstrip()}"
        return prompt, rest if prompt[-1:] == opening[-1] else rest.lstrip()

    def _fault(self, shape: ChatShape, targets: Sequence[int]) -> str | None:
        """Why these replies of such a chat cannot be trained on, if there is a reason."""
        chat = shape.traced()
        try:
            for index in targets:
                prompt, written, _ = self.reply(chat, index)
                _require_all_said(shape, index, prompt, written)
                *earlier, stop = (each.strip() for each in self._added_token.findall(written))
                if stop in earlier:
                    raise RowError(f"the chat template writes its stop token, {stop}, within message {index + 1}")
        except RowError as error:
            return str(error)
        return None


def _require_all_said(shape: ChatShape, index: int, prompt: str, rest: str) -> None:
    """A template may forget how an earlier reply came about, but neither what was asked nor what was answered."""
    context = [(DEFINITION, "the definitions of the tools")] * shape.has_tools
    for earlier, turn in enumerate(shape.turns[:index]):
        if turn.has_text and not turn.calls:
            context.append(next(shape.said(earlier)))
    for text, wanted in ((prompt, context), (rest, shape.said(index))):
        if lost := next((name for word, name in wanted if word not in text), None):
            raise RowError(f"the chat template drops {lost}")
    if moved := next((name for word, name in context if word in rest), None):
        raise RowError(f"the chat template writes {moved} into the reply")
    if _PRINTED_PART.search(rest):
        raise RowError("the chat template prints the parts of a message as a list")
    turn = shape.turns[index]
    opened = prompt.rstrip()[-len(END_THINK) :] + rest
    if (turn.has_reasoning or turn.has_thought) and opened.count(END_THINK) > 1:
        raise RowError(f"the chat template closes the reasoning of message {index + 1} before it begins")
