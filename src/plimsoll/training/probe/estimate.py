"""The activations of a micro-batch, from a forward and a backward on fake tensors: no weights, no GPU, no memory."""

from dataclasses import dataclass

import torch

from plimsoll.config.settings import Precision
from plimsoll.data.batch import collate, synthetic_samples
from plimsoll.engine.precision import DTYPES
from plimsoll.errors import InputError, PlimsollError, first_line
from plimsoll.memory.torch_private import AllocationTracker, fake_tensors
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.families import why_not_fast
from plimsoll.model.objective import Objective, Route
from plimsoll.training.probe.forecast import Shape

# Fake tensors of a device that this machine lacks abort the process, so the CPU's kernels stand in for a GPU's.
_DEVICE = torch.device("cpu")


@dataclass(frozen=True)
class Pass:
    """All that the activations depend on, beside the model."""

    shape: Shape
    precision: Precision
    autocast: bool
    """The weights are fp32, and are cast as they are used. Otherwise they are in `precision` themselves."""
    grad_ckpt: bool
    eager: bool
    loss_chunk: int


def estimate_activations(blueprint: Blueprint, plan: Pass) -> int:
    """The peak above the weights and their gradients, which is what the probe measures."""
    try:
        with fake_tensors():
            return _peak(_build(blueprint, plan), blueprint.embedding_rows, plan)
    except PlimsollError:
        raise
    except Exception as error:  # A model that branches on its values, as a router does, fails in its own way.
        raise InputError(
            f"{blueprint.config.model_type} cannot run on fake tensors: {first_line(error)}",
            f"Plan with --params {blueprint.n_params}, or measure it with `plimsoll train --probe-only`.",
        ) from None


def _build(blueprint: Blueprint, plan: Pass) -> Objective:
    dtype = torch.float32 if plan.autocast else DTYPES[plan.precision]
    objective = Objective(blueprint.build_empty(dtype, "eager" if plan.eager else None)).train()
    if why_not_fast(objective.model) is None:
        objective.take(Route(fused_loss=True, own_attention=True, kernel="eager" if plan.eager else "sdpa"))
    objective.checkpoint_activations(plan.grad_ckpt)
    objective.loss_chunk = plan.loss_chunk
    for parameter in objective.parameters():
        if parameter.requires_grad:
            parameter.grad = torch.empty_like(parameter)
    return objective


def _peak(objective: Objective, vocabulary: int, plan: Pass) -> int:
    batch = collate(synthetic_samples([plan.shape.length] * plan.shape.samples, vocabulary), "pad", _DEVICE)
    tracker = AllocationTracker()
    with tracker:
        with torch.autocast(_DEVICE.type, DTYPES[plan.precision], enabled=plan.autocast and plan.precision != "fp32"):
            loss = objective(batch)
        loss.backward()
    return tracker.peak
