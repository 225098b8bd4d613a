"""The training loop: take the step's samples, run them, agree, write the metrics, and perhaps save or stop."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from plimsoll.console import announce
from plimsoll.data.sampling.steps import Step
from plimsoll.engine.base import Engine
from plimsoll.errors import PlimsollError
from plimsoll.plan.schedule import Schedule
from plimsoll.training.executor import SampleTooLongError
from plimsoll.training.prefetch import Prefetcher
from plimsoll.training.run import Run
from plimsoll.training.saving import is_multiple
from plimsoll.training.stepper import Outcome, Stepper
from plimsoll.training.stopping import Stopper
from plimsoll.training.validation import Validation, Validator
from plimsoll.training.watch import Watch

T = TypeVar("T")

hooks: list[Callable[[str, Step, Engine], object]] = []
"""For tests and probes. Each is called on every rank `before` a step, when it has `updated`, and `after` its save."""


@dataclass(frozen=True)
class _Report:
    """What only one rank can know at the end of a step: its clock, its signals and its memory."""

    seconds: float
    peak_bytes: int
    stop_reason: str | None
    has_unproven_save: bool


@dataclass
class Loop:
    run: Run
    steps: Prefetcher
    schedule: Schedule
    stepper: Stepper
    validator: Validator | None
    stopper: Stopper
    watch: Watch
    _last_tick: float = 0.0
    _save_is_owed: bool = False

    def train(self) -> str | None:
        """Returns on a verified checkpoint, with the reason for stopping if the run is not complete."""
        run, stop_reason = self.run, None
        run.rig.meter.reset_peak()
        self._last_tick = time.monotonic()
        with self.stopper.listening(), self.watch.showing():
            try:
                while not run.is_complete and stop_reason is None:
                    stop_reason = self._iterate()
            except SampleTooLongError:
                if run.cursor.step:
                    self._end_on_checkpoint()
                raise
            self._end_on_checkpoint()
        return None if run.is_complete else stop_reason

    def _iterate(self) -> str | None:
        run, started = self.run, time.monotonic()
        outcome = self._halving(self._take_step)
        self._notify("updated", outcome.step)
        run.advance(outcome)
        step_seconds, validation = time.monotonic() - started, None
        try:
            validation = self._halving(self._validate)
        except SampleTooLongError:
            # The step itself is whole, and the checkpoint that follows must have its line.
            self._conclude(outcome, None, step_seconds)
            raise
        report = self._conclude(outcome, validation, step_seconds)
        if run.has_diverged:
            run.recover_from_divergence()
        elif not (run.is_complete or report.stop_reason) and self._save_is_due(report):
            run.save(in_background=True)
        self._notify("after", outcome.step)
        return report.stop_reason

    def _notify(self, phase: str, step: Step) -> None:
        for hook in hooks:
            hook(phase, step, self.run.rig.engine)

    def _halving(self, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except SampleTooLongError as error:
                if not self.run.halve(error.length):
                    raise

    def _take_step(self) -> Outcome:
        try:
            step = self.steps.after(self.run.cursor)
        except PlimsollError:
            # A stream has met a broken row or an outage. The steps before that are worth keeping.
            if self.run.cursor.step:
                self._end_on_checkpoint()
            raise
        self._notify("before", step)
        return self.stepper.take(step, self.schedule.rate(step.number), self.run.progress.ladder.now)

    def _validate(self) -> Validation | None:
        if self.validator is None or not self.validator.is_due(self.run.cursor.step):
            return None
        validation = self.validator.run(self.run.progress.ladder.now, self.run.cursor)
        self.run.record_validation(validation)
        announce("Validation", f"step {self.run.cursor.step:,}: {validation}")
        return validation

    def _conclude(self, outcome: Outcome, validation: Validation | None, step_seconds: float) -> _Report:
        """Agree on the ranks' reports, and write the step's line."""
        run, ranks = self.run, self.run.rig.ranks
        reports = ranks.together(lambda: self._report(outcome, step_seconds))
        report = _Report(
            seconds=reports[0].seconds,
            peak_bytes=max(each.peak_bytes for each in reports),
            stop_reason=next((each.stop_reason for each in reports if each.stop_reason), None),
            has_unproven_save=reports[0].has_unproven_save,
        )
        run.record_time(report.seconds)
        row = outcome.metrics() | {"seconds": report.seconds, "peak_bytes": report.peak_bytes}
        if validation is not None:
            row |= validation.metrics() | {"oom_retries": outcome.tally.oom_retries + validation.oom_retries}
        if ranks.is_lead:
            with run.folder.explaining_faults("write the metrics"):
                run.folder.metrics.append(row)
            saved = run.saver.newest.manifest.step if run.saver.newest else None
            is_last = run.is_complete or report.stop_reason is not None
            self.watch.update(outcome.step, row, saved, run.folder.keeper.pushed_step, is_last)
        return report

    def _report(self, outcome: Outcome, step_seconds: float) -> _Report:
        run, meter, step = self.run, self.run.rig.meter, outcome.step
        run.saver.poll(run.is_healthy)
        to_come = run.saver.expected_seconds
        if self.validator is not None and self.validator.is_due(step.number + 1):
            to_come += self.validator.expected_seconds(step, step_seconds)
        peak, now = meter.peak(), time.monotonic()
        meter.reset_peak()
        seconds, self._last_tick = now - self._last_tick, now
        reason = self.stopper.reason(step.number, step_seconds, to_come)
        return _Report(seconds, peak, reason, run.saver.has_unproven_save)

    def _save_is_due(self, report: _Report) -> bool:
        settings, progress, step = self.run.rig.settings, self.run.progress, self.run.cursor.step
        period = settings.save_every_sec
        by_clock = progress.seconds // period > (progress.seconds - report.seconds) // period
        by_steps = is_multiple(step, settings.save_every_steps) or is_multiple(step, settings.milestone_steps)
        is_best = settings.keep_best and progress.best_step == step
        is_due = self._save_is_owed or by_clock or by_steps or is_best
        # Nothing is pruned while the run is in trouble, so further saves wait, or they would fill the disk.
        self._save_is_owed = is_due and report.has_unproven_save and not self.run.is_healthy
        return is_due and not self._save_is_owed

    def _end_on_checkpoint(self) -> None:
        if self.run.saved_step != self.run.cursor.step:
            self.run.save(in_background=False)
        self.run.saver.secure(self.run.is_healthy)
