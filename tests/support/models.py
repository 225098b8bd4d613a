"""Tiny models of real families."""

import copy
import itertools
import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

import plimsoll.model.alibi  # noqa: F401 (it registers the model type)
from plimsoll.data.encoding.tokenizer import load_tokenizer

VOCABULARY = 257
_LLAMA_LIKE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_MIXED_LAYERS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_GEMMA = _LLAMA_LIKE | _MIXED_LAYERS | {"head_dim": 8, "final_logit_softcapping": 3.0}
_SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": _MIXED_LAYERS["layer_types"] * 2, "num_kv_shared_layers": 2}
_PER_LAYER = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 4}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_GLM = _LLAMA_LIKE | _EXPERTS | {"n_routed_experts": 4}
_DELTA_NET = _LLAMA_LIKE | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_DELTA_NET_MOE = _DELTA_NET | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
_CONVOLUTION = _LLAMA_LIKE | {"layer_types": ["conv", "full_attention"]}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}

FAST = {
    "falcon_h1": _LLAMA_LIKE | _MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.4, "mlp_multipliers": [0.7, 0.6]},
    "gemma3n_text": _GEMMA
    | _SHARED_KEYS
    | _PER_LAYER
    | {"laurel_rank": 4, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
    "gemma4_text": _GEMMA
    | _SHARED_KEYS
    | _PER_LAYER
    | {"global_head_dim": 16, "use_double_wide_mlp": True, "pad_token_id": 0},
    "gemma4_unified_text": _GEMMA | {"global_head_dim": 16, "attention_k_eq_v": True, "pad_token_id": 0},
    "glm4_moe": _GLM | {"head_dim": 8},
    "glm4_moe_lite": _GLM
    | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 16},
    "gpt_oss": _LLAMA_LIKE | _MIXED_LAYERS | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoehybrid": _LLAMA_LIKE
    | _MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 16}
    | {"logits_scaling": 3.0, "residual_multiplier": 0.5},
    "lfm2": _CONVOLUTION | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": _CONVOLUTION | _EXPERTS | {"num_experts": 4, "num_dense_layers": 1},
    "ministral3": _LLAMA_LIKE
    | {"head_dim": 8, "max_position_embeddings": 256}
    | {
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0}
        | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5}
    },
    "mixtral": _LLAMA_LIKE | {"num_local_experts": 3},
    "muse_glimmer_text": _GEMMA | {"output_multiplier": 0.7, "layer_rope_theta": [1e4, 0]},
    "nemotron_h": {name: size for name, size in _LLAMA_LIKE.items() if name != "num_hidden_layers"}
    | _EXPERTS
    | {"layers_block_type": ["mamba", "moe", "attention", "mlp"], "head_dim": 8, "n_routed_experts": 4}
    | {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 8}
    | {"moe_shared_expert_intermediate_size": 16},
    "olmo3": _LLAMA_LIKE | _MIXED_LAYERS,
    "qwen2_5_vl_text": _LLAMA_LIKE | _MROPE,
    "qwen3_5_moe_text": _DELTA_NET_MOE,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_moe": _LLAMA_LIKE | _EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
    "qwen3_next": _DELTA_NET_MOE,
    "qwen3_vl_moe_text": _LLAMA_LIKE | _MROPE | _EXPERTS | {"head_dim": 8, "num_experts": 4},
    "qwen3_vl_text": _LLAMA_LIKE | _MROPE | {"head_dim": 8},
    "cohere": _LLAMA_LIKE | {"logit_scale": 0.3},
    "gemma": _LLAMA_LIKE | {"head_dim": 8},
    "gemma2": _LLAMA_LIKE
    | _MIXED_LAYERS
    | {"head_dim": 8, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gemma3_text": _GEMMA,
    "gpt2": _GPT2 | _NO_DROPOUT | {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4},
    "granite": _LLAMA_LIKE | {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.2},
    "llama": _LLAMA_LIKE,
    "lowrank_alibi": _LLAMA_LIKE
    | {"num_attention_heads": 6, "num_key_value_heads": 6, "hidden_size": 36, "head_dim": 4},
    "mistral": _LLAMA_LIKE | {"sliding_window": 5},
    "olmo2": _LLAMA_LIKE,
    "phi": _LLAMA_LIKE,
    "phi3": _LLAMA_LIKE | {"sliding_window": 5},
    "qwen2": _LLAMA_LIKE | _MIXED_LAYERS | {"use_sliding_window": True},
    "qwen3": _LLAMA_LIKE | _MIXED_LAYERS | {"head_dim": 16, "use_sliding_window": True},
    "smollm3": _LLAMA_LIKE | _MIXED_LAYERS | {"no_rope_layers": [1, 0], "use_sliding_window": True},
}
"""By the type of the text tower."""
OWN_FORWARD = {
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},  # ALiBi
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},  # a recurrence over positions
    "olmoe": _LLAMA_LIKE | {"num_experts": 3, "num_experts_per_tok": 2},
}

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN3_VISION = _QWEN_VISION | {"patch_size": 2, "num_position_embeddings": 4}
WRAPPERS = {
    "gemma3": (
        "gemma3_text",
        {"vision_config": _VISION | {"image_size": 8, "patch_size": 2}, "mm_tokens_per_image": 4},
    ),
    "gemma4": (
        "gemma4_text",
        {
            "vision_config": _VISION
            | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4}
            | {"use_clipped_linears": True},
            "audio_config": _VISION | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 16},
        },
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        {"vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16}},
    ),
    "mistral3": (
        "ministral3",
        # Its usual image token is a byte here, and a row with a line break would be refused.
        {"vision_config": _VISION | {"head_dim": 8, "image_size": 8, "patch_size": 2}, "image_token_index": 1000},
    ),
    "muse_glimmer": (
        "muse_glimmer_text",
        {
            "vision_config": _VISION | {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
            "out_hidden_size": 64,
            "projector_hidden_size": 16,
        },
    ),
    "qwen2_5_vl": (
        "qwen2_5_vl_text",
        {"vision_config": _QWEN_VISION | {"patch_size": 2, "fullatt_block_indexes": [0]}},
    ),
    "qwen3_5": ("qwen3_5_text", {"vision_config": _QWEN3_VISION}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": _QWEN3_VISION}),
    "qwen3_vl": ("qwen3_vl_text", {"vision_config": _QWEN3_VISION | {"deepstack_visual_indexes": [0]}}),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", {"vision_config": _QWEN3_VISION | {"deepstack_visual_indexes": [0]}}),
}
"""The text tower of each multimodal type, and the rest of its config. Gemma 3n's vision tower would need timm."""
PUBLISHED = sorted(FAST.keys() - {text for text, _ in WRAPPERS.values()} | WRAPPERS.keys())
"""Each family once, in the shape that it is published in."""


def tiny_config(family="llama", **overrides):
    """The `overrides` are for the text tower."""
    text, rest = WRAPPERS.get(family, (family, None))
    special = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": 256, "pad_token_id": None}
    config = AutoConfig.for_model(text, **copy.deepcopy(special | (FAST | OWN_FORWARD)[text] | overrides))
    return config if rest is None else AutoConfig.for_model(family, text_config=config.to_dict(), **copy.deepcopy(rest))


def auto_class(family):
    return AutoModelForImageTextToText if family in WRAPPERS else AutoModelForCausalLM


def tiny_model(family="llama", **overrides):
    """With weights large enough that logit caps, windows and biases all show in the loss."""
    torch.manual_seed(0)
    model = auto_class(family).from_config(tiny_config(family, **overrides), attn_implementation="eager")
    with torch.no_grad():
        for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            if isinstance(tensor, torch.nn.Parameter) or (name.endswith("bias") and tensor.is_floating_point()):
                tensor.add_(torch.randn_like(tensor), alpha=0.25)
    return model


def save_model(folder, family="llama", dtype=torch.float32, **overrides):
    tiny_model(family, **overrides).to(dtype).save_pretrained(folder)
    load_tokenizer("bytes").save_pretrained(folder)
    if family in WRAPPERS:
        Path(folder, "preprocessor_config.json").write_text(json.dumps({"do_resize": True}))
    return folder


def edit_config(folder, **values):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    return folder


def save_in_4bit(folder, source):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu").save_pretrained(folder)
    load_tokenizer("bytes").save_pretrained(folder)
    return folder
