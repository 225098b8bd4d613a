"""All that can be learned of a row without knowing any other, which is the work that the cores share."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from plimsoll.corpus.journal import MinHasher
from plimsoll.corpus.overlap import BenchmarkIndex, Match
from plimsoll.data.encoding.encode import EncodedRow, Encoder
from plimsoll.data.reading.rows import (
    BrokenRows,
    ChatOptions,
    Example,
    PlainText,
    PromptFormat,
    RowError,
    RowLocation,
    judged,
    kind_of,
)
from plimsoll.data.reading.source import Listing
from plimsoll.data.shards.corpus import Sample
from plimsoll.data.shards.writer import int32_bytes

log = logging.getLogger(__name__)

_BATCH_CHARACTERS = 1 << 18
_ROW_OVERHEAD_CHARACTERS = 64
_LEAD_IN_CHARACTERS = 1024
# About a million tokens. What is longer than any book is a collection of texts.
_PIECES_OF_A_DOCUMENT = 256


@dataclass
class RowBatch:
    """In columns, since every further object for a row slows the way to the workers."""

    origins: list[RowLocation] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    lead_ins: list[str] = field(default_factory=list)
    """For a row that continues a long document, the end of the piece before."""
    openings: list[bytes | None] = field(default_factory=list)
    """For a piece that is held out or not with the rest of its document, the hash of the first."""
    broken_so_far: int = 0


class PreparedSample(NamedTuple):
    targets: int
    tokens: bytes
    """Little-endian int32, as are the labels."""
    labels: bytes | None
    """`None` if they equal the tokens."""


class PreparedRow(NamedTuple):
    samples: list[PreparedSample]
    """One, or those of a chat's rounds, which share its fate."""
    length: int
    highest_id: int
    prompts: PromptFormat
    key: bytes
    """Equal for exact duplicates."""
    held_out: bool
    signature: bytes | None
    matches: list[Match]


def batches(listing: Listing, broken: BrokenRows, skip: int) -> Iterator[RowBatch]:
    """The rows after the first `skip`. If those made whole batches, these are the batches that would have followed."""
    batch, size, text = RowBatch(), 0, ""
    opening, piece = b"", 0
    for number, (origin, example) in enumerate(listing.examples(broken)):
        if not number and judged(example) == "chosen":
            log.info("%s has pairs, of which a mix takes only the chosen side.", listing.source.name)
        before, text = text, example.plain_text
        piece = piece + 1 if isinstance(example, PlainText) and not example.opens else 0
        opening = _hash(before) if piece == 1 else opening
        if number < skip:
            continue
        batch.origins.append(origin)
        batch.examples.append(example)
        batch.lead_ins.append(before[-_LEAD_IN_CHARACTERS:] if piece else "")
        # A source that is one document could not be divided otherwise than by its pieces.
        batch.openings.append(opening if 0 < piece < _PIECES_OF_A_DOCUMENT and len(listing.files) > 1 else None)
        size += len(text) + _ROW_OVERHEAD_CHARACTERS
        if size >= _BATCH_CHARACTERS:
            yield replace(batch, broken_so_far=broken.count)
            batch, size = RowBatch(), 0
    yield replace(batch, broken_so_far=broken.count)


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:8]


class Preparer:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        options: ChatOptions,
        val_frac: float,
        minhasher: MinHasher | None,
        index: BenchmarkIndex,
    ) -> None:
        self._tokenizer, self._encoder = tokenizer, Encoder(tokenizer, options)
        self._val_frac, self._minhasher, self._index = val_frac, minhasher, index
        self._formats: dict[object, PromptFormat] = {}
        """One object for each, which a batch then carries back only once."""

    def __call__(self, batch: RowBatch) -> list[PreparedRow | RowError | None]:
        """`None` for a row with nothing to learn from."""
        rows = zip(
            batch.examples, self._encoder.encode_batch(batch.examples), batch.lead_ins, batch.openings, strict=True
        )
        return [
            row if isinstance(row, RowError) else self._prepare(example.plain_text, row, lead_in, opening)
            for example, row, lead_in, opening in rows
        ]

    def _prepare(self, text: str, row: EncodedRow, lead_in: str, opening: bytes | None) -> PreparedRow | None:
        samples = list(map(_prepared, row.samples))
        # In a packed stream, even a text's only token has something before it to be predicted from.
        if samples[0].targets < (0 if isinstance(row.example, PlainText) else 1):
            return None
        if (kind := kind_of(row.example)) not in self._formats:
            self._formats[kind] = PromptFormat.of(row.example)
        return PreparedRow(
            samples=samples,
            length=sum(map(len, row.samples)),
            highest_id=max(int(np.maximum(each.tokens, each.labels).max()) for each in row.samples),
            prompts=self._formats[kind],
            key=hashlib.sha256(b"".join(each.tokens + (each.labels or each.tokens) for each in samples)).digest()[:16],
            # By the text, so that a document is held out in every mix, whatever the tokenizer.
            held_out=int.from_bytes(opening or _hash(text)) < self._val_frac * 2**64,
            signature=self._minhasher.signature(text) if self._minhasher else None,
            # By the tokens, which is how a later audit sees the row.
            matches=self._index.matches(self._decode(row.samples), lead_in) if self._index.benchmarks else [],
        )

    def _decode(self, samples: list[Sample]) -> str:
        return "\n".join(str(self._tokenizer.decode(sample.tokens.tolist())) for sample in samples)


def _prepared(sample: Sample) -> PreparedSample:
    tokens, labels = int32_bytes(sample.tokens), int32_bytes(sample.labels)
    if labels == tokens:
        return PreparedSample(len(sample) - 1, tokens, None)
    return PreparedSample(len(sample.targets), tokens, labels)
