"""The module that an engine trains: a transformers model, with some of Plimsoll's kernels in place of its own code."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from plimsoll.data.sampling.batches import Batch
from plimsoll.model.families import FAMILIES, why_not_fast
from plimsoll.model.ops.attention import ATTENTION, Boundaries
from plimsoll.model.ops.compile import CompiledBlocks
from plimsoll.model.ops.layers import Accumulators, FusedHead, fused_forward


class Part(Enum):
    """Each comes after the part that it needs."""

    FUSED_LOSS = "the fused loss"
    FLAT_ATTENTION = "flat batches"
    VARLEN_KERNEL = "the variable-length attention kernel"
    FUSED_LAYERS = "the fused norms and activations"
    ACCUMULATION = "accumulating gradients in place"
    FP32_OUTPUT = "16-bit matmuls that add into fp32"
    COMPILED_BLOCKS = "compiled blocks"
    COMPILED_LOSS = "the compiled loss"
    COMPILED_CLIPPING = "compiled clipping"


_COMPILED = frozenset({Part.COMPILED_BLOCKS, Part.COMPILED_LOSS, Part.COMPILED_CLIPPING})
_NEEDS = {
    Part.FLAT_ATTENTION: Part.FUSED_LOSS,
    Part.VARLEN_KERNEL: Part.FLAT_ATTENTION,
    Part.FUSED_LAYERS: Part.FUSED_LOSS,
    Part.FP32_OUTPUT: Part.ACCUMULATION,
    Part.COMPILED_BLOCKS: Part.FLAT_ATTENTION,
    Part.COMPILED_LOSS: Part.FUSED_LOSS,
}


@dataclass(frozen=True)
class Route:
    kernel: str
    """transformers' name for the attention."""
    parts: frozenset[Part] = frozenset()

    @classmethod
    def fastest(
        cls, kernel: str, device: torch.device, dtype: torch.dtype, known: bool, accumulates: bool, compiled: bool
    ) -> Self:
        """For a model of a `known` family or not, and an engine that `accumulates` in the parameters' own gradients."""
        on_gpu = device.type == "cuda"
        is_possible = dict.fromkeys(_COMPILED, compiled) | {
            Part.FUSED_LOSS: known,
            Part.FLAT_ATTENTION: kernel in ("sdpa", "eager"),
            Part.VARLEN_KERNEL: on_gpu and kernel == "sdpa",
            Part.FUSED_LAYERS: True,
            Part.ACCUMULATION: accumulates,
            Part.FP32_OUTPUT: on_gpu and dtype != torch.float32,
            Part.COMPILED_CLIPPING: compiled and accumulates,
        }
        route = cls(kernel)
        for part in filter(is_possible.__getitem__, Part):
            route = route.adding(part)
        return route

    def adding(self, part: Part) -> Self:
        """Unchanged, if it lacks what `part` needs."""
        return self if part in _NEEDS and _NEEDS[part] not in self else replace(self, parts=self.parts | {part})

    def __contains__(self, part: Part) -> bool:
        return part in self.parts

    @property
    def compiled(self) -> str:
        """In words, and empty if nothing is."""
        return ", ".join(part.value.split()[-1] for part in Part if part in self.parts & _COMPILED)

    def __str__(self) -> str:
        loss = "fused loss" if Part.FUSED_LOSS in self else "its own forward"
        attention = "variable-length" if Part.VARLEN_KERNEL in self else self.kernel
        return f"{loss}, {attention} attention" + f", compiled ({self.compiled})" * bool(self.compiled)


