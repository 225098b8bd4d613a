"""Data parallelism in the form that survives an OOM.

torch's `DistributedDataParallel` may run collectives in forward even under `no_sync`, and a rank that runs out of
memory in backward leaves the others waiting. Here micro-batches are local, and a rank that gives up still takes its
part in the reduction.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from plimsoll.checkpoint.state import Scaler
from plimsoll.checkpoint.tensors import Slice, state_name
from plimsoll.data.sampling.batches import Batch, to_device
from plimsoll.engine.base import (
    BuildNetwork,
    Engine,
    Rehearsal,
    StateSource,
    Update,
    WeightSource,
    sample_of,
)
from plimsoll.engine.offload import on_host
from plimsoll.engine.optimizers import Footprint, OptimizerRecipe, Parameters, offloaded_scratch
from plimsoll.engine.precision import DTYPES
from plimsoll.engine.ranks import Ranks
from plimsoll.model.freezing import frozen_names
from plimsoll.model.network import Kernel, KernelSet, named_state
from plimsoll.model.ops.compile import compiled
from plimsoll.model.ops.layers import total_of
from plimsoll.objectives.base import Scored

_MOST_ELEMENTS_SENT = 1 << 24
# Fused kernels take their fast path only on tensors that start at an aligned address. The norm is summed over rows of
# this length first, since one running sum over all elements would lose digits.
_ALIGNMENT = 256
_MOST_ROWS_WIDENED = 1 << 12


class DdpEngine(Engine):
    accumulates_in_place = True

    def load(self, build: BuildNetwork, recipe: OptimizerRecipe, n_sums: int) -> None:
        ranks = self.ranks
        self.network = ranks.each(lambda: build(torch.float32)).to(ranks.device).train()
        self._stored_names = list(named_state(self.network.model))
        trained = {name: p for name, p in self.network.model.named_parameters() if p.requires_grad}
        for tensor in named_state(self.network.model).values():
            # Also a copy: transformers leaves fp32 weights mapped from their file, where they are not yet resident.
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
            if ranks.world_size > 1:
                dist.broadcast(tensor.data, src=0)
        self._recipe, self._masters = recipe, self._narrow(trained, recipe)
        dtype = torch.float32 if self.placement.accumulates else DTYPES[self.precision]
        self._gradients = GradientBuffer(list(trained.values()), self.network.blocks, n_sums, ranks, dtype)
        self._parameters = {name: _with_its_total(parameter) for name, parameter in trained.items()}
        self._optimizers = recipe.build(self._parameters, self.placement.offload, self._masters)

    def use(self, kernels: KernelSet) -> None:
        self.network.use(kernels, DTYPES[self.precision])
        self._gradients.is_compiled = Kernel.COMPILED_CLIPPING in kernels

    def rehearse(self, batches: Sequence[Batch], weight: float) -> Rehearsal:
        try:
            for batch in batches:
                self._backward(batch, weight)
            sums, norm = self._gradients.clip(scale=1.0, limit=1.0)
            # Undone by the norm that it reports, so a clipping that does not match that norm shows in the samples.
            undone = max(1.0, norm)
            samples = {name: undone * sample_of(p.grad) for name, p in self._parameters.items() if p.grad is not None}
            return Rehearsal(sums[0], samples, norm)
        finally:
            self.drop_gradients()

    def backward(self, batch: Batch, weight: float, is_last: bool = False) -> None:
        with self._gradients.sending_when_ready(is_last):
            self._backward(batch, weight * self._loss_scale)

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
        scale = self._loss_scale
        sums, norm = self._gradients.clip(scale, self._settings.max_grad_norm or math.inf)
        if applied := math.isfinite(norm):
            for optimizer in self._optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = lr
                optimizer.step()
            self._cast_weights()
        self.scaler = self.scaler and self.scaler.after(applied)
        self.drop_gradients()
        return Update(sums, norm, applied, scale)

    def prepare_probe(self, unsharded: Footprint) -> Footprint:
        footprint = unsharded
        if self.placement.offload:
            scratch = offloaded_scratch(self._recipe, self._parameters, self._optimizers)
            footprint = Footprint(0 if self.meter.is_apart_from_host else unsharded.state, scratch)
        self.meter.release()
        before = self.meter.used()
        self.meter.reset_peak()
        self._gradients.reduce()
        self.drop_gradients()
        reduction = max(self.ranks.together(lambda: self.meter.peak() - max(before, self.meter.used())))
        return replace(footprint, reduction=max(0, reduction))

    def slices(self) -> Iterator[Slice]:
        yield from self._originals.values()
        yield from self._dealt((name, tensor) for name, tensor in self.weights() if name not in self._originals)
        yield from self._dealt((state_name(name, key), tensor) for name, key, tensor in self.optimizer_state())

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        state = named_state(self.network.model)
        return ((name, self._masters.get(name, tensor.detach())) for name, tensor in state.items())

    def optimizer_state(self) -> Iterator[tuple[str, str, Tensor]]:
        for name, state in states_of(self._parameters, self._optimizers).items():
            for key, value in state.items():
                yield name, key, torch.as_tensor(value)

    @torch.no_grad()
    def load_weights(self, source: WeightSource, names: Iterable[str] | None = None) -> None:
        for name in self._stored_names if names is None else names:
            weight = source(name)
            attrgetter(name)(self.network.model).copy_(weight)
            if name in self._masters:
                self._masters[name].copy_(weight)
            if name in self.narrowed:
                self._keep_original(name, weight)
        self._cast_weights()

    def load_optimizer_state(self, source: StateSource) -> None:
        for name, state in states_of(self._parameters, self._optimizers).items():
            state.clear()
            state.update({key: placed(value, self.ranks.device, self.placement.offload) for key, value in source(name)})

    def load_scaler(self, state: Scaler) -> None:
        self.scaler = self.scaler and state

    def close(self) -> None:
        del self.network, self._parameters, self._masters, self._gradients, self._optimizers

    @property
    def _loss_scale(self) -> float:
        return self.scaler.scale if self.scaler else 1.0

    def _narrow(self, trained: dict[str, nn.Parameter], recipe: OptimizerRecipe) -> dict[str, Tensor]:
        """Leaves in 16 bits those that have no master on the device, and gives the masters that are on the host.

        Those are the linear maps', of which autocast would use only the 16-bit copies anyway.
        """
        may_move = self.placement.offload and self.precision != "fp32" and not self._settings.lora_rank
        moved, masters = recipe.linear_maps(trained) if may_move and recipe.has_masters else (), {}
        for name, parameter in trained.items():
            if name in moved:
                masters[name] = on_host(parameter, self.ranks.device)
            if name in moved or not recipe.has_masters:
                parameter.data = parameter.data.to(DTYPES[self.precision])
        if not recipe.has_masters:
            # The model computes in one precision.
            self.narrowed = frozen_names(self.network.model)
            for frozen in map(self.network.model.get_parameter, self.narrowed):
                frozen.data = frozen.data.to(DTYPES[self.precision])
        return masters

    @torch.no_grad()
    def _cast_weights(self) -> None:
        """The 16-bit copies last from one update to the next."""
        if casts := self.network.accumulators and self.network.accumulators.casts:
            torch._foreach_copy_(list(casts.values()), list(casts))

    def _backward(self, batch: Batch, factor: float) -> None:
        loss, sums = self._forward(batch, factor)
        if factor:
            self._gradients.sums += sums
        (loss * factor).backward()

    def _forward(self, batch: Batch, factor: float | None = None) -> Scored:
        with torch.autocast(self.ranks.device.type, DTYPES[self.precision], enabled=self.precision != "fp32"):
            scored: Scored = self.network(batch, factor)
        return scored


class GradientBuffer:
    """One buffer that exists from the start, and is summed over the ranks in place.

    It is sent in buckets, one for each block, the last block's first. In a rank's last backward each goes as soon as
    its block is done, so it travels while the earlier blocks compute. Every rank sends every bucket, in the same order,
    and sending allocates nothing. So a rank that has run out of memory can still send the rest.
    """

    def __init__(
        self, parameters: Sequence[Tensor], blocks: Sequence[nn.Module], n_sums: int, ranks: Ranks, dtype: torch.dtype
    ) -> None:
        self._blocks, self._ranks = blocks, ranks
        in_blocks: list[list[Tensor]] = [[p for p in block.parameters() if p.requires_grad] for block in blocks]
        in_any = set(itertools.chain(*in_blocks))
        groups = [*reversed(in_blocks), [p for p in parameters if p not in in_any]]
        sizes = [sum(map(_aligned_size, group)) for group in groups]
        self._buffer = torch.zeros(sum(sizes), dtype=dtype, device=ranks.device)
        # The objective's sums go last, and in fp32 whatever the gradients are in.
        self.sums = torch.zeros(n_sums, device=ranks.device)
        self._buckets = [*self._buffer.split(sizes), self.sums]
        start = 0
        for parameter in itertools.chain(*groups):
            sum_gradients_in(_alias(self._buffer, start, parameter.shape), parameter)
            start += _aligned_size(parameter)
        self._sent = 0
        self._in_flight: list[dist.Work] = []
        self.is_compiled = False

    @property
    def has_sent(self) -> bool:
        return self._sent > 0

    @contextmanager
    def sending_when_ready(self, enabled: bool) -> Iterator[None]:
        """Around a forward and its backward."""
        with ExitStack() as stack:
            if enabled and self._ranks.world_size > 1:
                for count, block in enumerate(reversed(self._blocks), start=1):
                    stack.enter_context(block.register_forward_pre_hook(partial(self._send_after_backward, count)))
            yield

    def send(self, buckets: int | None = None) -> None:
        """Start on those of the first `buckets`, or of all, that have not gone."""
        if self._ranks.world_size == 1:
            return
        for bucket in self._buckets[self._sent : buckets]:
            self._sent += 1
            pieces = bucket.split(_MOST_ELEMENTS_SENT) if len(bucket) else ()
            self._in_flight += [dist.all_reduce(piece, async_op=True) for piece in pieces]

    def reduce(self) -> None:
        """On a GPU it is the stream that waits, and not the host."""
        self.send()
        while self._in_flight:
            self._in_flight.pop(0).wait()

    def clear(self) -> None:
        if self.has_sent:
            self.reduce()
        self._sent = 0
        self._buffer.zero_()
        self.sums.zero_()

    def clip(self, scale: float, limit: float) -> tuple[list[float], float]:
        """Unscale and clip. Gives the sums and the norm, which is a step's one read from the device."""
        rows = self._buffer.view(-1, _ALIGNMENT)
        # As a tensor, because a number would be compiled in.
        given = to_device(torch.tensor([scale, limit]), rows.device)
        norm = (self._compiled_clip if self.is_compiled else _clip)(rows, given)
        *sums, norm_on_host = torch.cat([self.sums, norm[None]]).tolist()
        return sums, norm_on_host

    @cached_property
    def _compiled_clip(self) -> Callable[[Tensor, Tensor], Tensor]:
        return compiled(_clip)

    def _send_after_backward(self, buckets: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # Autograd has added a block's gradients by the time that it turns to that of the block's input.
        if inputs[0].requires_grad:
            inputs[0].register_hook(lambda _: self.send(buckets))


def sum_gradients_in(total: Tensor, parameter: Tensor) -> None:
    """One that is wider than its parameter cannot be its `grad`: the compiler refuses that, `grad_dtype` or not."""

    def move(parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is not None:
            total.add_(gradient)

    if total.dtype == parameter.dtype:
        parameter.grad = total
    else:
        vars(parameter)["main_grad"] = total
        parameter.register_post_accumulate_grad_hook(move)


def states_of(parameters: Parameters, optimizers: Iterable[torch.optim.Optimizer]) -> dict[str, dict[str, Any]]:
    """The optimizers' own, by each parameter's name."""
    owner = {p: each for each in optimizers for group in each.param_groups for p in group["params"]}
    return {name: owner[parameter].state[parameter] for name, parameter in parameters.items()}


def placed(state: Tensor, device: torch.device, offload: bool) -> Tensor | float:
    """A stored tensor of an optimizer's state, as that keeps it."""
    if state.ndim == 0 and not state.is_floating_point():
        return state.item()
    return on_host(state, device) if offload and state.ndim else state.to(device, copy=True)


def _with_its_total(parameter: Tensor) -> Tensor:
    """As an optimizer takes it."""
    alias = parameter.detach()
    alias.grad_dtype, alias.grad = None, total_of(parameter)
    return alias


def _clip(rows: Tensor, scale_and_limit: Tensor) -> Tensor:
    scale, limit = scale_and_limit.unbind()
    # A CPU would widen all of them at once.
    is_copied = rows.is_cpu and rows.dtype != torch.float32 and not torch.compiler.is_compiling()
    parts = rows.split(_MOST_ROWS_WIDENED) if is_copied else [rows]
    squares = [torch.linalg.vector_norm(part, dim=1, dtype=torch.float32).square_().sum() for part in parts]
    norm: Tensor = torch.stack(squares).sum().sqrt() / scale
    rows.mul_((limit / (norm + 1e-6)).clamp(max=1) / scale)
    return norm


def _aligned_size(parameter: Tensor) -> int:
    return math.ceil(parameter.numel() / _ALIGNMENT) * _ALIGNMENT


def _alias(buffer: Tensor, start: int, shape: torch.Size) -> Tensor:
    """Not a view: autograd and the compiler would take a write to one gradient for a write to all."""
    storage = buffer.untyped_storage()[start * buffer.itemsize : (start + shape.numel()) * buffer.itemsize]
    return buffer.new_empty(0).set_(storage).view(shape)
