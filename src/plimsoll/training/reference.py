"""The reference's log-probabilities: computed once, before the first step, so that no second model is in memory.

The model as the run began is the engine's own at step 0, with whatever adapter or warm start it has. Any other is
loaded before that engine is built, and is gone by then.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from plimsoll.checkpoint.log_probs import LogProbs, key_of
from plimsoll.config.settings import WITH_A_REFERENCE
from plimsoll.config.units import counted, format_duration
from plimsoll.console import announce
from plimsoll.data.shards.corpus import Corpus, Entry
from plimsoll.engine.ranks import Ranks
from plimsoll.errors import InputError
from plimsoll.memory.meter import Meter
from plimsoll.objectives.choice import objective_of
from plimsoll.plan.objectives import sample_noun
from plimsoll.training.adapting import fitted_to_weights, naming, pretrained_blueprint
from plimsoll.training.memory_use import whole_optimizer
from plimsoll.training.notes import Notes
from plimsoll.training.overflow import not_finite
from plimsoll.training.probe.fitting import fitted, order_here
from plimsoll.training.reference_model import find_reference, reference_sha
from plimsoll.training.spec import RunSpec, check_positions
from plimsoll.training.step import Forwards, loader_for

Samples = tuple[Corpus, Sequence[Entry]]

PHASE = "the reference's pass"
_NOTE = "reference"
# So that a short trial can be made longer on a machine that lacks the reference.
_FEWEST_SAMPLES = 256
_SECONDS_BETWEEN_LINES = 30
# Relative. Another precision or card moves a step's log-probabilities by less than this.
_SAME_MODEL = 0.01


def gather_reference(spec: RunSpec, ranks: Ranks, meter: Meter, notes: Notes) -> list[Samples]:
    """Adds to the spec's `reference` what the run's own engine cannot give. The rest is returned, a step at a time."""
    if spec.settings.objective not in WITH_A_REFERENCE or spec.settings.probe_only:
        return []
    spec.reference.update(ranks.on_lead(lambda: notes.get(_NOTE) or []))
    needed = list(_needed(spec))
    work = [needed[each] for each in ranks.on_lead(lambda: _places_of_unknown(needed, spec.reference))]
    has_trained = spec.resumed_at is not None and spec.resumed_at.step > 0
    if not (work and (spec.settings.ref_model or has_trained)):
        return work
    with _explaining_faults(spec):
        _compute_apart(spec, work, ranks, meter, notes)
    # It can take hours, and no checkpoint has it yet when an OOM in the probe or in step 1 starts the launch over.
    ranks.on_lead(lambda: notes.put(_NOTE, list(spec.reference.items())))
    return []


def computing(spec: RunSpec, work: Sequence[Samples], forwards: Forwards) -> Iterator[float]:
    """Adds to the spec's `reference` as it is iterated, and gives the seconds that each piece of `work` took."""
    total, done = sum(len(entries) for _, entries in work), 0
    name = spec.settings.ref_model or "the model as the run began"
    samples = counted(total, sample_noun(spec.settings.objective))
    announce("Reference", f"{name}: the log-probabilities of {samples}, which checkpoints then hold")
    started = last_line = time.monotonic()
    for corpus, entries in work:
        before, measured = time.monotonic(), forwards.log_probs(corpus, entries)
        if not all(map(math.isfinite, measured.values())):
            raise not_finite(forwards.spec, forwards.engine)
        for key, value in measured.items():
            spec.reference.setdefault(key, value)
        done, now = done + len(entries), time.monotonic()
        if now - last_line > _SECONDS_BETWEEN_LINES:
            last_line, left = now, (now - started) * (total / done - 1)
            announce("", f"{done:,} of {total:,}, {format_duration(left)} left")
        yield now - before


