"""The model, loaded into its engine on this rank's device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from plimsoll.checkpoint.state import Execution
from plimsoll.config.settings import Precision, Settings
from plimsoll.config.units import counted
from plimsoll.console import announce
from plimsoll.data.sampling.batches import Cost
from plimsoll.engine.base import Engine, WeightSource
from plimsoll.engine.optimizers import OptimizerRecipe
from plimsoll.engine.precision import DTYPES, choose_kernels
from plimsoll.engine.ranks import Ranks
from plimsoll.engine.select import open_engine
from plimsoll.errors import InputError
from plimsoll.memory.meter import Meter
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.lora import initial_adapter
from plimsoll.model.network import Objective, initial_weight
from plimsoll.model.ops.fp8 import convert_to_fp8
from plimsoll.training.recovery import remedies


@dataclass(frozen=True)
class Rig:
    settings: Settings
    ranks: Ranks
    meter: Meter
    engine: Engine
    precision: Precision
    cost: Cost
    may_checkpoint: bool
    can_offload: bool

    def apply(self, execution: Execution) -> None:
        self.engine.objective.checkpoint_activations(execution.grad_ckpt)
        self.engine.objective.loss_chunk = execution.loss_chunk

    @property
    def remedies(self) -> list[str]:
        return remedies(self.settings, self.ranks.world_size, self.ranks.device.type == "cuda", self.can_offload)

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """For passes before step 1, which must move neither a generator nor a model's running statistics."""
        device, model = self.ranks.device, self.engine.objective
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
        self.engine.drop_gradients()
        for name, buffer in model.named_buffers():
            buffer.data = buffers.get(name, buffer.data)


def assemble(
    settings: Settings,
    blueprint: Blueprint,
    precision: Precision,
    fp8: bool,
    ranks: Ranks,
    meter: Meter,
    stored_weights: WeightSource | None,
    can_offload: bool,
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
    may_checkpoint = can_checkpoint and settings.grad_ckpt is not False
    return Rig(settings, ranks, meter, engine, precision, blueprint.cost, may_checkpoint, can_offload)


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
