"""The module that an engine wraps: a micro-batch goes in, and the sum of its targets' losses comes out."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from plimsoll.data.batch import Batch
from plimsoll.model.attention import ATTENTION
from plimsoll.model.families import FAMILIES, why_not_fast
from plimsoll.model.layers import fused_forward
from plimsoll.model.layout import Layout
from plimsoll.model.loss import FusedHead


@dataclass(frozen=True)
class Route:
    """Which code computes the loss."""

    fused_loss: bool
    own_attention: bool
    """Plimsoll's attention function is in use, which is what makes flat batches possible."""
    kernel: str
    fused_layers: bool = False

    @classmethod
    def fastest(cls, kernel: str, compiled: bool = False) -> "Route":
        """A compiler is given the model's own layers, which it fuses itself."""
        return cls(fused_loss=True, own_attention=kernel in ("sdpa", "eager"), kernel=kernel, fused_layers=not compiled)

    def __str__(self) -> str:
        return f"{'fused loss' if self.fused_loss else 'its own forward'}, {self.kernel} attention"


class Objective(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        """Starts on the model's own forward, with the attention kernel that it was built with."""
        super().__init__()
        self.model = model
        self.fused_head = None
        if why_not_fast(model) is None:
            self.fused_head = FusedHead(model.get_output_embeddings(), FAMILIES[model.config.model_type](model.config))
        self.route = Route(fused_loss=False, own_attention=False, kernel=model.config._attn_implementation)
        self.loss_chunk = 256
        self._checkpointing = False

    def take(self, route: Route) -> None:
        self.model.set_attn_implementation(ATTENTION if route.own_attention else route.kernel)
        for layer in self.model.modules():
            if (fused := fused_forward(layer)) is None:
                continue
            # On the instance, so that no parameter is renamed and no other model of the family is touched.
            if route.fused_layers:
                layer.forward = fused
            elif self.route.fused_layers:
                del layer.forward
        self.route = route

    def checkpoint_activations(self, enabled: bool) -> None:
        if enabled == self._checkpointing:
            return
        # transformers renamed these methods within the range of versions that is supported.
        prefix = "activation" if hasattr(self.model, "activation_checkpointing_enable") else "gradient"
        if enabled:
            getattr(self.model, f"{prefix}_checkpointing_enable")({"use_reentrant": False})
        else:
            getattr(self.model, f"{prefix}_checkpointing_disable")()
        self._checkpointing = enabled

    def forward(self, batch: Batch) -> Tensor:
        if self.fused_head is None or not self.route.fused_loss:
            return self._own_loss(batch)
        hidden = self._hidden_states(batch).flatten(0, 1).index_select(0, batch.target_positions)
        loss: Tensor = self.fused_head(hidden, batch.target_ids, self.loss_chunk)
        return loss

    def _hidden_states(self, batch: Batch) -> Tensor:
        if self.route.own_attention:
            lengths = batch.lengths if batch.batching == "flat" else None
            extra: dict[str, object] = {"layout": Layout(lengths, batch.input_ids.device, self.route.kernel == "eager")}
        else:
            assert batch.batching == "pad"
            extra = {"attention_mask": batch.attention_mask}
        outputs = self.model.base_model(batch.input_ids, position_ids=batch.position_ids, use_cache=False, **extra)
        hidden: Tensor = outputs.last_hidden_state
        return hidden

    def _own_loss(self, batch: Batch) -> Tensor:
        """From the logits, not from `labels`: not every model shifts those, and each averages them its own way."""
        assert batch.batching == "pad"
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
