"""The module that an engine trains: a transformers model, with some of Plimsoll's kernels in place of its own code."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property, partial, reduce
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_rope_utils import dynamic_rope_update

from plimsoll.data.sampling.batches import Batch
from plimsoll.memory.execution import Recomputation
from plimsoll.model.families import (
    attention_of,
    blocks_of,
    caps_attention,
    cut_rules,
    family_of,
    text_tower,
    unusual_attention,
)
from plimsoll.model.mixtures import has_4bit_experts, mixtures_of
from plimsoll.model.ops import experts
from plimsoll.model.ops.attention import ATTENTION, Boundaries
from plimsoll.model.ops.compile import CompiledBlocks, compilable_blocks
from plimsoll.model.ops.layers import AccumulatingLinear, Accumulators, FusedHead, fused_forward
from plimsoll.model.ops.log_probs import log_probs
from plimsoll.model.ops.mixers import Mixers, missing_packages
from plimsoll.model.ops.recompute import Recomputer, feed_forward_layers, recomputable_blocks
from plimsoll.model.ops.shared_keys import release_shared_keys
from plimsoll.model.ops.widening import Fp32Parts
from plimsoll.model.routing import Routers


class Kernel(Enum):
    """Code of Plimsoll's that can stand in for the model's own. Each comes after the one that it needs."""

    FUSED_LOSS = "the fused loss"
    FLAT_ATTENTION = "flat batches"
    VARLEN_KERNEL = "the variable-length attention kernel"
    MIXER_KERNELS = "the kernels for convolutions and recurrences"
    SHARED_PROMPTS = "one prompt for both sides of a pair"
    FUSED_LAYERS = "the fused norms and activations"
    ACCUMULATION = "accumulating gradients in place"
    FP32_OUTPUT = "16-bit matmuls that add into fp32"
    SORTED_EXPERTS = "experts on sorted tokens"
    GROUPED_MATMULS = "grouped matmuls"
    COMPILED_BLOCKS = "compiled blocks"
    COMPILED_LOSS = "the compiled loss"
    COMPILED_CLIPPING = "compiled clipping"


_COMPILED = frozenset({Kernel.COMPILED_BLOCKS, Kernel.COMPILED_LOSS, Kernel.COMPILED_CLIPPING})
_NEEDS = {
    Kernel.VARLEN_KERNEL: Kernel.FLAT_ATTENTION,
    Kernel.MIXER_KERNELS: Kernel.FLAT_ATTENTION,
    Kernel.SHARED_PROMPTS: Kernel.FLAT_ATTENTION,
    Kernel.FP32_OUTPUT: Kernel.ACCUMULATION,
    Kernel.GROUPED_MATMULS: Kernel.SORTED_EXPERTS,
    Kernel.COMPILED_BLOCKS: Kernel.FLAT_ATTENTION,
    Kernel.COMPILED_LOSS: Kernel.FUSED_LOSS,
}


def obstacles(model: PreTrainedModel) -> dict[Kernel, str]:
    """What a model of a known family must go without on any machine, and why."""
    found = {}
    if type(model.get_output_embeddings()) not in (nn.Linear, AccumulatingLinear):
        found[Kernel.FUSED_LOSS] = "its head is not a plain linear layer"
    if reason := unusual_attention(model.config):
        found[Kernel.FLAT_ATTENTION] = reason
    if not compilable_blocks(model):
        is_rounded = any(map(has_4bit_experts, model.modules()))
        found[Kernel.COMPILED_BLOCKS] = "its experts are in 4 bits" if is_rounded else "none compiles as one graph"
    return found


def most_recomputation(model: PreTrainedModel, tile_tokens: int) -> Recomputation:
    """All that this model, which may be a skeleton, can do."""
    family, blocks = family_of(model), recomputable_blocks(model)
    layers = (layer for block in blocks for layer in block.modules())
    return Recomputation(
        cheap_parts=family is not None and any(fused_forward(layer, family) for layer in layers),
        blocks=len(blocks),
        tile_tokens=tile_tokens if feed_forward_layers(model) else None,
        offloaded_inputs=len(blocks),
    )


@dataclass(frozen=True)
class KernelSet:
    attention: str
    """transformers' name for it."""
    members: frozenset[Kernel] = frozenset()

    @classmethod
    def fastest(
        cls,
        model: PreTrainedModel,
        device: torch.device,
        dtype: torch.dtype,
        accumulates: bool,
        compiled: bool,
        eager: bool = False,
        pairs: bool = False,
    ) -> Self:
        """`accumulates` says that the engine sums gradients in the parameters' own `grad`.

        `eager` says that the user asked for it. transformers also builds a model so if its sdpa would leave sinks out.
        """
        family, has_experts, on_gpu = family_of(model), bool(mixtures_of(model)), device.type == "cuda"
        attention = attention_of(model.config) if family else model.config.get_text_config()._attn_implementation
        is_possible = dict.fromkeys(_COMPILED, compiled) | {
            Kernel.FUSED_LOSS: family is not None,
            Kernel.FLAT_ATTENTION: family is not None and attention in ("sdpa", "eager"),
            Kernel.VARLEN_KERNEL: on_gpu and not eager and not caps_attention(model.config),
            Kernel.MIXER_KERNELS: on_gpu and bool(family and family.mixer and not missing_packages(family.mixer)),
            # A mixer and a router's counts would each need all positions too.
            Kernel.SHARED_PROMPTS: pairs and family is not None and not (family.mixer or has_experts),
            Kernel.FUSED_LAYERS: family is not None,
            Kernel.ACCUMULATION: accumulates,
            Kernel.FP32_OUTPUT: on_gpu and dtype != torch.float32,
            Kernel.SORTED_EXPERTS: has_experts,
            Kernel.GROUPED_MATMULS: has_experts and experts.has_grouped_matmul(device, dtype),
            Kernel.COMPILED_CLIPPING: compiled and accumulates,
        }
        is_possible |= dict.fromkeys(obstacles(model), False)
        return reduce(cls.adding, filter(is_possible.__getitem__, Kernel), cls(attention))

    def adding(self, kernel: Kernel) -> Self:
        """Unchanged, if it lacks what `kernel` needs."""
        is_lacking = kernel in _NEEDS and _NEEDS[kernel] not in self
        return self if is_lacking else replace(self, members=self.members | {kernel})

    def __contains__(self, kernel: Kernel) -> bool:
        return kernel in self.members

    def __iter__(self) -> Iterator[Kernel]:
        return filter(self.__contains__, Kernel)

    @property
    def compiled(self) -> str:
        """In words, and empty if nothing is."""
        return ", ".join(kernel.value.split()[-1] for kernel in self if kernel in _COMPILED)

    def __str__(self) -> str:
        loss = "fused loss" if Kernel.FUSED_LOSS in self else "its own forward"
        attention = "variable-length" if Kernel.VARLEN_KERNEL in self else self.attention
        grouped = ", grouped matmuls" * (Kernel.GROUPED_MATMULS in self)
        return f"{loss}, {attention} attention{grouped}" + f", compiled ({self.compiled})" * bool(self.compiled)


