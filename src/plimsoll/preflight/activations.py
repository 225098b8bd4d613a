"""The activations of a micro-batch, from a forward and a backward on fake tensors: no weights, no GPU, no memory."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from plimsoll.checkpoint.plain_loading import without_gpu_kernels
from plimsoll.config.settings import Precision
from plimsoll.data.sampling.batches import Batch, collate, synthetic_samples
from plimsoll.engine.precision import DTYPES
from plimsoll.errors import InputError, PlimsollError, first_line
from plimsoll.memory.torch_private import AllocationTracker, fake_tensors
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.network import KernelSet, Network
from plimsoll.model.ops.attention import backward_scratch
from plimsoll.objectives.causal_lm import CausalLm
from plimsoll.training.probe.trials import BatchShape

# Fake tensors of a device that this machine lacks abort the process, so the CPU's kernels stand in for a GPU's.
_DEVICE = torch.device("cpu")


@dataclass(frozen=True)
class MicroBatchPlan:
    """All that the activations depend on, beside the model."""

    shape: BatchShape
    precision: Precision
    autocast: bool
    """The weights are fp32, and have copies in `precision`. Otherwise they are in `precision` themselves."""
    grad_ckpt: bool
    eager: bool
    loss_chunk: int


def estimate_activations(blueprint: Blueprint, plan: MicroBatchPlan) -> int:
    """The peak above the weights and their gradients, which is what the probe measures."""
    # A frozen base needs no master weights.
    dtype = torch.float32 if plan.autocast and blueprint.lora is None else DTYPES[plan.precision]
    # Not built on fake tensors at once, because a module cannot be moved or cast there, and peft does both.
    with torch.device("meta"):
        model = blueprint.build_empty(dtype, "eager" if plan.eager else None)
    batch = collate(synthetic_samples([plan.shape.length] * plan.shape.samples, blueprint.embedding_rows), "pad")
    try:
        with fake_tensors(), without_gpu_kernels():
            _fill_with_fakes(model)
            return _peak(_network(model, plan), _faked(batch), plan)
    except PlimsollError:
        raise
    except Exception as error:  # A model that branches on its values, as a router does, fails in its own way.
        raise InputError(
            f"{blueprint.config.model_type} cannot run on fake tensors: {first_line(error)}",
            f"Plan with --params {blueprint.n_params}, or measure it with `plimsoll train --probe-only`.",
        ) from None


def _fill_with_fakes(model: nn.Module) -> None:
    """Tied parameters stay tied, and each has its gradient from the start, as in the engines."""
    fakes = {}
    for parameter in model.parameters():
        fake = nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype), parameter.requires_grad)
        fake.grad = torch.empty_like(fake) if fake.requires_grad else None
        fakes[parameter] = fake
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, fakes[parameter])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))


def _network(model: PreTrainedModel, plan: MicroBatchPlan) -> Network:
    network = Network(model, CausalLm().loss).train()
    dtype = DTYPES[plan.precision]
    kernels = KernelSet.fastest(model, _DEVICE, dtype, accumulates=plan.autocast, compiled=False)
    network.use(replace(kernels, attention="sdpa") if network.family and not plan.eager else kernels, dtype)
    network.configure(plan.grad_ckpt, plan.loss_chunk)
    return network


def _faked(batch: Batch) -> Batch:
    """The host's boundaries are read, so they stay real."""
    return batch.moved(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))


class _Tracker(AllocationTracker):
    """On fake tensors the attention operator gives its results and does no work, so its scratch is added."""

    def __init__(self, longest: int) -> None:
        super().__init__()
        self._longest = longest

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "plimsoll":
            # The host's boundaries are real, and cannot be mixed with fake tensors.
            args = [torch.empty(each.shape, dtype=each.dtype) if type(each) is torch.Tensor else each for each in args]
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is torch.ops.plimsoll.attention_backward.default:
            self.peak = max(self.peak, self.live + backward_scratch(self._longest, *args))
        return result


def _peak(network: Network, batch: Batch, plan: MicroBatchPlan) -> int:
    tracker = _Tracker(plan.shape.length)
    with tracker:
        with torch.autocast(_DEVICE.type, DTYPES[plan.precision], enabled=plan.autocast and plan.precision != "fp32"):
            loss = network(batch, 1.0)
        loss.backward()
    return tracker.peak
