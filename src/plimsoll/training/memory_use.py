"""Where a run's memory goes, and what is known of that before any weight is loaded."""

from typing import Self

import torch
from pydantic import Field

from plimsoll.config.settings import Precision, Settings
from plimsoll.config.units import FP32_BYTES, format_size
from plimsoll.engine.optimizers import Footprint, OptimizerRecipe, measure_footprint
from plimsoll.engine.precision import DTYPES
from plimsoll.engine.specs import OPTIMIZERS, ModelSize, ModelState, width
from plimsoll.model.blueprint import Blueprint, separable_blocks
from plimsoll.model.quantization.packed import is_packed
from plimsoll.model.teacher import TeacherBlueprint
from plimsoll.plan.arithmetic import NF4_BYTES
from plimsoll.storage.files import Frozen


class MemoryUse(Frozen):
    runtime: int
    """Python, the libraries and the engine's buffers: all that is resident beside the next four."""
    weights: int
    gradients: int
    optimizer_state: int
    teacher: int = Field(default=0, exclude_if=lambda size: not size)
    activations: int = 0
    optimizer_scratch: int = 0
    reduction_buffers: int = 0

    @classmethod
    def of(cls, state: ModelState, runtime: int, activations: int = 0) -> Self:
        return cls(
            runtime=runtime,
            weights=state.weights,
            gradients=state.gradients,
            optimizer_state=state.optimizer_state,
            teacher=state.teacher,
            activations=state.gathered + activations,
            optimizer_scratch=state.scratch,
        )

    @property
    def total(self) -> int:
        """Activations are gone by the time that gradients are reduced, and those buffers before the optimizer steps."""
        resident = self.runtime + self.weights + self.gradients + self.optimizer_state + self.teacher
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


def size_of(
    settings: Settings,
    blueprint: Blueprint,
    optimizer: Footprint,
    precision: Precision,
    teacher: TeacherBlueprint | None = None,
) -> ModelSize:
    """What is frozen has no master copy, no gradient and no optimizer state."""
    model, frozen = blueprint.skeleton, blueprint.n_params - blueprint.n_trained
    quantized = blueprint.n_in_4bit(blueprint.lora.four_bit) if blueprint.lora else 0
    blocks = [sum(parameter.numel() for parameter in block.parameters()) for block in separable_blocks(model)]
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    maps = OptimizerRecipe.of(settings, blueprint).linear_maps(trained)
    linear = [parameter.numel() for name, parameter in trained.items() if name in maps]
    return ModelSize(
        n_params=blueprint.n_params,
        n_trained=blueprint.n_trained,
        n_frozen=blueprint.n_stored - blueprint.n_trained,
        largest=max(parameter.numel() for parameter in model.parameters()),
        largest_trained=max(parameter.numel() for parameter in trained.values()),
        largest_block=max(blocks, default=0),
        outside_blocks=blueprint.n_params - sum(blocks),
        n_linear=sum(linear),
        largest_linear=max(linear, default=0),
        frozen_bytes=_frozen_bytes(frozen, quantized, precision),
        optimizer=OPTIMIZERS[settings.optim],
        optimizer_bytes=optimizer.state,
        optimizer_scratch=optimizer.scratch,
        is_loaded=blueprint.pretrained is not None,
        stored_in=next((name for name, dtype in DTYPES.items() if dtype == blueprint.config.dtype), None),
        is_packed=is_packed(blueprint.config),
        teacher_bytes=_frozen_bytes(teacher.model.n_params, teacher.n_in_4bit, precision) if teacher else 0,
    )


def _frozen_bytes(n_params: int, n_in_4bit: int, precision: Precision) -> int:
    return round((n_params - n_in_4bit) * width(precision) + n_in_4bit * NF4_BYTES)
