"""Reasons to stop before the run's end: a signal, or the clock. The trainer has the ranks agree on them."""

import math
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from plimsoll.console import in_notebook
from plimsoll.training.notes import Notes, has_launcher, notes_of_this_launch

if TYPE_CHECKING:  # The launcher uses this module, and loads no torch.
    from plimsoll.engine.ranks import Ranks

# From a scheduler, a user, a terminal that has gone, and schedulers that warn before their time limit.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
# `timeout`, and wrappers that pass a signal on, deliver one Ctrl-C twice. That must not count as a second.
_ECHO_SECONDS = 0.5
_SAFETY_FACTOR = 1.5
_EXIT_SECONDS = 2.0


def stop_signals() -> list[signal.Signals]:
    """Under `nohup`, a hang-up asks for nothing."""
    return [each for each in _STOP_SIGNALS if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]


@contextmanager
def handling_stops(handler: Callable[[int], None], for_good: bool = False) -> Iterator[None]:
    # Python delivers signals to the main thread only. A program that trains in another keeps its own handlers.
    signals = stop_signals() if threading.current_thread() is threading.main_thread() else []
    last: dict[int, float] = {}

    def once(number: int, _: object) -> None:
        if time.monotonic() - last.get(number, -math.inf) >= _ECHO_SECONDS:
            last[number] = time.monotonic()
            handler(number)

    previous = {each: signal.signal(each, once) for each in signals}
    try:
        yield
    finally:
        for each, old in () if for_good else previous.items():
            signal.signal(each, old)


class StopListener:
    """Collects the signals that ask the run to stop. It outlasts an engine, so that a change of engine loses none."""

    def __init__(self) -> None:
        self.received: list[signal.Signals] = []
        self._handlers = ExitStack()

    def start(self) -> None:
        # The launcher's workers end with the run, so they can go on listening while `final/` is written and pushed.
        self._handlers.enter_context(handling_stops(self._note, for_good=has_launcher()))
        notes_of_this_launch().put(f"listening-{os.getpid()}", True)

    def close(self) -> None:
        self._handlers.close()

    def _note(self, number: int) -> None:
        """Only takes note: a handler may run in the middle of anything."""
        self.received.append(signal.Signals(number))
        interrupts = self.received.count(signal.SIGINT)
        # The launcher counts for its workers, which get a signal twice if it is sent to every process.
        if interrupts > 1 and not has_launcher():
            if in_notebook() or hasattr(sys, "ps1"):
                # A kernel or a REPL holds the rest of the user's work.
                raise KeyboardInterrupt
            os._exit(128 + signal.SIGINT)
        if number == signal.SIGINT and interrupts == 1 and os.environ.get("RANK", "0") == "0":
            with suppress(OSError):
                os.write(2, b"\nStopping on a checkpoint after this step. Ctrl-C again leaves at once.\n")


def agreed_signal(ranks: "Ranks", received: Sequence[signal.Signals]) -> str | None:
    """The name of one that any rank has received."""
    return next((each[0].name for each in ranks.together(lambda: list(received)) if each), None)


def is_listening(notes: Notes, pid: int) -> bool:
    """Whether that worker has reached the loop, from where on a stop means a checkpoint."""
    return bool(notes.get(f"listening-{pid}"))


class Deadline:
    """--max-time, by which the last checkpoint has to be verified."""

    def __init__(self, at: float) -> None:
        self._at = at
        self._step_seconds: deque[float] = deque(maxlen=20)

    def is_near(self, step_seconds: float, seconds_to_come: float) -> bool:
        """`seconds_to_come` is what one more step would bring with it, such as a validation and the save."""
        self._step_seconds.append(step_seconds)
        needed = _SAFETY_FACTOR * (max(self._step_seconds) + seconds_to_come) + _EXIT_SECONDS
        return time.monotonic() + needed > self._at
