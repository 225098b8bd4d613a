"""The model types that are known to be right on the fast path, and what each does to its logits.

A type is listed only with a test against its own forward, with large logits and inputs beyond any sliding window. Its
layers must mix positions through transformers' attention interface and in no other way.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig, PreTrainedModel


@dataclass(frozen=True)
class LogitTransform:
    """logits = cap * tanh(scale * projection / cap)"""

    scale: float = 1.0
    cap: float | None = None


def _plain(config: PreTrainedConfig) -> LogitTransform:
    return LogitTransform()


def _capped(config: PreTrainedConfig) -> LogitTransform:
    return LogitTransform(cap=config.final_logit_softcapping)


FAMILIES: dict[str, Callable[[PreTrainedConfig], LogitTransform]] = {
    "cohere": lambda config: LogitTransform(scale=config.logit_scale),
    "gemma": _plain,
    "gemma2": _capped,
    "gemma3_text": _capped,
    "gpt2": _plain,
    "gpt_neox": _plain,
    "granite": lambda config: LogitTransform(scale=1 / config.logits_scaling),
    "llama": _plain,
    "lowrank_alibi": _plain,
    "mistral": _plain,
    "olmo2": _plain,
    "phi": _plain,
    "phi3": _plain,
    "qwen2": _plain,
    "qwen3": _plain,
    "smollm3": _plain,
}
_DISQUALIFYING_OPTIONS = ("use_bidirectional_attention", "add_cross_attention", "reorder_and_upcast_attn")


def why_not_fast(model: PreTrainedModel) -> str | None:
    """The reason that a model must take its own forward, if there is one."""
    config = model.config
    if config.model_type not in FAMILIES:
        return f"the model type {config.model_type} is not known to be right on the fast path"
    if not type(model).__module__.startswith(("transformers.models.", "plimsoll.")):
        return "the model brings its own code"
    if type(model.get_output_embeddings()) is not torch.nn.Linear:
        return "its head is not a plain linear layer"
    return next((f"it sets {option}" for option in _DISQUALIFYING_OPTIONS if getattr(config, option, False)), None)
