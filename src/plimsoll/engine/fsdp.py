"""Weights, gradients and the optimizer's state in shards, on torch's FSDP2.

FSDP2 gathers a block's weights while it runs, and sums its gradients over the team after each micro-batch. It is not
told of other machines, which get those sums once a step.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from plimsoll.data.sampling.batches import Batch
from plimsoll.engine.base import Rehearsal
from plimsoll.engine.precision import DTYPES
from plimsoll.engine.ranks import Team
from plimsoll.engine.sharded import ShardedEngine, with_gradient
from plimsoll.memory.meter import is_oom
from plimsoll.model.blueprint import separable_blocks
from plimsoll.model.network import KernelSet


class FsdpEngine(ShardedEngine):
    def use(self, kernels: KernelSet) -> None:
        self.network.use(kernels)

    def rehearse(self, batches: Sequence[Batch], weight: float) -> Rehearsal:
        with self._surviving_errors():
            return super().rehearse(batches, weight)

    def evaluate(self, batch: Batch) -> Any:
        with self._surviving_errors():
            result = super().evaluate(batch)
        # What lies outside the blocks stays gathered for a backward, and would miss the next change of the weights.
        self._root.reshard()
        return result

    @property
    def _root(self) -> FSDPModule:
        return cast(FSDPModule, self.network)

    def _place(self, dtypes: dict[str, torch.dtype]) -> dict[str, Tensor]:
        network, device = self.network, self.ranks.device
        for name, parameter in network.model.named_parameters():
            # FSDP2 takes no scalars.
            parameter.data = torch.atleast_1d(parameter.data).to(dtypes[name])
        self._shard()
        buffers = dict(network.named_buffers(remove_duplicate=False))
        network.to_empty(device=device)
        for name, buffer in buffers.items():
            network.get_buffer(name).copy_(buffer)
        return {name: _local(cast(DTensor, p), self._team) for name, p in network.model.named_parameters()}

    def _shard(self) -> None:
        """The network itself takes what lies outside the blocks, so the fused loss finds a tied table whole."""
        mesh = DeviceMesh.from_group(self._team.group, self.ranks.device.type)
        # Inputs stay as they are, since under fp16 the residual stream may be kept in fp32.
        policy = MixedPrecisionPolicy(DTYPES[self.precision], torch.float32, cast_forward_inputs=False)
        for unit in [*reversed(separable_blocks(self.network.model)), self.network]:
            if self.network.family is None:
                unit.register_forward_hook(_expect_all_gradients)
            sharded = fully_shard(unit, mesh=mesh, mp_policy=policy)
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)

    def _reduce(self) -> None:
        """Each backward has done so."""

    def _share_weights(self) -> None:
        """Each forward will."""

    def _rehearsed_gradients(self) -> dict[str, Tensor]:
        """All ranks rehearse the same micro-batches."""
        return {name: each.div_(self._team.size) for name, each in zip(self._trained, self._gradients, strict=True)}

    @contextmanager
    def _surviving_errors(self) -> Iterator[None]:
        """Such as that of a kernel which this machine lacks. Unlike an OOM, it strikes all ranks at the same place."""
        try:
            yield
        except Exception as error:
            if not is_oom(error):
                # What ends every backward. The public `reset_iter_state` is not in torch 2.10, and leaves a gradient
                # that has not been sent to be added to the next.
                self._root._get_fsdp_state()._root_post_backward_final_callback()
                self.drop_gradients()
            raise


@torch.no_grad()
def _local(parameter: DTensor, team: Team) -> Tensor:
    """Its rows on this rank. FSDP2 adds to a gradient that is there, so this one is never replaced."""
    values = parameter.to_local().detach()
    if not parameter.numel():
        # FSDP2 gives no rank any of its rows.
        values = values.new_empty(parameter.shape)[team.rows(parameter.shape)]
    if not parameter.requires_grad:
        return values
    total, layout = torch.zeros_like(values, dtype=torch.float32), (parameter.device_mesh, parameter.placements)
    with_gradient(parameter, DTensor.from_local(total, *layout, shape=parameter.shape, stride=parameter.stride()))
    # It cannot send a gradient that has no elements.
    parameter.requires_grad_(parameter.numel() > 0)
    return with_gradient(values, total)


def _expect_all_gradients(unit: nn.Module, _inputs: object, output: Any) -> None:
    """FSDP2 sends only the gradients that exist, and a model's own code may use other parameters on each rank."""
    gathered = [each for each in unit.parameters() if each.requires_grad and not isinstance(each, DTensor)]

    def begin(_: Tensor) -> None:
        for parameter in gathered:
            if parameter.grad is None:
                parameter.grad = torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)

    if outputs := [each for each in tree_leaves(output) if isinstance(each, Tensor) and each.requires_grad]:
        outputs[0].register_hook(begin)
