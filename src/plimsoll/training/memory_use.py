"""Where a run's memory goes: what is known before any weight is loaded, and the table and advice if it does not fit."""

import math
from dataclasses import replace

import torch

from plimsoll.config.settings import Precision, Settings
from plimsoll.config.units import FP32_BYTES, format_size
from plimsoll.engine.optimizers import Footprint, OptimizerRecipe, measure_footprint
from plimsoll.engine.precision import DTYPES
from plimsoll.engine.ranks import Ranks
from plimsoll.engine.specs import ENGINES, MOST_SHARDED, EngineSpec, ModelState
from plimsoll.errors import DoesNotFitError
from plimsoll.memory.meter import Meter
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.mixtures import expert_stacks
from plimsoll.model.quantization.packed import is_packed
from plimsoll.plan.arithmetic import NF4_BYTES
from plimsoll.plan.host import Host, ModelSize
from plimsoll.storage.files import Frozen
from plimsoll.training.spec import RunSpec


class MemoryUse(Frozen):
    runtime: int
    """Python, the libraries and the engine's buffers: all that is resident beside the next three."""
    weights: int
    gradients: int
    optimizer_state: int
    activations: int = 0
    optimizer_scratch: int = 0
    reduction_buffers: int = 0

    @property
    def total(self) -> int:
        """Activations are gone by the time that gradients are reduced, and those buffers before the optimizer steps."""
        resident = self.runtime + self.weights + self.gradients + self.optimizer_state
        return resident + max(self.activations, self.optimizer_scratch, self.reduction_buffers)

    def table(self, limit: int, headroom: float) -> str:
        rows = {name.replace("_", " "): size for name, size in self.model_dump().items()}
        rows["needed (only the largest of the last three counts)"] = self.total
        rows[f"allowed ({format_size(limit)}, less {headroom:.0%} headroom)"] = round(limit * (1 - headroom))
        return "\n".join(f"  {format_size(size):>11}  {name}" for name, size in rows.items())


def whole_optimizer(settings: Settings, blueprint: Blueprint, device: torch.device) -> Footprint:
    shapes = {name: p.shape for name, p in blueprint.skeleton.named_parameters() if p.requires_grad}
    return measure_footprint(OptimizerRecipe.of(settings, blueprint), shapes, device)


def checkpoint_bytes(blueprint: Blueprint, optimizer_bytes: int) -> int:
    return FP32_BYTES * blueprint.n_stored + optimizer_bytes


def state_per_rank(
    blueprint: Blueprint, optimizer_bytes: int, engine: EngineSpec, precision: Precision, world_size: int, offload: bool
) -> ModelState:
    """A frozen base has no master copy, no gradient and no optimizer state."""
    state = engine.model_state(blueprint.n_stored, optimizer_bytes, precision, world_size, offload)
    frozen = blueprint.n_params - blueprint.n_stored
    quantized = blueprint.n_in_4bit(blueprint.lora.four_bit) if blueprint.lora else 0
    base = round((frozen - quantized) * DTYPES[precision].itemsize + quantized * NF4_BYTES)
    if engine.shards_weights:
        base = 0 if offload else base // world_size
    return replace(state, weights=state.weights + base)


def size_of(blueprint: Blueprint) -> ModelSize:
    largest = max(parameter.numel() for parameter in blueprint.skeleton.parameters())
    stored_in = next((name for name, dtype in DTYPES.items() if dtype == blueprint.config.dtype), None)
    trained = max(map(math.prod, blueprint.shapes.values())) if blueprint.lora else None
    return ModelSize(blueprint.n_params, blueprint.n_stored, largest, stored_in, is_packed(blueprint.config), trained)


def require_room_for_model(
    spec: RunSpec, optimizer_bytes: int, ranks: Ranks, meter: Meter, resumes: bool
) -> ModelState:
    """Loading a model that is far too large would get the process killed, with no word of why."""
    settings, on_gpu = spec.settings, ranks.device.type == "cuda"
    engine, offload = ENGINES[settings.engine], settings.offload and on_gpu
    state = state_per_rank(spec.blueprint, optimizer_bytes, engine, spec.precision, ranks.world_size, offload)
    meter.release()
    parts = MemoryUse(runtime=meter.used(), **vars(state))
    if parts.total > meter.limit * (1 - settings.headroom):
        advice = [flags for flags in remedies(spec, ranks, meter) if flags.startswith("--engine")]
        if settings.optim != "adafactor" and parts.total - state.optimizer_state < meter.limit:
            advice.append("--optim adafactor")
        if settings.model is not None and not (spec.blueprint.lora and spec.blueprint.lora.four_bit):
            advice.append("--load-in-4bit" if settings.lora_rank else "--lora-rank 16")
        if settings.lora_rank and not settings.lora_targets and expert_stacks(spec.blueprint.skeleton):
            advice.append("--lora-targets all-linear,-experts")
        raise refusal("The model does not fit in memory, before any activations.", parts, meter.limit, settings, advice)
    if on_gpu:
        _host(ranks, meter).require_room(settings, size_of(spec.blueprint), spec.precision, resumes)
    return state


def remedies(spec: RunSpec, ranks: Ranks, meter: Meter) -> list[str]:
    """Ways to need less memory, or to have more, that leave the run the same run."""
    settings, on_gpu = spec.settings, ranks.device.type == "cuda"
    advice = ["--grad-ckpt"] if settings.grad_ckpt is False else []
    if settings.attn == "eager":
        advice.append("--attn auto")
    if on_gpu and settings.precision == "fp32":
        advice.append("--precision auto")
    if ranks.world_size > 1 and not ENGINES[settings.engine].shards_weights:
        advice.append(f"--engine {MOST_SHARDED.name}")
    if (
        on_gpu
        and not settings.offload
        and _host(ranks, meter).can_offload(settings, size_of(spec.blueprint), spec.precision)
    ):
        advice.append(f"--engine {MOST_SHARDED.name} --offload")
    return advice


def _host(ranks: Ranks, meter: Meter) -> Host:
    """The ranks are running, so what is available is already net of their libraries."""
    return Host("this machine", meter.host_bytes, ranks.on_node, ranks.world_size, meter.limit, runtime=0)


def refusal(what: str, parts: MemoryUse, limit: int, settings: Settings, advice: list[str]) -> DoesNotFitError:
    enough = math.ceil(parts.total / (1 - settings.headroom) * 1.02 / 2**20)
    if parts.total <= limit * (1 - settings.headroom):
        what += " A trial ran out of memory below the limit, so something else is using it, or bounds it."
    elif parts.total < limit * 0.97:
        advice = [*advice, f"--headroom {math.floor(98 - 100 * parts.total / limit) / 100:g}"]
    if settings.memory_limit is not None and enough * 2**20 > settings.memory_limit:
        advice = [*advice, f"--memory-limit {enough}MiB"]
    return DoesNotFitError(
        f"{what}\n{parts.table(limit, settings.headroom)}",
        f"Use {', or '.join(advice)}." if advice else "Use a smaller model, or a machine with more memory.",
    )
