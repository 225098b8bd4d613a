"""A decoder whose heads work at a rank of their own, and which knows positions only by ALiBi's penalty on distance.

Each head projects its queries, keys and values to `head_dim`, whatever the model's width. All else is Llama's. This
file travels with an exported model, so it imports nothing but torch and transformers.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaAttention


def alibi_bias(heads: int, queries: int, keys: int, device: torch.device) -> Tensor:
    """[heads, queries, keys] in fp32, for queries at the last positions. What lies ahead of a query is -inf."""
    # Geometric slopes for the largest power of two, and for further heads those that lie between them.
    power = 2 ** (heads.bit_length() - 1)
    number = torch.arange(1, heads + 1, device=device)
    slopes = torch.exp2(-8 / power * torch.where(number <= power, number, number - power - 0.5))
    positions = torch.arange(keys, device=device)
    distance = positions[keys - queries :, None] - positions
    return (slopes[:, None, None] * -distance).masked_fill_(distance < 0, -torch.inf)


class LowRankAlibiConfig(LlamaConfig):
    model_type = "lowrank_alibi"


class LowRankAlibiAttention(LlamaAttention):
    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> tuple[Tensor, None]:
        query, key, value = (
            projection(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        # transformers has called it both.
        cache = kwargs.pop("cache", kwargs.pop("past_key_values", None))
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)
        kernel = self.config._attn_implementation
        if kernel in ("sdpa", "eager"):
            output = self._attend(query, key, value, attention_mask)
        else:
            attend = ALL_ATTENTION_FUNCTIONS[kernel]
            output, _ = attend(self, query, key, value, attention_mask, scaling=self.scaling, alibi=True, **kwargs)
        return self.o_proj(output.flatten(2)), None

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        bias = alibi_bias(query.shape[1], query.shape[2], key.shape[2], query.device).to(query.dtype)[None]
        if mask is not None:
            # Finite, so that a row of nothing but padding gives no NaN.
            visible = mask if mask.dtype == torch.bool else mask == 0
            bias = torch.where(visible, bias, torch.finfo(bias.dtype).min)
        return functional.scaled_dot_product_attention(query, key, value, bias, scale=self.scaling).transpose(1, 2)


class LowRankAlibiForCausalLM(LlamaForCausalLM):
    config: LowRankAlibiConfig
    config_class = LowRankAlibiConfig
    # Neither takes a bias, and a cache of fixed size would put the queries elsewhere than last.
    _supports_flash_attn = _supports_flex_attn = _can_compile_fullgraph = False

    def __init__(self, config: LowRankAlibiConfig) -> None:
        super().__init__(config)
        for index, layer in enumerate(self.model.layers):
            layer.self_attn = LowRankAlibiAttention(config, index)
        self.post_init()
