"""A rank's share of some samples, and its way from the index to tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from plimsoll.checkpoint.state import Execution
from plimsoll.config.settings import Batching
from plimsoll.data.sampling.batches import Batch, collate, cut, positions
from plimsoll.data.shards.corpus import Corpus, Entry

Loaded = tuple[Batch, dict[int, bytes]]
"""With the digests of the samples that were really read, by their numbers."""


@dataclass
class MicroBatch:
    corpus: Corpus
    entries: Sequence[Entry]
    batching: Batching
    ready: Loaded | None = None

    @property
    def padding(self) -> int:
        return positions(self.entries, self.batching) - sum(entry.length for entry in self.entries)

    def load(self) -> Loaded:
        if self.ready is not None:
            return self.ready
        samples = {entry.number: self.corpus.read(entry) for entry in self.entries}
        digests = {number: sample.digest() for number, sample in samples.items()}
        return collate(list(samples.values()), self.batching), digests


@dataclass
class Share:
    corpus: Corpus
    entries: Sequence[Entry]
    samples_on_all_ranks: int
    budget_cap: int
    _ready: dict[tuple[int, Batching], list[MicroBatch]] = field(default_factory=dict)

    def cut(self, execution: Execution) -> list[MicroBatch]:
        budget, batching = key = self._key(execution)
        if key in self._ready:
            return self._ready[key]
        return [MicroBatch(self.corpus, piece, batching) for piece in cut(self.entries, budget, batching)]

    def prepare(self, execution: Execution, pinned: bool) -> None:
        """Read, hash and collate it all now. Another cut, as after an OOM, is loaded as it runs."""
        pieces = self.cut(execution)
        for piece in pieces:
            batch, digests = piece.load()
            piece.ready = batch.pinned() if pinned else batch, digests
        self._ready[self._key(execution)] = pieces

    def _key(self, execution: Execution) -> tuple[int, Batching]:
        return min(execution.micro_tokens, self.budget_cap), execution.batching
