"""What Plimsoll knows about each type of language model, and so which of its kernels may stand in for the model's code.

A type is listed only with a test against its own forward, with large logits and inputs beyond any sliding window. Its
layers must mix positions through transformers' attention interface or in its `mixer`, and in no other way.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from plimsoll.data.sampling.batches import CutRules


@dataclass(frozen=True)
class LogitTransform:
    """logits = cap * tanh(scale * projection / cap)"""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, projection: Tensor) -> Tensor:
        logits = projection.float() * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap


@dataclass(frozen=True)
class Mixer:
    """A layer that mixes positions by a convolution or a recurrence."""

    layer: str
    """The name of its class."""
    packages: tuple[str, ...]
    """Those with its GPU kernels, by the names that they are imported under."""

    @property
    def scans(self) -> bool:
        return self.packages != _CONVOLUTION


@dataclass(frozen=True)
class Family:
    name: str
    """As people know it."""
    wrappers: tuple[str, ...] = ()
    """The multimodal model types that hold it as their text tower."""
    head: Callable[[PreTrainedConfig], LogitTransform] = lambda config: LogitTransform()
    """From the config of the whole model, which may be a wrapper's."""
    norm: str | None = None
    """The name of its norm's class, if that computes what Llama's does. The fused norm then stands in for it."""
    centred_norm: str | None = None
    """The same, for one that multiplies by 1 + its weight."""
    mlp: str | None = None
    """The same for its gated feed-forward layer."""
    mixer: Mixer | None = None
    compiles: bool = True
    """Whether a block without a mixer gives one graph, for any number of tokens."""


def _capped(config: PreTrainedConfig) -> LogitTransform:
    return LogitTransform(cap=config.get_text_config().final_logit_softcapping)


def _capped_unless_wrapped(config: PreTrainedConfig) -> LogitTransform:
    return LogitTransform(cap=getattr(config, "final_logit_softcapping", None))


def _scaled_down(config: PreTrainedConfig) -> LogitTransform:
    return LogitTransform(scale=1 / config.logits_scaling)


def _scaled_and_capped(config: PreTrainedConfig) -> LogitTransform:
    return replace(_capped(config), scale=config.get_text_config().output_multiplier)


_CONVOLUTION = ("causal_conv1d",)
_DELTA_RULE = (*_CONVOLUTION, "fla")
_MAMBA = (*_CONVOLUTION, "mamba_ssm")

