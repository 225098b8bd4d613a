"""What a run needs whatever its batch, known before any weight is loaded."""

from dataclasses import replace

import torch

from plimsoll.config.settings import EngineName, Precision, Settings
from plimsoll.config.units import FP32_BYTES
from plimsoll.engine.footprint import Footprint, measure_footprint
from plimsoll.engine.optimizers import OptimizerRecipe
from plimsoll.engine.precision import DTYPES
from plimsoll.engine.ranks import Ranks
from plimsoll.memory.host import available_bytes
from plimsoll.memory.meter import Meter
from plimsoll.model.blueprint import Blueprint
from plimsoll.plan.arithmetic import NF4_BYTES, ModelState, model_state
from plimsoll.plan.host import Host, ModelSize
from plimsoll.training.probe.search import refusal
from plimsoll.training.probe.verdict import Parts
from plimsoll.training.recovery import remedies


def whole_optimizer(settings: Settings, blueprint: Blueprint, device: torch.device) -> Footprint:
    shapes = {name: p.shape for name, p in blueprint.skeleton.named_parameters() if p.requires_grad}
    return measure_footprint(OptimizerRecipe(settings, blueprint.embedding_names), shapes, device)


def checkpoint_bytes(blueprint: Blueprint, optimizer_bytes: int) -> int:
    return FP32_BYTES * blueprint.n_stored + optimizer_bytes


def state_per_rank(
    blueprint: Blueprint, optimizer_bytes: int, engine: EngineName, precision: Precision, world_size: int, offload: bool
) -> ModelState:
    """A frozen base has no master copy, no gradient and no optimizer state."""
    state = model_state(blueprint.n_stored, optimizer_bytes, engine, precision, world_size, offload)
    frozen = blueprint.n_params - blueprint.n_stored
    quantized = frozen - blueprint.n_embedding_params if blueprint.lora and blueprint.lora.four_bit else 0
    base = round((frozen - quantized) * DTYPES[precision].itemsize + quantized * NF4_BYTES)
    if engine == "zero3":
        base = 0 if offload else base // world_size
    return replace(state, weights=state.weights + base)


def size_of(blueprint: Blueprint) -> ModelSize:
    largest = max(parameter.numel() for parameter in blueprint.skeleton.parameters())
    stored_in = next((name for name, dtype in DTYPES.items() if dtype == blueprint.config.dtype), None)
    return ModelSize(blueprint.n_params, blueprint.n_stored, largest, stored_in)


def can_offload(settings: Settings, blueprint: Blueprint, precision: Precision, ranks: Ranks, meter: Meter) -> bool:
    """For `remedies`. To be asked before the model is loaded."""
    return _host(ranks, meter).can_offload(settings, size_of(blueprint), precision)


def _host(ranks: Ranks, meter: Meter) -> Host:
    """The ranks are running, so what is available is already net of their libraries."""
    return Host("this machine", available_bytes(), ranks.on_node, ranks.world_size, meter.limit, runtime=0)


def require_room_for_model(
    settings: Settings,
    blueprint: Blueprint,
    optimizer_bytes: int,
    precision: Precision,
    ranks: Ranks,
    meter: Meter,
    resumes: bool = False,
) -> ModelState:
    """Loading a model that is far too large would get the process killed, with no word of why."""
    on_gpu = ranks.device.type == "cuda"
    state = state_per_rank(
        blueprint, optimizer_bytes, settings.engine, precision, ranks.world_size, settings.offload and on_gpu
    )
    meter.release()
    parts = Parts(
        runtime=meter.used(), weights=state.weights, gradients=state.gradients, optimizer_state=state.optimizer_state
    )
    if parts.total > meter.limit * (1 - settings.headroom):
        ways = remedies(settings, ranks.world_size, on_gpu, can_offload(settings, blueprint, precision, ranks, meter))
        advice = [flags for flags in ways if flags.startswith("--engine")]
        if settings.optim != "adafactor" and parts.total - state.optimizer_state < meter.limit:
            advice.append("--optim adafactor")
        if settings.model is not None and not settings.load_in_4bit:
            advice.append("--load-in-4bit" if settings.lora_rank else "--lora-rank 16")
        raise refusal("The model does not fit in memory, before any activations.", parts, meter.limit, settings, advice)
    if on_gpu:
        _host(ranks, meter).require_room(settings, size_of(blueprint), precision, resumes)
    return state
