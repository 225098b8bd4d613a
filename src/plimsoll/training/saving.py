"""Where the ranks write their slices during one save, and who writes whose.

They meet in a temporary folder of the lead's. A rank that cannot see it sends its slices to the lead. Beyond
`MOST_WRITERS`, neighbours share their files in the same way.
"""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import torch

from plimsoll.checkpoint.tensors import Slice, Written, is_state, write_slices
from plimsoll.engine.base import Engine
from plimsoll.errors import PlimsollError
from plimsoll.storage.files import aside, discard
from plimsoll.store.layout import MOST_WRITERS, full_file_bytes

_POLL_SECONDS = 0.05
_LEAST_PATIENCE_SECONDS = 2.0


def writers_of(can_write: Sequence[bool]) -> list[int]:
    """For each rank, the one that writes its slices."""
    able = [rank for rank, can in enumerate(can_write) if can]
    together = math.ceil(len(able) / MOST_WRITERS)
    among_able = {rank: able[place - place % together] for place, rank in enumerate(able)}
    return [among_able.get(rank, 0) for rank in range(len(can_write))]


class Staging:
    """Its methods are collective only where they say so."""

    folder: Path
    can_write: list[bool]
    """Both are set by `meet`."""

    def __init__(
        self, engine: Engine, buffers: Collection[str], explained: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._engine, self._ranks, self._buffers, self._explained = engine, engine.ranks, buffers, explained
        self._cleanup = ExitStack()
        self._started, self._abandoned_at = time.monotonic(), math.inf
        self._told: list[Written] | None = None

    def meet(self, parent: Path) -> None:
        """Collective. A rank writes for itself if the lead finds a file of that rank's in a folder that is new."""
        ranks = self._ranks
        self.folder = parent / ranks.on_lead(lambda: self._make_folder(parent))
        ranks.together(self._sign)
        self.can_write = ranks.on_lead(self._who_has_signed)
        self._engine.writers = sorted(set(writers_of(self.can_write)))
        held = ranks.together(lambda: sum(each.values.nbytes for each in self._engine.slices()))
        self._writer_of = writers_of([not rank or (can and held[rank] > 0) for rank, can in enumerate(self.can_write)])
        self._to_write = dict.fromkeys(self._writer_of, 0)
        for writer, size in zip(self._writer_of, held, strict=True):
            self._to_write[writer] += size

    def has_room_for_snapshots(self) -> bool:
        """Collective, and the same on all ranks."""
        ranks, meter = self._ranks, self._engine.meter
        first = ranks.rank - ranks.local_rank
        # On CPUs each rank has its own allowance. Beside GPUs, a machine's ranks draw on the same free memory.
        sharing = range(first, first + ranks.on_node) if meter.is_apart_from_host else [ranks.rank]
        needed = sum(self._to_write.get(rank, 0) for rank in sharing)
        return all(ranks.together(lambda: meter.host_has_room(needed)))

    def snapshot(self) -> Iterator[Slice]:
        """Collective. A copy on the host of what this rank writes, which frees each slice as it is read."""
        copies = self._ranks.each(
            lambda: deque(replace(each, values=each.values.to("cpu", copy=True)) for each in self._to_be_written())
        )
        return (copies.popleft() for _ in range(len(copies)))

    def write_now(self) -> list[Written]:
        """Collective."""

        def work() -> Written:
            slices = self._to_be_written()
            try:
                return self._write(slices)
            except PlimsollError:
                # Other ranks may be waiting to send theirs.
                deque(slices, maxlen=0)
                raise

        return self._ranks.together(work)

    def write_and_report(self, snapshot: Iterable[Slice]) -> Written:
        """For a thread, which may run no collective, and so tells the lead by a file."""
        written, rank = self._write(snapshot), self._ranks.rank
        if rank and rank in self._to_write:
            with self._explained():
                self._signature(rank).write_bytes(written.to_bytes())
                self._signature(rank).rename(self._report(rank))
        return written

    def await_reports(self, own: Written) -> list[Written]:
        """For the lead's thread. It waits until the others have reported, or it is told, or the save is abandoned."""
        reports, ready = [self._report(rank) for rank in self._to_write if rank], time.monotonic()
        patience = max(_LEAST_PATIENCE_SECONDS, ready - self._started)
        with self._explained():
            # A listing, because NFS remembers for a while that a name was absent.
            while self._told is None and not set(reports) <= set(self.folder.iterdir()):
                if time.monotonic() > max(ready, self._abandoned_at) + patience:
                    raise TimeoutError("a rank has not finished its files")
                time.sleep(_POLL_SECONDS)
            return self._told or [own, *map(Written.read, reports)]

    def tell(self, parts: list[Written]) -> None:
        self._told = parts

    def abandon(self) -> None:
        """A rank may be dead. The others get as long again as the lead took."""
        self._abandoned_at = time.monotonic()

    def close(self) -> None:
        """What this cannot remove is swept by the next launch."""
        with suppress(OSError):
            self._cleanup.close()

    def _make_folder(self, parent: Path) -> str:
        with self._explained():
            folder = self._cleanup.enter_context(aside(parent))
            folder.mkdir()
        # It is renamed first, because after a fault another rank may still be adding files.
        self._cleanup.callback(discard, folder)
        return folder.name

    def _sign(self) -> None:
        with suppress(OSError):
            self._signature(self._ranks.rank).touch()

    def _who_has_signed(self) -> list[bool]:
        with self._explained():
            found = set(self.folder.iterdir())
        return [not rank or self._signature(rank) in found for rank in range(self._ranks.world_size)]

    def _signature(self, rank: int) -> Path:
        return self.folder / f"rank-{rank}"

    def _report(self, rank: int) -> Path:
        return self.folder / f"rank-{rank}.json"

    def _write(self, slices: Iterable[Slice]) -> Written:
        file_bytes = full_file_bytes(sum(self._to_write.values()), len(self._to_write))
        with self._explained():
            return write_slices(self.folder, slices, self._ranks.rank, file_bytes, self._buffers)

    def _to_be_written(self) -> Iterator[Slice]:
        """By this rank. One that is no writer sends its own away instead. All weights come before any state."""
        rank = self._ranks.rank
        senders = [other for other, writer in enumerate(self._writer_of) if writer == rank != other]
        for half in _weights_and_state(self._engine.slices()):
            if self._writer_of[rank] == rank:
                yield from itertools.chain(half, *map(self._received, senders))
            else:
                self._send(half, self._writer_of[rank])

    def _send(self, slices: Iterable[Slice], to: int) -> None:
        for each in slices:
            self._ranks.send(to, (each.name, each.shape, each.start), each.values)
        self._ranks.send(to, None, torch.empty(0))

    def _received(self, sender: int) -> Iterator[Slice]:
        while True:
            label, values = self._ranks.receive(sender)
            if label is None:
                return
            name, shape, start = label
            yield Slice(name, shape, start, values)


def _weights_and_state(slices: Iterator[Slice]) -> tuple[Iterator[Slice], Iterator[Slice]]:
    """To be read in that order. A rank may have none of either."""
    first_state: list[Slice] = []

    def weights() -> Iterator[Slice]:
        for each in slices:
            if is_state(each.name):
                first_state.append(each)
                return
            yield each

    return weights(), itertools.chain(first_state, slices)
