"""The state of a run between two steps, and its way to and from a checkpoint."""

import logging
import math
from dataclasses import dataclass

from plimsoll.checkpoint.state import Progress, Records, Scaler, StoredSettings
from plimsoll.config.resolve import storable
from plimsoll.config.units import counted
from plimsoll.data.sampling.steps import Cursor, Resize, Skip
from plimsoll.engine.precision import wider_precisions
from plimsoll.errors import DivergedError
from plimsoll.store.logs import record_event
from plimsoll.training import health, ladder
from plimsoll.training.folder import Origin, RunFolder
from plimsoll.training.restore import SharedTensors
from plimsoll.training.rig import Rig
from plimsoll.training.saving import Saver
from plimsoll.training.stepper import Outcome
from plimsoll.training.validation import Validation

log = logging.getLogger(__name__)

_MAX_ROLLBACKS = 3
_SHORTEST_WINDOW = 128


@dataclass
class Run:
    """The same on every rank: all that changes it has been agreed."""

    rig: Rig
    folder: RunFolder
    saver: Saver
    cursor: Cursor
    progress: Progress
    saved_step: int | None = None
    _validated_step: int | None = None

    @property
    def is_complete(self) -> bool:
        return self.cursor.step >= self.progress.total_steps

    @property
    def is_healthy(self) -> bool:
        return self.progress.health.trouble is None

    @property
    def has_diverged(self) -> bool:
        trouble, patience = self.progress.health.trouble, self.rig.settings.divergence_patience
        return trouble is not None and health.has_diverged(
            trouble, patience, self.cursor.step, self.progress.total_steps
        )

    def advance(self, outcome: Outcome) -> None:
        self.cursor = outcome.step.after
        self._update(
            ladder=ladder.after_step(self.progress.ladder, outcome.tally.execution),
            skipped_steps=self.progress.skipped_steps + (not outcome.update.applied),
            oom_retries=self.progress.oom_retries + outcome.tally.oom_retries,
            loss=outcome.loss if math.isfinite(outcome.loss) else None,
        )
        if outcome.step.targets:
            self._update(
                health=health.observe(self.progress.health, outcome.step, outcome.loss, outcome.update.applied)
            )

    def record_validation(self, validation: Validation) -> None:
        self._update(oom_retries=self.progress.oom_retries + validation.oom_retries)
        if math.isfinite(validation.loss):
            self._validated_step = self.cursor.step
            self._update(val_loss=validation.loss)
            if self.progress.best_val_loss is None or validation.loss < self.progress.best_val_loss:
                self._update(best_val_loss=validation.loss, best_step=self.cursor.step)

    def record_time(self, seconds: float) -> None:
        self._update(seconds=self.progress.seconds + seconds)

    def halve(self, length: int) -> bool:
        """A window of `length` does not fit. Returns whether the run may go on with shorter ones."""
        if not self.rig.settings.halve_on_oom or length <= _SHORTEST_WINDOW:
            return False
        event = Resize(kind="halve", step=self.cursor.step + 1, seq_len=max(_SHORTEST_WINDOW, length // 2))
        log.warning("A window of %d tokens does not fit, so from now on they have at most %d.", length, event.seq_len)
        self.cursor = self.cursor.model_copy(update={"events": (*self.cursor.events, event)})
        return True

    def save(self, in_background: bool) -> None:
        records = Records(
            StoredSettings(settings=storable(self.rig.settings)),
            self.cursor,
            self.progress.model_copy(update={"save_seconds": self.saver.measured_seconds}),
            self.rig.engine.scaler() or Scaler(),
        )
        val_loss = self.progress.val_loss if self._validated_step == self.cursor.step else None
        self.saver.save(records, val_loss, self.is_healthy, in_background)
        self.saved_step = self.cursor.step

    def recover_from_divergence(self) -> None:
        """Point to a checkpoint from before the trouble. Then go back to it, or raise."""
        settings, ranks, trouble = self.rig.settings, self.rig.ranks, self.progress.health.trouble
        assert trouble is not None
        good = self.saver.retreat(health.last_good_step(trouble))
        wider = wider_precisions(ranks.device) if self.rig.precision == "fp16" else None
        error = health.divergence_error(self.progress.health, settings, wider, good.manifest.step if good else None)
        if settings.on_divergence == "stop" or good is None:
            raise error
        recent = [event for event in self.cursor.skips if event.step >= good.manifest.step]
        if len(recent) >= _MAX_ROLLBACKS:
            raise DivergedError(f"{error.cause} {counted(len(recent), 'rollback')} did not help.", error.fix)
        stop = self.cursor.samples_consumed + bool(self.cursor.block_offset)
        skip = Skip(step=trouble.first_step, start=trouble.skip_from, stop=stop)
        log.warning("%s Going back to it, and leaving out %d samples.", error.cause, skip.stop - skip.start)
        self._roll_back(Origin(good, ranks.on_lead(lambda: Records.read(good.folder))), skip)

    def _roll_back(self, origin: Origin, skip: Skip) -> None:
        engine, tensors = self.rig.engine, SharedTensors(origin.checkpoint, self.rig.ranks)
        engine.load_weights(tensors.weight)
        engine.load_optimizer_state(tensors.optimizer_state)
        engine.load_scaler(origin.records.scaler)
        self.rig.ranks.on_lead(lambda: self.folder.rewind(origin))
        self.rig.ranks.on_lead(lambda: record_event(self.folder.path, "rollback", origin.records.cursor.step))
        self.cursor = origin.records.cursor.model_copy(update={"events": (*self.cursor.events, skip)})
        of_this_start = {name: getattr(self.progress, name) for name in ("total_steps", "ladder", "seconds")}
        self.progress = origin.records.progress.model_copy(update=of_this_start)
        self._validated_step = self.cursor.step if origin.checkpoint.manifest.val_loss is not None else None
        # At once, so that a crash cannot forget the event and walk into the same samples again.
        self.save(in_background=False)

    def _update(self, **changes: object) -> None:
        self.progress = self.progress.model_copy(update=changes)
