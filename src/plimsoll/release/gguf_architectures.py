"""The model types that are written as GGUF, and how llama.cpp wants each. This needs neither it nor the gguf package.

A type is listed only with a test of its logits in llama.cpp.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from plimsoll.model.families import FAMILIES
from plimsoll.release.gguf_edits import DECAY_RATE, PLUS_ONE, Edits, in_rows, interleaved, reordered, scaled
from plimsoll.release.gguf_tower import Metadata, Obstacles, TextTower, part_with


@dataclass(frozen=True)
class GgufArchitecture:
    name: str
    """llama.cpp's."""
    metadata: Callable[[TextTower], Metadata] = lambda tower: {}
    """Beyond that of every tower."""
    edits: Callable[[TextTower], Edits] = lambda tower: {}
    obstacles: Callable[[TextTower], Obstacles] = lambda tower: {}
    renames: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Parts of names, into those that the gguf package knows. With several, the tensor's rows are shared among them."""
    biases: tuple[str, ...] = ()
    """The layers whose bias llama.cpp adds."""
    ropes: tuple[str, ...] = ("default", "linear", "yarn")
    activations: tuple[str, ...] = ("silu", "swish")
    has_windows: bool = False
    needs_head: bool = False
    """Even one that is tied to the embeddings."""
    rounding: float = 0.0
    """Of llama.cpp's own arithmetic, where that is coarser than fp32."""


_QKV = ("q_proj", "k_proj", "v_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
_WITH_LLAMA3 = (*GgufArchitecture.ropes, "llama3")


def _interleaved_heads(tower: TextTower) -> Edits:
    return {r"\.[qk]_proj\.": interleaved(tower.head_width)}


def _period(marks: list[bool]) -> int:
    """llama.cpp takes every n-th layer to be of the marked kind."""
    return marks.index(True) + 1


def _is_periodic(marks: list[bool], period: int) -> bool:
    return marks == [number % period == 0 for number in range(1, len(marks) + 1)]


def _windows(tower: TextTower) -> Metadata:
    return {
        "attention.sliding_window": tower.config.sliding_window or 0,
        "attention.sliding_window_pattern": _period(tower.sees_all),
        "rope.freq_base_swa": float(tower.sliding_rope["rope_theta"]),
    }


def _irregular_layers(tower: TextTower) -> Obstacles:
    marks = tower.sees_all
    return {"no full attention at regular intervals": not (any(marks) and _is_periodic(marks, _period(marks)))}


def _scaled_windows(tower: TextTower) -> Obstacles:
    return {"rotary scaling in its windows": tower.sliding_rope["rope_type"] != "default"}


def _ministral3(tower: TextTower) -> Metadata:
    return {
        "attention.temperature_scale": float(tower.rope["llama_4_scaling_beta"]),
        "rope.scaling.original_context_length": tower.rope["original_max_position_embeddings"],
    }


def _smollm3_obstacles(tower: TextTower) -> Obstacles:
    unrotated = [not each.use_rope for each in tower.attentions]
    return {"other layers without rotation than every fourth": not _is_periodic(unrotated, 4)}


def _olmo3_obstacles(tower: TextTower) -> Obstacles:
    has_two_bases = tower.sliding_rope["rope_theta"] != tower.rope["rope_theta"]
    return _irregular_layers(tower) | _scaled_windows(tower) | {"another rotary base in its windows": has_two_bases}


def _qwen3_5(tower: TextTower) -> Metadata:
    config = tower.config
    return {
        # Text has one position on all three axes. With sections of unlike size, llama.cpp may give some pairs none.
        "rope.dimension_sections": [*[math.ceil(tower.rotated_pairs / 3)] * 3, 0],
        "attention.head_count_kv": config.num_key_value_heads,
        "full_attention_interval": _period(tower.sees_all),
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def _qwen3_5_edits(tower: TextTower) -> Edits:
    """transformers gives a key head to neighbouring value heads, and llama.cpp deals the key heads out in turn."""
    keys, values = tower.config.linear_num_key_heads, tower.config.linear_num_value_heads
    width = tower.config.linear_value_head_dim

    def in_turn(size: int) -> Tensor:
        return torch.arange(values * size).view(keys, -1, size).transpose(0, 1).flatten()

    before_values = 2 * keys * width
    return {
        r"(?<!linear_attn\.)norm\.weight": PLUS_ONE,
        r"in_proj_qkv|conv1d": reordered(torch.cat([torch.arange(before_values), before_values + in_turn(width)])),
        r"in_proj_z": reordered(in_turn(width)),
        r"in_proj_[ab]|A_log|dt_bias": reordered(in_turn(1)),
        r"out_proj": reordered(in_turn(width), dim=1),
        r"A_log": DECAY_RATE,
    }


def _qwen3_5_obstacles(tower: TextTower) -> Obstacles:
    differ = tower.config.linear_key_head_dim != tower.config.linear_value_head_dim
    return _irregular_layers(tower) | {"keys and values of different widths in its linear attention": differ}


def _final_cap(tower: TextTower) -> Metadata:
    return {"final_logit_softcapping": float(FAMILIES[tower.config.model_type].head(tower.model.config).cap or 0)}


def _gemma2(tower: TextTower) -> Metadata:
    cap = float(tower.config.attn_logit_softcapping)
    return _windows(tower) | _final_cap(tower) | {"attn_logit_softcapping": cap}


def _gemma_edits(queries: str, layers_of_27b: int) -> Callable[[TextTower], Edits]:
    """llama.cpp has no key for the attention's scale, and tells it from the depth. The queries make up the rest."""

    def edits(tower: TextTower) -> Edits:
        config = tower.config
        is_27b = config.num_hidden_layers == layers_of_27b
        assumed = config.hidden_size // config.num_attention_heads if is_27b else tower.head_width
        return {r"norm\.weight": PLUS_ONE, queries: scaled(math.sqrt(assumed / config.query_pre_attn_scalar))}

    return edits


def _gemma2_obstacles(tower: TextTower) -> Obstacles:
    is_capped = tower.config.attn_logit_softcapping and tower.config.final_logit_softcapping
    return _irregular_layers(tower) | {"no cap on its logits": not is_capped}


def _gemma3_obstacles(tower: TextTower) -> Obstacles:
    is_capped = tower.config.attn_logit_softcapping
    return _irregular_layers(tower) | _scaled_windows(tower) | {"a cap in its attention": is_capped}


def _gemma4(tower: TextTower) -> Metadata:
    width = tower.attentions[0].head_dim
    return (
        _windows(tower)
        | _final_cap(tower)
        | dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), width)
        | {
            "attention.sliding_window_pattern": [not each for each in tower.sees_all],
            "attention.shared_kv_layers": tower.config.num_kv_shared_layers,
            "embedding_length_per_layer_input": tower.setting("hidden_size_per_layer_input") or 0,
        }
    )


