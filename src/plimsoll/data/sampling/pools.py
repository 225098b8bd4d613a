"""A stream as a chain of pools: a few million tokens, drawn from several files and shuffled.

A pool is a pure function of the data, the seed and its bookmark. So a resume reads one pool again, and unlike a rolling
shuffle buffer, nothing has to be stored or is lost.
"""

import base64
import hashlib
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from plimsoll.data.encoding.encode import BATCH_CHARACTERS, Encoder, size_of
from plimsoll.data.encoding.fitting import Fitter, require_embeddings
from plimsoll.data.reading import reader
from plimsoll.data.reading.rows import Reading, RowError
from plimsoll.data.reading.source import Listing
from plimsoll.data.sampling.bookmark import Bookmark, Lane
from plimsoll.data.sampling.steps import Permutation, epoch_order, order_sha
from plimsoll.data.shards.corpus import Corpus, Entry, Sample, batch_sha

POOL_TOKENS = 1 << 21
_LANES = 4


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


class Pool(InMemory):
    def __init__(self, samples: list[Sample], packed: bool, following: Bookmark) -> None:
        super().__init__(samples, packed)
        self.following = following

    @property
    def ends_epoch(self) -> bool:
        return self.following.pool == 0


@dataclass(frozen=True)
class Recipe:
    """Everything but the data and the bookmark that decides a pool."""

    seq_len: int
    packed: bool
    seed: int
    held_out: float = 0.0
    side: Literal["train", "validate"] = "train"
    """Which rows are kept: those whose hash is among the share that is held out, or the others."""

    def order_sha(self, files: int) -> str:
        shape = [POOL_TOKENS, _LANES, BATCH_CHARACTERS, reader.PART_BYTES]
        return hashlib.sha256(f"pools-v1 {shape} {order_sha(files, self.seed)}".encode()).hexdigest()

    def keeps(self, sample: Sample) -> bool:
        is_held = self.held_out > 0 and int.from_bytes(sample.digest()[:8]) < self.held_out * 2**64
        return is_held == (self.side == "validate")