FAMILIES = {
    "cohere": Family("Command R", head=lambda config: LogitTransform(scale=config.logit_scale), mlp="CohereMLP"),
    "falcon_h1": Family(
        "Falcon-H1",
        head=lambda config: LogitTransform(scale=config.lm_head_multiplier),
        norm="FalconH1RMSNorm",
        compiles=False,
        mixer=Mixer("FalconH1Mixer", _MAMBA),
    ),
    "gemma": Family("Gemma", centred_norm="GemmaRMSNorm", mlp="GemmaMLP"),
    "gemma2": Family("Gemma 2", head=_capped, centred_norm="Gemma2RMSNorm", mlp="Gemma2MLP"),
    "gemma3_text": Family(
        "Gemma 3", ("gemma3",), _capped_unless_wrapped, centred_norm="Gemma3RMSNorm", mlp="Gemma3MLP"
    ),
    "gemma3n_text": Family("Gemma 3n", ("gemma3n",), _capped, norm="Gemma3nRMSNorm", compiles=False),
    "gemma4_text": Family("Gemma 4", ("gemma4",), _capped, norm="Gemma4RMSNorm", mlp="Gemma4TextMLP"),
    "gemma4_unified_text": Family(
        "Gemma 4 12B", ("gemma4_unified",), _capped, norm="Gemma4UnifiedRMSNorm", mlp="Gemma4UnifiedTextMLP"
    ),
    "glm4_moe": Family("GLM 4.5", norm="Glm4MoeRMSNorm", mlp="Glm4MoeMLP"),
    "glm4_moe_lite": Family("GLM 4.7 Flash", norm="Glm4MoeLiteRMSNorm", mlp="Glm4MoeLiteMLP"),
    "gpt2": Family("GPT-2"),
    "gpt_neox": Family("Pythia"),
    "gpt_oss": Family("gpt-oss", norm="GptOssRMSNorm"),
    "granite": Family("Granite 3", head=_scaled_down, norm="GraniteRMSNorm", mlp="GraniteMLP"),
    "granitemoehybrid": Family(
        "Granite 4",
        head=_scaled_down,
        norm="GraniteMoeHybridRMSNorm",
        mixer=Mixer("GraniteMoeHybridMambaLayer", _MAMBA),
    ),
    "lfm2": Family("LFM2, 2.5", norm="Lfm2RMSNorm", mixer=Mixer("Lfm2ShortConv", _CONVOLUTION)),
    "lfm2_moe": Family("LFM2 MoE", norm="Lfm2MoeRMSNorm", mixer=Mixer("Lfm2MoeShortConv", _CONVOLUTION)),
    "llama": Family("Llama, SmolLM2", norm="LlamaRMSNorm", mlp="LlamaMLP"),
    "lowrank_alibi": Family("Low-rank ALiBi", norm="LlamaRMSNorm", mlp="LlamaMLP"),
    "ministral3": Family("Ministral 3", ("mistral3",), norm="Ministral3RMSNorm", mlp="Ministral3MLP"),
    "mistral": Family("Mistral, Mistral Small 3", ("mistral3",), norm="MistralRMSNorm", mlp="MistralMLP"),
    "mixtral": Family("Mixtral", norm="MixtralRMSNorm"),
    "muse_glimmer_text": Family(
        "Muse Glimmer",
        ("muse_glimmer",),
        _scaled_and_capped,
        centred_norm="MuseGlimmerTextCenteredRMSNorm",
        mlp="MuseGlimmerTextMLP",
    ),
    "nemotron_h": Family("Nemotron 3", norm="NemotronHRMSNorm", mixer=Mixer("NemotronHMamba2Mixer", _MAMBA)),
    "olmo2": Family("OLMo 2", norm="Olmo2RMSNorm", mlp="Olmo2MLP"),
    "olmo3": Family("OLMo 3", norm="Olmo3RMSNorm", mlp="Olmo3MLP"),
    "phi": Family("Phi-2"),
    "phi3": Family("Phi-3, Phi-4", norm="Phi3RMSNorm"),
    "qwen2": Family("Qwen2, 2.5", norm="Qwen2RMSNorm", mlp="Qwen2MLP"),
    "qwen2_5_vl_text": Family("Qwen2.5-VL", ("qwen2_5_vl",), norm="Qwen2_5_VLRMSNorm", mlp="Qwen2MLP"),
    "qwen3": Family("Qwen3", norm="Qwen3RMSNorm", mlp="Qwen3MLP"),
    "qwen3_5_moe_text": Family(
        "Qwen3.5 MoE",
        ("qwen3_5_moe",),
        centred_norm="Qwen3_5MoeRMSNorm",
        mlp="Qwen3_5MoeMLP",
        mixer=Mixer("Qwen3_5MoeGatedDeltaNet", _DELTA_RULE),
    ),
    "qwen3_5_text": Family(
        "Qwen3.5, 3.6, 3.8",
        ("qwen3_5",),
        centred_norm="Qwen3_5RMSNorm",
        mlp="Qwen3_5MLP",
        mixer=Mixer("Qwen3_5GatedDeltaNet", _DELTA_RULE),
    ),
    "qwen3_moe": Family("Qwen3 MoE", norm="Qwen3MoeRMSNorm"),
    "qwen3_next": Family(
        "Qwen3-Next",
        centred_norm="Qwen3NextRMSNorm",
        mlp="Qwen3NextMLP",
        mixer=Mixer("Qwen3NextGatedDeltaNet", _DELTA_RULE),
    ),
    "qwen3_vl_moe_text": Family("Qwen3-VL MoE", ("qwen3_vl_moe",), norm="Qwen3VLMoeTextRMSNorm"),
    "qwen3_vl_text": Family("Qwen3-VL", ("qwen3_vl",), norm="Qwen3VLTextRMSNorm", mlp="Qwen3VLTextMLP"),
    "smollm3": Family("SmolLM3", norm="SmolLM3RMSNorm", mlp="SmolLM3MLP"),
}
"""By the model type of the text tower."""
_UNUSUAL_ATTENTION = ("use_bidirectional_attention", "add_cross_attention", "reorder_and_upcast_attn")
_LEAVES_TEXT_CAUSAL = (None, False, "vision")
SCAN_CHUNK = 64
"""A recurrence works on chunks of so many tokens."""


