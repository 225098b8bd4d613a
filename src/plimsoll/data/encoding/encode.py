"""From examples to token ids and labels. Labels are masked by position, never by token id."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from os.path import commonprefix
from typing import NamedTuple, cast

import numpy as np
from transformers import PreTrainedTokenizerBase

from plimsoll.data.encoding.chat import ChatEncoder
from plimsoll.data.encoding.preambles import bare
from plimsoll.data.encoding.replies import REPLY, USER
from plimsoll.data.encoding.template import ChatTemplates
from plimsoll.data.encoding.tokenizer import default_template
from plimsoll.data.encoding.tracers import tracer
from plimsoll.data.reading.rows import (
    IGNORE,
    BrokenRows,
    Chat,
    ChatOptions,
    Dialogue,
    Example,
    Exchange,
    PlainText,
    Preference,
    PromptFormat,
    RowError,
    RowLocation,
    TokenIds,
)
from plimsoll.data.shards.corpus import Sample
from plimsoll.errors import InputError

# Enough for the tokenizer's threads to share, and little enough that its bookkeeping stays in tens of megabytes.
BATCH_CHARACTERS = 1 << 17
# A tokenizer takes about 200 bytes a token, so a longer text is given to it in pieces.
_LONG_CHARACTERS = 1 << 20
_LEAD_IN_CHARACTERS = 64
# No token spans such a place. The last two are the full stop and the comma of Chinese and Japanese.
_LAST_WORD_END = re.compile(r'.*[^\W_](?=[ \n".,\u3002\uff0c])', re.DOTALL)
# A text's start may get a space put before it, so a reply is tokenized after one of these, if it stays apart from it.
_LEAD_INS = ("\n", "0", "|", "!")


class EncodedRow(NamedTuple):
    example: Example
    """As it is trained on: a pair may have become a chat."""
    samples: list[Sample]
    """One, but for a chat whose rounds cannot share one. An empty example gives an empty one.

    A preference's is a `Sample.pair`, or its only side. If a side is empty, so is that.
    """


class Encoder:
    """The one way from rows to tokens."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, options: ChatOptions | None = None, placeholders: Collection[int] = ()
    ) -> None:
        """A row is refused if it has one of the `placeholders`, which stand for an image, a sound or a video."""
        self.placeholders = sorted(placeholders)
        self._tokenizer, self._own_template, options = tokenizer, tokenizer.chat_template, options or ChatOptions()
        self.options = options if self._own_template else options.model_copy(update={"raw_pairs": True})
        self._eos: int = tokenizer.eos_token_id
        # Whatever the tokenizer puts before a text (a BOS, or nothing) is kept. What it puts after is left to us.
        alone, framed = (tokenizer("a", add_special_tokens=special).input_ids for special in (False, True))
        self._opening: list[int] = framed[: framed.index(alone[0])] if alone else []

    def encode(
        self, examples: Iterable[tuple[RowLocation, Example]], broken: BrokenRows | None = None
    ) -> Iterator[tuple[RowLocation, Example, Sample]]:
        """Whole samples, lazily. A row's come in turn, with the very same example. A refused row is `broken`."""
        for batch in _batches(examples):
            rows = self.encode_batch([example for _, example in batch])
            for (origin, _), row in zip(batch, rows, strict=True):
                if isinstance(row, RowError):
                    (broken or BrokenRows()).add(origin, row)
                else:
                    yield from ((origin, row.example, sample) for sample in row.samples)

    def encode_batch(self, examples: Sequence[Example]) -> list[EncodedRow | RowError]:
        """For each example, of whatever kind, its whole samples or the reason why it has none."""
        return self._encode_trained([self.as_trained(example) for example in examples])

    def _encode_trained(self, trained: Sequence[Example]) -> list[EncodedRow | RowError]:
        outcomes = (each for _, run in groupby(trained, type) for each in self._encode_alike(list(run)))
        return [
            each if isinstance(each, RowError) else self._row(example, each or [_sample([], [])])
            for example, each in zip(trained, outcomes, strict=True)
        ]

    def media_in(self, tokens: np.ndarray) -> RowError | None:
        if not (self.placeholders and len(found := tokens[np.isin(tokens, self.placeholders)])):
            return None
        token = self._tokenizer.convert_ids_to_tokens(int(found[0])) or f"the token {found[0]}"
        return RowError(
            f"this row has {token}, which stands for an image, a sound or a video, and only text can be trained on"
        )

    def _row(self, example: Example, samples: list[Sample]) -> EncodedRow | RowError:
        return next(filter(None, (self.media_in(each.tokens) for each in samples)), EncodedRow(example, samples))

    def as_trained(self, example: Example) -> Example:
        """On a chat model a pair is a chat, unless it has been through the template already."""
        if isinstance(example, Preference):
            chosen, rejected = (side and self._dialogue(side) for side in (example.chosen, example.rejected))
            if isinstance(chosen, Chat) and isinstance(rejected, Chat):
                return Preference(replace(chosen, shared=rejected.features), replace(rejected, shared=chosen.features))
            return Preference(chosen, rejected)
        return self._dialogue(example) if isinstance(example, Exchange) else example

    def _dialogue(self, example: Dialogue) -> Dialogue:
        if isinstance(example, Chat) or example.chat is None:
            return example
        if not self.options.raw_pairs:
            asked = example.chat.messages[-2]["content"]
            if self._formatting.search("".join(asked.split())):
                return replace(example, prompt=asked, style="chat")
            if not example.is_one_text:
                return replace(example.chat, judged=example.judged)
        has_own = example.chat.messages[0]["role"] == "system"
        return example if has_own else replace(example, prompt=self._with_system(example.prompt))

    def record(self, prompts: PromptFormat, is_all_seen: bool = True) -> PromptFormat:
        """Give the tokenizer the template that wrote such data, and tell what else to save of how it was written."""
        options = self.options
        if prompts.kind == "chat":
            self._tokenizer.chat_template = self._templates.saved(prompts.features, is_all_seen)
        elif options.template_args or (options.system and prompts.kind in ("text", "ids")):
            raise InputError(
                f"No row goes through a chat template, so {'--template-args' if options.template_args else '--system'} "
                "would have no effect.",
                "Drop it, or give pairs a template with --chat-template.",
            )
        elif options.system:
            system = options.system.replace("{", "{{").replace("}", "}}")
            prompts = prompts.model_copy(update={"template": f"{system}\n\n{prompts.template}"})
        return prompts.model_copy(update={"options": options})

    def prompt_ids(self, prompts: PromptFormat, prompt: str) -> list[int]:
        """What training would have put before the reply to `prompt`. The ids are the model's whole input."""
        text = prompts.template.format(prompt=prompt)
        if prompts.kind != "chat":
            return self._opened(self._tokenize([text])[0])
        return self.chat_prompt_ids(Chat([{"role": "user", "content": text}]))

    def chat_prompt_ids(self, chat: Chat) -> list[int]:
        template = self._templates.with_tools if chat.tools else self._templates.default
        ids = self._tokenize([template.prompt_after(chat)])[0]
        return ids[ids[:2] == [self._tokenizer.bos_token_id] * 2 :]

    def stop_ids(self, prompts: PromptFormat) -> list[int]:
        """The tokens that the model was taught to end a reply with."""
        if prompts.kind != "chat":
            return [self._eos]
        plain, calling = self._templates.default.writer(), self._templates.with_tools.writer(["tools"])
        endings = self._tokenize([plain.ending.marker, calling.call_ending.marker])
        return list(dict.fromkeys([self._eos, *(ids[-1] for ids in endings)]))

    def template_token_ids(self) -> list[int]:
        """The added tokens that the chat template writes, and those that a reply ends with."""
        templates, added = self._templates, set(self._tokenizer.get_added_vocab().values())
        texts = templates.trial_texts()
        written = {token for ids in self._tokenize(texts) for token in ids}
        stops = self.stop_ids(PromptFormat(kind="chat"))
        return sorted(written & added | set(stops[1:] or stops))

    @cached_property
    def _templates(self) -> ChatTemplates:
        source = self._own_template or default_template(self._tokenizer)
        text = bare("".join(source.values()) if isinstance(source, dict) else source)
        for name in self.options.template_args:
            if not (name.isidentifier() and re.search(rf"\b{name}\b", text)):
                raise InputError(f"The chat template has no variable `{name}`.", "Drop it from --template-args.")
        return ChatTemplates(self._tokenizer, source, self.options)

    @cached_property
    def _chats(self) -> ChatEncoder:
        if not self._tokenizer.is_fast:
            raise InputError(
                "Chats need a tokenizer that tells where each token lies in the text, and this one cannot.",
                "Give a --tokenizer that has a tokenizer.json. Pairs need none under --chat-template none.",
            )
        return ChatEncoder(self._tokenizer, self._templates, self.options.train_on, self._joined)

    @cached_property
    def _trial_prompt(self) -> str:
        return self._templates.default.prompt(tracer(0))

    @cached_property
    def _formatting(self) -> re.Pattern[str]:
        """In a text without white space: a token of the template's at its start, or what leads up to a reply."""
        writer = self._templates.default.writer()
        opening, _, asking = self._trial_prompt.partition(tracer(0))
        answering = writer.render(writer.trial(USER, REPLY).traced()).partition(tracer(0))[2]
        between = "".join(commonprefix([asking, answering]).split())  # noqa: RUF071 (they are not paths)
        signs = [f"^{re.escape(each)}" for each in self._tokenizer.get_added_vocab() if each in opening]
        # Punctuation alone would be found in any prompt.
        return re.compile("|".join([*signs, re.escape(between) if any(map(str.isalpha, between)) else "(?!)"]))

    def _encode_alike(self, examples: Sequence[Example]) -> Iterable[list[Sample] | RowError]:
        if isinstance(examples[0], Preference):
            rows = cast(Sequence[Preference], examples)
            sides = iter(self._encode_trained([side for row in rows for side in row.sides]))
            return [_judged(row, [next(sides) for _ in row.sides]) for row in rows]
        if isinstance(examples[0], Chat):
            return self._chats.encode(cast(Sequence[Chat], examples))
        if isinstance(examples[0], PlainText):
            texts = cast(Sequence[PlainText], examples)
            return map(self._text_samples, texts, self._tokenize([text.text for text in texts]))
        if isinstance(examples[0], Exchange):
            exchanges = cast(Sequence[Exchange], examples)
            prompts = self._tokenize([exchange.prompt for exchange in exchanges])
            wholes = self._tokenize([exchange.prompt + exchange.reply for exchange in exchanges])
            return map(self._exchange_samples, exchanges, prompts, wholes)
        return ([_sample(row.input_ids, row.labels)] for row in cast(Sequence[TokenIds], examples))

    def _text_samples(self, text: PlainText, ids: list[int]) -> list[Sample]:
        if text.opens and text.closes and not text.text.strip():
            return []
        ids = self._opened(ids) if text.opens else ids
        ids = self._closed(ids) if text.closes else ids
        return [_sample(ids, ids)]

    def _exchange_samples(self, exchange: Exchange, prompt: list[int], whole: list[int]) -> list[Sample] | RowError:
        if not exchange.reply.strip():
            return []
        try:
            if exchange.style == "chat":
                prompt, reply = self._formatted(exchange)
            else:
                prompt, reply = self._opened(prompt), self._closed(self._after(prompt, whole, exchange.reply))
        except RowError as error:
            return error
        labels = prompt if self.options.train_on == "all" else [IGNORE] * len(prompt)
        return [_sample(prompt + reply, labels + reply)]

    def _formatted(self, exchange: Exchange) -> tuple[list[int], list[int]]:
        """A prompt that has the template's markers gets only the template's BOS, and its reply the end of a turn."""
        assert exchange.chat is not None
        if self.options.system or exchange.chat.tools or len(exchange.chat.messages) > 2:
            raise RowError(
                "the prompt is in the chat template already, and has no place for a system, history or tools"
            )
        bos, marker = self._tokenizer.bos_token or "", self._templates.default.writer().ending.marker
        opening = bos * (self._trial_prompt.startswith(bos) and not exchange.prompt.startswith(bos))
        is_ended = exchange.reply.rstrip().endswith((marker.strip(), self._tokenizer.eos_token))
        return self._joined(opening + exchange.prompt, exchange.reply.rstrip() if is_ended else exchange.reply + marker)

    def _with_system(self, prompt: str) -> str:
        return f"{self.options.system}\n\n{prompt}" if self.options.system else prompt

    def _joined(self, prompt: str, reply: str) -> tuple[list[int], list[int]]:
        before, whole = self._tokenize([prompt, prompt + reply])
        return before, self._after(before, whole, reply)

    def _after(self, prompt: list[int], whole: list[int], reply: str) -> list[int]:
        """The reply's tokens. The model will be given the prompt's own, so none may straddle the boundary."""
        if whole[: len(prompt)] == prompt:
            return whole[len(prompt) :]
        for lead_in in _LEAD_INS:
            before, joint = self._tokenize([lead_in, lead_in + reply])
            if joint[: len(before)] == before:
                return joint[len(before) :]
        raise RowError("the prompt ends within a token, and the tokenizer cannot spell the reply apart from it")

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._opening)] == self._opening else self._opening + ids

    def _closed(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] == [self._eos] else [*ids, self._eos]

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        short = self._tokenize_whole([text if len(text) <= _LONG_CHARACTERS else "" for text in texts])
        pairs = zip(texts, short, strict=True)
        return [ids if len(text) <= _LONG_CHARACTERS else self._tokenize_long(text) for text, ids in pairs]

    def _tokenize_long(self, text: str) -> list[int]:
        """In pieces, each after the end of the one before, since some tokenizers treat a text's start differently."""
        ids: list[int] = []
        start = 0
        while start < len(text):
            stop = start + BATCH_CHARACTERS
            if stop < len(text) and (word_end := _LAST_WORD_END.match(text, start, stop)):
                stop = word_end.end()
            before, piece = text[max(0, start - _LEAD_IN_CHARACTERS) : start], text[start:stop]
            lead_in, joint = self._tokenize_whole([before, before + piece])
            ids += joint[len(lead_in) :] if joint[: len(lead_in)] == lead_in else self._tokenize_whole([piece])[0]
            start = stop
        return ids

    def _tokenize_whole(self, texts: list[str]) -> list[list[int]]:
        encoded = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return cast(list[list[int]], encoded.input_ids)


