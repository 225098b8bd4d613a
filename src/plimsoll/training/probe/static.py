"""What a run needs whatever its batch, known before any weight is loaded."""

import torch

from plimsoll.config.settings import Precision, Settings
from plimsoll.engine.footprint import measure_footprint
from plimsoll.engine.optimizers import OptimizerRecipe
from plimsoll.engine.ranks import Ranks
from plimsoll.memory.meter import Meter
from plimsoll.model.blueprint import Blueprint
from plimsoll.plan.arithmetic import ModelState, model_state
from plimsoll.training.probe.search import refusal
from plimsoll.training.probe.verdict import Parts
from plimsoll.training.recovery import remedies


def whole_optimizer_bytes(settings: Settings, blueprint: Blueprint, device: torch.device) -> int:
    shapes = {name: p.shape for name, p in blueprint.skeleton.named_parameters() if p.requires_grad}
    return measure_footprint(OptimizerRecipe(settings, blueprint.embedding_names), shapes, device).state


def require_room_for_model(
    settings: Settings, n_params: int, optimizer_bytes: int, precision: Precision, ranks: Ranks, meter: Meter
) -> ModelState:
    """Loading a model that is far too large would get the process killed, with no word of why."""
    on_gpu = ranks.device.type == "cuda"
    state = model_state(
        n_params, optimizer_bytes, settings.engine, precision, ranks.world_size, settings.offload and on_gpu
    )
    meter.release()
    parts = Parts(
        runtime=meter.used(), weights=state.weights, gradients=state.gradients, optimizer_state=state.optimizer_state
    )
    if parts.total > meter.limit * (1 - settings.headroom):
        advice = [flags for flags in remedies(settings, ranks.world_size, on_gpu) if flags.startswith("--engine")]
        if settings.optim != "adafactor" and parts.total - state.optimizer_state < meter.limit:
            advice.append("--optim adafactor")
        raise refusal("The model does not fit in memory, before any activations.", parts, meter.limit, settings, advice)
    return state
