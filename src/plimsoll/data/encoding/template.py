"""A chat template, adapted to what it would drop. Rows are written by the very text that is saved with the model."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from plimsoll.data.encoding import preambles
from plimsoll.data.encoding.replies import CALL, REPLY, RESULT, USER, ReplyWriter
from plimsoll.data.encoding.tracers import TurnShape
from plimsoll.data.reading.rows import FEATURES, Chat, ChatOptions, Feature, RowError
from plimsoll.errors import InputError

Remedy = Callable[[str], str]
"""From a template to the same one, adapted."""

_SWITCH = "the reasoning switch"
_SWITCHES = ("enable_thinking", "thinking")
_PLAIN, _WITH_SYSTEM = (USER, REPLY), (TurnShape("system"), USER, REPLY)
_THOUGHT, _REASONED = (USER, REPLY._replace(has_thought=True)), (USER, REPLY._replace(has_reasoning=True))
_WITH_TOOLS = (TurnShape("system"), USER, CALL, RESULT, REPLY)
_OWN_CALLS = ("", preambles.ARGUMENTS_AS_TEXT, preambles.ARGUMENTS_AS_TEXT + preambles.NULL_BESIDE_CALLS)
_OPENINGS = ("", preambles.SYSTEM_AS_USER_BESIDE_TOOLS, preambles.DEFINITIONS_AS_TEXT)
# The model's own form is tried first.
_FOR_TOOLS = (
    *(opening + calls for opening in _OPENINGS for calls in _OWN_CALLS),
    preambles.DEFINITIONS_AS_TEXT + preambles.CALLS_AS_TEXT,
)
_FOR_REASONING = ("", preambles.REASONING_BY_ANY_NAME, preambles.REASONING_AS_PART, preambles.REASONING_AS_TEXT)


class ChatTemplate:
    """Each remedy is the first of a few under which a trial chat keeps all that it says.

    Adapting an adapted template changes nothing, so a resume and `eval` get the same tokens from a checkpoint's.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, source: str, options: ChatOptions, needs_tools: bool = False
    ) -> None:
        self._tokenizer, self._needs_tools = tokenizer, needs_tools
        self._stored_switch, source = preambles.take(_SWITCH, source)
        earlier, source = preambles.take("defaults", source)
        system = preambles.default_system(options.system) if options.system else ""
        self._defaults = "".join(dict.fromkeys([preambles.defaults(options.template_args), system, *earlier]))
        source = preambles.fixed_date(source) + source
        plain = _prefixes("", preambles.NO_BOS, preambles.CONTENT_AS_PARTS)
        self._source = self._first_to_hold(plain, source, _PLAIN, with_defaults=False)(source)
        if fault := self._fault(self._source, _PLAIN, with_defaults=False):
            fix = "Give a --chat-template that works with `apply_chat_template`, such as chatml."
            raise InputError(f"Even for a chat of one question and one reply, {fault}.", fix)
        self._writers: dict[frozenset[Feature], ReplyWriter] = {}

    def writer(self, features: Iterable[Feature] = ()) -> ReplyWriter:
        """For a chat that has these."""
        if (features := frozenset(features)) not in self._writers:
            self._writers[features] = self._writer(self._adapted(features), self._switch(features))
        return self._writers[features]

    def prompt(self, question: str) -> str:
        return self.prompt_after(Chat([{"role": "user", "content": question}]))

    def prompt_after(self, chat: Chat) -> str:
        """With the reasoning switch as the model came."""
        writer = self._writer("".join(self._stored_switch) + self._adapted(chat.features), {})
        return writer.render(chat, prompting=True)

    def saved(self, features: Collection[Feature], is_all_seen: bool) -> str:
        """With only the remedies that the data needs, where that is known."""
        adapted = self._adapted(features if is_all_seen else FEATURES)
        return preambles.defaults(self._switch(features), _SWITCH) + self._defaults + adapted

    def trial_texts(self) -> Iterator[str]:
        """Between them, these have the markers that it writes."""
        for turns in (_PLAIN, _WITH_SYSTEM, _REASONED, _WITH_TOOLS):
            chat = self.writer().trial(*turns).traced()
            for count in range(2, len(turns) + 1):
                with suppress(RowError):
                    yield self.writer(chat.features).render(chat, count, prompting=turns[count - 1].role != "assistant")
        yield self.prompt("Hello")

    def _adapted(self, features: Collection[Feature]) -> str:
        # Definitions and a default may come as a system message.
        has_system = "system" in features or "tools" in features or "'system'" in self._defaults
        source = self._for_system(self._source) if has_system else self._source
        source = self._for_reasoning(source) if "reasoning" in features else source
        return self._for_tools(source) if "tools" in features else source

    @cached_property
    def _for_system(self) -> Remedy:
        return self._first_to_hold(_prefixes("", preambles.SYSTEM_AS_USER), self._source, _WITH_SYSTEM)

    @cached_property
    def _for_reasoning(self) -> Remedy:
        source = self._for_system(self._source)
        closing = self._writer(source, self._thinking).closing
        remedies = [*_prefixes("", preambles.THOUGHT_AS_FIELD), lambda each: preambles.with_last_thought(each, closing)]
        for_thought = self._first_to_hold(remedies, source, _THOUGHT)
        for_field = self._first_to_hold(_prefixes(*_FOR_REASONING), for_thought(source), _REASONED)
        return lambda each: for_field(for_thought(each))

    @cached_property
    def _for_tools(self) -> Remedy:
        return self._first_to_hold(_prefixes(*_FOR_TOOLS), self._for_system(self._source), _WITH_TOOLS)

    def _switch(self, features: Collection[Feature]) -> dict[str, bool]:
        """What a user would pass, to have such a reply."""
        return self._thinking if "reasoning" in features else self._not_thinking

    @cached_property
    def _thinking(self) -> dict[str, bool]:
        """The switch, if it is off unless it is given."""
        for on in self._switched(True):
            if self._texts(_REASONED, on) not in (None, self._texts(_REASONED, {})):
                return on
        return {}

    @cached_property
    def _not_thinking(self) -> dict[str, bool]:
        """The switch, if a reply without reasoning follows its prompt only while that is off."""
        for off in itertools.chain([{}], self._switched(False)):
            if (texts := self._texts(_PLAIN, off)) and texts[1].startswith(texts[0]):
                return off
        return {}

    def _switched(self, value: bool) -> Iterator[dict[str, bool]]:
        names = [name for name in _SWITCHES if re.search(rf"\b{name}\b", preambles.bare(self._source))]
        if not any(f"set {name} =" in self._defaults for name in names):
            yield from ({name: value} for name in names)

    def _texts(self, turns: tuple[TurnShape, ...], variables: dict[str, bool]) -> tuple[str, str] | None:
        """The prompt of a trial chat, and the whole."""
        writer = self._writer(self._source, variables)
        chat = writer.trial(*turns).traced()
        with suppress(RowError):
            return writer.render(chat, 1, prompting=True), writer.render(chat)
        return None

    def _first_to_hold(
        self, remedies: Iterable[Remedy], source: str, turns: tuple[TurnShape, ...], with_defaults: bool = True
    ) -> Remedy:
        """If none does, the template is left as it is, and such rows are refused as they come."""
        return next((each for each in remedies if not self._fault(each(source), turns, with_defaults)), str)

    def _fault(self, source: str, turns: tuple[TurnShape, ...], with_defaults: bool) -> str | None:
        switch = self._thinking if turns in (_THOUGHT, _REASONED) else {}
        writer = ReplyWriter(self._tokenizer, self._defaults * with_defaults + source, switch, self._needs_tools)
        replies = tuple(index for index, turn in enumerate(turns) if turn.role == "assistant")
        return writer.fault(writer.trial(*turns), replies)

    def _writer(self, source: str, variables: dict[str, bool]) -> ReplyWriter:
        return ReplyWriter(self._tokenizer, self._defaults + source, variables, self._needs_tools)


