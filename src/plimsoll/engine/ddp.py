"""Data parallelism in the form that survives an OOM.

torch's `DistributedDataParallel` reduces inside backward, and may run collectives in forward even under `no_sync`, so
a rank that runs out of memory leaves the others waiting. Here all micro-batches are local. Gradients are reduced in
place, in a buffer that exists from the start, once the ranks have agreed that all of them got through.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from plimsoll.checkpoint.state import Scaler
from plimsoll.config.settings import Precision
from plimsoll.data.batch import Batch
from plimsoll.engine.base import SCALE_GROWTH_INTERVAL, BuildObjective, Engine, StateSource, Update, WeightSource
from plimsoll.engine.footprint import Footprint
from plimsoll.engine.optimizers import OptimizerRecipe
from plimsoll.engine.precision import DTYPES
from plimsoll.engine.ranks import Ranks
from plimsoll.memory.meter import Meter
from plimsoll.model.tensors import named_state

_BUCKET_ELEMENTS = 1 << 24
# Fused kernels take their fast path only on tensors that start at an aligned address.
_ALIGNMENT = 16


class DdpEngine(Engine):
    recovers_in_place = True

    def __init__(self, build: BuildObjective, recipe: OptimizerRecipe, precision: Precision, ranks: Ranks) -> None:
        self.objective = ranks.each(lambda: build(torch.float32)).to(ranks.device).train()
        self._recipe, self._precision, self._ranks = recipe, precision, ranks
        self._parameters = {name: p for name, p in self.objective.model.named_parameters() if p.requires_grad}
        for tensor in named_state(self.objective.model).values():
            # Also a copy: transformers leaves fp32 weights mapped from their file, where they are not yet resident.
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
            if ranks.world_size > 1:
                dist.broadcast(tensor.data, src=0)
        self._gradients = self._allocate_gradients()
        self._optimizers = recipe.build(self._parameters)
        self._scaler = torch.amp.GradScaler(
            ranks.device.type, Scaler().scale, growth_interval=SCALE_GROWTH_INTERVAL, enabled=precision == "fp16"
        )
        # The scaler sets itself up at its first use, which a rank with no samples would never reach.
        self._scaler.scale(self._gradients[:1])

    def backward(self, batch: Batch, weight: float) -> Tensor:
        loss = self._forward(batch)
        self._scaler.scale(loss * weight).backward()
        return loss.detach()

    def drop_gradients(self) -> None:
        self._gradients.zero_()

    def step(self, lr: float) -> Update:
        self._reduce()
        for optimizer in self._optimizers:
            self._scaler.unscale_(optimizer)
        # Every rank now holds the same bits, so all come to the same decision.
        norm = torch.nn.utils.get_total_norm([p.grad for p in self._parameters.values() if p.grad is not None]).item()
        if math.isfinite(norm):
            if 0 < self._recipe.max_grad_norm < norm:
                self._gradients.mul_(self._recipe.max_grad_norm / (norm + 1e-6))
            for optimizer in self._optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = lr
                optimizer.step()
        self._scaler.update()
        self.drop_gradients()
        return Update(norm, applied=math.isfinite(norm))

    def prepare_probe(self, meter: Meter, unsharded: Footprint) -> Footprint:
        meter.release()
        before = meter.used()
        meter.reset_peak()
        self._reduce()
        reduction = max(self._ranks.together(lambda: meter.peak() - max(before, meter.used())))
        return replace(unsharded, reduction=max(0, reduction))

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, tensor.detach()) for name, tensor in named_state(self.objective.model).items())

    def optimizer_state(self) -> Iterator[tuple[str, str, Tensor]]:
        for name, parameter, optimizer in self._owners():
            for key, value in optimizer.state.get(parameter, {}).items():
                yield name, key, torch.as_tensor(value)

    @torch.no_grad()
    def load_weights(self, source: WeightSource, names: Iterable[str] | None = None) -> None:
        state = named_state(self.objective.model)
        for name in state if names is None else names:
            state[name].copy_(source(name))

    def load_optimizer_state(self, source: StateSource) -> None:
        for name, parameter, optimizer in self._owners():
            optimizer.state.pop(parameter, None)
            for key, value in source(name):
                is_counter = value.ndim == 0 and not value.is_floating_point()
                optimizer.state[parameter][key] = value.item() if is_counter else value.to(parameter.device, copy=True)

    def scaler(self) -> Scaler | None:
        state = self._scaler.state_dict()
        return Scaler(scale=state["scale"], steps_since_change=state["_growth_tracker"]) if state else None

    def load_scaler(self, state: Scaler) -> None:
        stored = {"scale": state.scale, "_growth_tracker": state.steps_since_change}
        self._scaler.load_state_dict(self._scaler.state_dict() | stored)

    def close(self) -> None:
        del self.objective, self._parameters, self._gradients, self._optimizers

    def _forward(self, batch: Batch) -> Tensor:
        with torch.autocast(self._ranks.device.type, DTYPES[self._precision], enabled=self._precision != "fp32"):
            loss: Tensor = self.objective(batch)
        return loss

    def _allocate_gradients(self) -> Tensor:
        sizes = [math.ceil(parameter.numel() / _ALIGNMENT) * _ALIGNMENT for parameter in self._parameters.values()]
        gradients = torch.zeros(sum(sizes), device=self._ranks.device)
        for parameter, part in zip(self._parameters.values(), gradients.split(sizes), strict=True):
            parameter.grad = part[: parameter.numel()].view_as(parameter)
        return gradients

    def _reduce(self) -> None:
        if self._ranks.world_size > 1:
            for bucket in self._gradients.split(_BUCKET_ELEMENTS):
                dist.all_reduce(bucket)

    def _owners(self) -> Iterator[tuple[str, Tensor, torch.optim.Optimizer]]:
        owner = {p: each for each in self._optimizers for group in each.param_groups for p in group["params"]}
        return ((name, parameter, owner[parameter]) for name, parameter in self._parameters.items())
