"""Each architecture in llama.cpp itself, against plain transformers, with the options that published models have."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers.activations import GELUTanh

from plimsoll.checkpoint.saved import open_model
from plimsoll.checkpoint.trial import TEXT
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.errors import InputError
from plimsoll.release import llama_cpp
from plimsoll.release.gguf_architectures import ARCHITECTURES
from support.models import WRAPPERS, auto_class, tiny_config, tiny_model

gguf = pytest.importorskip("gguf")
needs_llama_cpp = pytest.mark.skipif(not shutil.which(llama_cpp.SCORER), reason="llama.cpp is not on the PATH")

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


def rope(kind="default", theta=100.0, **options):
    return {"rope_type": kind, "rope_theta": theta, **options}


def rotary(*words, **options):
    return {"rope_parameters": rope(*words, **options)}


def two_ropes(full, sliding):
    return {"rope_parameters": {FULL: full, SLIDING: sliding}}


NO_WINDOW = {"use_sliding_window": False, "sliding_window": None} | layers(FULL, FULL)
TIED = {"tie_word_embeddings": True}
YARN = {"factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 = rotary("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **YARN)
LONGROPE = rotary("longrope", short_factor=[1.0, 1.5, 2.0], long_factor=[2.0, 5.0, 9.0], partial_rotary_factor=0.75)
PHI4_MINI = LONGROPE | TIED | {"original_max_position_embeddings": 256, "sliding_window": 4096}
GEMMA3 = layers(SLIDING, SLIDING, FULL, SLIDING) | two_ropes(rope("linear", 1000.0, factor=8.0), rope())
GEMMA3 |= {"query_pre_attn_scalar": 5}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 8}
GRANITE4 = {"num_local_experts": 0, "embedding_multiplier": 3.0, "attention_multiplier": 0.2}
FALCON_H1 = {"embedding_multiplier": 2.0, "key_multiplier": 0.6, "ssm_multipliers": [0.9, 0.8, 0.7, 0.6, 0.5]}
FALCON_H1 |= {"attention_in_multiplier": 0.8, "attention_out_multiplier": 0.7, "head_dim": 16}
FALCON_H1 |= {"ssm_in_multiplier": 1.2, "ssm_out_multiplier": 0.5}
# transformers 5.16 takes time_step_min for a limit on the time steps.
NEMOTRON_H = {"layers_block_type": ["mamba", "mlp", "attention", "mlp"], "time_step_min": 1e-9}
CASES = {
    "falcon_h1": ("falcon_h1", FALCON_H1 | TIED),
    "falcon_h1 normed": (
        "falcon_h1",
        FALCON_H1 | {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "mamba_n_groups": 2},
    ),
    "gemma2": ("gemma2", {}),
    "gemma3": ("gemma3", GEMMA3),
    "gemma3 1B": ("gemma3_text", layers(SLIDING, FULL, SLIDING) | {"query_pre_attn_scalar": 8}),
    "gemma4": ("gemma4", layers(*[SLIDING, SLIDING, FULL] * 2) | {"num_kv_shared_layers": 3}),
    "gemma4_unified": ("gemma4_unified", {"num_global_key_value_heads": 1, "final_logit_softcapping": None}),
    "granite": ("granite", {"residual_multiplier": 0.5}),
    "granite4": ("granitemoehybrid", GRANITE4),
    "granite4 micro": ("granitemoehybrid", GRANITE4 | layers(FULL, FULL) | {"position_embedding_type": "rope"}),
    "lfm2": ("lfm2", {"block_auto_adjust_ff_dim": True, "block_multiple_of": 20}),
    "llama biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "vocab_size": 260}),
    "llama linear": ("llama", rotary("linear", factor=4.0)),
    "llama3": ("llama", LLAMA3 | TIED),
    "ministral3": ("mistral3", rotary("yarn", llama_4_scaling_beta=0.5, mscale=1.0, mscale_all_dim=1.0, **YARN)),
    "mistral": ("mistral", {"sliding_window": 128}),
    "nemotron_h": ("nemotron_h", NEMOTRON_H),
    "olmo2": ("olmo2", TIED),
    "olmo3": ("olmo3", layers(SLIDING, SLIDING, FULL) | two_ropes(rope("yarn", attention_factor=1.5, **YARN), rope())),
    "phi3": ("phi3", {"sliding_window": None}),
    "phi4 mini": ("phi3", PHI4_MINI),
    "qwen2": ("qwen2", NO_WINDOW),
    "qwen2_5_vl": ("qwen2_5_vl", {}),
    "qwen3": ("qwen3", NO_WINDOW | rotary("yarn", **YARN)),
    "qwen3_5": ("qwen3_5", layers(LINEAR, LINEAR, FULL) | {"linear_num_value_heads": 6, "head_dim": 32}),
    "qwen3_vl": ("qwen3_vl", rotary(mrope_section=[4, 2, 2]) | {"head_dim": 16}),
    "smollm3": ("smollm3", NO_WINDOW | layers(*[FULL] * 5) | {"no_rope_layers": [1, 1, 1, 0, 1]}),
}


def exported(cli, family, overrides, *flags):
    model = tiny_model(family, **overrides)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.0)
    model.save_pretrained("model")
    load_tokenizer("bytes").save_pretrained("model")
    return cli("export", "model", "--out", "model.gguf", *flags).out


def assert_llama_cpp_agrees(family, length=100):
    """On every token's log-probability, over the second half of a text."""
    scores = llama_cpp.score(Path("model.gguf"), TEXT, length, adds_bos=False, adds_space=False)
    model = auto_class(family).from_pretrained("model", attn_implementation="eager")
    for gelu in (module for module in model.modules() if isinstance(module, GELUTanh)):
        # llama.cpp has a table of it in f16. A value near the middle of two entries may still get the other one.
        gelu.register_forward_hook(lambda module, inputs, _: module.forward(inputs[0].half().float()).half().float())
    with torch.no_grad():
        expected = model(torch.tensor([scores.tokens])).logits[0, scores.first : -1].log_softmax(-1).numpy()
    tolerance = 0.02 if family.startswith("gemma") else 0.001
    np.testing.assert_allclose(scores.log_probabilities, np.maximum(expected, scores.floors), rtol=0, atol=tolerance)


