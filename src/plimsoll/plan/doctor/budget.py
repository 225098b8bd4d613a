"""Where one GPU's memory goes, by the textbook's figures. All sizes are in GB."""

from dataclasses import dataclass, field, replace
from typing import Self

from plimsoll.plan.arithmetic import (
    CHECKPOINTED_SHARE,
    OPTIMIZER_STATE_BYTES,
    how_many_fit,
    textbook_bytes_per_parameter,
)
from plimsoll.plan.doctor.case import Case
from plimsoll.plan.doctor.dialects import PLIMSOLL
from plimsoll.plan.doctor.facts import Facts
from plimsoll.plan.gpus import find_gpu


@dataclass(frozen=True)
class Budget:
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
