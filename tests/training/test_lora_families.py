"""LoRA and 4 bits on wrappers, hybrids and mixtures of experts, and on bases that are published packed."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from plimsoll import InputError
from plimsoll.checkpoint.saved import open_model
from plimsoll.config.resolve import resumed_settings, storable, with_defaults
from plimsoll.config.settings import Settings
from plimsoll.engine.optimizers import Footprint
from plimsoll.memory.torch_private import AllocationTracker
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.lora.adapters import Lora, as_peft_stores_them, initial_adapter
from plimsoll.model.network import named_state
from plimsoll.model.ops.compile import compilable_blocks
from plimsoll.release.export import export_folder
from plimsoll.release.options import ExportOptions
from plimsoll.training.memory_use import size_of
from support.models import auto_class, edit_config, save_model, tiny_config
from support.nf4 import in_nf4
from support.packed import PACKED, save_packed
from support.reference import loss_per_target, train_plainly
from support.runs import assert_identical, id_rows, read_json, train, write_jsonl

ROWS = id_rows([9, 30, 17, 5])
IDS = torch.tensor([ROWS[1]["input_ids"]])
RUN = {"model": "base", "data": "rows.jsonl", "lora_rank": 4, "batch_size": 4, "max_steps": 3, "lr": 1e-2}
GEMMA_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
ATTENTION = "k_proj, o_proj, q_proj, v_proj"
EXPERTS = "experts.down_proj, experts.gate_up_proj"
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _inputs(_in_own_folder):
    write_jsonl("rows.jsonl", ROWS)


def with_lora(base, **settings):
    return replace(base, lora=Lora.of(Settings(**{"lora_rank": 4} | settings), base.skeleton))


def adapted(folder, dtype=torch.float32, **settings):
    """With adapters that change the model."""
    blueprint = with_lora(Blueprint.of_base(str(folder), 0, False), **settings)
    model = blueprint.build_adapted(dtype, torch.float32, "eager", CPU).train()
    torch.manual_seed(0)
    for parameter in named_state(model).values():
        parameter.data.normal_(std=0.1)
    return blueprint, model


def rounded(model, pattern):
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and re.search(pattern, name):
            weight.data = in_nf4(weight.data)
    return model


def assert_close(ours, theirs, tolerance=1e-4):
    assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.parametrize(
    ("family", "options", "targets", "in_4bit"),
    [
        ("gemma3", {}, "q_proj,down_proj", None),
        ("gemma4", GEMMA_MOE, "all-linear,router", r"language_model.*(?<!router\.)(proj|projection|gate)(\.weight)?$"),
        ("gemma3n_text", {}, "all-linear", r"^(?!.*(coefs|embed_tokens))"),
        ("qwen3_5_moe", {}, "all-linear", None),
        ("glm4_moe", {}, "gate_proj,up_proj,gate", None),
        ("glm4_moe", {}, "all-linear,-experts", None),
        ("gpt_oss", {}, "experts", r"proj(\.weight)?$"),
        ("nemotron_h", {"hidden_size": 36, "moe_intermediate_size": 12}, "all-linear", r"proj(\.weight)?$"),
    ],
)
def test_an_adapter_has_the_logits_and_gradients_that_peft_gives_it(family, options, targets, in_4bit):
    base = save_model("base", family, **options)
    blueprint, model = adapted(base, lora_targets=targets, load_in_4bit=bool(in_4bit))
    ours = named_state(model)
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text(json.dumps(blueprint.adapter_config))
    save_file(as_peft_stores_them(ours), "adapter/adapter_model.safetensors")
    plain = rounded(auto_class(family).from_pretrained(base, attn_implementation="eager"), in_4bit or "^$")
    plain = peft.PeftModel.from_pretrained(plain, "adapter", is_trainable=True).get_base_model().train()

    assert ours.keys() == named_state(plain).keys()
    assert_close(model(IDS).logits, plain(IDS).logits)
    for each in (model, plain):
        loss_per_target(each, ROWS[1:2]).backward()
    for name, parameter in ours.items():
        assert_close(parameter.grad, plain.get_parameter(name).grad, 1e-3)
    if not in_4bit:
        whole = auto_class(family).from_pretrained("adapter", attn_implementation="eager")
        assert_close(model(IDS).logits, whole(IDS).logits)


@pytest.mark.parametrize(
    ("family", "targets", "expected"),
    [
        ("qwen3_moe", (), f"{EXPERTS}, {ATTENTION}"),
        ("qwen3_moe", "all-linear,-experts", ATTENTION),
        ("qwen3_moe", "-experts,-o_proj", "k_proj, q_proj, v_proj"),
        ("qwen3_moe", "gate_proj,up_proj,down_proj", EXPERTS),
        ("qwen3_moe", "router", "gate"),
        ("gpt_oss", "all-linear,router", f"{EXPERTS}, k_proj, o_proj, q_proj, router, v_proj"),
        ("falcon_h1", "-feed_forward.up_proj", "down_proj, gate_proj, in_proj, " + ATTENTION),
        ("mamba", (), "in_proj"),
    ],
)
def test_the_targets_are_those_that_are_named(family, targets, expected):
    blueprint = with_lora(Blueprint(tiny_config(family)), lora_targets=targets)
    assert blueprint.lora.described(blueprint.skeleton) == f"rank 4, alpha 8, on {expected}"


def test_by_default_no_router_has_an_adapter_even_if_it_is_a_linear_layer():
    names = with_lora(Blueprint(tiny_config("gemma4", **GEMMA_MOE))).shapes
    assert all(name.startswith("model.language_model.") and "router" not in name for name in names)


@pytest.mark.parametrize(
    ("family", "targets", "message"),
    [
        ("gemma3", "fc1", "no layer called|not in the model's text tower"),
        ("qwen3_5", "conv1d", "cannot adapt conv1d"),
        ("gemma3n_text", "correction_coefs", "skips adapters"),
        ("falcon_h1", "out_proj", "incompatible with Mamba"),
        ("llama", "all-linear,-experts", "no layer called 'experts'"),
        ("mixtral", "experts,-experts", "leaves no layer"),
    ],
)
def test_a_target_that_would_not_train_is_refused(family, targets, message):
    with pytest.raises(InputError, match=message):
        assert with_lora(Blueprint(tiny_config(family)), lora_targets=targets).skeleton


@pytest.mark.parametrize(
    ("settings", "is_fused"), [({}, True), ({"load_in_4bit": True}, False), ({"lora_targets": "out_proj"}, False)]
)
def test_mambas_fused_kernel_runs_only_on_a_plain_out_proj(settings, is_fused):
    _, model = adapted(save_model("base", "granitemoehybrid"), **settings)
    code = sys.modules[type(model).__module__]
    with mock.patch.object(code, "mamba2_split_conv1d_scan_combined", return_value=None) as kernel:
        model(IDS, use_cache=False)
    assert kernel.called == is_fused


def test_qlora_on_experts_is_pefts_training_on_the_rounded_weights_and_so_is_every_export():
    base = save_model("base", "qwen3_moe")
    config = peft.LoraConfig(
        r=4, lora_alpha=8, target_modules=ATTENTION.split(", "), target_parameters=EXPERTS.split(", ")
    )
    model = peft.get_peft_model(rounded(AutoModelForCausalLM.from_pretrained(base), r"proj(\.weight)?$"), config)
    adapters = {name: p for name, p in model.base_model.model.named_parameters() if p.requires_grad}
    for name, parameter in adapters.items():
        parameter.data = initial_adapter(name, parameter.shape, seed=0)
    expected = train_plainly(model, ROWS, [torch.optim.AdamW(adapters.values(), 1e-2, weight_decay=0)], steps=3)
    rows = train("run", load_in_4bit=True, schedule="constant", warmup_frac=0, grad_ckpt=True, micro_tokens=40, **RUN)
    torch.testing.assert_close([(row["loss"], row["grad_norm"]) for row in rows], expected, rtol=1e-4, atol=0)

    export_folder("run", Path("merged"), ExportOptions(merge=True))
    assert load_file("merged/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    for each in (
        AutoModelForCausalLM.from_pretrained("merged"),
        open_model("run").load_on_4bit_base(torch.float32, CPU),
    ):
        assert_close(each(IDS).logits, model(IDS).logits, 1e-3)


def test_only_the_blocks_with_4_bit_experts_are_left_uncompiled():
    base = save_model("base", "lfm2_moe", layer_types=["full_attention"] * 2)
    assert [len(compilable_blocks(adapted(base, load_in_4bit=each)[1])) for each in (False, True)] == [2, 1]


def test_experts_have_dropout_and_resume_exactly_and_peft_loads_them():
    run = RUN | {"model": save_model("base", "gpt_oss"), "lora_dropout": 0.3, "lora_targets": "experts"}
    unbroken = train("unbroken", **run)
    train("run", stop_after_steps=2, **run)
    train("run", **run)
    assert_identical("run", "unbroken")
    assert train("none", **run | {"lora_dropout": 0.0})[0]["grad_norm"] != unbroken[0]["grad_norm"]


def test_a_run_from_before_experts_were_rounded_keeps_them_as_they_are():
    given = {"model": str(save_model("base", "qwen3_moe")), "data": "rows.jsonl", "lora_rank": 4, "load_in_4bit": True}
    stored = {
        name: value for name, value in storable(with_defaults(Settings(**given), 1)).items() if name != "rounds_experts"
    }
    blueprint, model = adapted("base", **vars(resumed_settings(Settings(), stored, 1)[0]))
    in_4bit = [name for name, each in model.named_parameters() if hasattr(each, "quant_state")]
    assert len(in_4bit) == 8 and all("self_attn" in name for name in in_4bit)
    assert blueprint.n_in_4bit(blueprint.lora.four_bit) == sum(
        2 * model.get_parameter(name).numel() for name in in_4bit
    )


def test_4_bit_experts_take_what_is_planned_and_are_never_all_widened():
    layers = 8
    base = save_model("base", "qwen3_moe", num_hidden_layers=layers, num_experts=16, moe_intermediate_size=256)
    blueprint, model = adapted(base, load_in_4bit=True, lora_rank=1)
    with AllocationTracker() as step:
        model(IDS[:, :3]).logits.sum().backward()
    frozen = [each for each in model.parameters() if not each.requires_grad]
    held = sum(each.nbytes for each in frozen)
    held += sum(each.quant_state.absmax.nbytes for each in frozen if hasattr(each, "quant_state"))
    planned = size_of(Settings(), blueprint, Footprint(0, 0), "fp32").frozen_bytes
    assert held == pytest.approx(planned, rel=0.01) and held < 0.56 * blueprint.n_params
    one_layer = 4 * blueprint.n_params / layers
    assert step.peak < 2 * one_layer
    assert str(Path(base).resolve()) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("family", PACKED)
def test_a_packed_base_is_its_plain_twin_at_every_width(family):
    save_packed("base", "twin", family)
    for dtype, in_4bit in [
        (torch.float32, False),
        (torch.bfloat16, False),
        (torch.float32, True),
        (torch.float16, True),
    ]:
        ours, twin = (adapted(each, dtype, load_in_4bit=in_4bit)[1] for each in ("base", "twin"))
        torch.testing.assert_close(ours.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gpt_oss", {"lora_rank": None}), ("gpt_oss", {"load_in_4bit": True}), ("mistral3", {})],
)
def test_a_packed_base_trains_and_its_export_is_plain(family, settings):
    save_packed("base", "twin", family)
    train("run", stop_after_steps=1, **RUN | settings)
    train("run", **RUN | settings)
    train("plain", **RUN | settings | {"model": "twin"})
    assert_identical("run", "plain")
    export_folder("run", Path("whole"), ExportOptions(merge="lora_rank" not in settings))
    assert "quantization_config" not in read_json("whole/config.json")
    assert load_file("whole/model.safetensors").keys() == load_file("twin/model.safetensors").keys()


def test_another_packing_under_the_same_name_is_refused():
    weights = load_file(file := Path(save_model("base"), "model.safetensors"))
    save_file({name: each.to(torch.float8_e4m3fn) if "proj" in name else each for name, each in weights.items()}, file)
    edit_config("base", quantization_config={"quant_method": "fp8"})
    with pytest.raises(InputError, match="neither MXFP4 nor FP8 with scales"):
        train("run", **RUN)
