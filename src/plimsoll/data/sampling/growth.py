"""Runs whose windows change in length.

Windows of one length cannot be shuffled into windows of another. So fixed blocks are shuffled, and each step cuts its
windows from where the last one stopped in that stream. No token is skipped or repeated, whatever the lengths.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from plimsoll.config.settings import Settings
from plimsoll.data.sampling.pools import InMemory
from plimsoll.data.sampling.steps import Cursor, Feed, Resize, Step
from plimsoll.data.shards.corpus import Corpus, Entry, Sample, fingerprint_of, joined

WINDOWS_PER_BLOCK = 4
"""Of the longest. More would put fewer seams into the windows, and fewer places of the corpus into a step."""


@dataclass(frozen=True)
class Growth:
    lengths: Sequence[int]
    every_steps: int

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        if not (settings.auto_grow or settings.halve_on_oom):
            return None
        return cls(settings.grow_plan or [settings.seq_len], settings.grow_every_steps or 1)

    def length_at(self, step: int) -> int:
        return self.lengths[min((step - 1) // self.every_steps, len(self.lengths) - 1)]


@dataclass(frozen=True)
class _Pace:
    """Steps of `size` tokens, from the token `start` on. The last of each `epoch` tokens may be short."""

    size: int
    epoch: int
    start: int

    def steps_to(self, tokens: int) -> int:
        steps, end = self._first_epoch()
        if tokens <= end:
            return math.ceil((tokens - self.start) / self.size)
        whole, rest = divmod(tokens - end, self.epoch)
        return steps + whole * math.ceil(self.epoch / self.size) + math.ceil(rest / self.size)

    def tokens_after(self, steps: int) -> int:
        first, end = self._first_epoch()
        if steps < first:
            return self.start + steps * self.size
        whole, rest = divmod(steps - first, math.ceil(self.epoch / self.size))
        return end + whole * self.epoch + rest * self.size

    def _first_epoch(self) -> tuple[int, int]:
        """The steps that are left of it, and where it ends."""
        rest = self.epoch - self.start % self.epoch
        return math.ceil(rest / self.size), self.start + rest


class Growing(Feed):
    """Its cursor counts whole blocks as `samples_consumed`, and the tokens of the next one as `block_offset`."""

    def __init__(self, blocks: Feed, growth: Growth, batch_size: int | None, batch_tokens: int | None) -> None:
        """`blocks` gives one in each of its steps."""
        super().__init__(max(growth.lengths), True, batch_size, batch_tokens)
        self.batch_size, self.batch_tokens = batch_size, batch_tokens
        self._blocks, self._growth = blocks, growth
        self._require_step_to_fit()

    def start(self, seq_len: int) -> Cursor:
        return self._blocks.start(self._growth.length_at(1))

    def after(self, cursor: Cursor) -> Step:
        number = cursor.step + 1
        tokens, moved = self._take(cursor, self._step_tokens(number))
        # A length that was halved takes the same tokens in more windows, so the run's length and schedule stand.
        length, events = cursor.allowed_length(self._growth.length_at(number)), cursor.events
        if length > cursor.seq_len and (grown := Resize(kind="grow", step=number, seq_len=length)) not in events:
            events = (*events, grown)
        windows = (tokens.window(start, start + length) for start in range(0, len(tokens), length))
        corpus = InMemory(list(filter(len, windows)), packed=True)
        advanced = {"step": number, "tokens_consumed": cursor.tokens_consumed + len(tokens), "seq_len": length}
        after = moved.model_copy(update=advanced | {"events": events})
        return Step(corpus.entries(range(corpus.size)), after, corpus, first_position=cursor.next_position)

    def alone(self) -> Feed:
        return Growing(self._blocks.alone(), self._growth, self.batch_size, self.batch_tokens)

    def count_for_tokens(self, tokens: int) -> int:
        epoch, every = self.epoch_tokens or tokens, self._growth.every_steps
        last_growth, steps, used = every * (len(self._growth.lengths) - 1), 0, 0
        while True:
            pace = _Pace(self._step_tokens(steps + 1), epoch, used)
            if (needed := pace.steps_to(tokens)) <= every or steps == last_growth:
                return steps + needed
            steps, used = steps + every, pace.tokens_after(every)

    def measure_epoch(self, up_to: float) -> int | None:
        return self._blocks.measure_epoch(up_to)

    @property
    def epoch_tokens(self) -> int | None:
        return self._blocks.epoch_tokens

    def close(self) -> None:
        self._blocks.close()

    def _step_tokens(self, step: int) -> int:
        length = self._growth.length_at(step)
        return (self.batch_size or (self.batch_tokens or 0) // length) * length

    def _take(self, cursor: Cursor, wanted: int) -> tuple[Sample, Cursor]:
        """Fewer at the end of an epoch. Blocks that a rollback has left out are passed over."""
        pieces: list[Sample] = []
        epoch, events = cursor.epoch, cursor.events
        while wanted and (cursor.epoch == epoch or not pieces):
            epoch, step = cursor.epoch, self._blocks.after(cursor.model_copy(update={"events": ()}))
            block, offset = step.corpus.read(step.entries[0]), cursor.block_offset
            if cursor.next_position == cursor.samples_consumed:
                taken = min(wanted, len(block) - offset)
                pieces.append(block.window(offset, offset + taken).as_a_start())
                wanted, offset = wanted - taken, offset + taken
                if offset < len(block):
                    return joined(pieces), cursor.model_copy(update={"block_offset": offset})
            cursor = step.after.model_copy(update={"block_offset": 0, "events": events})
        return joined(pieces), cursor


class Blocks(Corpus):
    """Neighbouring windows, joined."""

    packed = True

    def __init__(self, windows: Corpus) -> None:
        self._windows = windows
        self.size, self.longest = math.ceil(windows.size / WINDOWS_PER_BLOCK), windows.longest * WINDOWS_PER_BLOCK
        self.fingerprint = fingerprint_of(windows.fingerprint, "blocks", WINDOWS_PER_BLOCK)

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        return [self._block(number).entry(number) for number in positions]

    def read(self, entry: Entry) -> Sample:
        return self._block(entry.number)

    @property
    def tokens(self) -> int:
        return self._windows.tokens

    def _block(self, number: int) -> Sample:
        members = range(number * WINDOWS_PER_BLOCK, min((number + 1) * WINDOWS_PER_BLOCK, self._windows.size))
        return joined([self._windows.read(entry) for entry in self._windows.entries(members)])


class CutWindows(Corpus):
    """Blocks or windows cut to a length, for validation. Empty pieces are left out."""

    packed = True

    def __init__(self, windows: Corpus, length: int) -> None:
        self._windows, self._per_window = windows, math.ceil(windows.longest / length)
        self.size, self.longest, self.fingerprint = windows.size * self._per_window, length, windows.fingerprint

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        return [entry for number in positions if (entry := self._piece(number).entry(number)).length]

    def read(self, entry: Entry) -> Sample:
        return self._piece(entry.number)

    @property
    def tokens(self) -> int:
        return self._windows.tokens

    def _piece(self, number: int) -> Sample:
        window, index = divmod(number, self._per_window)
        (entry,) = self._windows.entries([window])
        stop = entry.length if index + 1 == self._per_window else (index + 1) * self.longest
        return self._windows.read(entry).window(index * self.longest, stop)
