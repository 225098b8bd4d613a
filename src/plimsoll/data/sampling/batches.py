"""A step's way to tensors: dealt to the ranks, cut into micro-batches, and collated. None changes its gradient.

Each document of a packed window goes into a micro-batch as a sample of its own, so no model can let it see another.
"""

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from plimsoll.config.settings import Batching
from plimsoll.data.reading.rows import IGNORE
from plimsoll.data.sampling.steps import Cursor, Feed, Step
from plimsoll.data.shards.corpus import Corpus, Entry, Sample

MOST_SAMPLES_PER_LONGEST = 32
"""A GPU's memory-efficient attention keeps a little for every sample of a flat batch as if it were the longest. So a
micro-batch has at most this many for each of the longest that its budget would hold."""


@dataclass(frozen=True)
class Batch:
    """Tensors only, so that it can be made ahead, moved without waiting, and passed to compiled code."""

    input_ids: Tensor
    """One row of samples end to end, or a row for each sample, padded on the right."""
    position_ids: Tensor
    attention_mask: Tensor
    target_positions: Tensor
    """The positions that predict a target, as indices into the flattened `input_ids`."""
    target_ids: Tensor
    boundaries: Tensor
    """Where each sample begins in the flattened `input_ids`, and where the last ends. A sample includes its padding."""
    host_boundaries: Tensor
    """The same, and never moved, so that the host can read it without waiting for the device."""
    computed: Tensor | None = field(default=None, kw_only=True)
    """Where documents begin alike: the positions that are no repeat of another."""
    sources: Tensor | None = field(default=None, kw_only=True)
    """And for every position, which of those stands for it."""

    def pinned(self) -> Self:
        """From pageable memory, a copy to the device would wait for all the work that is queued there."""
        return self.moved(Tensor.pin_memory)

    def to(self, device: torch.device) -> Self:
        return self.moved(lambda tensor: to_device(tensor, device))

    def moved(self, move: Callable[[Tensor], Tensor]) -> Self:
        tensors = {name: each for name, each in vars(self).items() if each is not None and name != "host_boundaries"}
        return replace(self, **{name: move(tensor) for name, tensor in tensors.items()})


def collate(samples: Sequence[Sample], batching: Batching) -> Batch:
    """Targets are found here on the host, so that the device is never asked how many there are."""
    lengths = [len(sample) for sample in samples]
    widths = lengths if batching == "flat" else [max(lengths)] * len(samples)
    boundaries = np.cumsum([0, *widths], dtype=np.int32)
    # Any id serves as padding: it comes after every real token, and it is never a target.
    ids, next_ids = np.zeros(sum(widths), dtype=np.int64), np.full(sum(widths), IGNORE)
    for sample, start in zip(samples, boundaries, strict=False):
        ids[start : start + len(sample)] = sample.tokens
        next_ids[start : start + len(sample) - 1] = sample.labels[1:]
    rows = 1 if batching == "flat" else len(samples)
    positions = np.arange(sum(widths)) - np.repeat(boundaries[:-1], widths)
    targets = np.flatnonzero(next_ids != IGNORE)
    return Batch(
        input_ids=torch.from_numpy(ids.reshape(rows, -1)),
        position_ids=torch.from_numpy(positions.reshape(rows, -1)),
        attention_mask=torch.from_numpy((positions < np.repeat(lengths, widths)).astype(np.int64).reshape(rows, -1)),
        target_positions=torch.from_numpy(targets),
        target_ids=torch.from_numpy(next_ids[targets]),
        boundaries=torch.from_numpy(boundaries),
        host_boundaries=torch.from_numpy(boundaries.copy()),
    )


def _with_shared_prompts(batch: Batch, piece: Sequence[Entry]) -> Batch:
    """Under causal attention, a pair's sides have the same hidden states for as long as they have the same tokens."""
    ids, firsts = batch.input_ids.flatten().numpy(), dict[int, int]()
    origins = np.arange(len(ids))
    for entry, start in zip(piece, batch.host_boundaries.tolist(), strict=False):
        # The longer side comes first.
        first = firsts.setdefault(entry.number, start)
        is_alike = np.logical_and.accumulate(ids[start : start + entry.length] == ids[first : first + entry.length])
        origins[start : start + entry.length][is_alike] += first - start
    computed, sources = np.unique(origins, return_inverse=True)
    return replace(batch, computed=torch.from_numpy(computed), sources=torch.from_numpy(sources))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def synthetic_samples(lengths: Sequence[int], vocabulary: int) -> list[Sample]:
    """Samples in which every position is a target, the same on every call."""
    generator = np.random.default_rng(0)
    ids = (generator.integers(vocabulary, size=length, dtype=np.int32) for length in lengths)
    return [Sample(tokens, tokens) for tokens in ids]


