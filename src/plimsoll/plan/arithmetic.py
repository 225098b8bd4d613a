"""Steps, FLOPs, days and bytes, from bare numbers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from plimsoll.config.settings import EngineName, Precision
from plimsoll.config.units import FP32_BYTES

TOKENS_PER_PARAMETER = 25
NF4_BYTES = 0.516
"""Four bits, and their share of the scales, which are quantized too."""
GB = 10**9
SECONDS_PER_HOUR, HOURS_PER_DAY = 3600, 24

# The textbook's figures for mixed precision, which stand in where the trainer is not Plimsoll's own.
OPTIMIZER_STATE_BYTES = {"adamw": 8, "sgd": 4, "muon": 4, "adamw_8bit": 2, "adafactor": 0}
CHECKPOINT_BYTES_PER_PARAMETER = 16
CHECKPOINTED_SHARE = 0.25
"""What activation checkpointing leaves of the activations."""


def n_steps(tokens: float, batch_tokens: float) -> int:
    """The steps that cover `tokens`. The last may be short."""
    return int(-(-tokens // batch_tokens))


def train_flops(n_params: float, tokens: float) -> float:
    """6ND: each parameter and token takes two operations forward, and four backward."""
    return 6 * n_params * tokens


def ideal_days(tokens: float, tokens_per_sec_per_gpu: float, n_gpus: int) -> float:
    """The length of a run that never stops, saves or slows down."""
    return tokens / (tokens_per_sec_per_gpu * n_gpus) / (SECONDS_PER_HOUR * HOURS_PER_DAY)


def gpu_days(segments: Iterable[tuple[float, float]]) -> float:
    """Each segment is a pair of days and GPUs."""
    return sum(days * gpus for days, gpus in segments)


def cost_usd(gpu_days: float, price_per_gpu_hour: float) -> float:
    return gpu_days * HOURS_PER_DAY * price_per_gpu_hour


def how_many_fit(room: float, each: float) -> int:
    # In binary, 0.3 / 0.1 falls just short of 3.
    return max(0, math.floor(room / each + 1e-9))


def split_batch(effective: int, ranks: int, largest: int) -> tuple[int, int] | None:
    """The largest per-device batch up to `largest`, and the accumulation, that give exactly `effective` samples."""
    share, remainder = divmod(effective, ranks)
    if remainder:
        return None
    batch = next(size for size in range(min(largest, share), 0, -1) if share % size == 0)
    return batch, share // batch


def textbook_bytes_per_parameter(optimizer: str, zero_stage: int, ranks: int) -> float:
    """Weights 2, gradients 2, master copy 4, and the optimizer's state. Each ZeRO stage shards more of those."""
    state = OPTIMIZER_STATE_BYTES[optimizer]
    whole = 2 + 2 + FP32_BYTES + state
    sharded = (0, state, state + 2, whole)[zero_stage]
    return whole - sharded + sharded / ranks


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
        # In half precision it computes with a resident 16-bit copy of the fp32 masters.
        copy = 0 if precision == "fp32" else full // 2
        return ModelState(weights=full + copy, gradients=full, optimizer_state=optimizer_bytes)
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
