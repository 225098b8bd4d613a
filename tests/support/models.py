"""Tiny models of real families."""

import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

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

FAST = {
    "cohere": _LLAMA_LIKE | {"logit_scale": 0.3},
    "gemma": _LLAMA_LIKE | {"head_dim": 8},
    "gemma2": _LLAMA_LIKE
    | _MIXED_LAYERS
    | {"head_dim": 8, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gemma3_text": _LLAMA_LIKE | _MIXED_LAYERS | {"head_dim": 8, "final_logit_softcapping": 3.0},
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
OWN_FORWARD = {
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},  # ALiBi
    "lfm2": _LLAMA_LIKE | {"layer_types": ["conv", "full_attention"]},  # convolutions over positions
    "mixtral": _LLAMA_LIKE | {"num_local_experts": 3},
}


def tiny_model(family="llama", **overrides):
    """With weights large enough that logit caps, windows and biases all show in the loss."""
    special = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": 256, "pad_token_id": None}
    config = AutoConfig.for_model(family, **special | (FAST | OWN_FORWARD)[family] | overrides)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.25)
    return model


def save_model(folder, family="llama", dtype=torch.float32, **overrides):
    tiny_model(family, **overrides).to(dtype).save_pretrained(folder)
    load_tokenizer("bytes").save_pretrained(folder)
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