def _prefixes(*texts: str) -> list[Remedy]:
    return [text.__add__ for text in texts]


class ChatTemplates:
    """A tokenizer's template. Of several named ones, transformers takes `tool_use` for a chat with tools."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, source: str | dict[str, str], options: ChatOptions) -> None:
        self._source = source
        named = source if isinstance(source, dict) else {"default": source}
        if "default" not in named:
            fix = "Give --chat-template one of its files in additional_chat_templates/."
            raise InputError(f"Of the model's chat templates ({', '.join(named)}), none is the default.", fix)
        self._named = {
            name: ChatTemplate(tokenizer, named[name], options, needs_tools=name == "tool_use")
            for name in ("default", "tool_use")
            if name in named
        }
        self.default = self._named["default"]
        self.with_tools = self._named.get("tool_use", self.default)

    def trial_texts(self) -> list[str]:
        return [text for each in self._named.values() for text in each.trial_texts()]

    def writer(self, chat: Chat) -> ReplyWriter:
        return (self.with_tools if chat.tools else self.default).writer(chat.features)

    def saved(self, features: Collection[Feature], is_all_seen: bool) -> str | dict[str, str]:
        adapted = {name: each.saved(features, is_all_seen) for name, each in self._named.items()}
        return self._source | adapted if isinstance(self._source, dict) else adapted["default"]
