"""The uses of DeepSpeed's internals, all in one place. The ZeRO tests fail when any of them moves."""

from datetime import timedelta
from typing import Any

import deepspeed
import torch
from deepspeed import utils
from torch import Tensor

from plimsoll.checkpoint.tensors import Slice


def skip_shared_memory_kernel() -> None:
    """On a CPU, DeepSpeed would spend a minute compiling an all-reduce that gloo already has.

    Nothing else looks at this table. It is replaced whole, because to read it would run a compiler for each op.
    """
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}


def make_world_group(timeout: timedelta) -> None:
    """DeepSpeed would make it with torch's default timeout, which under NCCL is 10 minutes."""
    if utils.groups._WORLD_GROUP is None:
        utils.groups._WORLD_GROUP = torch.distributed.new_group(timeout=timeout)


def set_static_loss_scale(engine: Any, scale: float) -> None:
    engine.optimizer.loss_scaler.cur_scale = scale


def forget_local_gradients(engine: Any) -> None:
    """For stage 1, which reduces nothing before the step. It may have been interrupted inside a backward."""
    engine.optimizer.zero_grad()
    engine.optimizer.exit_backward()


def link_optimizer_state(engine: Any) -> None:
    """Stages 1 and 2 map parameters to their state once, when only the first parameter group has any."""
    engine.optimizer._hp_optimizer_states_linked = False
    engine.optimizer._lazy_init_hp_params_optimizer_state()


def trained_slice(name: str, parameter: Any, key: str | None = None) -> Slice:
    """A view of this rank's part of the fp32 master, or of the optimizer's state under `key`. It may be empty."""
    if is_sharded(parameter):
        # `safe_get_local_*` would first copy what is offloaded to the device.
        return _unpadded(
            name, parameter, parameter._z3_optimizer._get_fp32_opt_state_partition(parameter, True, key)[0]
        )
    if (mapping := parameter._hp_mapping) is None:
        return Slice(name, tuple(parameter.shape), 0, torch.empty(0))
    return Slice(name, tuple(parameter.shape), mapping.lp_fragment_address.start, mapping.get_hp_fragment(key).detach())


def untrained_slice(name: str, tensor: Any) -> Slice:
    return _unpadded(name, tensor, tensor.ds_tensor) if is_sharded(tensor) else Slice.whole(name, tensor)


def write_weight(parameter: Any, whole: Tensor) -> None:
    """Set both the fp32 master, if the parameter has one, and the copy that computes."""
    if is_sharded(parameter):
        part = _own_part(parameter, whole)
        parameter.ds_tensor.data.copy_(part)
        if parameter.requires_grad:
            utils.safe_set_local_fp32_param(parameter, part)
        return
    if parameter.requires_grad:
        utils.safe_set_full_fp32_param(parameter, whole)
    parameter.data.copy_(whole)


def write_optimizer_state(parameter: Any, key: str, whole: Tensor) -> None:
    if is_sharded(parameter):
        utils.safe_set_local_optimizer_state(parameter, _own_part(parameter, whole), key)
    else:
        utils.safe_set_full_optimizer_state(parameter, whole, key)


def is_sharded(parameter: Any) -> bool:
    return hasattr(parameter, "ds_tensor")


def _unpadded(name: str, parameter: Any, part: Tensor) -> Slice:
    start = min(torch.distributed.get_rank() * len(part), parameter.ds_numel)
    return Slice(name, tuple(parameter.ds_shape), start, part.detach()[: parameter.ds_numel - start])


def _own_part(parameter: Any, whole: Tensor) -> Tensor:
    """Padded by hand: at stage 3, `safe_set_full_*` raises on a size that the number of ranks does not divide."""
    size, rank = parameter.ds_tensor.numel(), torch.distributed.get_rank()
    part = whole.flatten()[rank * size : (rank + 1) * size]
    return torch.nn.functional.pad(part, (0, size - len(part)))
