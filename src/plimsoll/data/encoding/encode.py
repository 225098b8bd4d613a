"""From examples to token ids and labels. Labels are masked by position, never by token id."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import cast

import numpy as np
from transformers import PreTrainedTokenizerBase

from plimsoll.data.encoding.chat import ChatTemplate, Span
from plimsoll.data.reading.rows import (
    IGNORE,
    BrokenRows,
    Chat,
    Example,
    Exchange,
    PlainText,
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


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._eos: int = tokenizer.eos_token_id
        # Whatever the tokenizer puts before a text (a BOS, or nothing) is kept. What it puts after is left to us.
        bare, framed = (tokenizer("a", add_special_tokens=special).input_ids for special in (False, True))
        self._opening: list[int] = framed[: framed.index(bare[0])] if bare else []

    def encode(
        self, examples: Iterable[tuple[RowLocation, Example]], broken: BrokenRows | None = None
    ) -> Iterator[tuple[RowLocation, Example, Sample]]:
        """Whole samples, lazily. An empty example gives an empty one; a chat that the template refuses is `broken`."""
        for batch in _batches(examples):
            samples = self.encode_batch([example for _, example in batch])
            for (origin, example), sample in zip(batch, samples, strict=True):
                if isinstance(sample, RowError):
                    (broken or BrokenRows()).add(origin, sample)
                else:
                    yield origin, example, sample

    def encode_batch(self, examples: Sequence[Example]) -> list[Sample | RowError]:
        """For each example, of whatever kind, its whole sample or the reason why it has none."""
        return [sample for _, run in groupby(examples, type) for sample in self._encode_alike(list(run))]

    def prompt_ids(self, prompts: PromptFormat, prompt: str) -> list[int]:
        """What training would have put before the reply to `prompt`. The ids are the model's whole input."""
        text = prompts.template.format(prompt=prompt)
        if prompts.kind != "chat":
            return self._opened(self._tokenize([text])[0])
        ids = self._tokenize([self._template.prompt([{"role": "user", "content": text}])])[0]
        return ids[self._spare_bos(ids) :]

    def stop_ids(self, prompts: PromptFormat) -> list[int]:
        """The tokens that the model was taught to end a reply with."""
        marker = self._tokenize([self._template.end_marker])[0] if prompts.kind == "chat" else []
        added = self._tokenizer.get_added_vocab().values()
        return [self._eos, *(token for token in marker[-1:] if token in added and token != self._eos)]

    @cached_property
    def _template(self) -> ChatTemplate:
        if not self._tokenizer.is_fast:
            raise InputError(
                "Chats need a tokenizer that tells where each token lies in the text, and this one cannot.",
                "Give a --tokenizer that has a tokenizer.json.",
            )
        return ChatTemplate(self._tokenizer)

    def _encode_alike(self, examples: Sequence[Example]) -> Iterable[Sample | RowError]:
        if isinstance(examples[0], Chat):
            return self._chat_samples(cast(Sequence[Chat], examples))
        if isinstance(examples[0], PlainText):
            texts = cast(Sequence[PlainText], examples)
            return map(self._text_sample, texts, self._tokenize([text.text for text in texts]))
        if isinstance(examples[0], Exchange):
            exchanges = cast(Sequence[Exchange], examples)
            prompts = self._tokenize([exchange.prompt for exchange in exchanges])
            wholes = self._tokenize([exchange.prompt + exchange.reply for exchange in exchanges])
            return map(self._exchange_sample, exchanges, prompts, wholes)
        return (_sample(row.input_ids, row.labels) for row in cast(Sequence[TokenIds], examples))

    def _text_sample(self, text: PlainText, ids: list[int]) -> Sample:
        if text.opens and text.closes and not text.text.strip():
            return _sample([], [])
        ids = self._opened(ids) if text.opens else ids
        ids = self._closed(ids) if text.closes else ids
        return _sample(ids, ids)

    def _exchange_sample(self, exchange: Exchange, prompt: list[int], whole: list[int]) -> Sample:
        if not exchange.reply.strip():
            return _sample([], [])
        # The model will be given the prompt's own tokens, so none may straddle the boundary. Where none does, the
        # joint encoding is used, since some tokenizers put a space before a text that is encoded alone.
        reply = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._tokenize([exchange.reply])[0]
        prompt, reply = self._opened(prompt), self._closed(reply)
        return _sample(prompt + reply, [IGNORE] * len(prompt) + reply)

    def _chat_samples(self, chats: Sequence[Chat]) -> Iterator[Sample | RowError]:
        written = [self._written(chat) for chat in chats]
        texts = ["" if isinstance(each, RowError) else each[0] for each in written]
        # The template alone decides on a BOS, as it does when the model is used.
        encoded = self._tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for each, ids, offsets in zip(written, encoded.input_ids, encoded.offset_mapping, strict=True):
            spare = self._spare_bos(ids)
            yield each if isinstance(each, RowError) else _labelled_within(ids[spare:], offsets[spare:], each[1])

    def _written(self, chat: Chat) -> tuple[str, list[Span]] | RowError:
        try:
            return self._template.write(chat)
        except RowError as error:
            return error

    def _spare_bos(self, ids: list[int]) -> int:
        """A row that was once formatted for this model may bring a BOS of its own."""
        return int(ids[:2] == [self._tokenizer.bos_token_id] * 2)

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


def _sample(ids: list[int], labels: list[int]) -> Sample:
    tokens = np.array(ids, dtype=np.int32)
    return Sample(tokens, tokens if labels is ids else np.array(labels, dtype=np.int32))


def _labelled_within(ids: list[int], offsets: list[Span], spans: list[Span]) -> Sample:
    """A token that lies partly in a span, such as a reply's first word with the space before it, is a target."""
    tokens = np.array(ids, dtype=np.int32)
    starts, stops = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
    labels = np.full_like(tokens, IGNORE)
    for start, stop in spans:
        np.copyto(labels, tokens, where=(stops > start) & (starts < stop))
    return Sample(tokens, labels)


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