def _gemma4_obstacles(tower: TextTower) -> Obstacles:
    config, shared = tower.config, tower.config.num_kv_shared_layers
    return _scaled_windows(tower) | {
        "no window in its first layer": tower.sees_all[0],
        "keys that are shared by other layers than the last two that make any": shared
        and tower.sees_all[:-shared][-2:] != [False, True],
        "tokens without an embedding for each layer": tower.setting("hidden_size_per_layer_input")
        and config.vocab_size_per_layer_input != config.vocab_size,
    }


def _granite(tower: TextTower) -> Metadata:
    config = tower.config
    return {
        "logit_scale": float(config.logits_scaling),
        "residual_scale": float(config.residual_multiplier),
        "embedding_scale": float(config.embedding_multiplier),
        "attention.scale": float(config.attention_multiplier),
        # This is how llama.cpp is told whether Granite rotates at all.
        "rope.scaling.finetuned": "rope_theta" in tower.rope,
    }


def _mamba(tower: TextTower) -> Metadata:
    mixer = part_with("ssm_state_size", tower.module)
    return {
        "ssm.conv_kernel": mixer.conv_kernel_size,
        "ssm.inner_size": mixer.intermediate_size,
        "ssm.state_size": mixer.ssm_state_size,
        "ssm.time_step_rank": mixer.num_heads,
        "ssm.group_count": mixer.n_groups,
    }


def _mamba_edits(tower: TextTower) -> Edits:
    mixer = part_with("ssm_state_size", tower.module)
    return {
        r"A_log": DECAY_RATE,
        r"\.(A_log|D)$": in_rows(mixer.num_heads),
        r"(mamba|mixer)\.norm\.": in_rows(mixer.n_groups),
    }


def _mamba_obstacles(tower: TextTower) -> Obstacles:
    if (mixer := part_with("ssm_state_size", tower.module)) is None:
        return {"no Mamba layer": True}
    return {
        "a limit on its time steps": tuple(tower.config.time_step_limit) != (0, math.inf),
        "no bias in its convolutions": mixer.conv1d.bias is None,
        f"the activation {mixer.activation} in its convolutions": mixer.activation not in GgufArchitecture.activations,
        "a state whose size does not divide its width": mixer.intermediate_size % mixer.ssm_state_size,
    }


def _granite4_obstacles(tower: TextTower) -> Obstacles:
    return _mamba_obstacles(tower) | {"a mamba_expand other than 2": tower.config.mamba_expand != 2}


