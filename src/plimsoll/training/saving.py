"""Taking checkpoints: in the background where a snapshot fits in memory, and straight to the disk where it does not."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from torch import Tensor

from plimsoll.checkpoint.companions import Companions
from plimsoll.checkpoint.state import Records
from plimsoll.checkpoint.tensors import state_name, write_tensors
from plimsoll.errors import PlimsollError
from plimsoll.store.catalogue import Manifest, Verified
from plimsoll.store.logs import record_event
from plimsoll.training.folder import RunFolder
from plimsoll.training.rig import Rig

# Until a save has been timed: a slow disk, written and then read twice.
_ASSUMED_BYTES_PER_SECOND = 50e6


def is_multiple(step: int, cadence: int | None) -> bool:
    return cadence is not None and step > 0 and step % cadence == 0


class Saver:
    """All ranks call `save`, `secure` and `retreat`. The lead does the writing; its thread runs no collective."""

    def __init__(self, rig: Rig, folder: RunFolder, companions: Companions, run_id: str, n_bytes: int) -> None:
        self._rig, self._folder, self._companions = rig, folder, companions
        self._keeper, self._run_id, self._n_bytes = folder.keeper, run_id, n_bytes
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="plimsoll-save")
        self._in_flight: Future[None] | None = None
        self.has_unproven_save = False
        self.newest: Verified | None = None
        self.measured_seconds: float | None = None

    @property
    def expected_seconds(self) -> float:
        """Of a last save that begins now, which may have to wait for the one in flight. Only the lead knows."""
        if not self._rig.ranks.is_lead:
            return 0.0
        seconds = self.measured_seconds or self._n_bytes / _ASSUMED_BYTES_PER_SECOND
        return (seconds if self._in_flight is None else 2 * seconds) + self._keeper.seconds_to_secure(self._n_bytes)

    def save(self, records: Records, val_loss: float | None, healthy: bool, in_background: bool) -> None:
        self._rig.ranks.on_lead(lambda: self.poll(healthy, wait=True))
        self._rig.ranks.together(lambda: self._take(records, val_loss, in_background))

    def poll(self, healthy: bool, wait: bool = False) -> None:
        """Raise what went wrong in the background. A save that a healthy step has followed is pushed, and others go."""
        if self._in_flight is not None and (wait or self._in_flight.done()):
            in_flight, self._in_flight = self._in_flight, None
            in_flight.result()
        if self._in_flight is None:
            with self._folder.explaining_faults("prune checkpoints"):
                self._keeper.poll()
                if healthy and self.has_unproven_save and self.newest is not None:
                    self._keeper.proven(self.newest)
                    self.has_unproven_save = False

    def secure(self, healthy: bool) -> None:
        """The start ends on the newest checkpoint, so wait until that is verified, on the Hub too."""

        def on_lead() -> None:
            self.poll(healthy=False, wait=True)
            assert self.newest is not None
            with self._folder.explaining_faults("finish a checkpoint"):
                self._keeper.secure(self.newest, healthy)

        self._rig.ranks.on_lead(on_lead)

    def retreat(self, last_good_step: int) -> Verified | None:
        """Point to the newest checkpoint that is no later than `last_good_step`, if there is one."""

        def move_pointer() -> Verified | None:
            self.poll(healthy=False, wait=True)
            with self._folder.explaining_faults("move the pointer"):
                good = self._keeper.retreat(self._run_id, last_good_step)
            self.newest = good or self.newest
            return good

        return self._rig.ranks.on_lead(move_pointer)

    def close(self) -> None:
        """Also on the way out of a failure, a save that has begun is worth finishing."""
        self._thread.shutdown()

    def _take(self, records: Records, val_loss: float | None, in_background: bool) -> None:
        started, tensors = time.monotonic(), self._tensors()
        try:
            if self._rig.ranks.is_lead:
                self._lead(records, val_loss, tensors, started, in_background)
        except PlimsollError:
            # Producing a tensor may be a collective, so even a lead that cannot write goes on asking for them.
            deque(tensors, maxlen=0)
            raise
        deque(tensors, maxlen=0)

    def _lead(
        self,
        records: Records,
        val_loss: float | None,
        tensors: Iterator[tuple[str, Tensor]],
        started: float,
        in_background: bool,
    ) -> None:
        with self._folder.explaining_faults("write a checkpoint"):
            segments = self._folder.metrics.seal()
        draft = Manifest(
            run_id=self._run_id,
            step=records.cursor.step,
            val_loss=val_loss,
            validation_sha=records.progress.validation_sha,
            milestone=is_multiple(records.cursor.step, self._rig.settings.milestone_steps),
            metrics=segments,
        )
        self.has_unproven_save = True
        if in_background and self._rig.meter.host_has_room(self._n_bytes):
            snapshot = deque((name, tensor.to("cpu", copy=True)) for name, tensor in tensors)
            emptying = (snapshot.popleft() for _ in range(len(snapshot)))
            self._in_flight = self._thread.submit(self._commit, draft, records, emptying, started)
        else:
            self._commit(draft, records, tensors, started)

    def _commit(self, draft: Manifest, records: Records, tensors: Iterable[tuple[str, Tensor]], started: float) -> None:
        def write(folder: Path) -> Manifest:
            index = write_tensors(folder, tensors, self._n_bytes)
            records.write(folder)
            self._companions.write(folder)
            return draft.model_copy(update={"tensors": index})

        with self._folder.explaining_faults("write a checkpoint"):
            self.newest = self._folder.store.commit(write)
        record_event(self._folder.path, "checkpoint", draft.step)
        self.measured_seconds = time.monotonic() - started

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._rig.engine.weights()
        yield from ((state_name(name, key), tensor) for name, key, tensor in self._rig.engine.optimizer_state())