def _compute_apart(spec: RunSpec, work: Sequence[Samples], ranks: Ranks, meter: Meter, notes: Notes) -> None:
    """With an engine of its own: for --ref-model, or for samples that a run has gained since it began."""
    own = _spec_of_reference(spec, ranks)
    order = order_here(own, whole_optimizer(own.settings, own.blueprint, ranks.device), None, ranks, meter)
    with (
        fitted(own, order, None, None, ranks, meter, notes) as (engine, backoff, _),
        closing(loader_for(own, engine)) as loader,
    ):
        forwards = Forwards(own, order, engine, loader, backoff.top, PHASE)
        if spec.reference:
            measured = forwards.log_probs(*next(_needed(spec)))
            ranks.on_lead(partial(_require_unchanged, spec, measured))
        list(computing(spec, work, forwards))


@contextmanager
def _explaining_faults(spec: RunSpec) -> Iterator[None]:
    try:
        with naming("ref_model") if spec.settings.ref_model else nullcontext():
            yield
    except InputError as error:
        if spec.resumed_at is None:
            raise
        raise InputError(
            f"The run now needs its reference for samples that it did not have before. {error.cause}",
            "Put back the model that it began with, or resume with the length and the --val-data that it had.",
        ) from None


def _needed(spec: RunSpec) -> Iterator[Samples]:
    """In the steps' own groups, so that the first is cut as it will be trained, and rounds in the same way."""
    feed, validation = spec.data.steps, spec.data.validation
    # A rollback skips samples, and so takes others.
    may_skip = spec.settings.on_divergence == "rollback" or bool(spec.resumed_at and spec.resumed_at.skips)
    cursor, last = feed.start(spec.settings.seq_len), math.inf if may_skip else spec.schedule.total_steps
    # Under --data-weights a sample may come again, or not before a later epoch.
    seen: set[int] = set()
    while len(seen) < spec.data.rows[0].size and (cursor.step < last or cursor.samples_consumed < _FEWEST_SAMPLES):
        step = feed.after(cursor)
        by_number = {step.corpus.number_in_basis(entry.number): entry for entry in step.entries}
        if new := [entry for number, entry in by_number.items() if number not in seen]:
            yield from spec.objective.referred_to(step.corpus, new)
        seen.update(by_number)
        cursor = step.after
    if validation is not None:
        for entries in validation.slabs():
            yield from spec.objective.referred_to(validation, entries)


def _places_of_unknown(needed: Sequence[Samples], known: LogProbs) -> list[int]:
    def is_known(corpus: Corpus, entries: Sequence[Entry]) -> bool:
        return all(key_of(each) in known for entry in entries for each in corpus.read(entry).documents())

    return [place for place, samples in enumerate(needed) if not is_known(*samples)]


def _spec_of_reference(spec: RunSpec, ranks: Ranks) -> RunSpec:
    """Compiling would take longer than it saves."""
    settings = spec.settings.model_copy(update={"torch_compile": False})
    if settings.ref_model is None:
        return replace(spec, settings=settings)
    settings, revision = ranks.on_lead(lambda: find_reference(settings))
    blueprint = replace(ranks.each(lambda: pretrained_blueprint(settings, len(spec.tokenizer))), revision=revision)
    check_positions(blueprint.config, spec.data.longest, "reference")
    blueprint = fitted_to_weights(blueprint, settings, spec.tokenizer, spec.data.prompts, ranks)
    return replace(spec, settings=settings, blueprint=blueprint, objective=objective_of(settings, {}), fp8=False)


def _require_unchanged(spec: RunSpec, measured: LogProbs) -> None:
    stored = [spec.reference[key] for key in measured]
    error = sum(abs(new - old) for new, old in zip(measured.values(), stored, strict=True))
    if not error <= _SAME_MODEL * sum(map(abs, stored)) or reference_sha(spec.settings) != spec.reference_sha:
        settings = spec.settings
        name = settings.ref_model or settings.continue_from or settings.warmstart_from or settings.model
        raise InputError(f"{name} is no longer the model that it was then.", "Put it back.")
