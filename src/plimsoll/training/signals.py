"""Catching the signals that ask a run to stop."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


@contextmanager
def handling(
    signals: Iterable[signal.Signals], handler: Callable[[int], None], for_good: bool = False
) -> Iterator[None]:
    # Python delivers signals to the main thread only. A program that trains in another keeps its own handlers.
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {each: signal.signal(each, lambda number, _: handler(number)) for each in signals if in_main_thread}
    try:
        yield
    finally:
        for each, old in () if for_good else previous.items():
            signal.signal(each, old)