Computation = Callable[["Network", Batch, float | None], Any]


class Network(nn.Module):
    """A micro-batch goes in, and what the objective makes of it comes out.

    The objective runs inside `forward`, because that is what an engine wraps in autocast or in ZeRO's hooks.
    """

    def __init__(self, model: PreTrainedModel, loss: Computation) -> None:
        """Starts on the model's own forward, with the attention that it was built with."""
        super().__init__()
        self.model, self.family, self._loss = model, family_of(model), loss
        self.fused_head: FusedHead | None = None
        self.blocks = blocks_of(model) if self.family else []
        release_shared_keys(text_tower(model), self.blocks)
        # Its method, since the tower itself would become a second submodule.
        self._tower = text_tower(model).__call__
        self.mixers = Mixers(model, self.family.mixer) if self.family and self.family.mixer else None
        if self.family and type(head := model.get_output_embeddings()) is nn.Linear:
            self.fused_head = FusedHead(head, self.family.head(model.config))
        self.kernels = KernelSet(model.config.get_text_config()._attn_implementation)
        self.cut_rules = cut_rules(model.config)
        self.loss_chunk = 256
        self.recomputation = Recomputation()
        self.recomputer = Recomputer(model)
        self.accumulators: Accumulators | None = None
        self.fp32_parts = Fp32Parts(model)
        self.routers = Routers(model)
        self._own_experts = model.config.get_text_config()._experts_implementation
        self._replaced: list[nn.Module] = []

    def use(self, kernels: KernelSet, dtype: torch.dtype = torch.float32) -> None:
        """`dtype` is the one that matmuls will run in."""
        self._attend_with(kernels)
        self._attach_accumulators(dtype)
        self._choose_experts()
        if self.fused_head is not None:
            self.fused_head.is_compiled = Kernel.COMPILED_LOSS in kernels

    def configure(self, recomputation: Recomputation, loss_chunk: int) -> None:
        """Between any two micro-batches."""
        before, self.recomputation, self.loss_chunk = self.recomputation, recomputation, loss_chunk
        if recomputation.offloaded_inputs < before.offloaded_inputs:
            self.recomputer.host_inputs.keep_at_most(recomputation.offloaded_inputs)
        if bool(recomputation.tile_tokens) != bool(before.tile_tokens):
            self._replace_forwards()

    def forward(self, batch: Batch, factor: float | None = None) -> Any:
        """A caller that will differentiate `factor` times the result says so, which saves memory."""
        if self.cut_rules.scales_by_length:
            _forget_earlier_lengths(self.model, batch.input_ids)
        plan = self.recomputation
        with nullcontext() if plan == Recomputation() else self.recomputer.following(plan):
            return self._loss(self, batch, factor)

    @contextmanager
    def computing(self, computation: Computation) -> Iterator[None]:
        """Meanwhile a forward gives this in place of the loss, so it too runs in an engine's autocast and hooks."""
        loss, self._loss = self._loss, computation
        try:
            yield
        finally:
            self._loss = loss

    @contextmanager
    def on_own_attention(self) -> Iterator[None]:
        """Meanwhile its attention and its mixers are transformers' own, which can use a cache."""
        kernels = self.kernels
        try:
            self._attend_with(replace(kernels, members=kernels.members - {Kernel.FLAT_ATTENTION}))
            yield
        finally:
            self._attend_with(kernels)

    @property
    def head_in_use(self) -> FusedHead | None:
        """The fused head, unless the model has none or its kernels go without."""
        return self.fused_head if Kernel.FUSED_LOSS in self.kernels else None

    def target_log_probs(self, batch: Batch, factor: float | None = None) -> Tensor:
        """In fp32."""
        if (head := self.head_in_use) is None:
            return -functional.cross_entropy(self.target_logits(batch).float(), batch.target_ids, reduction="none")
        fused: Tensor = head(self.target_states(batch), batch.target_ids, self.loss_chunk, factor, log_probs)
        return fused

    def target_states(self, batch: Batch) -> Tensor:
        """The last hidden states that predict a target. Only a model of a known family can give them."""
        shared = _shared_positions(batch) if Kernel.SHARED_PROMPTS in self.kernels else None
        positions = batch.target_positions if shared is None else shared[1][batch.target_positions]
        return self._hidden_states(batch, shared).flatten(0, 1).index_select(0, positions)

    def target_logits(self, batch: Batch) -> Tensor:
        if self.family and Kernel.FLAT_ATTENTION in self.kernels:
            projection = self.model.get_output_embeddings()(self.target_states(batch))
            return self.family.head(self.model.config)(projection)
        assert _has_a_row_for_each_sample(batch)
        outputs = self.model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, use_cache=False)
        logits: Tensor = outputs.logits.flatten(0, 1).index_select(0, batch.target_positions)
        return logits

    @cached_property
    def _compiled_blocks(self) -> CompiledBlocks:
        return CompiledBlocks()

    def _attend_with(self, kernels: KernelSet) -> None:
        self.kernels = kernels
        attention = ATTENTION if Kernel.FLAT_ATTENTION in kernels else kernels.attention
        text_tower(self.model).set_attn_implementation(attention)
        self._replace_forwards()

    def _replace_forwards(self) -> None:
        """On the instances, so that no parameter is renamed and no other model of the family is touched."""
        self.fp32_parts.remove()
        while self._replaced:
            del self._replaced.pop().forward
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        # Each number of tiles would be a graph of its own.
        compiles = Kernel.COMPILED_BLOCKS in self.kernels and not self.recomputation.tile_tokens
        # The compiler is given the model's own layers, which it fuses itself.
        compiled = compilable_blocks(self.model) if compiles else []
        if self.family and Kernel.FUSED_LAYERS in self.kernels:
            inside = {layer for block in compiled for layer in block.modules()}
            layers = [layer for layer in text_tower(self.model).modules() if layer not in inside]
            forwards = {layer: fused for layer in layers if (fused := fused_forward(layer, self.family))}
        forwards |= {block: partial(self._compiled_blocks.forward, block) for block in compiled}
        if self.mixers:
            forwards |= self.mixers.forwards(
                Kernel.FLAT_ATTENTION in self.kernels, Kernel.MIXER_KERNELS in self.kernels
            )
        for layer, forward in forwards.items():
            layer.forward = forward
            self._replaced.append(layer)
        self.fp32_parts.install()

    def _attach_accumulators(self, dtype: torch.dtype) -> None:
        if self.accumulators is not None:
            self.accumulators.remove()
        self.accumulators = None
        if Kernel.ACCUMULATION in self.kernels:
            self.accumulators = Accumulators(self.model, dtype, Kernel.FP32_OUTPUT in self.kernels)
        if self.fused_head is not None:
            self.fused_head.accumulator = getattr(self.model.get_output_embeddings(), "accumulator", None)

    def _choose_experts(self) -> None:
        if mixtures := self.routers.mixtures:
            ours = experts.GROUPED if Kernel.GROUPED_MATMULS in self.kernels else experts.LOOPED
            is_ours = Kernel.SORTED_EXPERTS in self.kernels
            text_tower(self.model).set_experts_implementation(ours if is_ours else self._own_experts)
            experts.give_accumulators(mixtures, self.accumulators if is_ours else None)

    def _hidden_states(self, batch: Batch, shared: tuple[Tensor, Tensor] | None) -> Tensor:
        ids, positions = batch.input_ids, batch.position_ids
        extra: dict[str, object] = {"attention_mask": batch.attention_mask}
        if Kernel.FLAT_ATTENTION in self.kernels:
            # Padded rows go end to end as well, so that all batches have one form.
            ids, positions = ids.view(1, -1), positions.view(1, -1)
            if shared is not None:
                ids, positions = ids[:, shared[0]], positions[:, shared[0]]
            varlen = Kernel.VARLEN_KERNEL in self.kernels
            eager = self.kernels.attention == "eager" and not varlen
            boundaries = Boundaries(batch.boundaries, batch.host_boundaries, eager, varlen, shared)
            extra = {"boundaries": boundaries}
            if self.mixers:
                self.mixers.begin(boundaries)
        else:
            assert _has_a_row_for_each_sample(batch)
        hidden: Tensor = self._tower(ids, position_ids=positions, use_cache=False, **extra).last_hidden_state
        return hidden


