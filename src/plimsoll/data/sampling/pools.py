"""A stream as a chain of pools: a few million tokens, drawn from several files and shuffled.

A pool is a pure function of the data, the seed and its bookmark. So a resume reads one pool again, and unlike a rolling
shuffle buffer, nothing has to be stored or is lost.
"""

import copy
import hashlib
import itertools
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal

from plimsoll.config.resolve import another_run
from plimsoll.config.units import counted
from plimsoll.data.encoding.encode import BATCH_CHARACTERS, Encoder, size_of
from plimsoll.data.encoding.fitting import Fitter, require_embeddings
from plimsoll.data.reading import reader
from plimsoll.data.reading.rows import ParsedRow, RowError
from plimsoll.data.reading.source import Listing
from plimsoll.data.sampling.bookmark import Lane, StreamPosition, StreamState
from plimsoll.data.sampling.documents import key_of, only_copies
from plimsoll.data.sampling.steps import Cursor, Feed, Permutation, Step, epoch_order, order_sha
from plimsoll.data.sampling.windows import pack, with_seams
from plimsoll.data.shards.corpus import Corpus, Entry, Sample, batch_sha
from plimsoll.errors import InputError

log = logging.getLogger(__name__)

POOL_TOKENS = 1 << 21
_LANES = 4
_MOST_POOLS_MEASURED = 16


class InMemory(Corpus):
    def __init__(self, samples: list[Sample], packed: bool) -> None:
        self.samples, self.packed = samples, packed
        self.size, self.longest = len(samples), max(map(len, samples), default=0)
        self.fingerprint = batch_sha(sample.digest() for sample in samples)

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        return [self.samples[n].entry(n) for n in positions]

    def read(self, entry: Entry) -> Sample:
        return self.samples[entry.number]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.samples))


@dataclass
class _Haul:
    """What was read for a pool."""

    samples: list[Sample] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    copies: list[int] = field(default_factory=list)
    truncated: int = 0
    open_file: str | None = None
    """The file whose next row would directly follow the last sample."""


class Pool(InMemory):
    def __init__(self, samples: list[Sample], packed: bool, following: StreamPosition, haul: _Haul) -> None:
        super().__init__(samples, packed)
        self.following, self.has_lost_copies = following, bool(haul.copies)
        self.keys = haul.keys
        """Of its rows, if the spec `notes_keys`."""

    @property
    def ends_epoch(self) -> bool:
        return self.following.pool == 0


@dataclass(frozen=True)
class PoolSpec:
    """Everything but the data and the bookmark that decides a pool."""

    seq_len: int
    packed: bool
    seed: int
    held_out: float = 0.0
    side: Literal["train", "validate"] = "train"
    """Which rows are kept: those whose hash is among the share that is held out, or the others."""
    split_version: int = 2
    whole_files: frozenset[str] = frozenset()
    """Documents, which go to a side as files, whatever the hashes of their rows."""
    left_out: frozenset[int] = frozenset()
    """The keys of the validation rows."""
    notes_keys: bool = False
    longest_document: int | None = None
    """If packed documents are kept apart. A row that stays whole is truncated at this."""

    def order_sha(self, files: int) -> str:
        shape = [POOL_TOKENS, _LANES, BATCH_CHARACTERS, reader.PART_BYTES]
        return hashlib.sha256(f"pools-v1 {shape} {order_sha(files, self.seed)}".encode()).hexdigest()

    def keeps(self, file: str, whole: Sample) -> bool:
        if not self.held_out or file in self.whole_files:
            return True
        digest = (whole if self.split_version == 1 else self._fitted(whole)).digest()
        return (int.from_bytes(digest[:8]) < self.held_out * 2**64) == (self.side == "validate")

    def key(self, whole: Sample) -> int:
        return key_of(self._fitted(whole).tokens)

    def _fitted(self, whole: Sample) -> Sample:
        """Rows that differ only beyond `seq_len` are copies."""
        return whole if self.packed or len(whole) <= self.seq_len else whole.part(0, self.seq_len)


