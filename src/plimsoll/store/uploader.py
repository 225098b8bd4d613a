"""The queue of checkpoints on their way to the Hub."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from plimsoll.hub.pace import Pace
from plimsoll.hub.retries import HubError
from plimsoll.store.catalogue import Verified
from plimsoll.store.retention import Retention

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PendingUpload:
    checkpoint: Verified
    generation: int
    is_proven: bool
    """Its weights are known to be good, so it may make others redundant."""


class Uploader:
    """A thread that uploads while training goes on. It runs no collective, and changes no checkpoint here.

    Uploads wait for their turn in the `pace`, unless somebody waits for them.
    """

    def __init__(self, push: Callable[[Sequence[PendingUpload]], None], keep_best: bool, pace: Pace) -> None:
        self._push, self._pace = push, pace
        self._milestones_and_best = Retention(0, keep_best)
        self._lock = threading.Lock()
        self._waiting: list[PendingUpload] = []
        self._current: list[PendingUpload] = []
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._is_awaited = self._has_held_back = False

    @property
    def pending(self) -> list[Verified]:
        with self._lock:
            return [each.checkpoint for each in (*self._current, *self._waiting)]

    def submit(self, upload: PendingUpload) -> None:
        """It takes the place of those that still wait, but for milestones and the best."""
        self._raise_if_fatal()
        with self._lock:
            kept = self._worth_pushing([*self._waiting, upload])
            for index, each in enumerate(self._waiting):
                if self._current and index not in kept and each.checkpoint != upload.checkpoint:
                    steps = (upload.checkpoint.manifest.step, each.checkpoint.manifest.step)
                    log.warning("Uploads are slower than saves: step %d goes next, and step %d is not pushed.", *steps)
            self._waiting = [*(each for index, each in enumerate(self._waiting) if index in kept), upload]
            if self._thread is None:
                self._failure = None
        self.poll()

    def withdraw(self, after_step: int) -> None:
        with self._lock:
            self._waiting = [each for each in self._waiting if each.checkpoint.manifest.step <= after_step]

    def poll(self) -> None:
        """Start what has waited for its turn."""
        self._raise_if_fatal()
        with self._lock:
            if self._thread is None and self._failure is None and self._take_next():
                # A daemon, so that a run which has failed need not wait for it.
                self._thread = threading.Thread(target=self._work, name="plimsoll-push", daemon=True)
                self._thread.start()

    def wait(self) -> None:
        """Until nothing is left to push, which draws on the commits that are kept for that. Raises what prevents it."""
        self._is_awaited = True
        try:
            self.poll()
            if thread := self._thread:
                thread.join()
        finally:
            self._is_awaited = False
        if self._failure is not None:
            raise self._failure

    def _raise_if_fatal(self) -> None:
        """An outage is not: the checkpoint is safe on the disk, and the next push may fare better."""
        if self._failure is not None and not isinstance(self._failure, HubError):
            raise self._failure

    def _worth_pushing(self, queue: Sequence[PendingUpload]) -> set[int]:
        """Indices into it."""
        manifests = {index: each.checkpoint.manifest for index, each in enumerate(queue)}
        return self._milestones_and_best.survivors(manifests) | {len(queue) - 1}

    def _take_next(self) -> bool:
        """One by one, the pointer advances sooner. Without room for that, all go in one push, so no backlog grows."""
        self._current = []
        if not self._waiting:
            return False
        if not (room := self._pace.room()) and not self._is_awaited:
            self._explain_the_wait()
            return False
        count = 1 if room >= len(self._waiting) else len(self._waiting)
        self._current, self._waiting = self._waiting[:count], self._waiting[count:]
        self._pace.spend()
        return True

    def _explain_the_wait(self) -> None:
        if not self._has_held_back:
            log.info(
                "The Hub limits commits, so the newest checkpoint is pushed only every %.0f s.", self._pace.interval
            )
        self._has_held_back = True

    def _work(self) -> None:
        while True:
            try:
                self._push(self._current)
            except Exception as error:
                if not self._goes_on_after(error):
                    return
            with self._lock:
                if not self._take_next():
                    self._thread = None
                    return

    def _goes_on_after(self, error: Exception) -> bool:
        """With a newer checkpoint, if one is waiting. Otherwise the failed ones wait for the next `submit`."""
        if isinstance(error, HubError):
            step = self._current[-1].checkpoint.manifest.step
            log.warning("Step %d is not on the Hub. %s %s", step, error.cause, error.fix)
        with self._lock:
            queue = [*self._current, *self._waiting]
            if isinstance(error, HubError) and min(self._worth_pushing(queue)) >= len(self._current):
                return True
            self._waiting, self._current, self._thread, self._failure = queue, [], None, error
            return False
