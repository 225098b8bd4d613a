"""`--report-to`: the metrics go to accelerate's trackers, each from a thread of its own.

Training only ever puts a row on a queue, so a tracker that fails, is slow or hangs costs it nothing but a warning.
"""

import importlib
import json
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plimsoll.errors import first_line, missing_extra

log = logging.getLogger(__name__)

_PROJECT = "plimsoll"
_MOST_WAITING_ROWS = 100_000
# Less than the time that torchrun leaves between SIGTERM and SIGKILL.
_SECONDS_TO_FINISH = 20.0
_MODULES = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb", "trackio": "trackio"}

Metrics = Mapping[str, object]


@dataclass(frozen=True)
class TrackedRun:
    run_id: str
    """The same after every resume, which is what continues the tracked run."""
    folder: Path
    first_step: int
    settings: Mapping[str, Any]


def load_trackers(names: Sequence[str]) -> None:
    """Import the libraries now, so that the probe counts their memory. A failure shows when the tracker starts."""
    for name in names:
        with suppress(Exception):
            _import(name)


class Tracker:
    def __init__(self, name: str, run: TrackedRun) -> None:
        self.rows: queue.SimpleQueue[tuple[int, Metrics] | None] = queue.SimpleQueue()
        self._name, self._run, self._is_off = name, run, False
        self._thread = threading.Thread(target=self._work, name=f"tracker-{name}", daemon=True)
        self._thread.start()

    def put(self, step: int, row: Metrics) -> None:
        if self.rows.qsize() >= _MOST_WAITING_ROWS:
            self._give_up("it has fallen too far behind")
        if not self._is_off:
            self.rows.put((step, row))

    def wait(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._give_up(f"it did not finish within {_SECONDS_TO_FINISH:g} s")

    def _work(self) -> None:
        try:
            tracker = _start(self._name, self._run)
            try:
                while item := self.rows.get():
                    tracker.log(_numbers(item[1]), step=item[0])
            finally:
                tracker.finish()
        except ImportError as error:
            missing = missing_extra("it", error.name or self._name, self._name)
            self._give_up(f"{missing.cause} {missing.fix.rstrip('.')}")
        except (Exception, SystemExit) as error:  # Another's library, which may fail in any way.
            self._give_up(first_line(error).rstrip("."))

    def _give_up(self, reason: str) -> None:
        if not self._is_off:
            self._is_off = True
            log.warning("--report-to %s is off, and metrics.jsonl still has every step: %s.", self._name, reason)


@contextmanager
def tracking(names: Sequence[str], run: TrackedRun) -> Iterator[list[Tracker]]:
    trackers = [Tracker(name, run) for name in dict.fromkeys(names)]
    try:
        yield trackers
    finally:
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        for tracker in trackers:
            tracker.rows.put(None)
        for tracker in trackers:
            tracker.wait(deadline)


def _import(name: str) -> Any:
    importlib.import_module(name)
    importlib.import_module(_MODULES[name])
    return importlib.import_module("accelerate.tracking")


def _start(name: str, run: TrackedRun) -> Any:
    trackers, short_id = _import(name), run.run_id[:8]
    # The trackers log through this state. Making it runs no collective, since the process group exists already.
    importlib.import_module("accelerate").PartialState()
    if name == "tensorboard":
        # TensorBoard hides what an earlier launch logged beyond the checkpoint that this one continues from.
        tracker = trackers.TensorBoardTracker(short_id, run.folder / "tensorboard", purge_step=run.first_step + 1)
    elif name == "wandb":
        options = {"id": run.run_id, "name": run.folder.name, "dir": run.folder, "settings": {"console": "off"}}
        project = os.environ.get("WANDB_PROJECT", _PROJECT)
        tracker = trackers.WandBTracker(project, resume="allow", config=dict(run.settings), **options)
    else:
        options = {"name": short_id, "embed": False}
        tracker = trackers.TrackioTracker(_PROJECT, resume="allow", config=dict(run.settings), **options)
    tracker.start()
    if name == "tensorboard":
        tracker.log({"settings": json.dumps(run.settings)}, step=run.first_step + 1)
    return tracker


def _numbers(row: Metrics) -> dict[str, float]:
    numbers = {name: float(value) for name, value in row.items() if isinstance(value, int | float) and name != "step"}
    return {name: value for name, value in numbers.items() if math.isfinite(value)}