def is_wrapper(config: PreTrainedConfig) -> bool:
    """A multimodal model of transformers' own, whose language model is one tower among several."""
    is_known = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not config.is_encoder_decoder
    has_own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    return is_known and not has_own_code and config.get_text_config() is not config


def text_tower(model: PreTrainedModel) -> PreTrainedModel:
    """From token ids to the last hidden states."""
    tower: PreTrainedModel = model.get_decoder() if is_wrapper(model.config) else model.base_model
    return tower


def blocks_of(model: PreTrainedModel) -> list[nn.Module]:
    """In the order in which they run."""
    return [layer for layer in text_tower(model).modules() if isinstance(layer, GradientCheckpointingLayer)]


def family_of(model: PreTrainedModel) -> Family | None:
    """`None` for a model that must take its own forward: one of another type, or one that brings its own code."""
    text_type = model.config.get_text_config().model_type
    family = FAMILIES.get(text_type)
    is_listed = family is not None and model.config.model_type in (text_type, *family.wrappers)
    return family if is_listed and type(model).__module__.startswith(("transformers.models.", "plimsoll.")) else None


def attention_of(config: PreTrainedConfig) -> str:
    """transformers' name for the attention that the model was built with, but its sdpa would leave a cap out."""
    built_with: str = config.get_text_config()._attn_implementation
    return "eager" if built_with == "sdpa" and caps_attention(config) else built_with


def caps_attention(config: PreTrainedConfig) -> bool:
    return bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))


def cut_rules(config: PreTrainedConfig) -> CutRules:
    """For a model of any type."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [each for each in (rope, *rope.values()) if isinstance(each, dict)]
    dynamic = [config.max_position_embeddings for each in ropes if "dynamic" in str(each.get("rope_type"))]
    long = [each["original_max_position_embeddings"] for each in ropes if each.get("rope_type") == "longrope"]
    usual = SCAN_CHUNK if "linear_attention" in (getattr(config, "layer_types", None) or ()) else 1
    chunk = getattr(config, "mamba_chunk_size", None) or getattr(config, "chunk_size", None) or usual
    chunk = min(chunk, SCAN_CHUNK) if config.model_type in FAMILIES else chunk
    return CutRules(chunk, min(dynamic + long, default=None), scales_by_length=bool(dynamic) or len(set(long)) > 1)


def unusual_attention(config: PreTrainedConfig) -> str | None:
    """Why its attention is more than its layers tell an attention function, if it is."""
    config = config.get_text_config()
    if not getattr(config, "use_sliding_window", True) and "sliding_attention" in getattr(config, "layer_types", ()):
        return "it has sliding layers without use_sliding_window, so that only its mask knows their window"
    is_set = (name for name in _UNUSUAL_ATTENTION if getattr(config, name, None) not in _LEAVES_TEXT_CAUSAL)
    return next((f"it sets {option}" for option in is_set), None)
