"""The thread that pushes checkpoints while training goes on. It runs no collective, and changes no checkpoint here."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

from plimsoll.store.hub.retries import HubError
from plimsoll.store.manifest import Verified
from plimsoll.store.retention import Retention

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Upload:
    checkpoint: Verified
    generation: int
    is_proven: bool
    """Its weights are known to be good, so it may make others redundant."""


class Uploader:
    def __init__(self, push: Callable[[Upload], None], keep_best: bool) -> None:
        self._push = push
        self._precious = Retention(0, keep_best)
        self._lock = threading.Lock()
        self._waiting: list[Upload] = []
        self._current: Upload | None = None
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    @property
    def pending(self) -> list[Verified]:
        with self._lock:
            return [each.checkpoint for each in (self._current, *self._waiting) if each]

    def submit(self, upload: Upload) -> None:
        """It takes the place of those that still wait, but for milestones and the best."""
        self.raise_if_fatal()
        with self._lock:
            kept = self._worth_pushing(self._waiting, upload)
            for index, each in enumerate(self._waiting):
                if index not in kept and each.checkpoint != upload.checkpoint:
                    steps = (upload.checkpoint.manifest.step, each.checkpoint.manifest.step)
                    log.warning("Uploads are slower than saves: step %d goes next, and step %d is not pushed.", *steps)
            self._waiting = [*(each for index, each in enumerate(self._waiting) if index in kept), upload]
            if self._thread is None:
                self._failure = None
                # A daemon, so that a run which has failed need not wait for it.
                self._thread = threading.Thread(target=self._work, name="plimsoll-push", daemon=True)
                self._thread.start()

    def withdraw(self, after_step: int) -> None:
        with self._lock:
            self._waiting = [each for each in self._waiting if each.checkpoint.manifest.step <= after_step]

    def raise_if_fatal(self) -> None:
        """An outage is not: the checkpoint is safe on the disk, and the next push may fare better."""
        if self._failure is not None and not isinstance(self._failure, HubError):
            raise self._failure

    def wait(self) -> None:
        """Until nothing is left to push. Raises whatever prevents that."""
        if thread := self._thread:
            thread.join()
        if self._failure is not None:
            raise self._failure

    def _worth_pushing(self, earlier: list[Upload], last: Upload) -> set[int]:
        """Indices into all of them."""
        manifests = {index: each.checkpoint.manifest for index, each in enumerate([*earlier, last])}
        return self._precious.survivors(manifests) | {len(earlier)}

    def _work(self) -> None:
        while upload := self._next():
            try:
                self._push(upload)
            except Exception as error:
                if not self._goes_on_after(upload, error):
                    return

    def _next(self) -> Upload | None:
        with self._lock:
            self._current = self._waiting.pop(0) if self._waiting else None
            if self._current is None:
                self._thread = None
            return self._current

    def _goes_on_after(self, upload: Upload, error: Exception) -> bool:
        """With a newer checkpoint, if one is waiting. Otherwise the failed one waits for the next `submit`."""
        if isinstance(error, HubError):
            log.warning("Step %d is not on the Hub. %s %s", upload.checkpoint.manifest.step, error.cause, error.fix)
        with self._lock:
            queue = [upload, *self._waiting]
            kept = self._worth_pushing(queue[:-1], queue[-1])
            if isinstance(error, HubError) and 0 not in kept:
                return True
            self._waiting, self._current, self._thread, self._failure = queue, None, None, error
            return False
