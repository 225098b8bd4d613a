"""The module that an engine wraps: a micro-batch goes in, and the sum of its targets' losses comes out."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from plimsoll.data.batch import Batch
from plimsoll.model.accumulation import Accumulators
from plimsoll.model.attention import ATTENTION, Boundaries
from plimsoll.model.compile import CompiledBlocks
from plimsoll.model.families import FAMILIES, why_not_fast
from plimsoll.model.layers import fused_forward
from plimsoll.model.loss import FusedHead
from plimsoll.model.route import Part, Route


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
