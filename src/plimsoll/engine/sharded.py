"""What both forms of `--engine fsdp` share: each rank has some rows of every parameter, and updates only those.

The optimizers see plain tensors, so they need to know nothing of ranks.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from plimsoll.checkpoint.state import Scaler
from plimsoll.checkpoint.tensors import Slice, state_name
from plimsoll.data.sampling.batches import Batch
from plimsoll.engine.base import BuildNetwork, Engine, Rehearsal, StateSource, Update, WeightSource, sample_of
from plimsoll.engine.ddp import placed, states_of
from plimsoll.engine.muon import ShardedMatrices
from plimsoll.engine.optimizers import Footprint, OptimizerRecipe, offloaded_scratch
from plimsoll.engine.precision import DTYPES
from plimsoll.engine.specs import OPTIMIZERS
from plimsoll.model.freezing import frozen_names
from plimsoll.model.network import named_state
from plimsoll.objectives.base import Scored


@dataclass(frozen=True)
class OwnRows:
    """This rank's rows of a parameter. There may be none."""

    shape: torch.Size
    """Of the whole."""
    rows: slice
    values: Tensor

    @property
    def start(self) -> int:
        first_row: int = self.rows.start
        return first_row * self.shape[1:].numel()

    def part_of(self, whole: Tensor) -> Tensor:
        return (whole if whole.ndim else whole[None])[self.rows]

    def stored_as(self, name: str, values: Tensor) -> Slice:
        return Slice(name, tuple(self.shape), self.start, values.flatten())


