"""In fp16, what would overflow is kept in fp32, and nothing else is. The reference is the same run in fp32."""

import re
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM

from plimsoll import InputError
from plimsoll.checkpoint.saved import open_model
from plimsoll.release.export import export_folder
from plimsoll.release.generation import generate
from plimsoll.release.loading import Compute
from plimsoll.release.options import ExportOptions, GenerationOptions
from support.compiler import without_code_generation
from support.faults import on_step
from support.models import save_model
from support.overflowing import (
    RARE,
    at_a_low_loss_scale,
    rare_file,
    save_overflowing,
    save_with_a_massive_channel,
    save_with_a_rare_overflow,
    scaled,
)
from support.runs import assert_identical, assert_matches, column, metrics, ragged_file, train

NORMS = "post_attention_layernorm in 2 blocks, post_feedforward_layernorm in 2 blocks"
LORA, QLORA = {"lora_rank": 4}, {"lora_rank": 4, "load_in_4bit": True}
RARELY = {"max_steps": 3, "batch_size": 4, "micro_tokens": 20}


def as_in_fp32(capsys, **settings):
    """What the run in fp16 printed."""
    settings = {"data": ragged_file(), "max_steps": 2, "lr": 1e-5} | settings
    with at_a_low_loss_scale(), without_code_generation():
        rows = train("run", precision="fp16", **settings)
    printed = "".join(capsys.readouterr())
    assert_matches(rows, train("reference", **settings | {"torch_compile": False}), tolerance=2e-2)
    assert Path("run/final/trial.json").exists()
    return printed


def kept(printed):
    return re.findall(r"In fp32 +what would overflow fp16: (.*)", printed)


@pytest.mark.parametrize(
    ("way", "settings", "parts"),
    [
        ("residual", {}, NORMS),
        ("residual", LORA | {"grad_ckpt": True}, NORMS),
        ("residual", QLORA, NORMS),
        ("product", {}, "mlp, mlp.down_proj"),
        ("up", LORA, "mlp.up_proj, mlp.down_proj"),
        ("down", QLORA, "mlp.down_proj"),
        ("experts", LORA | {"batching": "pad", "max_steps": 1}, "mlp.experts"),
        ("mixer", LORA, "linear_attn.in_proj_z, linear_attn.norm, linear_attn.out_proj"),
        ("unknown family", LORA, "mlp.dense_4h_to_h"),
    ],
)
def test_only_the_parts_that_overflow_are_in_fp32(way, settings, parts, capsys):
    model = save_overflowing("model", way)
    in_plain_fp16 = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float16)
    assert in_plain_fp16(torch.arange(64)[None]).logits.isnan().any()
    printed = as_in_fp32(capsys, model=model, **settings)
    assert kept(printed) == [parts]
    assert "Retrying" not in printed
    assert "Going on without the fused" not in printed


def test_a_sum_that_overflows_widens_the_residual_stream_alone(capsys):
    settings = {"model": save_with_a_massive_channel("model"), "data": ragged_file(), "max_steps": 1} | LORA
    rows = train("run", precision="fp16", **settings)
    assert kept(capsys.readouterr().out) == ["the residual stream"]
    assert_matches(rows, train("reference", **settings), tolerance=1e-2)


def test_the_matmuls_of_gemma_3_stay_in_fp16_even_in_4_bits():
    seen = set()

    def note(_layer, _inputs, output):
        seen.add(output.dtype)

    def watch(_step, engine):
        for name, layer in engine.network.model.named_modules():
            if name.endswith("_proj"):
                layer.register_forward_hook(note)

    with on_step("before", watch):
        train(
            "run", model=save_overflowing("m", "residual"), data=ragged_file(), precision="fp16", max_steps=1, **QLORA
        )
    assert seen == {torch.float16}


def test_compiled_blocks_keep_their_backward_in_fp32_and_share_a_graph(capsys):
    model = scaled(save_model("model"), {"gate_proj": 300, "up_proj": 300})
    counters.clear()
    printed = as_in_fp32(capsys, model=model, torch_compile=True)
    assert kept(printed) == ["mlp in 2 blocks, mlp.down_proj in 2 blocks"] and "Going on without" not in printed
    assert counters["stats"]["unique_graphs"] == len(["blocks", "loss", "clipping"])


def test_a_resume_makes_the_same_choice():
    settings = {"model": save_overflowing("model", "residual"), "data": ragged_file(), "precision": "fp16"}
    for _ in range(2):
        train("run", max_steps=2, stop_after_steps=1, **settings)
    train("whole", max_steps=2, **settings)
    assert_identical("run", "whole")


@pytest.mark.parametrize("place", [3, -1], ids=["in the loss", "in the gradient alone"])
def test_a_step_that_overflows_later_is_done_again(place, capsys):
    printed = as_in_fp32(
        capsys, model=save_with_a_rare_overflow("model"), data=rare_file("rare.jsonl", place), **RARELY
    )
    assert kept(printed) == [] and "skipped" not in printed
    assert len(re.findall(r"fp16 overflowed in step \d\. .*: mlp, mlp.down_proj\.", printed)) == 1
    assert column(metrics("run"), "loss_scale") == [64] * 3


def test_so_is_a_validation(capsys):
    files = {"data": rare_file("plain.jsonl", None), "val_data": rare_file("rare.jsonl", 3), "max_steps": 1}
    assert "fp16 overflowed in validation" in as_in_fp32(capsys, model=save_with_a_rare_overflow("model"), **files)


def test_weights_beyond_fp16_train_in_full_and_are_refused_as_a_frozen_base(capsys):
    model = scaled(save_model("model"), {"0.mlp.down_proj": 1e6})
    assert kept(as_in_fp32(capsys, model=model)) == ["mlp.down_proj"]
    with pytest.raises(InputError, match=r"its weight model.layers.0.mlp.down_proj.*\n.*--precision bf16 or fp32\."):
        train("adapter", model=model, data=ragged_file(), precision="fp16", **LORA)
    assert metrics("adapter") == []


def test_a_model_whose_own_code_narrows_again_is_refused_before_step_1():
    """Gemma 3n casts its stream to the dtype of a frozen weight."""
    with pytest.raises(InputError, match=r"even with parts of it in fp32.*\n.*--precision bf16 or fp32\."):
        train("run", model=save_overflowing("model", "streams"), data=ragged_file(), precision="fp16", **LORA)
    assert metrics("run") == []


def test_generating_in_fp16_gives_the_text_of_fp32():
    model, texts = save_overflowing("model", "residual"), {"fp16": [], "fp32": []}
    for precision, text in texts.items():
        generate(model, "A ship", GenerationOptions(precision=precision, greedy=True, max_new_tokens=8), text.append)
    assert texts["fp16"] == texts["fp32"] != []


def test_a_text_that_overflows_in_an_evaluation_is_scored_again():
    model, ids = save_with_a_rare_overflow("model"), torch.tensor([[1, 2, RARE, 3]])
    with torch.no_grad():
        actual = Compute.choose("fp16", False).load(open_model(model))(ids).logits
        assert AutoModelForCausalLM.from_pretrained(model, dtype=torch.float16)(ids).logits.isnan().any()
        torch.testing.assert_close(
            actual.float(), AutoModelForCausalLM.from_pretrained(model)(ids).logits, atol=0.05, rtol=0
        )


def test_an_export_in_fp16_that_would_give_nan_is_refused():
    with pytest.raises(InputError, match=r"activations reach .*\n.*--dtype bf16"):
        export_folder(save_overflowing("model", "residual"), Path("out"), ExportOptions(dtype="fp16"))
    assert not Path("out").exists()
