"""The steps of a stream. One rank reads, a pool ahead of training, and every rank is handed the same pools."""

import copy
import logging
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from plimsoll.config.resolve import another_run
from plimsoll.data.sampling.bookmark import Bookmark, StreamState
from plimsoll.data.sampling.pools import InMemory, Pool, Pools
from plimsoll.data.sampling.steps import Cursor, Feed, Step
from plimsoll.data.shards.corpus import Sample

log = logging.getLogger(__name__)

OnLead = Callable[[Callable[[], Pool]], Pool]
"""Calls a function on one rank, and gives its result to all."""


def _refuse(_: Callable[[], Pool]) -> Pool:
    raise LookupError("the step needs a pool that this rank has not been handed yet")


class Stream(Feed):
    def __init__(
        self, pools: Pools, fingerprint: str, on_lead: OnLead, batch_size: int | None, batch_tokens: int | None = None
    ) -> None:
        super().__init__(pools.recipe.seq_len, pools.recipe.packed, batch_size, batch_tokens)
        self._pools, self._fingerprint, self._on_lead = pools, fingerprint, on_lead
        self._name = pools.listing.source.name
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="plimsoll-stream")
        self._requested: tuple[Bookmark, Future[Pool]] | None = None
        self._at_hand: tuple[Bookmark, Pool] | None = None

    def start(self, seq_len: int) -> Cursor:
        return Cursor(
            seq_len=seq_len,
            shuffle_seed=self._pools.recipe.seed,
            shuffle_perm_sha=self._pools.recipe.order_sha(len(self._pools.listing.files)),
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
        pool = self._request(Bookmark()).result()
        mean = pool.tokens / pool.size
        return math.ceil(tokens / (self.batch_size * mean if self.batch_size else (self.batch_tokens or 0) - mean / 2))

    def close(self) -> None:
        self._pools.abandon()
        self._thread.shutdown(cancel_futures=True)
        self._pools.close()

    def _next(self, state: StreamState) -> tuple[Sample, int, StreamState]:
        """The next sample, its epoch, and the state once it has been used."""
        pool = self._pool_at(state.bookmark)
        if state.pool_sha not in (None, pool.fingerprint):
            raise another_run(f"{self._name} no longer gives the samples that it gave at the checkpoint's position.")
        # The end of an epoch can leave a pool with nothing in it.
        if not pool.size:
            return self._next(StreamState(bookmark=pool.following))
        if state.taken + 1 < pool.size:
            moved = StreamState(bookmark=state.bookmark, taken=state.taken + 1, pool_sha=pool.fingerprint)
        else:
            moved = StreamState(bookmark=pool.following)
        return pool.samples[state.taken], state.bookmark.epoch, moved

    def _pool_at(self, bookmark: Bookmark) -> Pool:
        if self._at_hand is None or self._at_hand[0] != bookmark:
            self._at_hand = bookmark, self._on_lead(lambda: self._receive(bookmark))
        return self._at_hand[1]

    def _receive(self, bookmark: Bookmark) -> Pool:
        pool = self._request(bookmark).result()
        self._request(pool.following)
        # Ever more rarely, since a long run has thousands of pools.
        if bookmark.epoch == 0 and (pool.ends_epoch or (bookmark.pool + 1).bit_count() == 1):
            for warning in pool.following.losses.warnings(self.longest, self.packed):
                log.warning("%s, so far: %s", self._name, warning)
        return pool

    def _request(self, bookmark: Bookmark) -> Future[Pool]:
        if self._requested is None or self._requested[0] != bookmark:
            self._requested = bookmark, self._thread.submit(self._read_pool, bookmark)
        return self._requested[1]

    def _read_pool(self, bookmark: Bookmark) -> Pool:
        pool = self._pools.at(bookmark)
        if not pool.size and not (pool.ends_epoch and bookmark.pool):
            raise pool.following.losses.nothing_to_learn(self._name, self.longest)
        return pool
