"""One optimizer step: this rank's share is cut into micro-batches, and cut finer and redone after an OOM."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from plimsoll.checkpoint.log_probs import LogProbs, key_of
from plimsoll.checkpoint.state import Health, TrainState, Trouble
from plimsoll.config.units import counted
from plimsoll.console import EVERY_RANK
from plimsoll.data.sampling.batches import Batch, RankShare, StepLoader, filler, positions
from plimsoll.data.sampling.steps import Step
from plimsoll.data.shards.corpus import Corpus, Entry, Sample, batch_sha
from plimsoll.engine.base import Engine, Update
from plimsoll.memory.execution import Execution
from plimsoll.memory.meter import is_oom
from plimsoll.model.network import seed_for
from plimsoll.model.teacher import cost_of
from plimsoll.objectives.replies import document_log_probs
from plimsoll.training.measures import change_in_words
from plimsoll.training.oom import (
    OtherPlacementError,
    RestartNeededError,
    next_backoff,
    restart_after,
    too_long,
)
from plimsoll.training.order import CostOrder
from plimsoll.training.overflow import widened_for
from plimsoll.training.spec import RunSpec

log = logging.getLogger(__name__)

# A spike is far above the level in both senses: the ratio alone would alarm near zero, the gap alone at the start.
_SPIKE_RATIO, _SPIKE_GAP = 1.5, 1.0
_LEVEL_MEMORY = 0.9


@dataclass
class Totals:
    """Of one rank's micro-batches, or of all ranks'."""

    execution: Execution
    """The one that they ended on."""
    sums: list[float] = field(default_factory=list)
    """The objective's, in validation. In training the engine adds them up, on the device."""
    log_probs: LogProbs = field(default_factory=dict)
    """Of the documents that were measured."""
    padding: int = 0
    micro_batches: int = 0
    oom_retries: int = 0
    digests: dict[int, bytes] = field(default_factory=dict)
    """Of the samples that were really read, by their numbers."""
    unfit_length: int | None = None
    spoiled: bool = False
    """A rank ran out of memory after it had sent some gradients, which are now mixed into every rank's."""


@dataclass(frozen=True)
class _Pass:
    """Over a share: forward and backward for a `step`, or without one forward alone."""

    share: RankShare
    order: CostOrder
    phase: str
    step: int | None = None
    weight: float = 0.0
    only_measures: bool = False
    """It gives each document's log-probability, and no loss."""
    is_redone: bool = False
    """On the execution on which an OOM has already spoiled it."""


def loader_for(spec: RunSpec, engine: Engine) -> StepLoader:
    ranks, rules = engine.ranks, engine.network.cut_rules
    cost = cost_of(spec.blueprint, spec.teacher)
    return StepLoader(spec.data.steps, cost, rules, ranks.rank, ranks.world_size, ranks.device)


def train_step(
    spec: RunSpec, order: CostOrder, engine: Engine, loader: StepLoader, state: TrainState, step: Step, share: RankShare
) -> dict[str, object]:
    """Updates the weights and `state`, and gives the step's metrics. All ranks call it together."""
    divisor, lr = spec.objective.divisor(step.entries), spec.schedule.rate(step.number)
    work = _Pass(share, order, f"step {step.number}", step.number, weight=1 / max(1, divisor))
    spec.objective.begin_step(step, state.progress)
    forwards = Forwards(spec, order, engine, loader, state.progress.backoff.now, work.phase)
    spec.objective.prepare(step.corpus, step.entries, forwards.log_probs)
    totals = _accumulate(spec, engine, work, forwards.execution)
    totals.oom_retries += forwards.oom_retries
    # Only now, so that the thread competes with no kernel launch: the device has all its work, and this one will wait.
    loader.prefetch(step.after, totals.execution.micro_tokens, totals.execution.batching)
    scaler = engine.scaler
    update = _update(engine, work, totals.execution, lr) if divisor else _skip(spec, engine, step)
    if divisor and not update.applied and scaler and widened_for(engine, share, totals.execution, work.phase):
        engine.load_scaler(scaler)
        totals = _accumulate(spec, engine, work, totals.execution)
        update = _update(engine, work, totals.execution, lr)
    if divisor and not update.applied:
        log.warning("Step %d is skipped on all ranks: its gradient is not finite.", step.number)
    losses = spec.objective.end_step(update.sums, divisor, state.progress)
    _advance(order, state, step, totals, update, losses["loss"])
    if divisor:
        state.progress.health = _health_after(state.progress.health, step, losses["loss"], update, spec.sound_loss)
    return {
        "step": step.number,
        **losses,
        "grad_norm": update.grad_norm,
        "lr": lr,
        "samples": len(step.entries),
        "tokens": step.tokens,
        "targets": step.targets,
        "padding": totals.padding,
        "micro_batches": totals.micro_batches,
        "oom_retries": totals.oom_retries,
        "skipped": not update.applied,
        "loss_scale": update.loss_scale,
        "batch_sha": batch_sha(totals.digests[entry.number] for entry in step.entries),
    }


