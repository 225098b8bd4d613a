"""ZeRO stages 1 to 3, through DeepSpeed."""

import logging
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any, cast

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor, nn
from transformers.integrations import HfDeepSpeedConfig

from plimsoll.checkpoint.state import Scaler
from plimsoll.checkpoint.tensors import Slice, state_name
from plimsoll.config.settings import Precision, Settings
from plimsoll.data.sampling.batches import Batch, filler
from plimsoll.engine import deepspeed_private as private
from plimsoll.engine.base import (
    BuildNetwork,
    Engine,
    Rehearsal,
    StateSource,
    Update,
    WeightSource,
    sample_of,
)
from plimsoll.engine.optimizers import Footprint, OptimizerRecipe
from plimsoll.engine.precision import DTYPES, wider_precisions
from plimsoll.engine.specs import spec_of
from plimsoll.errors import InputError
from plimsoll.memory.execution import Placement
from plimsoll.model.freezing import frozen_names
from plimsoll.model.network import KernelSet, named_state
from plimsoll.objectives.base import Scored

# DeepSpeed's own sizes are made for clusters: its default reduction bucket alone is 2 GB.
_BUCKET_ELEMENTS = 1 << 22
_SUB_GROUP_ELEMENTS = 1 << 26


class ZeroEngine(Engine):
    def load(self, build: BuildNetwork, recipe: OptimizerRecipe, n_sums: int) -> None:
        precision, ranks = self.precision, self.ranks
        if precision == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
            raise InputError("DeepSpeed has no fp16 on this CPU.", "Use --precision bf16 or fp32, or --engine ddp.")
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        warnings.filterwarnings(
            "ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning
        )  # DeepSpeed's calls
        private.skip_shared_memory_kernel()
        deepspeed.init_distributed()
        private.make_world_group(timedelta(seconds=self._settings.collective_timeout))
        config = zero_config(self._settings, self.placement, precision, ranks.world_size)
        # While this object lives, transformers shards each module as it is built, and each tensor as it is loaded.
        sharded_loading = HfDeepSpeedConfig(config)
        self.network = ranks.each(lambda: build(DTYPES[precision])).train()
        del sharded_loading
        self._parameters = {name: p for name, p in self.network.model.named_parameters() if p.requires_grad}
        self.narrowed = frozen_names(self.network.model) if precision != "fp32" else ()
        if self.spec.shards_weights:
            mixers = self.network.mixers.layers if self.network.mixers else []
            _gather_whole([*mixers, *self.network.recomputer.feed_forwards])
        (self._optimizer,) = recipe.build(self._parameters)
        self._engine: Any = deepspeed.initialize(model=self.network, optimizer=self._optimizer, config=config)[0]
        self._has_gradients = False
        self._sums = torch.zeros(n_sums, device=ranks.device)
        self.load_scaler(Scaler())

    def use(self, kernels: KernelSet) -> None:
        self.network.use(kernels)

    def rehearse(self, batches: Sequence[Batch], weight: float) -> Rehearsal:
        samples: dict[str, Tensor] = {}

        def keep(name: str, gradient: Tensor) -> Tensor:
            samples[name] = sample_of(gradient) + samples.get(name, 0)
            # So that the whole gradients never exist at once.
            return gradient.new_zeros(()).expand_as(gradient)

        total = 0.0
        with ExitStack() as stack:
            for name, parameter in self._parameters.items():
                stack.enter_context(parameter.register_hook(partial(keep, name)))
            for batch in batches:
                total += self._differentiate(batch, weight)[0].item()
        self.drop_gradients()
        return Rehearsal(total, samples)

    def backward(self, batch: Batch, weight: float, is_last: bool = False) -> None:
        loss, sums = self._forward(batch)
        # DeepSpeed averages over the ranks, where a sum is wanted.
        self._engine.backward(loss * (weight * self.ranks.world_size), scale_wrt_gas=False)
        self._has_gradients = True
        if weight:
            self._sums += sums

    def _differentiate(self, batch: Batch, weight: float) -> Tensor:
        """Gives the sums."""
        if not self.spec.shards_weights:
            # Past DeepSpeed, which could not go on after a kernel had failed in the middle of its backward.
            loss, sums = self.network(batch)
            torch.autograd.grad(loss * weight, list(self._parameters.values()), allow_unused=True)
        else:
            loss, sums = self._forward(batch)
            self._engine.backward(loss * (weight / (self.scaler.scale if self.scaler else 1)), scale_wrt_gas=False)
            self._has_gradients = True
        return cast(Tensor, sums)

    def _forward(self, batch: Batch) -> Scored:
        scored: Scored = self._engine(batch)
        return scored

    def drop_gradients(self) -> None:
        if self.spec.recovers_in_place:
            private.forget_local_gradients(self._engine)
        elif self._has_gradients:
            # `zero_grad` misses what has been reduced, in buffers that differ by stage, dtype and offload. DeepSpeed
            # does clear them all for a step that overflows.
            self.backward(filler().to(self.ranks.device), math.nan)
            assert not self._update(lr=0.0).applied
        self._has_gradients = False
        self._sums.zero_()

    def step(self, lr: float) -> Update:
        update = self._update(lr)
        if self.scaler is not None:
            self.load_scaler(self.scaler.after(update.applied))
        return update

    def prepare_probe(self, unsharded: Footprint) -> Footprint:
        """DeepSpeed makes the state at its first step, so this takes steps that move nothing, and measures one."""
        if not self._update(lr=0.0).applied:
            fix = f"Use --precision {wider_precisions(self.ranks.device)}."
            raise InputError("The model's output is not finite in this precision.", fix)
        if not self.spec.shards_weights:
            private.link_optimizer_state(self._engine)
        self.backward(filler().to(self.ranks.device), 0.0)
        self.meter.release()
        before = self.meter.used()
        self.meter.reset_peak()
        self._update(lr=0.0)
        scratch = max(0, self.meter.peak() - before)
        on_device = sum(each.nbytes for each in self._flat_state() if each.device == self.ranks.device)
        self._reset_state()
        state, scratch = (max(each) for each in zip(*self.ranks.together(lambda: (on_device, scratch)), strict=True))
        return Footprint(state, scratch, state_is_resident=True)

    def slices(self) -> Iterator[Slice]:
        for name, tensor in named_state(self.network.model).items():
            if tensor.requires_grad:
                yield private.trained_slice(name, tensor)
            elif name in self._originals:
                yield self._originals[name]
            elif private.is_sharded(tensor) or self.ranks.is_lead:
                yield private.untrained_slice(name, tensor)
        # SGD without momentum has none.
        example: dict[str, Tensor] = next(iter(self._optimizer.state.values()), {})
        for name, parameter in self._parameters.items():
            for key, value in example.items():
                if value.ndim:
                    yield private.trained_slice(state_name(name, key), parameter, key)
                elif self.ranks.is_lead:
                    yield Slice.whole(state_name(name, key), value)

    @torch.no_grad()
    def load_weights(self, source: WeightSource, names: Iterable[str] | None = None) -> None:
        if self.spec.shards_weights:
            self._engine.empty_partition_cache()
        state = named_state(self.network.model)
        for name in state if names is None else names:
            private.write_weight(state[name], whole := source(name))
            if name in self.narrowed:
                self._keep_original(name, whole)

    def load_optimizer_state(self, source: StateSource) -> None:
        self._reset_state()
        for name, parameter in self._parameters.items():
            for key, value in source(name):
                if value.ndim:
                    private.write_optimizer_state(parameter, key, value)
                else:
                    for state in self._optimizer.state.values():
                        state[key].fill_(value.item())

    def load_scaler(self, state: Scaler) -> None:
        if self.scaler is not None:
            self.scaler = state
            private.set_static_loss_scale(self._engine, state.scale)

    def close(self) -> None:
        self._engine.destroy()
        del self.network, self._engine, self._optimizer, self._parameters

    def _update(self, lr: float) -> Update:
        if not self._has_gradients:
            # A rank with no samples would reduce nothing, and the others would wait for it.
            self.backward(filler().to(self.ranks.device), 0.0)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._engine.step()
        self._has_gradients = False
        applied = self._engine.was_step_applied()
        dist.all_reduce(self._sums)
        norm = float(self._engine.get_global_grad_norm()) if applied else math.nan
        update = Update(self._sums.tolist(), norm, applied, self.scaler.scale if self.scaler else 1.0)
        self._sums.zero_()
        return update

    def _flat_state(self) -> list[Tensor]:
        return [value for state in self._optimizer.state.values() for value in state.values()]

    def _reset_state(self) -> None:
        """For these optimizers, a state of zeros at step zero is the same as none."""
        for value in self._flat_state():
            value.zero_()


