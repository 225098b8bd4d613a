"""Whether the batch fits in a GPU, by the textbook's figures."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from plimsoll.plan.arithmetic import (
    CHECKPOINTED_SHARE,
    OPTIMIZER_STATE_BYTES,
    how_many_fit,
    split_batch,
    textbook_bytes_per_parameter,
)
from plimsoll.plan.doctor.case import Case, Finding, Note, UnknownFactsError
from plimsoll.plan.doctor.facts import Facts
from plimsoll.plan.doctor.logs import Sign
from plimsoll.plan.gpus import find_gpu

_MOSTLY = 0.8


@dataclass(frozen=True)
class _Budget:
    """One GPU's memory, in GB."""

    capacity: float
    fixed: float
    per_sample: float
    code: str
    """Named after how the fixed part was found."""
    derivation: str
    work: dict[str, float]

    @property
    def largest_batch(self) -> int:
        return how_many_fit(self.capacity - self.fixed, self.per_sample)

    @property
    def checkpointed(self) -> "_Budget":
        return replace(self, per_sample=self.per_sample * CHECKPOINTED_SHARE)

    def __str__(self) -> str:
        division = f"({self.capacity:g} GB - {self.fixed:g} GB fixed) / {self.per_sample:g} GB a sample"
        return f"{self.derivation}{division} holds a batch of {self.largest_batch}"

    def finding(self, case: Case, fix: dict[str, object], advice: str = "") -> Finding:
        needed = self.fixed + self.per_sample * case.need("per_device_batch_size")[0]
        evidence = f"{case.says('per_device_batch_size')} needs {needed:g} GB of {self.capacity:g} GB"
        work = self.work | {
            "fixed_memory_gb": self.fixed,
            "remaining_memory_gb": self.capacity - self.fixed,
            "activation_per_sample_gb": self.per_sample,
            "max_per_device_batch": self.largest_batch,
        }
        return Finding(self.code, evidence + case.quoting(Sign.OUT_OF_MEMORY), str(self), fix, work, advice)


def batch_fits(case: Case) -> Iterator[Finding | Note]:
    ran_out = Sign.OUT_OF_MEMORY in case.log.signs
    try:
        budget = _budget(case)
    except UnknownFactsError:
        if ran_out:
            yield _from_the_log_alone(case)
        raise
    if budget.largest_batch == 0:
        yield _when_no_sample_fits(case, budget)
    elif finding := _when_a_sample_fits(case, budget):
        yield finding
    elif ran_out:
        yield Note(f"The run ran out of memory although {budget}: a figure is too low, or the GPU is shared.", True)


def recovered_ooms(case: Case) -> Iterator[Finding | Note]:
    if count := case.log.recovered_ooms:
        yield Note(f"Training went on after running out of memory ({count} in all). Smaller micro-batches avoid that.")


def _budget(case: Case) -> _Budget:
    facts = case.facts
    capacity, per_sample = _capacity(facts), facts.activation_gb_per_sample
    if whole := facts.activation_gb_per_sample_uncheckpointed:
        per_sample = whole * (CHECKPOINTED_SHARE if facts.gradient_checkpointing else 1)
    needed = [
        "per_device_batch_size",
        *["gpu_memory_gb"] * (not capacity),
        *["activation_gb_per_sample"] * (not per_sample),
    ]
    # The textbook's bytes are those of a model that is all trained, and all on the GPU.
    is_derivable = (facts.optimizer or "adamw") in OPTIMIZER_STATE_BYTES and not (facts.uses_adapters or facts.offload)
    is_derived = facts.fixed_memory_gb is None and is_derivable
    fixed = case.need("params_billions" if is_derived else "fixed_memory_gb", *needed)[0]
    assert capacity and per_sample
    if is_derived:
        return _derived_budget(case, capacity, fixed, per_sample)
    return _Budget(capacity, fixed, per_sample, "OOM_BATCH_TOO_LARGE", "", {})


def _capacity(facts: Facts) -> float | None:
    gpu = find_gpu(facts.gpu_name or "")
    return facts.gpu_memory_gb or (gpu.memory_gb if gpu else None)


def _derived_budget(case: Case, capacity: float, billions: float, per_sample: float) -> _Budget:
    facts, optimizer = case.facts, case.facts.optimizer or "adamw"
    ranks, share = case.data_ranks() if facts.zero_stage else 1, billions / facts.model_split
    each = textbook_bytes_per_parameter(optimizer, facts.zero_stage, ranks)
    work, how = {"bytes_per_param": textbook_bytes_per_parameter(optimizer, 0, 1)}, optimizer
    code = "BATCH_FROM_MEMORY_COMPONENTS" if optimizer == "adamw" else "OPTIMIZER_MEMORY_BATCH"
    if facts.zero_stage:
        code, how = "ZERO_SHARDED_BATCH_SIZE", f"{how} under ZeRO-{facts.zero_stage} on {ranks} ranks"
        work["bytes_per_param_per_rank"] = each
    if facts.model_split > 1:
        code, how = "PARALLEL_SHARDED_BATCH", f"{how}, with the model split {facts.model_split} ways"
        work["params_per_rank_billions"] = share
    derivation = f"{share:g}B parameters x {each:g} bytes (the textbook's figure for {how}) = {share * each:g} GB; "
    return _Budget(capacity, share * each, per_sample, code, derivation, work)


