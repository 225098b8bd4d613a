"""What a run does with its first weights: the reference's pass, the baseline validation, and the first samples."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from signal import Signals

from plimsoll.checkpoint.state import TrainState
from plimsoll.data.sampling.batches import StepLoader
from plimsoll.engine.base import Engine
from plimsoll.store.logs import read_events
from plimsoll.training.checkpointer import Checkpointer
from plimsoll.training.monitor import Monitor
from plimsoll.training.oom import OtherPlacementError, SampleTooLongError
from plimsoll.training.order import CostOrder
from plimsoll.training.reference import PHASE, Samples, computing
from plimsoll.training.replying import PromptSampler
from plimsoll.training.spec import RunSpec
from plimsoll.training.step import Forwards
from plimsoll.training.stopping import Deadline, agreed_signal
from plimsoll.training.validation import Validator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepZero:
    """All ranks call its methods together. They give the reason for stopping, if one has come."""

    spec: RunSpec
    order: CostOrder
    engine: Engine
    checkpointer: Checkpointer
    state: TrainState
    loader: StepLoader
    validator: Validator | None
    sampler: PromptSampler | None
    monitor: Monitor | None
    signals: Sequence[Signals]
    deadline: Deadline | None

    def compute_reference(self, work: Sequence[Samples]) -> str | None:
        """It can take hours, so it stops and saves as the steps do, and a resume goes on with it."""
        progress, deadline, unsaved = self.state.progress, self.deadline, 0.0
        forwards = Forwards(self.spec, self.order, self.engine, self.loader, progress.backoff.now, PHASE)
        for seconds in computing(self.spec, work, forwards):
            is_late = deadline is not None and deadline.is_near(seconds, self.checkpointer.seconds_to_finish())
            unsaved, is_late = self.engine.ranks.gather((unsaved + seconds, is_late))[0]
            reason = agreed_signal(self.engine.ranks, self.signals) or ("--max-time" if is_late else None)
            if reason or unsaved >= self.spec.settings.save_every_sec:
                self.checkpointer.save(self.engine, self.state)
                unsaved = 0.0
            if reason:
                return reason
        progress.oom_retries += forwards.oom_retries
        return None

    def take_baseline(self) -> str | None:
        """Validate and sample before step 1, unless an earlier launch has. After a signal, the next launch will."""
        if self.state.cursor.step:
            return None
        if self.validator is not None and not self.engine.ranks.on_lead(self._has_baseline):
            try:
                self._validate_first_weights(self.validator)
            except SampleTooLongError:
                if not self.spec.settings.halve_on_oom:
                    raise
                log.warning("There is no validation before step 1: it does not fit, and halving would change the run.")
            except OtherPlacementError:
                if not agreed_signal(self.engine.ranks, self.signals):
                    raise
        if self.sampler is not None and not self._baseline_must_end(self.sampler.expected_seconds(), "sample"):
            self.sampler.run(0)
        return agreed_signal(self.engine.ranks, self.signals)

    def _has_baseline(self) -> bool:
        earlier = read_events(self.checkpointer.folder, "validation")
        return any(each.get("validation_sha") == self.state.progress.validation_sha for each in earlier)

    def _validate_first_weights(self, validator: Validator) -> None:
        metrics = validator.baseline(self.state, partial(self._baseline_must_end, what="validation"))
        if metrics is not None and self.monitor is not None:
            self.monitor.record_validation(self.state, metrics)

    def _baseline_must_end(self, seconds_to_come: float, what: str) -> bool:
        """Short of time, the launch trains instead. Were it to stop, so would the next, and no step would be taken."""
        if agreed_signal(self.engine.ranks, self.signals):
            return True
        to_come = seconds_to_come + self.checkpointer.seconds_to_finish()
        if is_late := self.engine.ranks.gather(self.deadline is not None and self.deadline.is_near(0.0, to_come))[0]:
            log.warning("There is no %s before step 1: --max-time leaves too little time.", what)
        return is_late
