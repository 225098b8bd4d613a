"""The model, loaded into its engine on this rank's device."""

import logging
import math
from dataclasses import dataclass

import torch

from plimsoll.checkpoint.state import Execution
from plimsoll.config.settings import Precision, Settings
from plimsoll.data.batch import collate, synthetic_samples
from plimsoll.data.cut import Cost
from plimsoll.engine.base import Engine, WeightSource
from plimsoll.engine.optimizers import OptimizerRecipe
from plimsoll.engine.ranks import Ranks
from plimsoll.engine.select import open_engine
from plimsoll.errors import InputError
from plimsoll.memory.meter import Meter
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.compile import compile_positionwise_layers
from plimsoll.model.families import why_not_fast
from plimsoll.model.objective import Objective, Route
from plimsoll.model.tensors import initial_weight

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
    ranks: Ranks,
    meter: Meter,
    stored_weights: WeightSource | None,
) -> Rig:
    can_checkpoint = bool(blueprint.skeleton.supports_gradient_checkpointing)
    if settings.grad_ckpt and not can_checkpoint:
        raise InputError(f"{blueprint.config.model_type} has no activation checkpointing.", "Drop --grad-ckpt.")
    weights = stored_weights or (None if blueprint.pretrained else _new_weights(blueprint, settings.seed))
    attention = None if settings.attn == "auto" else settings.attn

    def build(dtype: torch.dtype) -> Objective:
        if weights is None:
            return Objective(blueprint.build_pretrained(dtype, attention, settings.seed))
        return Objective(blueprint.build_empty(dtype, attention))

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


def _new_weights(blueprint: Blueprint, seed: int) -> WeightSource:
    return lambda name: initial_weight(name, blueprint.shapes[name], blueprint.config.initializer_range, seed)


def _choose_route(rig: Rig, blueprint: Blueprint) -> None:
    objective = rig.engine.objective
    own = objective.route
    reason = why_not_fast(objective.model)
    if reason is None:
        kernel = "sdpa" if rig.settings.attn == "auto" else rig.settings.attn
        fast = Route(fused_loss=True, own_attention=kernel in ("sdpa", "eager"), kernel=kernel)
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
