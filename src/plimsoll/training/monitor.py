"""Where the lead rank sends each step's metrics: to metrics.jsonl, the trackers, and a progress bar or plain lines."""

import json
import logging
import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from plimsoll.checkpoint.state import TrainState
from plimsoll.config.resolve import storable
from plimsoll.config.units import format_duration, format_size
from plimsoll.data.sampling.steps import Step
from plimsoll.engine.base import Engine
from plimsoll.model.teacher import cost_of
from plimsoll.plan.arithmetic import FLOPS_PER_MULTIPLICATION
from plimsoll.plan.gpus import find_gpu
from plimsoll.store.layout import METRICS
from plimsoll.store.logs import record_event
from plimsoll.training.callers import Caller
from plimsoll.training.checkpointer import Checkpointer
from plimsoll.training.spec import RunSpec
from plimsoll.training.trackers import TrackedRun, Tracker, tracking

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5.0
_BAR_WIDTH = 20


class Monitor:
    def __init__(
        self, spec: RunSpec, engine: Engine, checkpointer: Checkpointer, first_step: int, caller: Caller | None = None
    ) -> None:
        self._spec, self._checkpointer, self._first_step = spec, checkpointer, first_step
        self._cost = cost_of(spec.blueprint, spec.teacher)
        self._peak_flops, self._limit_bytes = _peak_flops(engine), engine.meter.limit
        self._steps, self._tokens, self._seconds, self._seconds_at_peak = 0, 0, 0.0, 0.0
        self._last_shown = -math.inf
        self._trackers: list[Tracker] = []
        self._bar, self._is_shown = None, not (caller and caller.is_notebook)
        if self._is_shown and sys.stdout.isatty():
            self._bar = Progress(
                BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), auto_refresh=False
            )
            self._task = self._bar.add_task("", total=spec.schedule.total_steps, completed=first_step)

    @contextmanager
    def showing(self) -> Iterator[None]:
        spec = self._spec
        run = TrackedRun(spec.run_id, self._checkpointer.folder.absolute(), self._first_step, storable(spec.settings))
        with tracking(spec.settings.report_to, run) as self._trackers, self._bar or nullcontext():
            yield

    def record(self, step: Step, metrics: Mapping[str, Any], is_last: bool) -> None:
        self._append(metrics)
        seconds, rates = metrics["seconds"], {"tokens_per_sec": step.tokens / metrics["seconds"]}
        if self._peak_flops:
            seconds_at_peak = FLOPS_PER_MULTIPLICATION * sum(map(self._cost, step.entries)) / self._peak_flops
            rates["mfu"], self._seconds_at_peak = seconds_at_peak / seconds, self._seconds_at_peak + seconds_at_peak
        self._track(step.number, {**metrics, **rates})
        self._steps, self._tokens, self._seconds = self._steps + 1, self._tokens + step.tokens, self._seconds + seconds
        is_due = is_last or time.monotonic() - self._last_shown >= (0.1 if self._bar else _SECONDS_BETWEEN_LINES)
        if is_due and self._is_shown:
            self._last_shown = time.monotonic()
            self._show(step.number, self.describe(metrics))

    def record_validation(self, state: TrainState, metrics: Mapping[str, Any]) -> None:
        """As an event, for one that no step's line can hold: the baseline, or one that a later launch makes up."""
        step, sha = state.cursor.step, state.progress.validation_sha
        record_event(self._checkpointer.folder, "validation", step, validation_sha=sha, **_for_json(metrics))
        self._track(step, metrics)

    def _track(self, step: int, metrics: Mapping[str, Any]) -> None:
        for tracker in self._trackers:
            tracker.put(step, metrics)

    def _append(self, metrics: Mapping[str, Any]) -> None:
        with (
            self._checkpointer.explaining_faults("write the metrics"),
            (self._checkpointer.folder / METRICS).open("a") as file,
        ):
            file.write(json.dumps(_for_json(metrics)) + "\n")

    def _show(self, step: int, description: str) -> None:
        total = self._spec.schedule.total_steps
        if self._bar is None:
            bar = ("#" * (_BAR_WIDTH * step // total)).ljust(_BAR_WIDTH, ".")
            log.info("[%s] step %d/%d  %s", bar, step, total, description)
        else:
            self._bar.update(self._task, completed=step, description=description, refresh=True)

    def describe(self, metrics: Mapping[str, Any]) -> str:
        left = self._seconds / self._steps * (self._spec.schedule.total_steps - metrics["step"])
        fields = [
            f"loss {metrics['loss']:.4f}",
            *([f"accuracy {metrics['accuracy']:.1%}"] if "accuracy" in metrics else []),
            *([f"reward accuracy {metrics['reward_accuracy']:.0%}"] if "reward_accuracy" in metrics else []),
            f"{self._tokens / self._seconds:,.0f} tok/s",
            *([f"MFU {self._seconds_at_peak / self._seconds:.0%}"] if self._seconds_at_peak else []),
            f"{format_size(metrics['peak_bytes'])} ({metrics['peak_bytes'] / self._limit_bytes:.0%})",
            f"{format_duration(left)} left",
        ]
        verified = self._checkpointer.verified_steps()
        return "  ".join([*fields, *(f"{where} {step}" for where, step in verified.items() if step is not None)])


def _for_json(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """It has no NaN and no infinity."""
    return {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in metrics.items()}


def _peak_flops(engine: Engine) -> float | None:
    """Of all ranks together. The data sheets' figures are for half precision."""
    device = engine.ranks.device
    gpu = find_gpu(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return gpu.peak_flops * engine.ranks.world_size if gpu and engine.precision != "fp32" else None
