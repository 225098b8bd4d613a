"""What Plimsoll knows about each model type that it trains with its own kernels.

A type is listed only with a test against its own forward, with large logits and inputs beyond any sliding window. Its
layers must mix positions through transformers' attention interface and in no other way.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from plimsoll.data.sampling.batches import CutRules


@dataclass(frozen=True)
class LogitTransform:
    """logits = cap * tanh(scale * projection / cap)"""

    scale: float = 1.0
    cap: float | None = None


def _decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]


@dataclass(frozen=True)
class Family:
    head: Callable[[PreTrainedConfig], LogitTransform] = lambda config: LogitTransform()
    norm: str | None = None
    """The name of its norm's class, if that computes what Llama's does. The fused norm then stands in for it."""
    mlp: str | None = None
    """The same for its gated feed-forward layer."""
    blocks: Callable[[PreTrainedModel], list[nn.Module]] = _decoder_layers
    """In the order in which they run."""


def _capped(config: PreTrainedConfig) -> LogitTransform:
    return LogitTransform(cap=config.final_logit_softcapping)


FAMILIES = {
    "cohere": Family(head=lambda config: LogitTransform(scale=config.logit_scale), mlp="CohereMLP"),
    "gemma": Family(),
    "gemma2": Family(head=_capped),
    "gemma3_text": Family(head=_capped),
    "gpt2": Family(),
    "gpt_neox": Family(),
    "granite": Family(
        head=lambda config: LogitTransform(scale=1 / config.logits_scaling), norm="GraniteRMSNorm", mlp="GraniteMLP"
    ),
    "llama": Family(norm="LlamaRMSNorm", mlp="LlamaMLP"),
    "lowrank_alibi": Family(norm="LlamaRMSNorm", mlp="LlamaMLP"),
    "mistral": Family(norm="MistralRMSNorm", mlp="MistralMLP"),
    "olmo2": Family(mlp="Olmo2MLP"),
    "phi": Family(),
    "phi3": Family(norm="Phi3RMSNorm"),
    "qwen2": Family(norm="Qwen2RMSNorm", mlp="Qwen2MLP"),
    "qwen3": Family(norm="Qwen3RMSNorm", mlp="Qwen3MLP"),
    "smollm3": Family(norm="SmolLM3RMSNorm", mlp="SmolLM3MLP"),
}
_DISQUALIFYING_OPTIONS = ("use_bidirectional_attention", "add_cross_attention", "reorder_and_upcast_attn")
_LINEAR_ATTENTION_CHUNK = 64


def family_of(model: PreTrainedModel) -> Family | None:
    """`None` for a model that must take its own forward."""
    return None if why_not_fast(model) else FAMILIES[model.config.model_type]


def attention_of(config: PreTrainedConfig) -> str:
    """transformers' name for the attention that the model was built with, but its sdpa would leave a cap out."""
    built_with: str = config._attn_implementation
    return "eager" if built_with == "sdpa" and getattr(config, "attn_logit_softcapping", None) else built_with


def cut_rules(config: PreTrainedConfig) -> CutRules:
    """For a model of any type."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [each for each in (rope, *rope.values()) if isinstance(each, dict)]
    dynamic = [config.max_position_embeddings for each in ropes if "dynamic" in str(each.get("rope_type"))]
    long = [each["original_max_position_embeddings"] for each in ropes if each.get("rope_type") == "longrope"]
    usual = _LINEAR_ATTENTION_CHUNK if "linear_attention" in (getattr(config, "layer_types", None) or ()) else 1
    chunk = getattr(config, "mamba_chunk_size", None) or getattr(config, "chunk_size", None) or usual
    return CutRules(chunk, min(dynamic + long, default=None), scales_by_length=bool(dynamic) or len(set(long)) > 1)


def why_not_fast(model: PreTrainedModel) -> str | None:
    config = model.config
    if config.model_type not in FAMILIES:
        return f"the model type {config.model_type} is not known to be right on the fast path"
    if not type(model).__module__.startswith(("transformers.models.", "plimsoll.")):
        return "the model brings its own code"
    if type(model.get_output_embeddings()) is not nn.Linear:
        return "its head is not a plain linear layer"
    return next((f"it sets {option}" for option in _DISQUALIFYING_OPTIONS if getattr(config, option, False)), None)