def filler() -> Batch:
    """The smallest batch, for a rank that has to take part in a collective and has no samples to bring."""
    return collate(synthetic_samples([2], vocabulary=1), "pad")


@dataclass(frozen=True)
class Cost:
    """The multiplications that a sample takes, forward and backward."""

    per_token: int
    per_target: int
    per_pair_of_tokens: int

    @property
    def of_a_target(self) -> int:
        """Less attention."""
        return self.per_token + self.per_target

    def __call__(self, entry: Entry) -> int:
        attention = self.per_pair_of_tokens * entry.length**2 // 2
        return self.per_token * entry.length + self.per_target * entry.targets + attention


def deal(entries: Sequence[Entry], world_size: int, cost: Cost) -> list[list[Entry]]:
    """Each rank's share. The dearest sample left goes to the rank with the least work; every rank computes the same."""
    shares: list[list[Entry]] = [[] for _ in range(world_size)]
    loads = [(0, rank) for rank in range(world_size)]
    for entry in sorted(entries, key=cost, reverse=True):
        load, rank = loads[0]
        shares[rank].append(entry)
        heapq.heapreplace(loads, (load + cost(entry), rank))
    return shares


@dataclass(frozen=True)
class CutRules:
    """What a model asks of its micro-batches."""

    chunk: int = 1
    """It pads each row to a multiple of this."""
    unscaled: int | None = None
    """It scales its rotary positions by a batch's longest sample, if that is longer than this."""
    scales_by_length: bool = False
    """And then differently for every length."""

    def scaling(self, length: int) -> int:
        """Samples may share a micro-batch if this is the same for them."""
        if self.unscaled is None or length <= self.unscaled:
            return 0
        return length if self.scales_by_length else 1


ANY_CUT = CutRules()


def cut(entries: Sequence[Entry], budget: int, batching: Batching, rules: CutRules = ANY_CUT) -> list[list[Entry]]:
    """Micro-batches of at most `budget` positions, each with its longest sample first. A longer sample goes alone."""
    alike = itertools.groupby(_longest_first(entries), lambda entry: rules.scaling(entry.length))
    pieces = [piece for _, each in alike for piece in _fill(list(each), budget, batching, rules.chunk)]
    return [few for piece in pieces for few in _few_enough(piece, budget)]


