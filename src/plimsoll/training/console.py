"""What a run prints: notes, and progress as a live bar on a terminal or as plain lines elsewhere."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from plimsoll.config.units import format_duration, format_size

_SECONDS_BETWEEN_LINES = 5.0
_BAR_WIDTH = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Status:
    step: int
    loss: float
    tokens: int
    seconds: float
    peak_bytes: int
    saved_step: int | None
    pushed_step: int | None
    seconds_at_peak: float | None
    """What the step's FLOPs would take at the GPUs' peak, where that is known."""


class ProgressView:
    def __init__(self, first_step: int, total_steps: int, limit_bytes: int, visible: bool) -> None:
        self._total_steps, self._limit_bytes = total_steps, limit_bytes
        self._steps, self._tokens, self._seconds, self._seconds_at_peak = 0, 0, 0.0, 0.0
        self._last_line = -_SECONDS_BETWEEN_LINES
        self._bar = None
        if visible and sys.stdout.isatty():
            self._bar = Progress(
                BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), auto_refresh=False
            )
            self._task = self._bar.add_task("", total=total_steps, completed=first_step)

    @contextmanager
    def showing(self) -> Iterator[None]:
        if self._bar is None:
            yield
        else:
            with self._bar:
                yield

    def update(self, status: Status, is_last: bool) -> None:
        self._steps += 1
        self._tokens += status.tokens
        self._seconds += status.seconds
        self._seconds_at_peak += status.seconds_at_peak or 0
        interval = _SECONDS_BETWEEN_LINES if self._bar is None else 0.1
        if not is_last and time.monotonic() - self._last_line < interval:
            return
        self._last_line = time.monotonic()
        if self._bar is None:
            done = _BAR_WIDTH * status.step // self._total_steps
            bar = "#" * done + "." * (_BAR_WIDTH - done)
            log.info("[%s] step %d/%d  %s", bar, status.step, self._total_steps, self._describe(status))
        else:
            self._bar.update(self._task, completed=status.step, description=self._describe(status), refresh=True)

    def _describe(self, status: Status) -> str:
        left = self._seconds / self._steps * (self._total_steps - status.step)
        fields = [
            f"loss {status.loss:.4f}",
            f"{self._tokens / self._seconds:,.0f} tok/s",
            *([f"MFU {self._seconds_at_peak / self._seconds:.0%}"] if self._seconds_at_peak else []),
            f"{format_size(status.peak_bytes)} ({status.peak_bytes / self._limit_bytes:.0%})",
            f"{format_duration(left)} left",
        ]
        verified = {"saved": status.saved_step, "pushed": status.pushed_step}
        return "  ".join([*fields, *(f"{where} {step}" for where, step in verified.items() if step is not None)])