@dataclass
class Forwards:
    """Passes with no gradient, which all ranks make together. What an OOM costs one, it costs those that follow."""

    spec: RunSpec
    order: CostOrder
    engine: Engine
    loader: StepLoader
    execution: Execution
    phase: str
    oom_retries: int = 0

    def sums(self, corpus: Corpus, entries: Sequence[Entry]) -> list[float]:
        """The objective's, which has been prepared for these entries."""
        return self._run(_Pass(self.loader.share(corpus, entries), self.order, self.phase)).sums

    def log_probs(self, corpus: Corpus, entries: Sequence[Entry]) -> LogProbs:
        work = _Pass(self.loader.share(corpus, entries), self.order, self.phase, only_measures=True)
        return self._run(work).log_probs

    def _run(self, work: _Pass) -> Totals:
        totals = _agree(self.engine, work, _run_share(self.spec, self.engine, work, self.execution))
        self.execution, self.oom_retries = totals.execution, self.oom_retries + totals.oom_retries
        is_finite = all(map(math.isfinite, [*totals.sums[:1], *totals.log_probs.values()]))
        if not is_finite and widened_for(self.engine, work.share, totals.execution, work.phase):
            return self._run(work)
        return totals


def _accumulate(spec: RunSpec, engine: Engine, work: _Pass, execution: Execution) -> Totals:
    """Gradient accumulation, on all ranks."""
    retries = 0
    while True:
        own = _run_share(spec, engine, work, execution)
        # Before any rank waits for another, each has sent all that it owes, whatever became of its share.
        engine.send_gradients()
        totals = _agree(engine, work, own)
        work = replace(work, is_redone=own.spoiled and own.execution == execution)
        execution, retries = own.execution, retries + totals.oom_retries
        if not totals.spoiled:
            return replace(totals, oom_retries=retries)
        engine.drop_gradients()


def _run_share(spec: RunSpec, engine: Engine, work: _Pass, execution: Execution) -> Totals:
    """On this rank alone, until it fits."""
    retries, has_tried_twice = 0, False
    while not isinstance(outcome := _attempt(spec, engine, work, execution), Totals):
        samples, size = len(outcome), positions(outcome, execution.batching)
        smaller = work.order.lower(execution, size, samples, trains=work.step is not None)
        where = f"{work.phase}, on {counted(samples, 'sample')} ({size:,} tokens)"
        if not engine.spec.recovers_in_place:
            raise restart_after(work.order, where, smaller, size)
        spoiled = engine.has_sent_gradients
        if not spoiled:
            # A backward that failed halfway has added to some gradients and not to others, so all of them go.
            engine.drop_gradients()
        engine.meter.release(thoroughly=True)
        if smaller is None and (has_tried_twice or work.is_redone):
            return Totals(execution, unfit_length=size)
        # With nothing left to give up, the cause may still have been another program's, and be over.
        smaller, has_tried_twice = smaller or execution, smaller is None
        change = change_in_words(work.order, execution, smaller)
        log.warning("Out of memory in %s. Retrying with %s.", where, change, extra=EVERY_RANK)
        execution, retries = smaller, retries + 1
        if spoiled or execution.placement != engine.placement:
            return Totals(execution, oom_retries=retries, spoiled=spoiled)
    return replace(outcome, oom_retries=retries)


def _attempt(spec: RunSpec, engine: Engine, work: _Pass, execution: Execution) -> Totals | list[Entry]:
    """After an OOM, the micro-batch that had it. Returning is what frees the memory: a traceback holds its tensors."""
    engine.network.configure(execution.recomputation, execution.loss_chunk)
    pieces = work.share.cut(execution.micro_tokens, execution.batching)
    stages = (pieces, []) if work.only_measures else (spec.objective.measured_first(pieces), pieces)
    measured, scored = stages if engine.spec.recovers_in_place else _in_step_with_others(engine, stages)
    totals, sums, piece = Totals(execution, micro_batches=len(pieces)), [], list[Entry]()
    try:
        for piece in measured:
            totals.log_probs |= _measure(engine, _load(work.share, piece, totals), work.share.read(piece))
        for number, piece in enumerate(scored):
            batch = _load(work.share, piece, totals)
            batch = spec.objective.annotated(batch, piece, work.share, totals.log_probs) if piece else batch
            batch = batch.to(engine.ranks.device)
            if work.step is None:
                sums.append(engine.evaluate(batch).sums)
            else:
                _seed_dropout(engine, seed_for(spec.settings.seed, work.step, engine.ranks.rank, number))
                engine.backward(batch, work.weight if piece else 0.0, is_last=number == len(pieces) - 1)
        if real := sums[: len(pieces)]:
            totals.sums = _added(torch.stack(real).tolist())
    except (RuntimeError, MemoryError) as error:
        if not is_oom(error):
            raise
        # If even a filler does not fit, the largest is to blame.
        return piece or (pieces[0] if pieces else [Entry(-1, 2, 1)])
    totals.padding = sum(positions(each, execution.batching) - sum(entry.length for entry in each) for each in pieces)
    return totals


