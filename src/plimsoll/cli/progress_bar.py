"""How the long commands show their notes and progress: a live bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import rich.console
import rich.progress

from plimsoll.config.units import format_duration
from plimsoll.console import printing_notes
from plimsoll.storage.contents import ProgressCallback

_SECONDS_BETWEEN_LINES = 5.0
_SECONDS_BETWEEN_FRAMES = 0.1


@contextmanager
def showing_progress() -> Iterator[ProgressCallback]:
    columns = (rich.progress.BarColumn(), rich.progress.TextColumn("{task.description}", markup=False))
    # It has no thread to refresh it, since workers are forked while it shows.
    bar = rich.progress.Progress(
        *columns, console=rich.console.Console(soft_wrap=True), auto_refresh=False, transient=True
    )
    with printing_notes():
        if sys.stdout.isatty():
            with bar:
                yield _View(bar)
        else:
            yield _View(None)


class _View:
    def __init__(self, bar: rich.progress.Progress | None) -> None:
        self._bar, self._activity = bar, ""
        self._shown_at = self._began_at = time.monotonic()
        self._done_at_first = 0

    def __call__(self, activity: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        if activity != self._activity or done < self._done_at_first:
            self._activity, self._began_at, self._done_at_first = activity, now, done
        if now - self._shown_at < (_SECONDS_BETWEEN_LINES if self._bar is None else _SECONDS_BETWEEN_FRAMES):
            return
        self._shown_at = now
        text = f"{activity}: {self._describe(done, total, now)}"
        if self._bar is None:
            print(text, flush=True)
            return
        # A task's total cannot be made unknown again, so each frame is a new task.
        for task in self._bar.task_ids:
            self._bar.remove_task(task)
        self._bar.add_task(text, total=total, completed=done)

    def _describe(self, done: int, total: int | None, now: float) -> str:
        if not total:
            return f"{done:,}"
        share, gained = f"{min(1, done / total):.0%}", done - self._done_at_first
        if not gained:
            return share
        return f"{share}, {format_duration((now - self._began_at) * max(0, total - done) / gained)} left"