def _shared_positions(batch: Batch) -> tuple[Tensor, Tensor]:
    """A batch that shares none goes the same way, so that the probe sees its memory and one graph serves all."""
    if batch.computed is None or batch.sources is None:
        every = torch.arange(batch.input_ids.numel(), device=batch.input_ids.device)
        return every, every.clone()
    return batch.computed, batch.sources


def _forget_earlier_lengths(model: nn.Module, on_device: Tensor) -> None:
    """Dynamic rotary scaling keeps to the longest batch so far, until it is shown a short one."""
    show = dynamic_rope_update(lambda *_, **__: None)
    for layer in model.modules():
        if rope_type := getattr(layer, "rope_type", None):
            for layer_type, each in rope_type.items() if isinstance(rope_type, dict) else [(None, rope_type)]:
                if "dynamic" in each and hasattr(layer, "max_seq_len_cached"):
                    show(layer, on_device, torch.zeros(1, 1, dtype=torch.int64), layer_type)


def _has_a_row_for_each_sample(batch: Batch) -> bool:
    return len(batch.input_ids) == len(batch.boundaries) - 1


def named_state(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and the persistent buffers, or under LoRA the adapters. A tied one has only its first name."""
    if hasattr(model, "peft_config"):
        return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    persistent = model.state_dict(keep_vars=True).keys()
    return dict(model.named_parameters()) | {
        name: buffer for name, buffer in model.named_buffers() if name in persistent
    }


def turn_dropout_off(model: nn.Module) -> None:
    """Not by `eval`, which in some models also chooses kernels that have no backward.

    Some layers read their rate from the config at each call. That is the model's own copy, which no checkpoint has.
    """
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        config = getattr(layer, "config", None)
        for holder in (layer, config) if isinstance(config, PreTrainedConfig) else (layer,):
            for name, value in vars(holder).items():
                if isinstance(value, float) and re.search("dropout|layerdrop|jitter", name):
                    setattr(holder, name, 0.0)


def seed_for(*parts: object) -> int:
    """Independent seeds for things that must not depend on the order in which they happen."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1
