"""A model's text tower in GGUF's terms, as far as all architectures share them.

Sizes are read from the layers wherever a config may name or derive them in its own way.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from plimsoll.model.families import text_tower

Metadata = dict[str, Any]
"""By GGUF's keys, without the architecture's name that they begin with."""
Obstacles = dict[str, object]
"""What llama.cpp would compute differently, and whether the model has it."""

_FULL, _SLIDING = "full_attention", "sliding_attention"
_DOWN_PROJECTIONS = ("down_proj", "w2", "output_linear")
# llama.cpp rounds a context up to a multiple of this, and picks LongRoPE's factors by the result.
_CONTEXT_STEP = 256
_STANDSTILL = 1e30


class TextTower:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.config: Any = model.config.get_text_config()
        self.module: Any = text_tower(model)

    def setting(self, *names: str) -> Any:
        """The first of them that the config has."""
        return next((getattr(self.config, name) for name in names if hasattr(self.config, name)), None)

    @property
    def attentions(self) -> list[Any]:
        """Of each layer, or `None`."""
        return [part_with("num_key_value_groups", layer) for layer in self.module.layers]

    @property
    def head_width(self) -> int:
        """Of the last attention, which in Gemma 4 is one with the wider heads."""
        return int([each for each in self.attentions if each][-1].head_dim)

    @property
    def sees_all(self) -> list[bool]:
        """Whether each layer attends to the whole context."""
        return [kind == _FULL for kind in self.config.layer_types]

    @property
    def metadata(self) -> Metadata:
        heads = self.config.num_attention_heads
        return self._rotary_metadata | {
            "vocab_size": self.config.vocab_size,
            "block_count": len(self.module.layers),
            "embedding_length": self.config.hidden_size,
            "feed_forward_length": _by_layer([_feed_forward_width(layer) for layer in self.module.layers]),
            "attention.head_count": heads,
            "attention.head_count_kv": _by_layer(
                [heads // each.num_key_value_groups if each else 0 for each in self.attentions]
            ),
            "attention.key_length": self.head_width,
            "attention.value_length": self.head_width,
            "attention.layer_norm_rms_epsilon": float(self.setting("rms_norm_eps", "norm_eps", "layer_norm_epsilon")),
        }

    @property
    def rope(self) -> dict[str, Any]:
        """The rotary parameters of the layers that see the whole context."""
        if getattr(self.module, "rotary_emb", None) is None:
            return {"rope_type": "default"}
        return dict(self.config.rope_parameters.get(_FULL, self.config.rope_parameters))

    @property
    def sliding_rope(self) -> dict[str, Any]:
        return dict(self.config.rope_parameters.get(_SLIDING, self.config.rope_parameters))

    @property
    def rotated_pairs(self) -> int:
        return len(self._rotary("inv_freq"))

    @property
    def rotary_tensors(self) -> dict[str, Tensor]:
        """What llama.cpp divides each frequency by."""
        if self.rope["rope_type"] == "longrope":
            factors = {reach: self.rope[f"{reach}_factor"] for reach in ("short", "long")}
            return {f"rope_factors_{reach}.weight": torch.tensor(each).float() for reach, each in factors.items()}
        if self.rope["rope_type"] in ("llama3", "proportional"):
            unscaled = self.rope["rope_theta"] ** -(torch.arange(self.rotated_pairs) / self.rotated_pairs)
            return {"rope_freqs.weight": (unscaled / self._rotary("inv_freq")).clamp(max=_STANDSTILL)}
        return {}

    @property
    def rotary_obstacles(self) -> Obstacles:
        kind, option = self.rope["rope_type"], self.rope.get
        ramp = (option("beta_fast") or 32, option("beta_slow") or 1, option("truncate", True))
        return {
            "a YaRN ramp of its own": kind == "yarn" and ramp != (32, 1, True),
            f"an original context that is no multiple of {_CONTEXT_STEP}": kind == "longrope"
            and self.rope["original_max_position_embeddings"] % _CONTEXT_STEP,
        }

    @property
    def _rotary_metadata(self) -> Metadata:
        rope, kind = self.rope, self.rope["rope_type"]
        if "rope_theta" not in rope:
            return {}
        metadata: Metadata = {
            "rope.freq_base": float(rope["rope_theta"]),
            "rope.dimension_count": 2 * self.rotated_pairs,
        }
        magnitude, original = float(self._rotary("attention_scaling")), rope.get("original_max_position_embeddings")
        if kind in ("linear", "yarn"):
            factor = float(rope["factor"] or self.config.max_position_embeddings / original)
            metadata |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
            # llama.cpp applies YaRN's usual magnitude itself.
            magnitude /= 1 + 0.1 * math.log(max(factor, 1))
        if kind in ("yarn", "longrope"):
            metadata |= {"rope.scaling.original_context_length": original, "rope.scaling.attn_factor": magnitude}
        return metadata

    def _rotary(self, name: str) -> Any:
        return getattr(self.module.rotary_emb, f"{_FULL}_{name}" if _FULL in self.config.rope_parameters else name)


def part_with(attribute: str, module: nn.Module) -> Any:
    return next((part for part in module.modules() if hasattr(part, attribute)), None)


def _feed_forward_width(layer: nn.Module) -> int:
    return sum(part.in_features for name, part in layer.named_modules() if name.endswith(_DOWN_PROJECTIONS))


def _by_layer(values: list[int]) -> int | list[int]:
    return values if len(set(values)) > 1 else values[0]