class Pools:
    """Files stay open from one pool to the next. Any other bookmark opens them anew, at the parts that it names."""

    def __init__(self, listing: Listing, encoder: Encoder, recipe: Recipe, embedding_rows: int) -> None:
        self.listing, self.recipe = listing, recipe
        self._encoder, self._embedding_rows = encoder, embedding_rows
        self._lanes: deque[_OpenLane] = deque()
        self._open_at: Bookmark | None = None
        self._is_abandoned = False

    def at(self, bookmark: Bookmark) -> Pool:
        if bookmark != self._open_at:
            self.close()
            self._lanes.extend(self._open(bookmark.epoch, lane) for lane in bookmark.lanes)
        self._open_at = None
        recipe = self.recipe
        fitter = Fitter(recipe.seq_len, recipe.packed, self.listing.source.skip_broken, bookmark.losses)
        samples, files_begun = self._fill(bookmark, fitter)
        require_embeddings(self.listing.source.name, fitter.findings().highest_id, self._embedding_rows)
        ends_epoch, remainder = not self._lanes and files_begun == len(self.listing.files), ""
        if recipe.packed:
            samples, remainder = _windows([_decode(bookmark.remainder), *samples], recipe.seq_len, ends_epoch)
        if ends_epoch:
            following = Bookmark(epoch=bookmark.epoch + 1, losses=fitter.losses())
        else:
            lanes = tuple(lane.place for lane in self._lanes)
            moved = {"pool": bookmark.pool + 1, "files_begun": files_begun, "lanes": lanes, "remainder": remainder}
            following = bookmark.model_copy(update=moved | {"losses": fitter.losses()})
        self._open_at = following
        order = Permutation(len(samples), f"{recipe.seed}/{bookmark.epoch}/pool {bookmark.pool}")
        return Pool([samples[n] for n in order.at(range(len(samples)))], recipe.packed, following)

    def abandon(self) -> None:
        """From any thread: make `at` return soon, with a pool that must not be used."""
        self._is_abandoned = True
        for lane in self._lanes.copy():
            lane.file.abandon()

    def close(self) -> None:
        while self._lanes:
            self._lanes.pop().close()
        self._open_at = None

    def _fill(self, bookmark: Bookmark, fitter: Fitter) -> tuple[list[Sample], int]:
        """The lanes take turns, each for its share of a pool. One that runs dry makes way for the next file."""
        samples: list[Sample] = []
        files_begun, tokens = bookmark.files_begun, 0
        while tokens < POOL_TOKENS and not self._is_abandoned:
            if len(self._lanes) < _LANES and files_begun < len(self.listing.files):
                self._lanes.appendleft(self._open(bookmark.epoch, Lane(file=files_begun)))
                files_begun += 1
            if not self._lanes:
                break
            end_of_turn = tokens + POOL_TOKENS // _LANES
            while tokens < end_of_turn and not self._is_abandoned and (readings := self._lanes[0].take()):
                tokens += self._add(readings, fitter, samples)
            if tokens < end_of_turn:
                self._lanes.popleft().close()
            else:
                self._lanes.rotate(-1)
        return samples, files_begun

    def _add(self, readings: list[Reading], fitter: Fitter, samples: list[Sample]) -> int:
        """Returns the tokens that were read, kept or not, so that no data can make a pool take for ever."""
        for origin, example in readings:
            if isinstance(example, RowError):
                fitter.broken.add(origin, example)
        sound = [(origin, example) for origin, example in readings if not isinstance(example, RowError)]
        tokens = len(readings)
        for origin, example, whole in self._encoder.encode(sound, fitter.broken):
            tokens += len(whole)
            if self.recipe.keeps(whole) and (sample := fitter.fit(origin, example, whole)):
                samples.append(sample)
        return tokens

    def _open(self, epoch: int, lane: Lane) -> "_OpenLane":
        [number] = epoch_order(len(self.listing.files), self.recipe.seed, epoch).at([lane.file])
        return _OpenLane(self.listing, number, lane, f"{self.recipe.seed}/{epoch}/file {number}")


class _OpenLane:
    def __init__(self, listing: Listing, number: int, place: Lane, shuffle_key: str) -> None:
        self.file = listing.files[number]
        self._reader = listing.open(self.file)
        self._slot, self._parts_done, self._rows_done = place.file, place.parts_done, place.rows_done
        self._readings = self._rest(shuffle_key)

    @property
    def place(self) -> Lane:
        return Lane(file=self._slot, parts_done=self._parts_done, rows_done=self._rows_done)

    def take(self) -> list[Reading]:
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

    def _rest(self, shuffle_key: str) -> Iterator[Reading]:
        order = Permutation(self._reader.parts, shuffle_key)
        while self._parts_done < order.size:
            [part] = order.at([self._parts_done])
            for reading in itertools.islice(self._reader.part(part), self._rows_done, None):
                self._rows_done += 1
                yield reading
            self._parts_done, self._rows_done = self._parts_done + 1, 0


def _windows(samples: list[Sample], seq_len: int, ends_epoch: bool) -> tuple[list[Sample], str]:
    """The windows, and what is left over for the next pool."""
    tokens = np.concatenate([sample.tokens for sample in samples])
    labels = np.concatenate([sample.labels for sample in samples])
    joined = Sample(tokens, tokens if np.array_equal(tokens, labels) else labels)
    used = len(joined) if ends_epoch else len(joined) - len(joined) % seq_len
    # A last window of one token would have nothing to predict.
    windows = [joined.part(start, start + seq_len) for start in range(0, used - 1, seq_len)]
    return windows, _encode(joined.part(used, len(joined)))


def _encode(sample: Sample) -> str:
    return base64.b64encode(np.concatenate([sample.tokens, sample.labels]).astype("<i4").tobytes()).decode()


def _decode(text: str) -> Sample:
    return Sample(*np.frombuffer(base64.b64decode(text), dtype="<i4").reshape(2, -1))