class Pools:
    """Files stay open from one pool to the next. Any other bookmark opens them anew, at the parts that it names."""

    def __init__(self, listing: Listing, encoder: Encoder, spec: PoolSpec, embedding_rows: int) -> None:
        self.listing, self.spec = listing, spec
        self._encoder, self._embedding_rows = encoder, embedding_rows
        self._lanes: deque[_OpenLane] = deque()
        self._open_at: StreamPosition | None = None
        self._is_abandoned = False

    def at(self, bookmark: StreamPosition) -> Pool:
        if bookmark != self._open_at:
            self.close()
            self._lanes.extend(self._open(bookmark.epoch, lane) for lane in bookmark.lanes)
        self._open_at = None
        spec = self.spec
        fitter = Fitter(spec.seq_len, spec.packed, self.listing.source.skip_broken, bookmark.losses)
        haul, files_begun = self._fill(bookmark, fitter)
        require_embeddings(self.listing.source.name, fitter.findings().highest_id, self._embedding_rows)
        ends_epoch, samples, remainder = not self._lanes and files_begun == len(self.listing.files), haul.samples, ""
        if spec.packed:
            has_seams = spec.longest_document is not None
            samples, remainder = pack(bookmark.remainder, samples, spec.seq_len, ends_epoch, has_seams)
        if ends_epoch:
            following = StreamPosition(epoch=bookmark.epoch + 1)
        else:
            lanes = tuple(lane.place for lane in self._lanes)
            moved = {"pool": bookmark.pool + 1, "files_begun": files_begun, "lanes": lanes, "remainder": remainder}
            following = bookmark.model_copy(update=moved)
        copies = bookmark.copies if bookmark.epoch else bookmark.copies.plus(haul.copies)
        losses = fitter.losses()
        losses = losses.model_copy(update={"rows_truncated": losses.rows_truncated + haul.truncated})
        following = following.model_copy(update={"losses": losses, "copies": copies})
        self._open_at = following
        order = Permutation(len(samples), f"{spec.seed}/{bookmark.epoch}/pool {bookmark.pool}")
        return Pool([samples[n] for n in order.at(range(len(samples)))], spec.packed, following, haul)

    def lead_to(self, state: StreamState) -> bool:
        """Whether these pools leave out the very rows that a run has left out on its way to `state`.

        That takes reading again what the run has read, for one epoch at most.
        """
        bookmark, goal = StreamPosition(), state.bookmark
        while not bookmark.epoch and (goal.epoch or bookmark.pool < goal.pool):
            bookmark = self.at(bookmark).following
        return bookmark.copies == goal.copies and state.pool_sha in (None, self.at(goal).fingerprint)

    def abandon(self) -> None:
        """From any thread: make `at` return soon, with a pool that must not be used."""
        self._is_abandoned = True
        for lane in self._lanes.copy():
            lane.file.abandon()

    def close(self) -> None:
        while self._lanes:
            self._lanes.pop().close()
        self._open_at = None

    def _fill(self, bookmark: StreamPosition, fitter: Fitter) -> tuple[_Haul, int]:
        """The lanes take turns, each for its share of a pool. One that runs dry makes way for the next file."""
        haul, files_begun, tokens = _Haul(), bookmark.files_begun, 0
        if len(self.listing.files) == 1:
            haul.open_file = self.listing.files[0].name
        while tokens < POOL_TOKENS and not self._is_abandoned:
            if len(self._lanes) < _LANES and files_begun < len(self.listing.files):
                self._lanes.appendleft(self._open(bookmark.epoch, Lane(file=files_begun)))
                files_begun += 1
            if not self._lanes:
                break
            end_of_turn = tokens + POOL_TOKENS // _LANES
            while tokens < end_of_turn and not self._is_abandoned and (readings := self._lanes[0].take()):
                tokens += self._add(self._lanes[0].file.name, readings, fitter, haul)
            if tokens < end_of_turn:
                self._lanes.popleft().close()
            else:
                self._lanes.rotate(-1)
        return haul, files_begun

    def _add(self, file: str, readings: list[ParsedRow], fitter: Fitter, haul: _Haul) -> int:
        """Returns the tokens that were read, kept or not, so that no data can make a pool take for ever."""
        for origin, example in readings:
            if isinstance(example, RowError):
                fitter.broken.add(origin, example)
        sound = [(origin, example) for origin, example in readings if not isinstance(example, RowError)]
        spec, tokens, row, is_kept = self.spec, len(readings), None, True
        for origin, example, whole in self._encoder.encode(sound, fitter.broken):
            tokens += len(whole)
            if origin is not row:
                # The first sample of a chat decides for all its rounds.
                row, is_kept = origin, spec.keeps(file, whole)
            follows, haul.open_file = haul.open_file == file, None
            if not is_kept:
                continue
            if spec.left_out and (key := spec.key(whole)) in spec.left_out:
                haul.copies.append(key)
                continue
            fitted = with_seams(example, whole, follows, spec.longest_document) if spec.longest_document else whole
            haul.truncated += len(fitted) < len(whole)
            if sample := fitter.fit(origin, example, fitted):
                haul.samples.append(sample)
                haul.keys += [spec.key(whole)] if spec.notes_keys else []
                haul.open_file = file
        return tokens

    def _open(self, epoch: int, lane: Lane) -> "_OpenLane":
        [number] = epoch_order(len(self.listing.files), self.spec.seed, epoch).at([lane.file])
        return _OpenLane(self.listing, number, lane, f"{self.spec.seed}/{epoch}/file {number}")


