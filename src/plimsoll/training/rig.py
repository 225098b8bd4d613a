"""The model, loaded into its engine on this rank's device."""

import logging
import math
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from plimsoll.checkpoint.state import Execution
from plimsoll.config.settings import Precision, Settings
from plimsoll.config.units import counted
from plimsoll.data.batch import collate, synthetic_samples
from plimsoll.data.cut import Cost
from plimsoll.engine.base import Engine, WeightSource
from plimsoll.engine.optimizers import OptimizerRecipe
from plimsoll.engine.precision import DTYPES, choose_kernels
from plimsoll.engine.ranks import Ranks
from plimsoll.engine.select import open_engine
from plimsoll.errors import InputError
from plimsoll.memory.meter import Meter
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.compile import compile_positionwise_layers
from plimsoll.model.families import why_not_fast
from plimsoll.model.fp8 import convert_to_fp8
from plimsoll.model.lora import initial_adapter
from plimsoll.model.objective import Objective, Route
from plimsoll.model.tensors import initial_weight
from plimsoll.training.console import announce

log = logging.getLogger(__name__)

_COMPARED_LENGTHS = (16, 15, 7)
_TOLERANCE: dict[Precision, float] = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 3e-2}


@dataclass(frozen=True)
class Rig:
    settings: Settings
    ranks: Ranks
    meter: Meter
    engine: Engine
    precision: Precision
    cost: Cost
    may_checkpoint: bool

    def apply(self, execution: Execution) -> None:
        self.engine.objective.checkpoint_activations(execution.grad_ckpt)
        self.engine.objective.loss_chunk = execution.loss_chunk


def assemble(
    settings: Settings,
    blueprint: Blueprint,
    precision: Precision,
    fp8: bool,
    ranks: Ranks,
    meter: Meter,
    stored_weights: WeightSource | None,
) -> Rig:
    can_checkpoint = bool(blueprint.skeleton.supports_gradient_checkpointing)
    if settings.grad_ckpt and not can_checkpoint:
        raise InputError(f"{blueprint.config.model_type} has no activation checkpointing.", "Drop --grad-ckpt.")
    weights = stored_weights or _first_weights(blueprint, settings.seed)
    choose_kernels(ranks.device)

    def build(dtype: torch.dtype) -> Objective:
        model = _build_model(settings, blueprint, dtype, precision, ranks.device, is_overwritten=weights is not None)
        if fp8:
            layers = convert_to_fp8(model, emulate=ranks.device.type != "cuda")
            announce("FP8", f"the products of {counted(layers, 'linear layer')}")
        return Objective(model)

    engine = open_engine(build, OptimizerRecipe(settings, blueprint.embedding_names), precision, ranks)
    if weights is not None:
        engine.load_weights(weights)
    rig = Rig(
        settings, ranks, meter, engine, precision, blueprint.cost, can_checkpoint and settings.grad_ckpt is not False
    )
    _choose_route(rig, blueprint)
    if settings.torch_compile and not compile_positionwise_layers(engine.objective.model):
        raise InputError(
            f"{blueprint.config.model_type} has no layers of the kinds that are compiled.", "Drop --torch-compile."
        )
    return rig


def _first_weights(blueprint: Blueprint, seed: int) -> WeightSource | None:
    """`None` if the model comes with all that it needs."""
    if blueprint.lora is not None:
        return lambda name: initial_adapter(name, blueprint.shapes[name], seed)
    if blueprint.pretrained is None:
        return lambda name: initial_weight(name, blueprint.shapes[name], blueprint.config.initializer_range, seed)
    return None


def _build_model(
    settings: Settings,
    blueprint: Blueprint,
    dtype: torch.dtype,
    precision: Precision,
    device: torch.device,
    is_overwritten: bool,
) -> PreTrainedModel:
    attention = None if settings.attn == "auto" else settings.attn
    if blueprint.lora is not None:
        # DeepSpeed places a model itself.
        target = device if settings.engine == "ddp" else None
        return blueprint.build_adapted(DTYPES[precision], dtype, attention, settings.seed, target)
    if is_overwritten:
        return blueprint.build_empty(dtype, attention)
    return blueprint.build_pretrained(dtype, attention, settings.seed)


def _choose_route(rig: Rig, blueprint: Blueprint) -> None:
    objective = rig.engine.objective
    own = objective.route
    reason = why_not_fast(objective.model)
    if reason is None:
        kernel = "sdpa" if rig.settings.attn == "auto" else rig.settings.attn
        fast = Route.fastest(kernel, rig.settings.torch_compile)
        # Only a second guard, against a release of transformers that changes a family: the tests are the first.
        expected = _trial_loss(rig, blueprint, Route(fused_loss=False, own_attention=False, kernel="eager"))
        actual = _trial_loss(rig, blueprint, fast)
        agrees = not math.isfinite(expected) or math.isclose(actual, expected, rel_tol=_TOLERANCE[rig.precision])
        if all(rig.ranks.together(lambda: agrees)):
            return
        reason = f"the fast path gave a loss of {actual:.6g} where the model gives {expected:.6g}"
    log.warning("The model takes its own forward, on padded batches and with full logits: %s.", reason)
    objective.take(own)


def _trial_loss(rig: Rig, blueprint: Blueprint, route: Route) -> float:
    rig.engine.objective.take(route)
    lengths = [min(length, rig.settings.seq_len) for length in _COMPARED_LENGTHS]
    samples = synthetic_samples(lengths, blueprint.embedding_rows)
    return rig.engine.evaluate(collate(samples, "flat" if route.own_attention else "pad", rig.ranks.device)).item()
