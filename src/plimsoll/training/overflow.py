"""Keeping in fp32 what overflows fp16: found on a fixed text before step 1, and then on any samples that need more."""

import logging
import math
from collections.abc import Iterable
from functools import partial

import numpy as np

from plimsoll.checkpoint.trial import TrialInput
from plimsoll.data.sampling.batches import Batch, RankShare, collate, filler
from plimsoll.data.shards.corpus import Sample
from plimsoll.engine.base import Engine
from plimsoll.engine.precision import wider_precisions
from plimsoll.errors import InputError
from plimsoll.memory.execution import Execution
from plimsoll.model.ops.widening import in_words
from plimsoll.model.teacher import Teacher, teacher_of
from plimsoll.training.spec import RunSpec

log = logging.getLogger(__name__)


class NotFiniteError(InputError):
    """The model fails on its own code, before any step of this launch."""


def not_finite(spec: RunSpec, engine: Engine) -> NotFiniteError:
    symptom = "before any training, its loss or its gradients are not finite"
    if spec.precision != "fp16":
        return NotFiniteError(f"This model is broken: {symptom}.", "Check its weights for NaN.")
    cause = f"This model overflows fp16: {symptom}, even with parts of it in fp32."
    for name, weight in engine.network.model.named_parameters():
        if weight.is_floating_point() and weight.isinf().any():
            cause = f"This model overflows fp16: its weight {name} has values beyond that range."
            break
    return NotFiniteError(cause, f"Use --precision {wider_precisions(engine.ranks.device)}.")


def teacher_not_finite(spec: RunSpec, engine: Engine) -> InputError:
    """No `NotFiniteError`, which a resume takes for a fault of its checkpoint."""
    name = f"The teacher, {spec.settings.teacher},"
    if spec.precision != "fp16":
        return InputError(f"{name} is broken: its logits are not finite.", "Check its weights for NaN.")
    fix = f"Use --precision {wider_precisions(engine.ranks.device)}."
    return InputError(f"{name} overflows fp16: its logits are not finite, even with parts of it in fp32.", fix)


def widen_teacher(spec: RunSpec, engine: Engine, teacher: Teacher, others: Iterable[Sample]) -> None:
    """Once, since its weights never change."""
    if spec.precision != "fp16":
        return
    for batch in _first_batches(spec, others):
        if not _widen_teacher(engine, teacher, batch):
            outputs = teacher.outputs(batch.to(engine.ranks.device))
            # An infinite logit may be meant to rule a token out.
            if not all(engine.ranks.gather(bool(outputs.amax(dim=1).isfinite().all()))):
                raise teacher_not_finite(spec, engine)


def widen_at_start(spec: RunSpec, engine: Engine, others: Iterable[Sample] = ()) -> None:
    """From nothing, and with the same samples on every rank and at every launch."""
    if spec.precision != "fp16":
        return
    engine.network.fp32_parts.keep(())
    for batch in _first_batches(spec, others):
        if not _widen(engine, batch):
            # What is infinite may be meant so, as the logit of a token that the model rules out.
            loss = engine.rehearse([batch.to(engine.ranks.device)], 0.0).loss
            if not all(engine.ranks.gather(math.isfinite(loss))):
                raise not_finite(spec, engine)


def widened_for(engine: Engine, share: RankShare, execution: Execution, phase: str) -> bool:
    """Whether samples that gave no finite result are worth another try. All ranks call it together."""
    if engine.precision != "fp16":
        return False
    pieces, teacher = share.cut(execution.micro_tokens, execution.batching), teacher_of(engine.network)
    networks = [engine.network, *([teacher.network] if teacher else [])]
    before = {each.fp32_parts: each.fp32_parts.names for each in networks}
    for number in range(max(engine.ranks.gather(len(pieces)))):
        batch = share.load(pieces[number], execution.batching)[0] if number < len(pieces) else filler()
        if (teacher and not _widen_teacher(engine, teacher, batch)) or not _widen(engine, batch):
            for parts, names in before.items():
                parts.keep(names)
            return False
    if added := [name for parts, names in before.items() for name in parts.names[len(names) :]]:
        log.warning("fp16 overflowed in %s. Retrying with more kept in fp32: %s.", phase, in_words(added))
    return bool(added)


def _first_batches(spec: RunSpec, others: Iterable[Sample]) -> list[Batch]:
    """The largest values are at the first token and at the markers, which the trial's text has and random ids lack."""
    text = TrialInput.of(spec.tokenizer, spec.blueprint.config, spec.settings.add_tokens or ()).tokens
    # No longer than the run's own samples, so it fits wherever they do.
    tokens = np.array(text[: max(2, spec.data.longest_trained)], dtype=np.int32)
    return [*(collate([each], "pad") for each in (Sample(tokens, tokens), *others)), filler()]


def _widen_teacher(engine: Engine, teacher: Teacher, batch: Batch) -> bool:
    run = partial(teacher.outputs, batch.to(engine.ranks.device))
    return teacher.network.fp32_parts.widen_for(run, engine.ranks.gather)


def _widen(engine: Engine, batch: Batch) -> bool:
    run = partial(engine.evaluate, batch.to(engine.ranks.device))
    return engine.network.fp32_parts.widen_for(run, engine.ranks.gather)
