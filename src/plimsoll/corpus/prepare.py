"""All that can be learned of a row without knowing any other, which is the work that the cores share."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from plimsoll.corpus.minhash import MinHasher
from plimsoll.corpus.screen import Match, Screen
from plimsoll.data.encode import Encoder
from plimsoll.data.origin import BrokenRows, Origin, RowError
from plimsoll.data.rows import Example, Text
from plimsoll.data.sample import Sample
from plimsoll.data.source import Listing

_BATCH_CHARACTERS = 1 << 18
_ROW_OVERHEAD_CHARACTERS = 64
_LEAD_IN_CHARACTERS = 1024


class Row(NamedTuple):
    origin: Origin
    example: Example
    lead_in: str
    """The end of the piece before, if this row continues a long document."""


@dataclass(frozen=True)
class Batch:
    rows: list[Row]
    broken_so_far: int


class Prepared(NamedTuple):
    sample: Sample
    """Its labels are the very array of its tokens, if the two are equal."""
    targets: int
    highest_id: int
    key: bytes
    """Equal for exact duplicates."""
    held_out: bool
    signature: bytes | None
    matches: list[Match]


def batches(listing: Listing, broken: BrokenRows, skip: int) -> Iterator[Batch]:
    """The rows after the first `skip`. If those made whole batches, these are the batches that would have followed."""
    rows: list[Row] = []
    size, text = 0, ""
    for number, (origin, example) in enumerate(listing.examples(broken)):
        before, text = text, example.plain_text
        if number < skip:
            continue
        continues = isinstance(example, Text) and not example.opens
        rows.append(Row(origin, example, before[-_LEAD_IN_CHARACTERS:] if continues else ""))
        size += len(text) + _ROW_OVERHEAD_CHARACTERS
        if size >= _BATCH_CHARACTERS:
            yield Batch(rows, broken.count)
            rows, size = [], 0
    yield Batch(rows, broken.count)


class Preparer:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, val_frac: float, minhasher: MinHasher | None, screen: Screen
    ) -> None:
        self._tokenizer, self._encoder = tokenizer, Encoder(tokenizer)
        self._val_frac, self._minhasher, self._screen = val_frac, minhasher, screen

    def __call__(self, batch: Batch) -> list[Prepared | RowError | None]:
        """`None` for a row with nothing to learn from."""
        samples = self._encoder.encode_batch([row.example for row in batch.rows])
        return [
            sample if isinstance(sample, RowError) else self._prepare(row, sample)
            for row, sample in zip(batch.rows, samples, strict=True)
        ]

    def _prepare(self, row: Row, sample: Sample) -> Prepared | None:
        tokens, text = sample.tokens, row.example.plain_text
        if sample.labels is tokens or np.array_equal(sample.labels, tokens):
            sample, targets, arrays = Sample(tokens, tokens), len(tokens) - 1, [tokens]
        else:
            targets, arrays = len(sample.targets), [tokens, sample.labels]
        # In a packed stream, even a text's only token has something before it to be predicted from.
        if targets < (0 if isinstance(row.example, Text) else 1):
            return None
        return Prepared(
            sample,
            targets,
            highest_id=max(int(array.max()) for array in arrays),
            key=hashlib.sha256(bytes([len(arrays)]) + b"".join(array.tobytes() for array in arrays)).digest()[:16],
            # By the text, so that a document is held out in every mix, whatever the tokenizer.
            held_out=int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) < self._val_frac * 2**64,
            signature=self._minhasher.signature(text) if self._minhasher else None,
            # By the tokens, which is how a later audit sees the row.
            matches=self._screen.matches(self._decode(sample), row.lead_in) if self._screen.benchmarks else [],
        )

    def _decode(self, sample: Sample) -> str:
        return str(self._tokenizer.decode(sample.tokens.tolist()))
