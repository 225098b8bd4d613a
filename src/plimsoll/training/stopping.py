"""Reasons to stop before the run's end. Each rank has its own opinion, and the loop has them agree."""

import os
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager

from plimsoll.training.notes import Notes, has_launcher, notes_of_this_launch
from plimsoll.training.signals import STOP_SIGNALS, handling

_SAFETY_FACTOR = 1.5
_EXIT_SECONDS = 2.0


def is_listening(notes: Notes, pid: int) -> bool:
    """Whether that worker has reached the loop, from where on a stop means a checkpoint."""
    return bool(notes.get(f"listening-{pid}"))


class Stopper:
    def __init__(self, last_step: float, deadline: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._last_step, self._deadline, self._clock = last_step, deadline, clock
        self._signals: list[int] = []
        self._step_seconds: deque[float] = deque(maxlen=20)

    def listening(self) -> AbstractContextManager[None]:
        notes_of_this_launch().put(f"listening-{os.getpid()}", True)
        # The launcher's workers end with the run, so they can go on listening while `final/` is written and pushed.
        return handling(STOP_SIGNALS, self._on_signal, for_good=has_launcher())

    def reason(self, step: int, step_seconds: float, seconds_to_come: float) -> str | None:
        """`seconds_to_come` is what one more step would bring with it, such as a validation and the save."""
        self._step_seconds.append(step_seconds)
        if self._signals:
            return signal.Signals(self._signals[0]).name
        if step >= self._last_step:
            return "--stop-after-steps"
        needed = _SAFETY_FACTOR * (max(self._step_seconds) + seconds_to_come) + _EXIT_SECONDS
        if self._clock() + needed > self._deadline:
            return "--max-time"
        return None

    def _on_signal(self, number: int) -> None:
        """Only takes note: a handler may run in the middle of anything."""
        self._signals.append(number)
        interrupts = self._signals.count(signal.SIGINT)
        # The launcher counts for its workers, which get a signal twice if it is sent to every process.
        if interrupts > 1 and not has_launcher():
            os._exit(128 + signal.SIGINT)
        if number == signal.SIGINT and interrupts == 1 and os.environ.get("RANK", "0") == "0":
            os.write(2, b"\nStopping on a checkpoint after this step. Ctrl-C again leaves at once.\n")