def _gather_whole(layers: Sequence[nn.Module]) -> None:
    """ZeRO-3 then gathers a layer's weights once, and not for each group of rows or tile: ranks have unequal numbers.

    It sends such a module's gradients once a positional input has one. With none, it does so before they exist.
    """

    def by_position(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        hidden, *rest = args or (kwargs.pop("hidden_states"),)
        return (hidden if hidden.requires_grad else hidden.detach().requires_grad_(), *rest), kwargs

    for layer in layers:
        set_z3_leaf_module(layer, True)
        if any(parameter.requires_grad for parameter in layer.parameters()):
            layer.register_forward_pre_hook(by_position, with_kwargs=True)


def zero_config(settings: Settings, placement: Placement, precision: Precision, world_size: int) -> dict[str, Any]:
    """Most entries are here to undo a default of DeepSpeed's."""
    stage = spec_of(placement).zero_stage
    zero: dict[str, Any] = {
        "stage": stage,
        "reduce_bucket_size": _BUCKET_ELEMENTS,
        "allgather_bucket_size": _BUCKET_ELEMENTS,
    }
    if stage > 1:
        # These stages reduce inside backward in any case. On a stream of its own, that overlaps the blocks before.
        zero["overlap_comm"] = True
    if placement.offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    if stage == 3:
        zero |= {
            "sub_group_size": _SUB_GROUP_ELEMENTS,
            "stage3_prefetch_bucket_size": _BUCKET_ELEMENTS,
            # By default, a model of up to a billion parameters would stay gathered from forward to backward.
            "stage3_max_reuse_distance": _BUCKET_ELEMENTS,
            "stage3_max_live_parameters": _SUB_GROUP_ELEMENTS,
        }
        if placement.offload:
            zero["offload_param"] = {"device": "cpu"}
    return {
        "zero_optimization": zero,
        # The number of micro-batches changes from step to step, so the batch sizes here are only placeholders.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "train_batch_size": world_size,
        "gradient_clipping": settings.max_grad_norm,
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        # A static scale, which the engine moves itself. DeepSpeed's dynamic one raises at its minimum, and at stage 3
        # unscales the step on which it grows by the new value. Under `torch_autocast` it never falls at all.
        "fp16": {"enabled": precision == "fp16", "loss_scale": 1.0},
        "bf16": {"enabled": precision == "bf16", "check_grad_overflow": True},
        # torch's fused AdamW runs on the host too, and needs no compiler.
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
    }