class Objective(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        """Starts on the model's own forward, with the attention kernel that it was built with."""
        super().__init__()
        self.model = model
        self.fused_head = None
        self.blocks: list[nn.Module] = []
        """In the order in which they run. Empty unless the model is of a known family."""
        if why_not_fast(model) is None:
            self.fused_head = FusedHead(model.get_output_embeddings(), FAMILIES[model.config.model_type](model.config))
            self.blocks = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
        self.route = Route(model.config._attn_implementation)
        self.loss_chunk = 256
        self.checkpointing = False
        self._accumulators: Accumulators | None = None
        self._replaced: list[nn.Module] = []

    def take(self, route: Route, dtype: torch.dtype = torch.float32) -> None:
        """`dtype` is the one that matmuls will run in."""
        checkpointing = self.checkpointing
        self.checkpoint_activations(False)
        self.route = route
        self.model.set_attn_implementation(ATTENTION if Part.FLAT_ATTENTION in route else route.kernel)
        self._replace_forwards()
        self._attach_accumulators(dtype)
        if self.fused_head is not None:
            self.fused_head.is_compiled = Part.COMPILED_LOSS in route
        self.checkpoint_activations(checkpointing)

    def cast_weights(self) -> None:
        """Call this whenever the weights have changed."""
        if self._accumulators is not None:
            self._accumulators.cast_weights()

    def checkpoint_activations(self, enabled: bool) -> None:
        if enabled == self.checkpointing:
            return
        # transformers renamed these methods within the range of versions that is supported.
        prefix = "activation" if hasattr(self.model, "activation_checkpointing_enable") else "gradient"
        if Part.COMPILED_BLOCKS in self.route:
            self._compiled_blocks.recomputes = enabled
        elif enabled:
            getattr(self.model, f"{prefix}_checkpointing_enable")({"use_reentrant": False})
        else:
            getattr(self.model, f"{prefix}_checkpointing_disable")()
        self.checkpointing = enabled

    def forward(self, batch: Batch, factor: float | None = None) -> Tensor:
        """A caller that will differentiate `factor` times the result says so, which saves memory."""
        if self.fused_head is None or Part.FUSED_LOSS not in self.route:
            return self._own_loss(batch)
        hidden = self._hidden_states(batch).flatten(0, 1).index_select(0, batch.target_positions)
        loss: Tensor = self.fused_head(hidden, batch.target_ids, self.loss_chunk, factor)
        return loss

    @cached_property
    def _compiled_blocks(self) -> CompiledBlocks:
        return CompiledBlocks()

    def _replace_forwards(self) -> None:
        """On the instances, so that no parameter is renamed and no other model of the family is touched."""
        while self._replaced:
            del self._replaced.pop().forward
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        if Part.COMPILED_BLOCKS in self.route:
            # The compiler is given the model's own layers, which it fuses itself.
            forwards = {block: partial(self._compiled_blocks.forward, block) for block in self.blocks}
        elif Part.FUSED_LAYERS in self.route:
            forwards = {layer: fused for layer in self.model.modules() if (fused := fused_forward(layer))}
        for layer, forward in forwards.items():
            layer.forward = forward
            self._replaced.append(layer)

    def _attach_accumulators(self, dtype: torch.dtype) -> None:
        if self._accumulators is not None:
            self._accumulators.remove()
        self._accumulators = None
        if Part.ACCUMULATION in self.route:
            self._accumulators = Accumulators(self.model, dtype, Part.FP32_OUTPUT in self.route)
        if self.fused_head is not None:
            self.fused_head.accumulator = getattr(self.model.get_output_embeddings(), "accumulator", None)

    def _hidden_states(self, batch: Batch) -> Tensor:
        ids, positions = batch.input_ids, batch.position_ids
        extra: dict[str, object] = {"attention_mask": batch.attention_mask}
        if Part.FLAT_ATTENTION in self.route:
            # Padded rows go end to end as well, so that all batches have one form.
            ids, positions = ids.view(1, -1), positions.view(1, -1)
            eager, varlen = self.route.kernel == "eager", Part.VARLEN_KERNEL in self.route
            extra = {"boundaries": Boundaries(batch.boundaries, batch.host_boundaries, eager, varlen)}
        else:
            assert _has_a_row_for_each_sample(batch)
        hidden: Tensor = self.model.base_model(ids, position_ids=positions, use_cache=False, **extra).last_hidden_state
        return hidden

    def _own_loss(self, batch: Batch) -> Tensor:
        """From the logits, not from `labels`: not every model shifts those, and each averages them its own way."""
        assert _has_a_row_for_each_sample(batch)
        outputs = self.model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, use_cache=False)
        logits = outputs.logits.flatten(0, 1).index_select(0, batch.target_positions)
        auxiliary = getattr(outputs, "aux_loss", None)
        del outputs
        loss = functional.cross_entropy(logits.float(), batch.target_ids, reduction="sum")
        if self.training and isinstance(auxiliary, Tensor):
            config = self.model.config.get_text_config()
            weight = getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", 1.0))
            loss = loss + weight * auxiliary.float() * len(batch.target_ids)
        return loss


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


def seed_for(*parts: object) -> int:
    """Independent seeds for things that must not depend on the order in which they happen."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def initial_weight(name: str, shape: tuple[int, ...], std: float, seed: int) -> Tensor:
    """Each tensor has a generator of its own, so a model starts the same whether it is built whole or sharded."""
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
    return torch.empty(shape).normal_(std=std, generator=torch.Generator().manual_seed(seed_for(seed, name)))