class _OpenLane:
    def __init__(self, listing: Listing, number: int, place: Lane, shuffle_key: str) -> None:
        self.file = listing.files[number]
        self._reader = listing.open(self.file)
        self._slot, self._parts_done, self._rows_done = place.file, place.parts_done, place.rows_done
        self._readings = self._rest(shuffle_key)

    @property
    def place(self) -> Lane:
        return Lane(file=self._slot, parts_done=self._parts_done, rows_done=self._rows_done)

    def take(self) -> list[ParsedRow]:
        """Enough for the tokenizer's threads to share, or nothing at the end of the file."""
        readings, size = [], 0
        for origin, example in self._readings:
            readings.append((origin, example))
            size += 256 if isinstance(example, RowError) else size_of(example)
            if size >= BATCH_CHARACTERS:
                break
        return readings

    def close(self) -> None:
        self._reader.close()

    def _rest(self, shuffle_key: str) -> Iterator[ParsedRow]:
        order = Permutation(self._reader.parts, shuffle_key)
        while self._parts_done < order.size:
            [part] = order.at([self._parts_done])
            for reading in itertools.islice(self._reader.part(part), self._rows_done, None):
                self._rows_done += 1
                yield reading
            self._parts_done, self._rows_done = self._parts_done + 1, 0


OnLead = Callable[[Callable[[], Pool]], Pool]
"""Calls a function on one rank, and gives its result to all."""


def _refuse(_: Callable[[], Pool]) -> Pool:
    raise LookupError("the step needs a pool that this rank has not been handed yet")


class PoolChangedError(InputError):
    def __init__(self, name: str, size: int) -> None:
        error = another_run(f"{name} no longer gives the samples that it gave at the checkpoint's position.")
        super().__init__(error.cause, error.fix)
        self.size = size


