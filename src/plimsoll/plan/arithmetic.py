"""Steps, FLOPs, days and bytes, from bare numbers."""

import math
from collections.abc import Iterable

from plimsoll.config.units import FP32_BYTES
from plimsoll.engine.specs import OPTIMIZERS

TOKENS_PER_PARAMETER = 25
NF4_BYTES = 0.516
"""Four bits, and their share of the scales, which are quantized too."""
FLOPS_PER_MULTIPLICATION = 2
"""Each comes with an addition."""
GB = 10**9
SECONDS_PER_HOUR, HOURS_PER_DAY = 3600, 24

# The textbook's figures for mixed precision, which stand in where the trainer is not Plimsoll's own.
OPTIMIZER_STATE_BYTES = {name: optimizer.state_bytes for name, optimizer in OPTIMIZERS.items()}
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
    whole = 2 + 2 + FP32_BYTES * OPTIMIZERS[optimizer].has_masters + state
    sharded = (0, state, state + 2, whole)[zero_stage]
    return whole - sharded + sharded / ranks