class ShardedEngine(Engine):
    def load(self, build: BuildNetwork, recipe: OptimizerRecipe, n_sums: int) -> None:
        """`build` leaves the parameters on the meta device. They have values only after `load_weights`."""
        ranks, dtype = self.ranks, DTYPES[self.precision]
        self.network = ranks.each(lambda: build(dtype)).train()
        size = ranks.world_size if self.placement.across_machines else ranks.on_node
        self._team = ranks.team_of(size, self._settings.collective_timeout)
        parameters = dict(self.network.model.named_parameters())
        self._stored_names = list(named_state(self.network.model))
        self.narrowed = frozen_names(self.network.model) if dtype != torch.float32 else ()
        shapes = {name: parameter.shape for name, parameter in parameters.items()}
        masters = torch.float32 if recipe.has_masters else dtype
        local = self._place({name: masters if p.requires_grad else dtype for name, p in parameters.items()})
        self._shards = {
            name: OwnRows(shapes[name], self._team.rows(shapes[name]), each) for name, each in local.items()
        }
        self._trained = {name: each for name, each in local.items() if each.grad is not None}
        self._gradients = [each.grad for each in local.values() if each.grad is not None]
        self._sums = torch.zeros(n_sums, device=ranks.device)
        self._recipe = replace(recipe, starts={name: shard.start for name, shard in self._shards.items()})
        self._optimizers = self._recipe.build(self._trained, self.placement.offload)
        splits = recipe.orthogonalised(self._trained)
        matrices = [(self._trained[name], shapes[name], split) for name, split in splits.items()]
        self._matrices = ShardedMatrices(matrices, recipe.muon_dtype(ranks.device), self._team)

    @abstractmethod
    def _place(self, dtypes: dict[str, torch.dtype]) -> dict[str, Tensor]:
        """Give the network memory, and this rank its rows in these dtypes. Those that train have a `grad` in fp32."""

    @abstractmethod
    def _reduce(self) -> None:
        """After it, each shard's `grad` is the sum over the team."""

    @abstractmethod
    def _share_weights(self) -> None:
        """The shards have changed."""

    @abstractmethod
    def _rehearsed_gradients(self) -> dict[str, Tensor]: ...

    def rehearse(self, batches: Sequence[Batch], weight: float) -> Rehearsal:
        try:
            for batch in batches:
                self._backward(batch, weight)
            samples = {name: sample_of(each) for name, each in self._rehearsed_gradients().items()}
            return Rehearsal(self._sums[0].item(), samples)
        finally:
            self.drop_gradients()

    def backward(self, batch: Batch, weight: float, is_last: bool = False) -> None:
        self._backward(batch, weight * self._loss_scale)

    def drop_gradients(self) -> None:
        torch._foreach_zero_([*self._gradients, self._sums])

    def step(self, lr: float) -> Update:
        scale = self._loss_scale
        sums, norm = self._summed(scale)
        if applied := math.isfinite(norm):
            limit = self._settings.max_grad_norm or math.inf
            torch._foreach_mul_(self._gradients, min(1.0, limit / (norm + 1e-6)) / scale)
            for optimizer in self._optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = lr
                optimizer.step()
            self._matrices.update(lr)
            self._share_weights()
        self.scaler = self.scaler and self.scaler.after(applied)
        self.drop_gradients()
        return Update(sums, norm, applied, scale)

    def prepare_probe(self, unsharded: Footprint) -> Footprint:
        self.meter.release()
        self.meter.reset_peak()
        self._summed(scale=1.0)
        self._share_weights()
        peak = self.meter.peak()
        self.meter.release()
        whole = sum(self._shards[name].shape.numel() for name in self._trained)
        share = sum(each.numel() for each in self._trained.values()) / whole
        # Muon orthogonalises whole matrices.
        scratch = unsharded.scratch * (share if OPTIMIZERS[self._settings.optim].takes_flat_slices else 1)
        if self.placement.offload:
            streaming = offloaded_scratch(self._recipe, self._trained, self._optimizers)
            scratch = max(streaming, scratch * bool(self._recipe.orthogonalised(self._trained)))
            share *= not self.meter.is_apart_from_host
        needs = (round(unsharded.state * share), round(scratch), max(0, peak - self.meter.used()))
        return Footprint(*map(max, zip(*self.ranks.together(lambda: needs), strict=True)))

    def slices(self) -> Iterator[Slice]:
        yield from self._originals.values()
        if not self._team.is_first:
            return
        for name in (each for each in self._stored_names if each not in self._originals):
            if name in self._shards:
                yield from self._slices_of(name, name, self._shards[name].values)
            elif self.ranks.is_lead:
                yield Slice.whole(name, self.network.model.get_buffer(name))
        for name, state in states_of(self._trained, self._optimizers).items():
            for key, value in state.items():
                yield from self._slices_of(name, state_name(name, key), torch.as_tensor(value))

    @torch.no_grad()
    def load_weights(self, source: WeightSource, names: Iterable[str] | None = None) -> None:
        """`names` may be those of a frozen base too."""
        for name in self._stored_names if names is None else names:
            self._write(name, whole := source(name))
            if name in self.narrowed:
                self._keep_original(name, whole)

    def load_optimizer_state(self, source: StateSource) -> None:
        for name, state in states_of(self._trained, self._optimizers).items():
            state.clear()
            shard = self._shards[name]
            for key, value in source(name):
                own = shard.part_of(value) if value.shape == shard.shape and key != "step" else value
                state[key] = placed(own, self.ranks.device, self.placement.offload)

    def load_scaler(self, state: Scaler) -> None:
        self.scaler = self.scaler and state

    def close(self) -> None:
        del self.network, self._shards, self._trained, self._gradients, self._optimizers, self._matrices

    @property
    def _loss_scale(self) -> float:
        return self.scaler.scale if self.scaler else 1.0

    def _forward(self, batch: Batch, factor: float | None = None) -> Scored:
        scored: Scored = self.network(batch, factor)
        return scored

    def _backward(self, batch: Batch, factor: float) -> None:
        loss, sums = self._forward(batch, factor)
        if factor:
            self._sums += sums
        (loss * factor).backward()

    def _summed(self, scale: float) -> tuple[list[float], float]:
        """Sums the gradients over all ranks. Gives the objective's sums and the norm, with the same bits on each."""
        self._reduce()
        for gradient in self._gradients if self._team.counterparts else ():
            dist.all_reduce(gradient, group=self._team.counterparts)
        # Row by row first, since one running sum over all elements would lose digits.
        rows = torch.cat([torch.linalg.vector_norm(each, dim=-1).flatten() for each in self._gradients])
        totals = torch.cat([self._sums, rows.square_().sum()[None] * self._team.is_first])
        dist.all_reduce(totals)
        *sums, square = totals.tolist()
        return sums, math.sqrt(square) / scale

    def _write(self, name: str, whole: Tensor) -> None:
        if shard := self._shards.get(name):
            shard.values.copy_(shard.part_of(whole))
        else:
            self.network.model.get_buffer(name).copy_(whole)

    def _slices_of(self, parameter: str, name: str, values: Tensor) -> Iterator[Slice]:
        """A counter is the same on all ranks."""
        if self.ranks.is_lead or (values.ndim and values.numel()):
            yield self._shards[parameter].stored_as(name, values) if values.ndim else Slice.whole(name, values)


def with_gradient(weight: Tensor, total: Tensor) -> Tensor:
    """`total` is in fp32, whatever the weight is in."""
    weight.grad_dtype = total.dtype
    weight.grad = total
    return weight
