"""Whether the numbers that a run was planned with follow from its settings."""

import math
from collections.abc import Iterator
from dataclasses import replace

from plimsoll.config.settings import ScheduleName
from plimsoll.plan.arithmetic import (
    CHECKPOINT_BYTES_PER_PARAMETER,
    HOURS_PER_DAY,
    how_many_fit,
    ideal_days,
    n_steps,
    split_batch,
)
from plimsoll.plan.doctor.case import Case, Finding, Note, UnknownFactsError
from plimsoll.plan.schedule import Schedule

# People round what they write down, and so do logs.
_ROUNDING = 0.01
_SHAPES: dict[str | None, ScheduleName] = {"linear": "linear", "cosine": "cosine", "constant": "constant"}


def effective_batch(case: Case) -> Iterator[Finding | Note]:
    """A wrong accumulation and the wrong step count that follows from it are one fault."""
    try:
        miscount = _step_count(case) if case.facts.planned_total_steps is not None else None
    except UnknownFactsError:
        if case.facts.target_effective_batch and (mismatch := _accumulation(case)):
            yield mismatch
        raise
    has_only_a_count = case.facts.planned_total_steps is not None and case.facts.target_effective_batch is None
    mismatch = None if has_only_a_count else _accumulation(case)
    if miscount and mismatch:
        yield replace(
            miscount,
            evidence=f"{mismatch.evidence}; {miscount.evidence}",
            arithmetic=f"{mismatch.arithmetic}; {miscount.arithmetic}",
            fix={**mismatch.fix, **miscount.fix},
        )
    elif finding := miscount or mismatch:
        yield finding


def _accumulation(case: Case) -> Finding | None:
    target, given, accum, _ = case.need(
        "target_effective_batch", "per_device_batch_size", "grad_accum_steps", "world_size"
    )
    ranks, effective = case.data_ranks(), given * case.data_ranks() * accum
    if _effective_batch(case) == target:
        return None
    evidence = (
        f"{case.says('per_device_batch_size', 'grad_accum_steps')} on {ranks} ranks make {effective} samples a step, "
        f"against {case.says('target_effective_batch')}"
    )
    reachable = _samples_per_step(case)
    batch, accum = split_batch(reachable, ranks, case.mended.per_device_batch_size or given) or (given, accum)
    arithmetic = f"{batch} x {ranks} ranks x {accum} = {reachable}"
    if reachable != target:
        arithmetic = f"{target} samples cannot be dealt evenly to {ranks} ranks, but {arithmetic}"
    fix = {"per_device_batch_size": batch, "grad_accum_steps": accum, "target_effective_batch": reachable}
    return Finding("EFFECTIVE_BATCH_MISMATCH", evidence, arithmetic, fix, {"effective_batch": effective})


def _effective_batch(case: Case) -> int:
    case.need("per_device_batch_size", "grad_accum_steps", "world_size")
    return (case.mended.per_device_batch_size or 1) * (case.mended.grad_accum_steps or 1) * case.data_ranks()


def _samples_per_step(case: Case) -> int:
    """The target, or the nearest to it that the ranks can make."""
    target = case.facts.target_effective_batch
    if target is None:
        return _effective_batch(case)
    if case.facts.world_size is None or target % case.data_ranks() == 0:
        return target
    unit = (case.mended.per_device_batch_size or 1) * case.data_ranks()
    return max(1, round(target / unit)) * unit


