"""Whole weights and gradients on each rank, and only the masters and the optimizer's state in shards.

No collective runs in a micro-batch, so a rank recovers from an OOM alone. FSDP2 can keep weights too, but it reduces
only inside a backward, through a copy of the gradients, and adds up a micro-batch's in a pass of their own. Here a
rank's shard of a gradient is a view of the whole, so a step's reduce-scatter and gather both work in place.
"""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from plimsoll.engine.ddp import sum_gradients_in
from plimsoll.engine.precision import DTYPES
from plimsoll.engine.sharded import ShardedEngine, with_gradient
from plimsoll.model.network import Kernel, KernelSet

# torch 2.13 renamed both.
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class KeptWeightsEngine(ShardedEngine):
    accumulates_in_place = True

    def use(self, kernels: KernelSet) -> None:
        own = replace(kernels, members=kernels.members - {Kernel.COMPILED_CLIPPING})
        self.network.use(own, DTYPES[self.precision])

    def drop_gradients(self) -> None:
        torch._foreach_zero_([*self._totals.values(), self._sums])

    def close(self) -> None:
        super().close()
        del self._weights, self._totals

    def _place(self, dtypes: dict[str, torch.dtype]) -> dict[str, Tensor]:
        # Both have rows of zeros added, up to an equal number for each rank.
        self._weights: dict[str, Tensor] = {}
        self._totals: dict[str, Tensor] = {}
        local = {name: self._allocate(name, p, dtypes[name]) for name, p in self.network.model.named_parameters()}
        self.network.to(self.ranks.device)
        return local

    def _allocate(self, name: str, parameter: nn.Parameter, dtype: torch.dtype) -> Tensor:
        shape, rows = parameter.shape, self._team.rows(parameter.shape)
        padded = torch.zeros(self._team.padded(shape), dtype=DTYPES[self.precision], device=self.ranks.device)
        # The same object, so a tied layer and the fused head still share it.
        torch.utils.swap_tensors(parameter, nn.Parameter(_unpadded(padded, shape), parameter.requires_grad))
        # In the same dtype, this is a view.
        own = padded[rows].to(dtype)
        if not parameter.requires_grad:
            return own
        total = torch.zeros_like(padded, dtype=torch.float32)
        self._weights[name], self._totals[name] = padded, total
        sum_gradients_in(_unpadded(total, shape), parameter)
        return with_gradient(own, total[rows])

    def _reduce(self) -> None:
        for total in self._totals.values():
            _reduce_scatter(self._own(total), total, group=self._team.group)

    def _share_weights(self) -> None:
        for name, padded in self._weights.items():
            shard = self._shards[name]
            shard.part_of(padded).copy_(shard.values)
            _all_gather(padded, self._own(padded), group=self._team.group)

    def _own(self, padded: Tensor) -> Tensor:
        return padded.chunk(self._team.size)[self._team.index]

    def _rehearsed_gradients(self) -> dict[str, Tensor]:
        return {name: _unpadded(total, self._shards[name].shape) for name, total in self._totals.items()}

    def _write(self, name: str, whole: Tensor) -> None:
        super()._write(name, whole)
        if name in self._shards:
            self.network.model.get_parameter(name).copy_(whole)


def _unpadded(padded: Tensor, shape: torch.Size) -> Tensor:
    """Not a view: the compiler would take in the base of each, with its other size."""
    strides = padded.stride() if shape else ()
    return padded.new_empty(0).set_(padded.untyped_storage(), 0, shape, strides)
