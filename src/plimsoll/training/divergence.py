"""When a stretch of bad steps, which `train_step` counts, is a divergence, and what a rollback then leaves out."""

import logging

from plimsoll.checkpoint.state import Health, Records, TrainState, Trouble
from plimsoll.config.resolve import preference_rate
from plimsoll.config.settings import PREFERENCES, Settings
from plimsoll.config.units import counted
from plimsoll.data.sampling.steps import Skip
from plimsoll.errors import DivergedError
from plimsoll.plan.objectives import sample_noun
from plimsoll.store.layout import POINTER

log = logging.getLogger(__name__)

_SPIKES_AT_THE_END = 5
_MAX_ROLLBACKS = 3


def has_diverged(trouble: Trouble, patience: int, step: int, total_steps: int) -> bool:
    """A run that ends in trouble has no steps left in which to recover. An overflow only lowers the loss scale."""
    if trouble.skipped + trouble.spiked >= patience:
        return True
    was_not_finite = trouble.skipped > trouble.overflowed
    return step == total_steps and (was_not_finite or trouble.spiked >= min(_SPIKES_AT_THE_END, total_steps))


def after_ruin(health: Health, step: int) -> Health:
    """The launch ends on weights that are beyond use. That counts as the next step would have: as not finite."""
    trouble = health.trouble or Trouble(first_step=step + 1, skip_from=health.last_step_start)
    if trouble.skipped == trouble.overflowed:
        trouble = trouble.model_copy(update={"skipped": trouble.skipped + 1, "ruined_step": step})
    return health.model_copy(update={"trouble": trouble})


def require_sound_end(stored: Records, settings: Settings, total_steps: int) -> None:
    """A run that has stopped in trouble does not become a success by being shortened to that step."""
    health, step = stored.progress.health, stored.cursor.step
    is_shortened = step == total_steps != stored.progress.total_steps
    if is_shortened and health.trouble and has_diverged(health.trouble, settings.divergence_patience, step, step):
        fix = "Let it go on at its earlier length, with a lower --lr, or export a checkpoint from before with --step."
        raise DivergedError(f"The run cannot end at step {step:,}, as it is diverging.", fix)


def last_good_step(trouble: Trouble) -> int:
    return max(0, trouble.first_step - 2)


def samples_to_skip(state: TrainState, settings: Settings, wider: str | None, good_step: int | None) -> Skip:
    """For a rollback to `good_step`. Raises a `DivergedError` if the run is not to go on.

    `wider` names the precisions that the device has in place of fp16, if the run is in that.
    """
    cursor, trouble = state.cursor, state.progress.health.trouble
    assert trouble is not None
    error = DivergedError(_cause(state, trouble, good_step), _fix(trouble, settings, wider))
    if settings.on_divergence == "stop" or good_step is None:
        raise error
    recent = [event for event in cursor.skips if event.step >= good_step]
    if len(recent) >= _MAX_ROLLBACKS:
        raise DivergedError(f"{error.cause} {counted(len(recent), 'rollback')} did not help.", error.fix)
    stop = cursor.samples_consumed + bool(cursor.block_offset)
    left_out = counted(stop - trouble.skip_from, sample_noun(settings.objective))
    log.warning("%s Going back to it, and leaving out %s.", error.cause, left_out)
    return Skip(step=trouble.first_step, start=trouble.skip_from, stop=stop)


def ruined(stored: Records, good_step: int | None) -> DivergedError:
    """For a checkpoint from which no step can be taken."""
    cause = f"The run has diverged: the weights of step {stored.cursor.step:,} give no finite gradient."
    lower = f"a lower --lr than {stored.settings.settings['lr']:g}"
    if good_step is None:
        fix = f"Start over: give the whole command, with {lower}, and with --resume never or another --out."
        return DivergedError(f"{cause} There is no checkpoint from before that.", fix)
    return DivergedError(f"{cause} {POINTER} names step {good_step:,}, from before that.", f"Run again with {lower}.")


def _cause(state: TrainState, trouble: Trouble, good_step: int | None) -> str:
    step, loss_level = state.cursor.step, state.progress.health.loss_level
    saved = "No checkpoint is known to be from before that."
    if good_step is not None:
        saved = f"{POINTER} names step {good_step:,}, from before that."
    if trouble.ruined_step == step:
        return f"The run has diverged: the weights of step {step:,} are ruined. {saved}"
    symptoms = [f"{trouble.skipped} had a gradient that was not finite"] if trouble.skipped else []
    if trouble.spiked:
        symptoms.append(f"{trouble.spiked} had a loss far above its earlier level of {loss_level:.3g}")
    return f"The run has diverged. Of the steps from {trouble.first_step:,} on, {' and '.join(symptoms)}. {saved}"


def _usual_rate(settings: Settings) -> str:
    """A preference loss takes far less than a fine-tune, whose rate is easily carried over."""
    if settings.objective not in PREFERENCES or settings.model is None:
        return ""
    usual = preference_rate(settings.objective, bool(settings.lora_rank))
    return f" ({settings.objective} usually takes {usual:g})" * (settings.lr > usual)


def _fix(trouble: Trouble, settings: Settings, wider: str | None) -> str:
    advice = [f"a lower --lr than {settings.lr:g}{_usual_rate(settings)}"]
    advice += ["--max-grad-norm 1"] if not settings.max_grad_norm else []
    if wider and trouble.skipped:
        # With no spike before it, a gradient that is not finite is more likely an overflow than a divergence.
        advice.insert(len(advice) if trouble.spiked else 0, f"--precision {wider}")
    advice += ["--on-divergence rollback, if the data is to blame"] if settings.on_divergence == "stop" else []
    return f"Run again with {', or '.join(advice)}."
