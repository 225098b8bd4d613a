"""Attempts: which one the workers are on, how many more they get, and keeping several nodes on the same one."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from plimsoll.training.notes import Notes

MAX_RESTARTS = 8


def restarts_left(notes: Notes, attempt: int) -> int:
    """After that attempt. One that moves down the order of cost is free: the order is long, but it has an end."""
    lowered = sum(bool(notes.shared.get(f"lowered-{each}")) for each in range(attempt + 1))
    return int(notes.get("max_restarts")) + lowered - attempt


class Attempts:
    """As the launcher sees them. It reads torchrun's folders, since a worker may die before its first note."""

    def __init__(self, logs: Path, notes: Notes, nproc: int) -> None:
        self._logs, self._notes, self._nproc = logs, notes, nproc
        self._current = 0
        self.are_used_up = False

    def follow(self) -> None:
        while any(self._logs.glob(f"*/attempt_{self._current + 1}")) and not self.are_used_up:
            self.are_used_up = restarts_left(self._notes, self._current) <= 0
            self._current += 1
            self._notes.shared.first(f"attempt-{self._current}", True)
        if self._notes.shared.get(f"attempt-{self._current + 1}"):
            self._end_current()

    def _end_current(self) -> None:
        """Another node has restarted. Under NCCL, the workers here would wait for it until the collective timeout."""
        for rank in range(self._nproc):
            if pid := self._notes.get(f"worker-{self._current}-{rank}"):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