class Stream(Feed):
    """One rank reads, a pool ahead of training, and every rank is handed the same pools."""

    def __init__(
        self, pools: Pools, fingerprint: str, on_lead: OnLead, batch_size: int | None, batch_tokens: int | None = None
    ) -> None:
        super().__init__(pools.spec.seq_len, pools.spec.packed, batch_size, batch_tokens)
        self._require_step_to_fit()
        self._pools, self._fingerprint, self._on_lead = pools, fingerprint, on_lead
        self._name = pools.listing.source.name
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="plimsoll-stream")
        self._requested: tuple[StreamPosition, Future[Pool]] | None = None
        self._at_hand: tuple[StreamPosition, Pool] | None = None

    def start(self, seq_len: int) -> Cursor:
        return Cursor(
            seq_len=seq_len,
            shuffle_seed=self._pools.spec.seed,
            shuffle_perm_sha=self._pools.spec.order_sha(len(self._pools.listing.files)),
            dataset_files_sha=self._fingerprint,
            state=StreamState(),
        )

    def after(self, cursor: Cursor) -> Step:
        assert cursor.state is not None
        state = cursor.state
        for _ in range(cursor.samples_consumed, cursor.next_position):
            _, _, state = self._next(state)
        samples: list[Sample] = []
        room, epoch = self.batch_tokens or math.inf, None
        while len(samples) != self.batch_size and epoch in (None, state.bookmark.epoch):
            sample, its_epoch, moved = self._next(state)
            if len(sample) > room or epoch not in (None, its_epoch):
                break
            samples.append(sample)
            room, epoch, state = room - len(sample), its_epoch, moved
        corpus = InMemory(samples, self.packed)
        entries = corpus.entries(range(corpus.size))
        return Step(entries, cursor.past(entries, state.bookmark.epoch, state), corpus, cursor.next_position)

    def alone(self) -> Feed:
        twin = copy.copy(self)
        twin._on_lead = _refuse
        return twin

    def count_for_tokens(self, tokens: int) -> int:
        """Rows differ in length, so for them this is an estimate, from the first pool. Only the lead calls it."""
        if self.packed:
            return math.ceil(tokens / ((self.batch_size or 1) * self.longest))
        pool = next(each for each in self._first_epoch() if each.size)
        mean = pool.tokens / pool.size
        return math.ceil(tokens / (self.batch_size * mean if self.batch_size else (self.batch_tokens or 0) - mean / 2))

    def measure_epoch(self, up_to: float) -> int | None:
        """Only the lead calls it."""
        tokens = 0
        for pool in itertools.islice(self._first_epoch(), _MOST_POOLS_MEASURED):
            tokens += pool.tokens
            if pool.ends_epoch:
                return tokens
            if tokens > up_to:
                break
        return None

    def close(self) -> None:
        self._pools.abandon()
        self._thread.shutdown(cancel_futures=True)
        self._pools.close()

    def _first_epoch(self) -> Iterator[Pool]:
        bookmark = StreamPosition()
        while not bookmark.epoch:
            yield (pool := self._request(bookmark).result())
            bookmark = pool.following

    def _next(self, state: StreamState) -> tuple[Sample, int, StreamState]:
        """The next sample, its epoch, and the state once it has been used."""
        pool = self._pool_at(state.bookmark)
        if state.pool_sha not in (None, pool.fingerprint):
            raise PoolChangedError(self._name, pool.size)
        # Copies of validation rows, or the end of an epoch, can leave a pool with nothing in it.
        while not pool.size:
            state = StreamState(bookmark=pool.following)
            pool = self._pool_at(state.bookmark)
        if state.taken + 1 < pool.size:
            moved = StreamState(bookmark=state.bookmark, taken=state.taken + 1, pool_sha=pool.fingerprint)
        else:
            moved = StreamState(bookmark=pool.following)
        return pool.samples[state.taken], state.bookmark.epoch, moved

    def _pool_at(self, bookmark: StreamPosition) -> Pool:
        if self._at_hand is None or self._at_hand[0] != bookmark:
            self._at_hand = bookmark, self._on_lead(lambda: self._receive(bookmark))
        return self._at_hand[1]

    def _receive(self, bookmark: StreamPosition) -> Pool:
        pool = self._request(bookmark).result()
        self._request(pool.following)
        # Ever more rarely, since a long run has thousands of pools.
        if bookmark.epoch == 0 and (pool.ends_epoch or (bookmark.pool + 1).bit_count() == 1):
            longest = self._pools.spec.longest_document or self.longest
            for warning in pool.following.losses.warnings(longest, self.packed):
                log.warning("%s, so far: %s", self._name, warning)
            if copies := pool.following.copies.rows:
                log.info(
                    "%s, so far: %s left out for being in the validation data.", self._name, counted(copies, "row")
                )
        return pool

    def _request(self, bookmark: StreamPosition) -> Future[Pool]:
        if self._requested is None or self._requested[0] != bookmark:
            self._requested = bookmark, self._thread.submit(self._read_pool, bookmark)
        return self._requested[1]

    def _read_pool(self, bookmark: StreamPosition) -> Pool:
        pool = self._pools.at(bookmark)
        losses, is_last_of_several = pool.following.losses, pool.ends_epoch and bookmark.pool
        if pool.ends_epoch and pool.following.copies.rows and losses.rows_read == losses.rows_without_targets:
            raise only_copies(self._name)
        if not (pool.size or is_last_of_several or (pool.has_lost_copies and not pool.ends_epoch)):
            raise losses.nothing_to_learn(self._name, self.longest)
        return pool
