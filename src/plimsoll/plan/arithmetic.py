"""Steps, FLOPs and bytes, from bare numbers."""

from dataclasses import dataclass

from plimsoll.config.settings import EngineName, Precision

TOKENS_PER_PARAMETER = 25
FP32_BYTES = 4


def n_steps(tokens: int, batch_tokens: int) -> int:
    return -(-tokens // batch_tokens)


def train_flops(n_params: int, tokens: int) -> int:
    return 6 * n_params * tokens


@dataclass(frozen=True)
class ModelState:
    """The bytes that one rank holds for the whole run, whatever the batch."""

    weights: int
    gradients: int
    optimizer_state: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer_state


def model_state(
    n_params: int, optimizer_bytes: int, engine: EngineName, precision: Precision, world_size: int, offload: bool
) -> ModelState:
    """What an engine keeps on the device. `optimizer_bytes` is the optimizer's state for the whole model."""
    full = FP32_BYTES * n_params
    if engine == "ddp":
        return ModelState(weights=full, gradients=full, optimizer_state=optimizer_bytes)
    # ZeRO computes with a copy of the weights in the run's precision, and shards the fp32 masters.
    working = full if precision == "fp32" else full // 2
    shard = 0 if offload else full // world_size
    if engine == "zero3":
        working = 0 if offload else working // world_size
    return ModelState(
        weights=working + shard,
        gradients=full if engine == "zero1" else shard,
        optimizer_state=0 if offload else optimizer_bytes // world_size,
    )