def test_every_architecture_has_a_case():
    assert {tiny_config(family).get_text_config().model_type for family, _ in CASES.values()} == ARCHITECTURES.keys()


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_computes_what_transformers_does(cli, case):
    family, overrides = CASES[case]
    assert ("no vision" in exported(cli, family, overrides, "--gguf-type", "f32")) == (family in WRAPPERS)
    if shutil.which(llama_cpp.SCORER):
        assert_llama_cpp_agrees(family)


@needs_llama_cpp
def test_the_depth_at_which_llama_cpp_scales_attention_otherwise(cli):
    deep = layers(*([SLIDING] * 5 + [FULL]) * 10, SLIDING, SLIDING) | {"head_dim": 16, "query_pre_attn_scalar": 8}
    exported(cli, "gemma3_text", deep, "--gguf-type", "f32", "--no-check")
    assert_llama_cpp_agrees("gemma3_text")


@needs_llama_cpp
def test_longrope_ends_the_context_with_its_short_factors_and_has_the_long_ones_too(cli):
    assert "context is 256 tokens" in exported(cli, "phi3", PHI4_MINI, "--gguf-type", "f32", "--no-check")
    assert_llama_cpp_agrees("phi3", length=300)


@needs_llama_cpp
@pytest.mark.parametrize("case", ["qwen3_5", "granite4"])
def test_4_bits_spare_a_mixers_small_tensors_and_ignore_the_vision_towers_rows(cli, case):
    family, overrides = CASES[case]
    sizes = {"intermediate_size": 64, "shared_intermediate_size": 32, "linear_num_value_heads": 4}
    assert "Checked in llama.cpp" in exported(cli, family, overrides | sizes, "--gguf-type", "q4_k_m")
    stored = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader("model.gguf").tensors}
    assert (stored["blk.0.ssm_conv1d.weight"], stored["blk.0.ssm_a"]) == ("F32", "F32")
    assert stored["blk.0.ssm_out.weight"].startswith("Q")


@pytest.mark.parametrize(
    ("family", "overrides", "cause"),
    [
        ("muse_glimmer", {}, "and this is muse_glimmer"),
        ("qwen3_5_moe", {}, "mixture of experts"),
        ("granitemoehybrid", {}, "mixture of experts"),
        ("nemotron_h", {}, "mixture of experts"),
        ("gemma4", GEMMA4_MOE, "mixture of experts"),
        ("llama", {"hidden_act": "gelu"}, "the activation gelu"),
        ("llama", rotary("dynamic", factor=2.0), "dynamic rotary scaling"),
        ("llama", rotary("yarn", beta_fast=8, **YARN), "a YaRN ramp"),
        ("qwen3", LLAMA3, "llama3 rotary scaling"),
        ("qwen3", {"attention_bias": True}, "biases in"),
        ("lfm2", {"conv_bias": True}, "biases in"),
        ("phi3", PHI4_MINI | {"original_max_position_embeddings": 100}, "no multiple of 256"),
        ("smollm3", {}, "every fourth"),
        ("olmo3", two_ropes(rope(theta=1000.0), rope()), "another rotary base"),
        ("gemma2", {"tie_word_embeddings": False}, "does not know, lm_head"),
        ("gemma2", {"final_logit_softcapping": None}, "no cap"),
        ("gemma3", layers(SLIDING, FULL, FULL), "regular intervals"),
        ("gemma3", layers(SLIDING, SLIDING), "no full attention"),
        ("gemma3", two_ropes(rope(), rope("linear", factor=2.0)), "scaling in its windows"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "looks ahead"),
        ("gemma4", layers(*[SLIDING, FULL] * 3) | {"num_kv_shared_layers": 3}, "keys that are shared"),
        ("gemma4", {"vocab_size_per_layer_input": 200}, "an embedding for each layer"),
        ("qwen3_5", layers(FULL, LINEAR), "regular intervals"),
        ("qwen3_5", {"linear_value_head_dim": 16}, "different widths"),
        ("falcon_h1", {"mamba_rms_norm": True}, "a norm before its gate"),
        ("falcon_h1", {"time_step_limit": (0.1, 1.0)}, "a limit on its time steps"),
        ("nemotron_h", NEMOTRON_H | {"use_conv_bias": False}, "no bias in its convolutions"),
        ("granitemoehybrid", GRANITE4 | layers(LINEAR, LINEAR), "no attention"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_before_a_weight_is_read(family, overrides, cause):
    from plimsoll.release.gguf_export import write_gguf

    tiny_config(family, **overrides).save_pretrained("model")
    with pytest.raises(InputError, match=cause):
        write_gguf(open_model("model"), Path("model.gguf"), "model", "f16")
