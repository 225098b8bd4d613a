"""Whether the batch fits in a GPU, by the textbook's figures. All sizes are in GB."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from plimsoll.plan.arithmetic import (
    CHECKPOINTED_SHARE,
    OPTIMIZER_STATE_BYTES,
    how_many_fit,
    split_batch,
    textbook_bytes_per_parameter,
)
from plimsoll.plan.doctor.case import Case, Finding, Note, UnknownFactsError
from plimsoll.plan.doctor.facts import PLIMSOLL, Facts
from plimsoll.plan.doctor.symptoms import Sign
from plimsoll.plan.gpus import find_gpu

_MOSTLY = 0.8
_NEEDS_CHECKPOINTING = "ACTIVATION_MEMORY_NO_CHECKPOINTING"


@dataclass(frozen=True)
class GpuMemory:
    capacity: float
    per_sample: float | None
    fixed: float
    code: str = "OOM_BATCH_TOO_LARGE"
    """The code of a batch that is too large, which tells how the fixed part was found."""
    derivation: str = ""
    derived: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, case: Case, zero_stage: int) -> Self:
        facts = case.facts
        # The textbook's bytes are those of a model that is all trained, and all on the GPU.
        is_plain = not (facts.uses_adapters or facts.offload) and (facts.optimizer or "adamw") in OPTIMIZER_STATE_BYTES
        # Nor are they those of Plimsoll's engines, for which there are the probe and `plimsoll plan`.
        is_plain = is_plain and case.config.dialect is not PLIMSOLL
        source = "params_billions" if facts.fixed_memory_gb is None and is_plain else "fixed_memory_gb"
        amount = case.need(source, *["gpu_memory_gb"] * (not capacity_of(facts)))[0]
        budget = cls(capacity_of(facts) or 0, per_sample_of(facts), amount)
        return budget._derive(case, amount, zero_stage) if source == "params_billions" else budget

    def _derive(self, case: Case, billions: float, zero_stage: int) -> Self:
        optimizer, split = case.facts.optimizer or "adamw", case.facts.model_split
        ranks, share = case.data_ranks() if zero_stage else 1, billions / split
        each = textbook_bytes_per_parameter(optimizer, zero_stage, ranks)
        derived, how = {"bytes_per_param": textbook_bytes_per_parameter(optimizer, 0, 1)}, optimizer
        code = "BATCH_FROM_MEMORY_COMPONENTS" if optimizer == "adamw" else "OPTIMIZER_MEMORY_BATCH"
        if zero_stage:
            code, how = "ZERO_SHARDED_BATCH_SIZE", f"{how} under ZeRO-{zero_stage} on {ranks} ranks"
            derived["bytes_per_param_per_rank"] = each
        if split > 1:
            code, how = "PARALLEL_SHARDED_BATCH", f"{how}, with the model split {split} ways"
            derived["params_per_rank_billions"] = share
        derivation = f"{share:g}B parameters x {each:g} bytes (the textbook's figure for {how}) = {share * each:g} GB; "
        return replace(self, fixed=share * each, code=code, derivation=derivation, derived=derived)

    @property
    def largest_batch(self) -> int | None:
        """`None` if that depends on activations that are not known."""
        if self.fixed >= self.capacity:
            return 0
        return None if self.per_sample is None else how_many_fit(self.capacity - self.fixed, self.per_sample)

    @property
    def checkpointed(self) -> Self:
        return replace(self, per_sample=self.per_sample and self.per_sample * CHECKPOINTED_SHARE)

    @property
    def work(self) -> dict[str, float]:
        numbers = {
            "fixed_memory_gb": self.fixed,
            "remaining_memory_gb": self.capacity - self.fixed,
            "activation_per_sample_gb": self.per_sample,
            "max_per_device_batch": self.largest_batch,
        }
        return self.derived | {name: value for name, value in numbers.items() if value is not None}

    def __str__(self) -> str:
        room = f"{self.capacity:g} GB - {self.fixed:g} GB fixed"
        if self.per_sample is None or self.fixed >= self.capacity:
            return f"{self.derivation}{room} leaves {self.capacity - self.fixed:g} GB"
        return f"{self.derivation}({room}) / {self.per_sample:g} GB a sample holds a batch of {self.largest_batch}"


def capacity_of(facts: Facts) -> float | None:
    gpu = find_gpu(facts.gpu_name or "")
    return facts.gpu_memory_gb or (gpu.memory_gb if gpu else None)


def per_sample_of(facts: Facts) -> float | None:
    if whole := facts.activation_gb_per_sample_uncheckpointed:
        return whole * (CHECKPOINTED_SHARE if facts.gradient_checkpointing else 1)
    return facts.activation_gb_per_sample


def batch_fits(case: Case) -> Iterator[Finding | Note]:
    ran_out = Sign.OUT_OF_MEMORY in case.log.signs
    try:
        budget = GpuMemory.of(case, case.facts.zero_stage)
        result = _when_no_sample_fits(case, budget) if budget.largest_batch == 0 else _when_one_fits(case, budget)
    except UnknownFactsError:
        if ran_out:
            yield _from_the_log_alone(case)
        raise
    if result is not None:
        yield result
    elif ran_out:
        yield _from_the_log_alone(case)
        yield Note(f"By the config's figures the batch fits, so one is too low, or the GPU is shared: {budget}.")


def recovered_ooms(case: Case) -> Iterator[Finding | Note]:
    if count := case.log.recovered_ooms:
        yield Note(f"Training went on after running out of memory ({count} in all). Smaller micro-batches avoid that.")


def _finding(case: Case, budget: GpuMemory, fix: Mapping[str, object], advice: str = "") -> Finding:
    evidence = f"the model and its optimizer need {budget.fixed:g} GB of {budget.capacity:g} GB"
    if budget.per_sample and (batch := case.facts.per_device_batch_size):
        needed = budget.fixed + budget.per_sample * batch
        evidence = f"{case.says('per_device_batch_size')} needs {needed:g} GB of {budget.capacity:g} GB"
    return Finding(budget.code, evidence + case.quoting(Sign.OUT_OF_MEMORY), str(budget), fix, budget.work, advice)


def _when_one_fits(case: Case, budget: GpuMemory) -> Finding | None:
    facts, target = case.facts, case.facts.target_effective_batch
    batch = case.need("per_device_batch_size", *["activation_gb_per_sample"] * (not budget.per_sample))[0]
    largest = min(batch, budget.largest_batch or 0)
    split = split_batch(target, case.data_ranks(), largest) if target and facts.world_size else None
    if split is None or facts.grad_accum_steps is None:
        advice = "More accumulation keeps the effective batch."
        return _finding(case, budget, {"per_device_batch_size": largest}, advice) if largest < batch else None
    effective = batch * case.data_ranks() * facts.grad_accum_steps
    finding = _finding(case, budget, {"per_device_batch_size": split[0], "grad_accum_steps": split[1]})
    if facts.gradient_checkpointing and effective != target:
        return replace(
            finding,
            code="CHECKPOINTED_BATCH_AND_ACCUM",
            evidence=f"{effective} samples a step miss {case.says('target_effective_batch')}; {finding.evidence}",
            arithmetic=f"with checkpointing, {budget}; {split[0]} x {case.data_ranks()} ranks x {split[1]} = {target}",
        )
    if largest == batch:
        return None
    # An accumulation that was wrong already is a fault of its own, which a later rule reports.
    return finding if effective == target else replace(finding, fix={"per_device_batch_size": split[0]})


def _when_no_sample_fits(case: Case, budget: GpuMemory) -> Finding | Note:
    facts, is_single = case.facts, case.facts.per_device_batch_size == 1
    is_mostly_activations = (budget.per_sample or 0) > _MOSTLY * budget.capacity and budget.fixed < budget.capacity
    would_fit = bool(budget.checkpointed.largest_batch)
    if not facts.gradient_checkpointing and (would_fit or is_mostly_activations):
        advice = "" if would_fit else "Even that is not enough: shorten the samples too."
        return replace(
            _finding(case, budget, _single_samples(case) | {"gradient_checkpointing": True}, advice),
            code=_NEEDS_CHECKPOINTING if is_single and is_mostly_activations else budget.code,
            arithmetic=f"{budget}; checkpointing leaves {budget.checkpointed.per_sample:g} GB of a sample",
        )
    if would_fit and facts.activation_gb_per_sample_uncheckpointed is None:
        doubt = f"One sample fits only if {case.says('activation_gb_per_sample')} was measured without checkpointing."
        return Note(doubt) if is_single else _finding(case, budget, _single_samples(case), doubt)
    return _with_more_sharding(case, budget)


def _single_samples(case: Case) -> dict[str, object]:
    facts = case.facts
    fix: dict[str, object] = {"per_device_batch_size": 1}
    if facts.target_effective_batch and facts.grad_accum_steps and facts.per_device_batch_size:
        fix["grad_accum_steps"] = facts.grad_accum_steps * facts.per_device_batch_size
    return fix


def _with_more_sharding(case: Case, budget: GpuMemory) -> Finding:
    for stage in range(case.facts.zero_stage + 1, 4) if case.facts.world_size else ():
        sharded = GpuMemory.of(case, stage)
        if sharded.largest_batch != 0:
            is_known = sharded.largest_batch and case.facts.per_device_batch_size
            smaller = _when_one_fits(case, sharded) if is_known else None
            finding = _finding(case, budget, {"zero_stage": stage, **(smaller.fix if smaller else {})})
            return replace(finding, arithmetic=f"{budget}; but {sharded}")
    return _finding(case, budget, {}, "No batch fits. Use more or larger GPUs, a lighter optimizer, or adapters.")


def _from_the_log_alone(case: Case) -> Finding | Note:
    facts, batch = case.facts, case.facts.per_device_batch_size
    evidence = case.says("per_device_batch_size") + case.quoting(Sign.OUT_OF_MEMORY)
    if batch is not None and batch > 1:
        smaller = next(size for size in range(batch // 2, 0, -1) if batch % size == 0)
        fix = {"per_device_batch_size": smaller, "grad_accum_steps": (facts.grad_accum_steps or 1) * batch // smaller}
        arithmetic = f"no figures tell what fits; {smaller} is the next smaller batch that keeps the effective batch"
        return Finding("OOM_BATCH_TOO_LARGE", evidence, arithmetic, fix)
    share = _share_of_activations(case)
    # Plimsoll has tried it by itself, unless that was forbidden.
    tries_it = case.config.dialect is PLIMSOLL and facts.gradient_checkpointing is None
    if batch == 1 and not (facts.gradient_checkpointing or tries_it) and (share is None or share > _MOSTLY):
        measured = "no figures give the activations' share" if share is None else f"activations take {share:.0%}"
        arithmetic = f"one sample does not fit, and {measured}; checkpointing leaves a quarter of them"
        return Finding(_NEEDS_CHECKPOINTING, evidence, arithmetic, {"gradient_checkpointing": True})
    line = case.log.signs[Sign.OUT_OF_MEMORY]
    return Note(f'The run ran out of memory, and no smaller batch is known: "{line}"', is_warning=True)


def _share_of_activations(case: Case) -> float | None:
    amount, unit = case.log.activations or (per_sample_of(case.facts), "gb")
    whole = 100 if unit == "%" else capacity_of(case.facts)
    return amount / whole if amount and whole else None
