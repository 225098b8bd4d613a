"""Telling a run that is diverging from one that has had a bad step."""

import math

from plimsoll.checkpoint.state import Health, Trouble
from plimsoll.config.settings import Settings
from plimsoll.data.sampling.steps import Step
from plimsoll.errors import DivergedError

# A spike is far above the level in both senses: the ratio alone would alarm near zero, the gap alone at the start.
_SPIKE_RATIO, _SPIKE_GAP = 1.5, 1.0
_LEVEL_MEMORY = 0.9
_PATIENCE_AT_THE_END = 5


def observe(health: Health, step: Step, loss: float, applied: bool) -> Health:
    start = step.first_position
    level = health.loss_level
    spiked = level is not None and loss > max(_SPIKE_RATIO * level, level + _SPIKE_GAP)
    if applied and math.isfinite(loss) and not spiked:
        level = loss if level is None else _LEVEL_MEMORY * level + (1 - _LEVEL_MEMORY) * loss
        return Health(loss_level=level, last_step_start=start)
    # A step's loss judges the weights that the step before it made, so that one is under suspicion too.
    trouble = health.trouble or Trouble(first_step=step.number, skip_from=health.last_step_start)
    kind = "spiked" if applied else "skipped"
    trouble = trouble.model_copy(update={kind: getattr(trouble, kind) + 1})
    return Health(loss_level=level, last_step_start=start, trouble=trouble)


def has_diverged(trouble: Trouble, patience: int, step: int, total_steps: int) -> bool:
    """A run that ends in trouble gets less patience: it has no steps left in which to recover."""
    if step == total_steps:
        patience = min(patience, _PATIENCE_AT_THE_END, total_steps)
    return trouble.skipped + trouble.spiked >= patience


def last_good_step(trouble: Trouble) -> int:
    return max(0, trouble.first_step - 2)


def divergence_error(health: Health, settings: Settings, wider: str | None, good_step: int | None) -> DivergedError:
    """`wider` names the precisions that the device has in place of fp16, if the run is in that."""
    trouble = health.trouble
    assert trouble is not None
    symptoms = [f"{trouble.skipped} had a gradient that was not finite"] if trouble.skipped else []
    if trouble.spiked:
        symptoms.append(f"{trouble.spiked} had a loss far above its earlier level of {health.loss_level:.3g}")
    refuge = "No checkpoint is known to be from before that."
    if good_step is not None:
        refuge = f"latest.json names step {good_step:,}, from before that."
    advice = [f"a lower --lr than {settings.lr:g}"]
    advice += ["--max-grad-norm 1"] if not settings.max_grad_norm else []
    advice += [f"--precision {wider}"] if wider and trouble.skipped else []
    advice += ["--on-divergence rollback, if the data is to blame"] if settings.on_divergence == "stop" else []
    return DivergedError(
        f"The run has diverged. Of the steps from {trouble.first_step:,} on, {' and '.join(symptoms)}. {refuge}",
        f"Run again with {', or '.join(advice)}.",
    )