def _true_steps(case: Case) -> tuple[int, int, str, dict[str, float]]:
    """The steps; the fewer that dropping short batches leaves; the arithmetic; and its numbers."""
    if tokens := case.facts.total_tokens:
        size = case.facts.batch_tokens or _samples_per_step(case) * case.need("seq_len")[0]
        steps = n_steps(tokens, size)
        return steps, tokens // size, f"{tokens:,} tokens / {size:,} a step = {steps:,} steps", {}
    (examples, epochs), size = case.need("dataset_examples", "epochs"), _samples_per_step(case)
    per_epoch = n_steps(examples, size)
    steps = math.ceil(round(per_epoch * epochs, 6))
    arithmetic = f"{examples:,} examples / {size} = {per_epoch:,} steps an epoch, x {epochs:g} epochs = {steps:,}"
    return steps, math.floor(examples // size * epochs), arithmetic, {"steps_per_epoch": per_epoch}


def _step_count(case: Case) -> Finding | None:
    facts, planned = case.facts, case.need("planned_total_steps")[0]
    steps, fewest, arithmetic, work = _true_steps(case)
    if fewest <= planned <= steps:
        return None
    evidence, fix = case.says("planned_total_steps"), {"planned_total_steps": steps}
    schedule = _schedule(case, facts.total_steps or steps)
    if facts.audit_step is None or schedule is None:
        return Finding("ACCUM_AND_TOTAL_STEPS", evidence, arithmetic, fix, work)
    rate, derivation = _rate_after(schedule, facts.audit_step)
    return Finding(
        "ACCUM_STEPS_AND_LR",
        evidence,
        f"{arithmetic}; {derivation}",
        {**fix, "current_learning_rate": rate},
        work | {"audit_step": facts.audit_step},
    )


def rate_at_step(case: Case) -> Iterator[Finding | Note]:
    facts, seen = case.facts, case.mended.current_learning_rate
    seen = case.log.audited_rate if seen is None else seen
    step = case.need("audit_step", "learning_rate", "schedule", *["current_learning_rate"] * (seen is None))[0]
    assert seen is not None
    total = facts.total_steps or case.mended.planned_total_steps
    total = total or (
        _true_steps(case)[0] if facts.dataset_examples or facts.total_tokens else case.need("total_steps")[0]
    )
    schedule = _schedule(case, total)
    if schedule is None:
        yield Note("The rate is not checked: the schedule is not linear, cosine or constant.")
        return
    # Trainers differ on whether they log the rate before or after the step.
    near = [_rate_after(schedule, each)[0] for each in (max(0, step - 1), step, step + 1)]
    if not min(near) * (1 - _ROUNDING) <= seen <= max(near) * (1 + _ROUNDING):
        rate, derivation = _rate_after(schedule, step)
        evidence = f"the rate at step {step} is {seen:g}"
        yield Finding(
            "LR_VALUE_AT_STEP", evidence, derivation, {"current_learning_rate": rate}, {"step_fraction": step / total}
        )


def _schedule(case: Case, total: int) -> Schedule | None:
    facts = case.facts
    if facts.learning_rate is None or facts.schedule not in _SHAPES:
        return None
    warmup = facts.warmup_steps or facts.warmup_ratio or 0
    warmup_steps = min(total, math.ceil(warmup if warmup >= 1 else round(warmup * total, 6)))
    decay_steps = 0 if facts.schedule == "constant" else total - warmup_steps
    return Schedule(_SHAPES[facts.schedule], facts.learning_rate, facts.min_lr, total, warmup_steps, decay_steps)


def _rate_after(schedule: Schedule, step: int) -> tuple[float, str]:
    rate = float(f"{schedule.rate_after(step):.12g}")
    return rate, f"after {step:,} of {schedule.total_steps:,} steps ({schedule}) the rate is {rate:.6g}"


def training_time(case: Case) -> Iterator[Finding | Note]:
    facts = case.facts
    planned, speed, ranks = case.need("planned_time_hours", "tokens_per_sec_per_gpu", "world_size")
    tokens, product, work = _tokens_computed(case)
    hours = ideal_days(tokens, speed, ranks) * HOURS_PER_DAY
    if not math.isclose(planned, hours, rel_tol=_ROUNDING):
        yield Finding(
            "PACKED_TRAINING_TIME" if facts.packing else "TRAINING_TIME_ESTIMATE",
            case.says("planned_time_hours"),
            f"{product}{tokens:,.0f} tokens, / ({speed:,g} a second x {ranks} GPUs) = {hours:.4g} hours",
            {"planned_time_hours": float(f"{hours:.12g}")},
            work,
        )


def _tokens_computed(case: Case) -> tuple[float, str, dict[str, float]]:
    facts = case.facts
    if facts.total_tokens:
        return facts.total_tokens, "", {"total_tokens": facts.total_tokens}
    examples, epochs, length = case.need("dataset_examples", "epochs", "avg_len" if facts.packing else "seq_len")
    tokens = examples * length * epochs
    work = {"total_real_tokens" if facts.packing else "total_tokens": tokens}
    if facts.packing and facts.seq_len:
        work["total_padded_tokens"] = examples * facts.seq_len * epochs
    kind = "real tokens, since packing computes no padding," if facts.packing else "tokens"
    return tokens, f"{examples:,} examples x {length:g} {kind} x {epochs:g} epochs = ", work


def checkpoint_retention(case: Case) -> Iterator[Finding | Note]:
    size, derivation = case.facts.checkpoint_size_gb, ""
    kept, disk, *billions = case.need(
        "max_checkpoints_to_keep", "checkpoint_disk_budget_gb", *["params_billions"] * (not size)
    )
    if not size:
        size = billions[0] * CHECKPOINT_BYTES_PER_PARAMETER
        derivation = f"{billions[0]:g}B parameters x {CHECKPOINT_BYTES_PER_PARAMETER} bytes (the textbook's figure); "
    fitting = how_many_fit(disk, size)
    if kept > fitting:
        yield Finding(
            "CHECKPOINT_RETENTION_LIMIT",
            f"{case.says('max_checkpoints_to_keep')} takes {kept * size:,g} GB of {disk:,g} GB",
            f"{derivation}{disk:g} GB / {size:g} GB holds {fitting}",
            {"max_checkpoints_to_keep": fitting} if fitting else {},
            {"checkpoint_size_gb": size},
            advice="" if fitting else "Not one checkpoint fits: the run needs a larger disk.",
        )


def shard_per_rank(case: Case) -> Iterator[Finding | Note]:
    facts = case.facts
    has_only_sizes = facts.shard_size_gb is not None and facts.examples_per_rank is None
    case.need("world_size", *(["dataset_size_gb"] if has_only_sizes else ["examples_per_rank", "dataset_examples"]))
    ranks, fix, steps = case.data_ranks(), dict[str, object](), []
    if facts.dataset_examples and (facts.examples_per_rank or 0) > (share := n_steps(facts.dataset_examples, ranks)):
        fix["examples_per_rank"] = share
        steps.append(f"{facts.dataset_examples:,} examples / {ranks} ranks = {share:,}")
    if facts.dataset_size_gb and (facts.shard_size_gb or 0) > (size := facts.dataset_size_gb / ranks) * (1 + _ROUNDING):
        fix["shard_size_gb"] = size
        steps.append(f"{facts.dataset_size_gb:g} GB / {ranks} ranks = {size:g} GB")
    if fix:
        yield Finding("SHARD_SIZE_PER_RANK", case.says(*fix), "; ".join(steps), fix)