def _longest_first(entries: Sequence[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: entry.length, reverse=True)


def _fill(entries: list[Entry], budget: int, batching: Batching, chunk: int) -> list[list[Entry]]:
    need = partial(_room_for, batching=batching, chunk=chunk)
    pieces: list[list[Entry]] = []
    with_room: list[tuple[int, int]] = []
    for entry in entries:
        # A heap on the room left. When padding, only the newest piece has any: it holds the most similar lengths.
        if with_room and -with_room[0][0] >= need(entry, pieces[with_room[0][1]]):
            room, index = heapq.heappop(with_room)
            room = -room
        else:
            room, index = budget, len(pieces)
            pieces.append([])
            with_room = with_room if batching == "flat" else []
        pieces[index].append(entry)
        heapq.heappush(with_room, (need(entry, pieces[index]) - room, index))
    return pieces


def _few_enough(piece: list[Entry], budget: int) -> Iterator[list[Entry]]:
    while piece:
        most = max(1, MOST_SAMPLES_PER_LONGEST * budget // piece[0].length)
        yield piece[:most]
        piece = piece[most:]


def positions(piece: Sequence[Entry], batching: Batching) -> int:
    """The positions that a micro-batch computes, padding included."""
    return sum(_positions_for(entry, piece, batching) for entry in piece)


def _room_for(entry: Entry, piece: Sequence[Entry], batching: Batching, chunk: int) -> int:
    return -(-_positions_for(entry, piece, batching) // chunk) * chunk


def _positions_for(entry: Entry, piece: Sequence[Entry], batching: Batching) -> int:
    return entry.length if batching == "flat" else piece[0].length


Loaded = tuple[Batch, dict[int, bytes]]
"""With the digests of the samples whose first documents it really holds, by their numbers."""


@dataclass
class RankShare:
    """One rank's part of some samples."""

    corpus: Corpus
    entries: Sequence[Entry]
    samples_on_all_ranks: int
    budget_cap: int
    rules: CutRules
    _ready: dict[tuple[tuple[Entry, ...], Batching], Loaded] = field(default_factory=dict)

    def cut(self, budget: int, batching: Batching) -> list[list[Entry]]:
        """Into micro-batches of documents."""
        budget = min(budget, self.budget_cap)
        groups = self._groups(budget, batching)
        return [piece for group in groups for piece in cut(self._documents_of(group), budget, batching, self.rules)]

    def load(self, piece: Sequence[Entry], batching: Batching) -> Loaded:
        if ready := self._ready.get((tuple(piece), batching)):
            return ready
        digests = {entry.number: self._samples[entry.number].digest() for entry in piece if not entry.document}
        batch = collate(self.read(piece), batching)
        return _with_shared_prompts(batch, piece) if self.corpus.sides > 1 else batch, digests

    def read(self, piece: Sequence[Entry]) -> list[Sample]:
        return [self.documents[entry.number][entry.document] for entry in piece]

    def prepare(self, budget: int, batching: Batching, pinned: bool) -> None:
        """Read, hash and collate it all now. Another cut, as after an OOM, is loaded as it runs."""
        for piece in self.cut(budget, batching):
            batch, digests = self.load(piece, batching)
            self._ready[tuple(piece), batching] = batch.pinned() if pinned else batch, digests

    @cached_property
    def _samples(self) -> dict[int, Sample]:
        return {entry.number: self.corpus.read(entry) for entry in self.entries}

    @cached_property
    def documents(self) -> dict[int, list[Sample]]:
        """Of each sample, by its number."""
        return {number: sample.documents() for number, sample in self._samples.items()}

    @cached_property
    def _document_entries(self) -> dict[int, list[Entry]]:
        """Counted once, on the thread that prepares the step."""
        return {
            number: [Entry(number, len(each), len(each.targets), index) for index, each in enumerate(documents)]
            for number, documents in self.documents.items()
        }

    def _groups(self, budget: int, batching: Batching) -> Sequence[Sequence[Entry]]:
        """The samples whose documents are cut together."""
        if self.corpus.sides > 1:
            # A pair whose sides are in different micro-batches costs another forward of each.
            return cut([self._as_one(entry, batching) for entry in self.entries], budget, batching)
        # Whole windows fill a flat budget exactly, where loose documents would leave a few for one more micro-batch.
        is_exact = batching == "flat" and self.rules == ANY_CUT and len({each.length for each in self.entries}) == 1
        return cut(self.entries, budget, batching) if is_exact else [self.entries]

    def _as_one(self, entry: Entry, batching: Batching) -> Entry:
        """With the room that its documents take in a micro-batch."""
        documents, chunk = _longest_first(self._document_entries[entry.number]), self.rules.chunk
        return entry._replace(length=sum(_room_for(each, documents, batching, chunk) for each in documents))

    def _documents_of(self, entries: Sequence[Entry]) -> list[Entry]:
        return [each for entry in entries for each in self._document_entries[entry.number]]


class StepLoader:
    """Gives a rank its share of each step, and makes the next on another thread while the device works.

    That only ever saves time. A step is a function of the cursor, so what was made for another cursor, as after a
    rollback, is dropped, and whatever failed on the thread is done again where its error can be raised on all ranks.
    """

    def __init__(
        self,
        feed: Feed,
        cost: Cost,
        rules: CutRules,
        rank: int,
        world_size: int,
        device: torch.device,
    ) -> None:
        self._feed, self._cost, self._rules = feed, cost, rules
        self._rank, self._world_size = rank, world_size
        self._budget_cap, self._on_gpu = feed.most_tokens_per_rank(world_size), device.type == "cuda"
        # A new thread would pin memory through the first GPU, and so open a context there.
        set_device = (lambda: torch.cuda.set_device(device)) if self._on_gpu else None
        self._thread = ThreadPoolExecutor(1, "plimsoll-prefetch", set_device)
        self._requested: tuple[Cursor, Future[tuple[Step, RankShare]]] | None = None

    def load(self, cursor: Cursor) -> tuple[Step, RankShare]:
        """The step after `cursor`. All ranks call this together."""
        requested, self._requested = self._requested, None
        if requested is not None and requested[0] == cursor and requested[1].exception() is None:
            return requested[1].result()
        step = self._feed.after(cursor)
        return step, self.share(step.corpus, step.entries)

    def share(self, corpus: Corpus, entries: Sequence[Entry]) -> RankShare:
        own = deal(entries, self._world_size, self._cost)[self._rank]
        return RankShare(corpus, own, len(entries), self._budget_cap, self._rules)

    def prefetch(self, cursor: Cursor, budget: int, batching: Batching) -> None:
        self._requested = cursor, self._thread.submit(self._prepare, self._feed.alone(), cursor, budget, batching)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _prepare(self, feed: Feed, cursor: Cursor, budget: int, batching: Batching) -> tuple[Step, RankShare]:
        step = feed.after(cursor)
        share = self.share(step.corpus, step.entries)
        share.prepare(budget, batching, pinned=self._on_gpu)
        return step, share
