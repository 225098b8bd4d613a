"""From examples to token ids and labels. Labels are masked by position, never by token id."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import cast

import numpy as np
from transformers import PreTrainedTokenizerBase

from plimsoll.data.origin import BrokenRows, Origin, RowError
from plimsoll.data.rows import IGNORE, Example, Exchange, Text, TokenIds
from plimsoll.data.sample import Sample

# Enough for the tokenizer's threads to share, and little enough that its bookkeeping stays in tens of megabytes.
_BATCH_CHARACTERS = 1 << 17


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._eos: int = tokenizer.eos_token_id
        # Whatever the tokenizer puts before a text (a BOS, or nothing) is kept. What it puts after is left to us.
        bare, framed = (tokenizer("a", add_special_tokens=special).input_ids for special in (False, True))
        self._opening: list[int] = framed[: framed.index(bare[0])] if bare else []

    def encode(
        self, examples: Iterable[tuple[Origin, Example]], broken: BrokenRows | None = None
    ) -> Iterator[tuple[Origin, Example, Sample]]:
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

    def _encode_alike(self, examples: Sequence[Example]) -> Iterable[Sample]:
        if isinstance(examples[0], Text):
            texts = cast(Sequence[Text], examples)
            return map(self._text_sample, texts, self._tokenize([text.text for text in texts]))
        if isinstance(examples[0], Exchange):
            exchanges = cast(Sequence[Exchange], examples)
            prompts = self._tokenize([exchange.prompt for exchange in exchanges])
            wholes = self._tokenize([exchange.prompt + exchange.reply for exchange in exchanges])
            return map(self._exchange_sample, exchanges, prompts, wholes)
        return (_sample(row.input_ids, row.labels) for row in cast(Sequence[TokenIds], examples))

    def _text_sample(self, text: Text, ids: list[int]) -> Sample:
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

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._opening)] == self._opening else self._opening + ids

    def _closed(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] == [self._eos] else [*ids, self._eos]

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        encoded = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return cast(list[list[int]], encoded.input_ids)


def _sample(ids: list[int], labels: list[int]) -> Sample:
    tokens = np.array(ids, dtype=np.int32)
    return Sample(tokens, tokens if labels is ids else np.array(labels, dtype=np.int32))


def _batches(examples: Iterable[tuple[Origin, Example]]) -> Iterator[list[tuple[Origin, Example]]]:
    batch: list[tuple[Origin, Example]] = []
    size = 0
    for line, example in examples:
        batch.append((line, example))
        size += 16 + sum(len(part) for part in vars(example).values() if isinstance(part, str | list))
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
