"""The order of events in training. Every rank runs it, and they agree before any of them saves, stops or goes back."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from signal import Signals
from typing import Any

from plimsoll.checkpoint.state import TrainState
from plimsoll.config.units import counted
from plimsoll.data.sampling.batches import RankShare
from plimsoll.data.sampling.steps import Step
from plimsoll.engine.base import Engine
from plimsoll.engine.precision import wider_precisions
from plimsoll.errors import PlimsollError
from plimsoll.training.callers import Caller, Callers
from plimsoll.training.checkpointer import Checkpointer
from plimsoll.training.divergence import after_ruin, has_diverged, last_good_step, samples_to_skip
from plimsoll.training.monitor import Monitor
from plimsoll.training.oom import OtherPlacementError, SampleTooLongError, with_halved_windows
from plimsoll.training.order import CostOrder
from plimsoll.training.overflow import widen_at_start
from plimsoll.training.reference import Samples
from plimsoll.training.replying import PromptSampler
from plimsoll.training.retokenizing import in_todays_samples
from plimsoll.training.spec import RunSpec
from plimsoll.training.step import loader_for, train_step
from plimsoll.training.step_zero import StepZero
from plimsoll.training.stopping import Deadline, agreed_signal
from plimsoll.training.validation import Validator

hooks: list[Callable[[str, Step, Engine], object]] = []
"""For tests and probes. Each is called on every rank `before` a step, when it has `updated`, and `after` its save."""


@dataclass(frozen=True)
class _Readings:
    """What only one rank can know at the end of a step: its clock, its memory, its signals, and how its save stands."""

    seconds: float
    peak_bytes: int
    stop_reason: str | None
    has_unproven_save: bool


class Trainer:
    def __init__(
        self,
        spec: RunSpec,
        order: CostOrder,
        engine: Engine,
        checkpointer: Checkpointer,
        state: TrainState,
        signals: Sequence[Signals],
        last_step: float = math.inf,
        deadline: Deadline | None = None,
        caller: Caller | None = None,
    ) -> None:
        self.spec, self.engine, self.checkpointer, self.state = spec, engine, checkpointer, state
        self._order, self._signals, self._last_step, self._deadline = order, signals, last_step, deadline
        ranks, data, self._loader = engine.ranks, spec.data, loader_for(spec, engine)
        self._validator = Validator(spec, order, engine, self._loader, data.validation) if data.validation else None
        self._monitor = Monitor(spec, engine, checkpointer, state.cursor.step, caller) if ranks.is_lead else None
        self._callers = Callers.among(caller, ranks, checkpointer.folder, spec.schedule.total_steps)
        self._last_tick = 0.0
        self._sampler = (
            PromptSampler(spec, engine, checkpointer.folder, signals) if spec.settings.sample_prompt else None
        )

    def train(self, lacks_reference: Sequence[Samples] = ()) -> str | None:
        """Returns on a verified checkpoint, with the reason for stopping if the run is not complete."""
        showing = self._monitor.showing() if self._monitor else nullcontext()
        # One may have come while this engine was built to replace another.
        stop_reason = self._agreed_signal()
        if self._callers and not stop_reason:
            stop_reason = self._callers.stop_reason(self.state.cursor.step)
        if lacks_reference and not stop_reason:
            stop_reason = self._step_zero().compute_reference(lacks_reference)
        with closing(self._loader), showing, self._naming_the_step():
            stop_reason = stop_reason or self._step_zero().take_baseline() or self._make_up_validation()
            self.engine.meter.reset_peak()
            self._last_tick = time.monotonic()
            while not self._is_complete and stop_reason is None:
                started = time.monotonic()
                try:
                    step, metrics = self._take_step()
                except OtherPlacementError:
                    if stop_reason := self._agreed_signal():
                        break
                    raise
                step_seconds = time.monotonic() - started
                if self._validation_is_due(step.number):
                    metrics = self._validate(step, metrics, step_seconds)
                    self._sample(step.number)
                readings = self._record(step, metrics, step_seconds)
                stop_reason = readings.stop_reason
                if (self._is_complete or stop_reason) and self.checkpointer.recorder.finds_ruin(self.engine):
                    self.state.progress.health = after_ruin(self.state.progress.health, step.number)
                if self._has_diverged():
                    self._roll_back()
                elif not (self._is_complete or stop_reason):
                    self.checkpointer.save_if_due(self.engine, self.state, readings.seconds, readings.has_unproven_save)
                self._notify("after", step)
            self.checkpointer.finish(self.engine, self.state)
        return None if self._is_complete else stop_reason

    @contextmanager
    def _naming_the_step(self) -> Iterator[None]:
        """For a traceback, and for the worker, which does not restart after the same fault at the same step."""
        try:
            yield
        except RuntimeError as error:
            error.add_note(f"The run had done {counted(self.state.cursor.step, 'step')}.")
            raise

    @property
    def _is_complete(self) -> bool:
        return self.state.cursor.step >= self._final_step

    @property
    def _final_step(self) -> int:
        """The schedule's last, unless --early-stop ends the run at this one."""
        patience, state = self.spec.settings.early_stop, self.state
        return (
            state.cursor.step if patience and state.progress.has_stalled(patience) else self.spec.schedule.total_steps
        )

    def _agreed_signal(self) -> str | None:
        return agreed_signal(self.engine.ranks, self._signals)

    def _step_zero(self) -> StepZero:
        run = (self.spec, self._order, self.engine, self.checkpointer, self.state, self._loader)
        return StepZero(*run, self._validator, self._sampler, self._monitor, self._signals, self._deadline)

    def _take_step(self) -> tuple[Step, dict[str, Any]]:
        while True:
            step, share = self._load_step()
            self._notify("before", step)
            try:
                metrics = train_step(self.spec, self._order, self.engine, self._loader, self.state, step, share)
            except SampleTooLongError as error:
                if not self._halve_windows(error.length):
                    self._keep_what_is_done()
                    raise
            except OtherPlacementError:
                self._keep_what_is_done()
                raise
            else:
                self._notify("updated", step)
                return step, metrics

    def _load_step(self) -> tuple[Step, RankShare]:
        try:
            return self._loader.load(self.state.cursor)
        except PlimsollError:
            # A stream has met a broken row or an outage.
            self._keep_what_is_done()
            raise

    def _validation_is_due(self, step: int) -> bool:
        total = self.spec.schedule.total_steps
        every = self.spec.settings.val_every or math.ceil(total / 10)
        return step % every == 0 or step == total

    def _validate(self, step: Step, metrics: dict[str, Any], step_seconds: float) -> dict[str, Any]:
        """The step's metrics, with those of the validation, if the run has data for one."""
        try:
            more = self._run_validation()
        except SampleTooLongError:
            # The step itself is whole, and the checkpoint must have its line.
            self._record(step, metrics, step_seconds)
            self._keep_what_is_done()
            raise
        return metrics | more | {"oom_retries": metrics["oom_retries"] + more.get("oom_retries", 0)}

    def _make_up_validation(self) -> str | None:
        """The best step and an early stop depend on every one. It gives the reason for stopping, if one has come."""
        if not self.state.progress.owes_validation:
            return None
        if metrics := self._run_validation():
            if self._monitor is not None:
                self._monitor.record_validation(self.state, metrics)
            # This step's checkpoint lacks the loss, by which the best is kept.
            self.checkpointer.save(self.engine, self.state)
        return self._agreed_signal()

    def _run_validation(self) -> dict[str, float]:
        while self._validator is not None:
            try:
                return self._validator.run(self.state)
            except SampleTooLongError as error:
                if not self._halve_windows(error.length):
                    raise
            except OtherPlacementError:
                # The step itself is whole, and a run that is stopping needs no other engine to save it.
                if self._agreed_signal():
                    break
                raise
        return {}

    def _sample(self, step: int) -> None:
        if self._sampler is not None:
            self._sampler.run(step)

    def _halve_windows(self, length: int) -> bool:
        """Whether the run goes on with shorter ones."""
        cursor = with_halved_windows(self.state.cursor, length) if self.spec.settings.halve_on_oom else None
        self.state.cursor = cursor or self.state.cursor
        return cursor is not None

    def _keep_what_is_done(self) -> None:
        """Before an error that all ranks raise."""
        if self.state.cursor.step:
            self.checkpointer.finish(self.engine, self.state)

    def _record(self, step: Step, metrics: dict[str, Any], step_seconds: float) -> _Readings:
        """Agree on the ranks' readings, and write the step's line."""
        ranks = self.engine.ranks.together(lambda: self._read(step, step_seconds))
        readings = _Readings(
            seconds=ranks[0].seconds,
            peak_bytes=max(each.peak_bytes for each in ranks),
            stop_reason=next((each.stop_reason for each in ranks if each.stop_reason), None),
            has_unproven_save=ranks[0].has_unproven_save,
        )
        self.state.progress.seconds += readings.seconds
        line = metrics | {"seconds": readings.seconds, "peak_bytes": readings.peak_bytes}
        if self._monitor is not None:
            self._monitor.record(step, line, is_last=self._is_complete or readings.stop_reason is not None)
        if self._callers:
            asked = self._callers.stop_reason(step.number, line, self._monitor.describe(line) if self._monitor else "")
            readings = replace(readings, stop_reason=readings.stop_reason or asked)
        return readings

    def _read(self, step: Step, step_seconds: float) -> _Readings:
        self.checkpointer.poll(is_healthy=self.state.progress.health.trouble is None)
        peak, now = self.engine.meter.peak(), time.monotonic()
        self.engine.meter.reset_peak()
        seconds, self._last_tick = now - self._last_tick, now
        return _Readings(seconds, peak, self._stop_reason(step, step_seconds), self.checkpointer.has_unproven_save)

    def _stop_reason(self, step: Step, step_seconds: float) -> str | None:
        if self._signals:
            return self._signals[0].name
        if step.number >= self._last_step:
            return "--stop-after-steps"
        if self._deadline is None:
            return None
        to_come = self.checkpointer.seconds_to_finish()
        if self._validation_is_due(step.number + 1):
            to_come += self._validator.expected_seconds(step, step_seconds) if self._validator else 0.0
            to_come += self._sampler.expected_seconds() if self._sampler else 0.0
        return "--max-time" if self._deadline.is_near(step_seconds, to_come) else None

    def _has_diverged(self) -> bool:
        trouble, patience = self.state.progress.health.trouble, self.spec.settings.divergence_patience
        return trouble is not None and has_diverged(trouble, patience, self.state.cursor.step, self._final_step)

    def _roll_back(self) -> None:
        """Point to a checkpoint from before the trouble. Then go back to it, or raise."""
        before, trouble = self.state, self.state.progress.health.trouble
        assert trouble is not None
        good = self.checkpointer.point_back(last_good_step(trouble))
        wider = wider_precisions(self.engine.ranks.device) if self.engine.precision == "fp16" else None
        skip = samples_to_skip(before, self.spec.settings, wider, good.records.cursor.step if good else None)
        assert good is not None
        self.state = state = self.checkpointer.restore(good, self.engine)
        # What the diverging weights needed in fp32 would slow the rest of the run.
        widen_at_start(self.spec, self.engine)
        self.checkpointer.record_event("rollback", state.cursor.step)
        if any(event.kind == "retokenize" and event.step > state.cursor.step for event in before.cursor.events):
            state.cursor = in_todays_samples(state.cursor, self.spec.data.steps)
        state.cursor = state.cursor.model_copy(update={"events": (*before.cursor.events, skip)})
        of_this_launch = {name: getattr(before.progress, name) for name in ("total_steps", "backoff", "seconds")}
        state.progress = state.progress.model_copy(update=of_this_launch)
        # At once, so that a crash cannot forget the skip and walk into the same samples again.
        self.checkpointer.save(self.engine, state)

    def _notify(self, phase: str, step: Step) -> None:
        for hook in hooks:
            hook(phase, step, self.engine)