def _judged(row: Preference, encoded: Sequence[EncodedRow | RowError]) -> list[Sample] | RowError:
    sides: list[Sample] = []
    for side in encoded:
        if isinstance(side, RowError):
            return side
        if len(side.samples) > 1:
            return RowError(
                "several turns follow the prompt, and the chat template writes a reply otherwise once the chat goes "
                "on, so they cannot be scored as one sequence"
            )
        sides += side.samples
    if not all(len(side.targets) for side in sides):
        return []
    if len(sides) == 1:
        return [replace(sides[0], is_good=row.chosen is not None)]
    if not np.array_equal(sides[0].prompt, sides[1].prompt):
        return RowError("the chosen and the rejected reply do not follow the same prompt")
    return [Sample.pair(*sides)]


def _sample(ids: list[int], labels: list[int]) -> Sample:
    tokens = np.array(ids, dtype=np.int32)
    return Sample(tokens, tokens if labels is ids else np.array(labels, dtype=np.int32))


def size_of(example: Example) -> int:
    """About the work of encoding it, in characters."""
    return 16 + len(example.input_ids if isinstance(example, TokenIds) else example.plain_text)


def _batches(examples: Iterable[tuple[RowLocation, Example]]) -> Iterator[list[tuple[RowLocation, Example]]]:
    batch: list[tuple[RowLocation, Example]] = []
    size = 0
    for origin, example in examples:
        batch.append((origin, example))
        size += size_of(example)
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