def _when_a_sample_fits(case: Case, budget: _Budget) -> Finding | None:
    facts, batch = case.facts, case.need("per_device_batch_size")[0]
    largest, target = min(batch, budget.largest_batch), facts.target_effective_batch
    ranks = case.data_ranks() if facts.world_size else None
    split = split_batch(target, ranks, largest) if target and ranks else None
    if split is None or ranks is None or facts.grad_accum_steps is None:
        advice = "More accumulation keeps the effective batch."
        return budget.finding(case, {"per_device_batch_size": largest}, advice) if largest < batch else None
    effective = batch * ranks * facts.grad_accum_steps
    fix: dict[str, object] = {"per_device_batch_size": split[0], "grad_accum_steps": split[1]}
    if facts.gradient_checkpointing and effective != target:
        finding = budget.finding(case, fix)
        return replace(
            finding,
            code="CHECKPOINTED_BATCH_AND_ACCUM",
            evidence=f"{effective} samples a step miss {case.says('target_effective_batch')}; {finding.evidence}",
            arithmetic=f"with checkpointing, {budget}; {split[0]} x {ranks} ranks x {split[1]} = {target}",
        )
    if largest == batch:
        return None
    # An accumulation that was wrong already is a fault of its own, which a later rule reports.
    return budget.finding(case, fix if effective == target else {"per_device_batch_size": split[0]})


def _when_no_sample_fits(case: Case, budget: _Budget) -> Finding | Note:
    facts, batch = case.facts, case.need("per_device_batch_size")[0]
    is_mostly_activations = budget.per_sample > _MOSTLY * budget.capacity
    would_fit = budget.checkpointed.largest_batch > 0
    fix = _single_samples(case)
    if not facts.gradient_checkpointing and (would_fit or is_mostly_activations):
        advice = "" if would_fit else "Even that is not enough: shorten the samples too."
        finding = budget.finding(case, fix | {"gradient_checkpointing": True}, advice)
        return replace(
            finding,
            code="ACTIVATION_MEMORY_NO_CHECKPOINTING" if batch == 1 and is_mostly_activations else finding.code,
            arithmetic=f"{budget}; checkpointing leaves {budget.checkpointed.per_sample:g} GB of a sample",
        )
    if would_fit and facts.activation_gb_per_sample_uncheckpointed is None:
        doubt = f"One sample fits only if {case.says('activation_gb_per_sample')} was measured without checkpointing."
        return Note(doubt) if batch == 1 else budget.finding(case, fix, doubt)
    return _with_more_sharding(case, budget)


def _single_samples(case: Case) -> dict[str, object]:
    fix: dict[str, object] = {"per_device_batch_size": 1}
    if case.facts.target_effective_batch and case.facts.grad_accum_steps:
        fix["grad_accum_steps"] = case.facts.grad_accum_steps * case.need("per_device_batch_size")[0]
    return fix


def _with_more_sharding(case: Case, budget: _Budget) -> Finding:
    facts = case.facts
    for stage in range(facts.zero_stage + 1, 4) if facts.world_size and facts.fixed_memory_gb is None else ():
        sharded_facts = facts.model_copy(update={"zero_stage": stage})
        sharded_case = replace(case, config=replace(case.config, facts=sharded_facts))
        if (sharded := _budget(sharded_case)).largest_batch:
            smaller = _when_a_sample_fits(sharded_case, sharded)
            finding = budget.finding(case, {"zero_stage": stage, **(smaller.fix if smaller else {})})
            return replace(finding, arithmetic=f"{budget}; but {sharded}")
    return budget.finding(case, {}, "No batch fits. Use more or larger GPUs, a lighter optimizer, or adapters.")


def _from_the_log_alone(case: Case) -> Finding | Note:
    facts, batch = case.facts, case.facts.per_device_batch_size
    evidence = case.says("per_device_batch_size") + case.quoting(Sign.OUT_OF_MEMORY)
    if batch is not None and batch > 1:
        smaller = next(size for size in range(batch // 2, 0, -1) if batch % size == 0)
        fix = {"per_device_batch_size": smaller, "grad_accum_steps": (facts.grad_accum_steps or 1) * batch // smaller}
        arithmetic = "none, for lack of memory figures: this is the next smaller batch that keeps the effective batch"
        return Finding("OOM_BATCH_TOO_LARGE", evidence, arithmetic, fix)
    share = _share_of_activations(case)
    if batch == 1 and not facts.gradient_checkpointing and (share is None or share > _MOSTLY):
        measured = "no figures give the activations' share" if share is None else f"activations are {share:.0%} of it"
        arithmetic = f"one sample does not fit in memory, and {measured}; checkpointing leaves a quarter of them"
        return Finding("ACTIVATION_MEMORY_NO_CHECKPOINTING", evidence, arithmetic, {"gradient_checkpointing": True})
    return Note(
        f'The run ran out of memory, and no smaller batch is known: "{case.log.signs[Sign.OUT_OF_MEMORY]}"', True
    )


def _share_of_activations(case: Case) -> float | None:
    if case.log.activations is None:
        return None
    (amount, unit), capacity = case.log.activations, _capacity(case.facts)
    return amount / 100 if unit == "%" else amount / capacity if capacity else None