def _falcon_h1_edits(tower: TextTower) -> Edits:
    """llama.cpp knows none of its multipliers, so they go into the weights."""
    config, (gate, down) = tower.config, tower.config.mlp_multipliers
    is_tied = tower.model.lm_head.weight is tower.module.embed_tokens.weight
    return _mamba_edits(tower) | {
        r"embed_tokens": scaled(config.embedding_multiplier),
        r"final_layernorm": scaled(config.lm_head_multiplier / (config.embedding_multiplier if is_tied else 1)),
        r"\.[qkv]_proj\.weight": scaled(config.attention_in_multiplier),
        r"\.k_proj": scaled(config.key_multiplier),
        r"\.o_proj": scaled(config.attention_out_multiplier),
        r"\.in_proj": scaled(config.ssm_in_multiplier * tower.module.layers[0].mamba.mup_vector.view(-1, 1)),
        r"\.out_proj": scaled(config.ssm_out_multiplier),
        r"\.gate_proj": scaled(gate),
        r"\.down_proj": scaled(down),
    }


def _falcon_h1_obstacles(tower: TextTower) -> Obstacles:
    is_before = tower.config.mamba_rms_norm and tower.config.mamba_norm_before_gate
    return _mamba_obstacles(tower) | {"a norm before its gate": is_before}


_LLAMA = GgufArchitecture("llama", edits=_interleaved_heads, biases=(*_QKV, "o_proj", *_MLP), ropes=_WITH_LLAMA3)
_QWEN2, _QWEN3 = GgufArchitecture("qwen2", biases=_QKV), GgufArchitecture("qwen3")
_GRANITE = replace(_LLAMA, name="granite", metadata=_granite, ropes=GgufArchitecture.ropes)
_GRANITE4_MLP = {
    "shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"),
    "shared_mlp.output_linear": ("mlp.down_proj",),
}
# On a CPU, llama.cpp looks GELU up in a table of f16.
_gemma = partial(GgufArchitecture, activations=("gelu_pytorch_tanh",), has_windows=True, rounding=2.0**-10)
_GEMMA4 = _gemma(
    "gemma4",
    metadata=_gemma4,
    obstacles=_gemma4_obstacles,
    renames={"layer_scalar": ("layer_scalar.weight",)},
    ropes=("proportional",),
)

ARCHITECTURES = {
    "falcon_h1": GgufArchitecture("falcon-h1", _mamba, _falcon_h1_edits, _falcon_h1_obstacles, biases=("conv1d",)),
    "gemma2": _gemma(
        "gemma2",
        metadata=_gemma2,
        edits=_gemma_edits("q_proj", layers_of_27b=46),
        obstacles=_gemma2_obstacles,
        ropes=("default",),
    ),
    "gemma3_text": _gemma(
        "gemma3",
        metadata=lambda tower: _windows(tower) | _final_cap(tower),
        edits=_gemma_edits("q_norm", layers_of_27b=62),
        obstacles=_gemma3_obstacles,
        ropes=("default", "linear"),
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "granite": _GRANITE,
    "granitemoehybrid": GgufArchitecture(
        "granitehybrid",
        lambda tower: _granite(tower) | _mamba(tower),
        lambda tower: _interleaved_heads(tower) | _mamba_edits(tower),
        _granite4_obstacles,
        _GRANITE4_MLP,
        biases=("conv1d",),
    ),
    "lfm2": GgufArchitecture("lfm2", lambda tower: {"shortconv.l_cache": tower.config.conv_L_cache}),
    "llama": _LLAMA,
    "ministral3": replace(_LLAMA, name="mistral3", metadata=_ministral3, ropes=("default", "yarn")),
    "mistral": _LLAMA,
    "nemotron_h": GgufArchitecture(
        "nemotron_h",
        _mamba,
        _mamba_edits,
        _mamba_obstacles,
        {"model.layers": ("backbone.layers",)},
        biases=("conv1d",),
        activations=("relu2",),
    ),
    "olmo2": GgufArchitecture("olmo2", needs_head=True),
    "olmo3": GgufArchitecture("olmo2", _windows, obstacles=_olmo3_obstacles, has_windows=True, needs_head=True),
    "phi3": GgufArchitecture("phi3", ropes=("default", "longrope")),
    "qwen2": _QWEN2,
    # On text these towers are plain Qwens. llama.cpp's own qwen2vl would leave out the norms' epsilon.
    "qwen2_5_vl_text": _QWEN2,
    "qwen3": _QWEN3,
    "qwen3_5_text": GgufArchitecture("qwen35", _qwen3_5, _qwen3_5_edits, _qwen3_5_obstacles),
    "qwen3_vl_text": _QWEN3,
    "smollm3": GgufArchitecture("smollm3", edits=_interleaved_heads, obstacles=_smollm3_obstacles),
}
"""By the model type of the text tower. One that can have experts is written only without them."""


def architecture_of(tower: TextTower) -> GgufArchitecture:
    if tower.config.model_type == "granitemoehybrid" and all(tower.attentions):
        return replace(_GRANITE, renames=_GRANITE4_MLP)
    return ARCHITECTURES[tower.config.model_type]
