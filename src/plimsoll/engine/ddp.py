"""Data parallelism in the form that survives an OOM.

torch's `DistributedDataParallel` may run collectives in forward even under `no_sync`, and a rank that runs out of
memory in backward leaves the others waiting. Here micro-batches are local, and a rank that gives up still takes its
part in the reduction.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from plimsoll.checkpoint.state import Scaler
from plimsoll.config.settings import Precision
from plimsoll.data.batch import Batch
from plimsoll.engine.base import (
    BuildObjective,
    Engine,
    Rehearsal,
    StateSource,
    Update,
    WeightSource,
    next_scale,
    sample_of,
)
from plimsoll.engine.footprint import Footprint
from plimsoll.engine.gradients import Gradients
from plimsoll.engine.optimizers import OptimizerRecipe
from plimsoll.engine.precision import DTYPES
from plimsoll.engine.ranks import Ranks
from plimsoll.memory.meter import Meter
from plimsoll.model.route import Part, Route
from plimsoll.model.tensors import named_state


class DdpEngine(Engine):
    recovers_in_place = True
    accumulates_in_place = True

    def __init__(self, build: BuildObjective, recipe: OptimizerRecipe, precision: Precision, ranks: Ranks) -> None:
        self.objective = ranks.each(lambda: build(torch.float32)).to(ranks.device).train()
        self._recipe, self._precision, self._ranks = recipe, precision, ranks
        self._parameters = {name: p for name, p in self.objective.model.named_parameters() if p.requires_grad}
        for tensor in named_state(self.objective.model).values():
            # Also a copy: transformers leaves fp32 weights mapped from their file, where they are not yet resident.
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
            if ranks.world_size > 1:
                dist.broadcast(tensor.data, src=0)
        self._gradients = Gradients(list(self._parameters.values()), self.objective.blocks, ranks)
        self._optimizers = recipe.build(self._parameters)
        self._scaler = Scaler() if precision == "fp16" else None

    def take(self, route: Route) -> None:
        self.objective.take(route, DTYPES[self._precision])
        self._gradients.is_compiled = Part.COMPILED_CLIPPING in route

    def rehearse(self, batches: Sequence[Batch], weight: float) -> Rehearsal:
        try:
            for batch in batches:
                self._backward(batch, weight)
            loss, norm = self._gradients.clip(scale=1.0, limit=1.0)
            # Undone by the norm that it reports, so a clipping that does not match that norm shows in the samples.
            undone = max(1.0, norm)
            samples = {name: undone * sample_of(p.grad) for name, p in self._parameters.items() if p.grad is not None}
            return Rehearsal(loss, samples, norm)
        finally:
            self.drop_gradients()

    def backward(self, batch: Batch, weight: float, is_last: bool = False) -> None:
        with self._gradients.sending_when_ready(is_last):
            self._backward(batch, weight * self.loss_scale)

    @property
    def has_sent_gradients(self) -> bool:
        return self._gradients.has_sent

    def send_gradients(self) -> None:
        self._gradients.send()

    def drop_gradients(self) -> None:
        self._gradients.clear()

    def step(self, lr: float) -> Update:
        self._gradients.reduce()
        # Every rank now holds the same bits, so all come to the same decision.
        loss, norm = self._gradients.clip(self.loss_scale, self._recipe.max_grad_norm or math.inf)
        if applied := math.isfinite(norm):
            for optimizer in self._optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = lr
                optimizer.step()
            self.objective.cast_weights()
        self._scaler = self._scaler and next_scale(self._scaler, applied)
        self.drop_gradients()
        return Update(loss, norm, applied)

    def prepare_probe(self, meter: Meter, unsharded: Footprint) -> Footprint:
        meter.release()
        before = meter.used()
        meter.reset_peak()
        self._gradients.reduce()
        self.drop_gradients()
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
        self.objective.cast_weights()

    def load_optimizer_state(self, source: StateSource) -> None:
        for name, parameter, optimizer in self._owners():
            optimizer.state.pop(parameter, None)
            for key, value in source(name):
                is_counter = value.ndim == 0 and not value.is_floating_point()
                optimizer.state[parameter][key] = value.item() if is_counter else value.to(parameter.device, copy=True)

    def close(self) -> None:
        del self.objective, self._parameters, self._gradients, self._optimizers

    def _backward(self, batch: Batch, factor: float) -> None:
        loss = self._forward(batch, factor)
        self._gradients.loss += loss.detach()
        (loss * factor).backward()

    def _forward(self, batch: Batch, factor: float | None = None) -> Tensor:
        with torch.autocast(self._ranks.device.type, DTYPES[self._precision], enabled=self._precision != "fp32"):
            loss: Tensor = self.objective(batch, factor)
        return loss

    def _owners(self) -> Iterator[tuple[str, Tensor, torch.optim.Optimizer]]:
        owner = {p: each for each in self._optimizers for group in each.param_groups for p in group["params"]}
        return ((name, parameter, owner[parameter]) for name, parameter in self._parameters.items())