def _in_step_with_others(engine: Engine, stages: Sequence[list[list[Entry]]]) -> list[list[list[Entry]]]:
    """Where each micro-batch runs collectives, a rank that has fewer adds empty ones."""
    most = map(max, zip(*engine.ranks.gather(list(map(len, stages))), strict=True))
    return [pieces + [[]] * (count - len(pieces)) for pieces, count in zip(stages, most, strict=True)]


def _load(share: RankShare, piece: list[Entry], totals: Totals) -> Batch:
    batch, digests = share.load(piece, totals.execution.batching) if piece else (filler(), {})
    totals.digests |= digests
    return batch


def _measure(engine: Engine, batch: Batch, documents: Sequence[Sample]) -> LogProbs:
    with engine.network.computing(document_log_probs):
        log_probs = engine.evaluate(batch.to(engine.ranks.device))
    return dict(zip(map(key_of, documents), log_probs.tolist(), strict=False))


def _agree(engine: Engine, work: _Pass, own: Totals) -> Totals:
    ranks = engine.ranks.gather(own)
    executions, unfit = [each.execution for each in ranks], [each.unfit_length for each in ranks if each.unfit_length]
    lowest = own.execution if len(set(executions)) == 1 else work.order.lowest(executions)
    if unfit or lowest.placement != engine.placement:
        # A rank whose share has fitted holds its gradients, and --halve-on-oom goes on with this engine.
        engine.drop_gradients()
        if unfit:
            raise too_long(work.order, max(unfit), work.phase)
        # The next probe's micro-batch is the most that the run will ever use, so it starts from the whole budget.
        raise OtherPlacementError(lowest.model_copy(update={"micro_tokens": work.order.budget}))
    totals = Totals(
        execution=lowest,
        sums=_added([each.sums for each in ranks if each.sums]),
        log_probs={key: value for each in ranks for key, value in each.log_probs.items()},
        padding=sum(each.padding for each in ranks),
        micro_batches=sum(each.micro_batches for each in ranks),
        oom_retries=sum(each.oom_retries for each in ranks),
        digests={number: digest for each in ranks for number, digest in each.digests.items()},
        spoiled=any(each.spoiled for each in ranks),
    )
    read = sum(len(each.digests) for each in ranks)
    assert totals.spoiled or read == len(totals.digests) == work.share.samples_on_all_ranks, "a sample was lost"
    return totals


def _added(rows: list[list[float]]) -> list[float]:
    return [sum(column) for column in zip(*rows, strict=True)]


def _seed_dropout(engine: Engine, seed: int) -> None:
    """This is why a checkpoint needs no generator state."""
    torch.default_generator.manual_seed(seed)
    if engine.ranks.device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _update(engine: Engine, work: _Pass, execution: Execution, lr: float) -> Update:
    try:
        return engine.step(lr)
    except (RuntimeError, MemoryError) as error:
        if not is_oom(error):
            raise
        # Some parameters have moved and some have not. That can be neither repeated nor saved.
        raise RestartNeededError(
            f"the optimizer's update of {work.phase}", work.order.next_placement(execution)
        ) from None


def _skip(spec: RunSpec, engine: Engine, step: Step) -> Update:
    engine.drop_gradients()
    log.warning("Step %d is skipped: its windows hold no target.", step.number)
    scale = engine.scaler.scale if engine.scaler else 1.0
    return Update([math.nan] * spec.objective.n_sums, math.nan, applied=False, loss_scale=scale)


def _advance(order: CostOrder, state: TrainState, step: Step, totals: Totals, update: Update, loss: float) -> None:
    state.cursor, state.val_loss, progress = step.after, None, state.progress
    progress.skipped_steps += not update.applied
    progress.oom_retries += totals.oom_retries
    progress.loss = loss if math.isfinite(loss) else None
    if totals.execution != progress.backoff.top:
        progress.backoff = next_backoff(order, progress.backoff, totals.execution)


def _health_after(health: Health, step: Step, loss: float, update: Update, sound: float) -> Health:
    """A skipped step or a spike in the loss begins a stretch of trouble, and a good step ends it."""
    start, level = step.first_position, health.loss_level
    usual = math.inf if level is None else max(level, sound)
    spiked = loss > max(_SPIKE_RATIO * usual, usual + _SPIKE_GAP)
    if update.applied and math.isfinite(loss) and not spiked:
        level = loss if level is None else _LEVEL_MEMORY * level + (1 - _LEVEL_MEMORY) * loss
        return Health(loss_level=level, last_step_start=start)
    # A step's loss judges the weights that the step before it made, so that one is under suspicion too.
    trouble = health.trouble or Trouble(first_step=step.number, skip_from=health.last_step_start)
    kinds = ["spiked" if update.applied and math.isfinite(loss) else "skipped"]
    if not update.applied and math.isfinite(loss) and update.loss_scale > 1:
        kinds.append("overflowed")
    trouble = trouble.model_copy(update={kind: getattr(trouble, kind) + 1 for kind in kinds})
    return Health(loss_level=level, last_step_start=start, trouble=trouble)
