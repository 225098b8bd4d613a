import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from plimsoll import InputError
from plimsoll.checkpoint.saved import open_model
from plimsoll.model.lora.adapters import base_revision, initial_adapter
from support.models import save_model
from support.nf4 import in_nf4
from support.reference import train_plainly
from support.runs import (
    assert_identical,
    assert_matches,
    column,
    id_rows,
    pointed,
    read_json,
    tensors,
    train,
    write_jsonl,
)
from support.stores import REPO

ROWS = id_rows([9, 30, 17, 5, 22, 12])
RUN = {"model": "base", "data": "rows.jsonl", "lora_rank": 4, "batch_size": 6, "max_steps": 4, "lr": 1e-2}
IDS = torch.tensor([ROWS[1]["input_ids"]])


@pytest.fixture(autouse=True)
def _inputs(_in_own_folder):
    write_jsonl("rows.jsonl", ROWS)
    save_model("base")


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_it_is_pefts_own_training_and_every_export_gives_its_logits(family):
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", fan_in_fan_out=family == "gpt2")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(save_model(family, family)), config)
    adapters = {name: p for name, p in model.base_model.model.named_parameters() if p.requires_grad}
    for name, parameter in adapters.items():
        parameter.data = initial_adapter(name, parameter.shape, seed=0)
    expected = train_plainly(model, ROWS, [torch.optim.AdamW(adapters.values(), 1e-2, weight_decay=0)], steps=4)
    rows = train("run", schedule="constant", warmup_frac=0, grad_ckpt=True, micro_tokens=40, **RUN | {"model": family})
    torch.testing.assert_close([(row["loss"], row["grad_norm"]) for row in rows], expected, rtol=1e-4, atol=0)
    assert {name.partition(":")[0] for name in tensors(pointed("run"))} == adapters.keys()

    open_model("run").export(Path("merged"), merge=True)
    loaded = [AutoModelForCausalLM.from_pretrained(folder) for folder in ("run/final", "merged")]
    for each in [*loaded, open_model("run/final").load(torch.float32)]:
        torch.testing.assert_close(each(IDS).logits, model(IDS).logits, rtol=1e-3, atol=1e-3)
    assert not Path("merged/adapter_config.json").exists()


def test_a_resume_is_exact_and_only_on_the_same_base():
    run = RUN | {"lora_dropout": 0.2, "lora_targets": "q_proj,v_proj"}
    train("unbroken", **run)
    train("run", stop_after_steps=2, **run)
    assert read_json(pointed("run") / "adapter_config.json")["revision"].startswith("sha256-")
    save_model("base", dtype=torch.bfloat16)
    with pytest.raises(InputError, match="the weights of base differ"):
        train("run", **run)
    save_model("base")
    train("run", **run)
    assert_identical("run", "unbroken")


def test_a_base_whose_config_has_changed_is_refused_by_a_resume_and_by_an_export():
    train("run", stop_after_steps=2, **RUN)
    config = read_json("base/config.json")
    Path("base/config.json").write_text(json.dumps(config | {"rope_theta": 50}))
    for use in (lambda: train("run", **RUN), lambda: open_model("run").export(Path("merged"), merge=True)):
        with pytest.raises(InputError, match=r"the config or code of \S*base differ"):
            use()
    Path("base/config.json").write_text(json.dumps(dict(reversed(config.items())) | {"transformers_version": "9"}))
    assert len(train("run", **RUN)) == 4


def test_an_adapter_of_format_1_names_only_its_bases_weights():
    revision = base_revision("base", None)
    assert base_revision("base", revision.rpartition("-")[0]) == revision


def test_muon_trains_adapters():
    rows = train("run", optim="muon", **RUN)
    assert rows[-1]["loss"] < rows[0]["loss"] - 0.05


def test_an_exported_adapter_starts_another_run_and_is_no_model():
    train("earlier", **RUN)
    train("warm", warmstart_from="earlier/final", **RUN | {"lr": 0})
    torch.testing.assert_close(tensors("warm/final"), tensors("earlier/final"))
    for model, message in (("earlier/final", "--merge"), ("earlier", "earlier/final")):
        with pytest.raises(InputError, match=message):
            train("run", **RUN | {"model": model})


def test_a_base_on_the_hub_stays_at_its_commit(hub):
    repo = hub.create(REPO)
    for path in Path("base").iterdir():
        repo.write(path.name, path.read_bytes())
    commit = repo.refs["main"]
    train("run", stop_after_steps=2, **RUN | {"model": REPO})
    repo.write("model.safetensors", Path(save_model("other", dtype=torch.bfloat16), "model.safetensors").read_bytes())
    assert_matches(train("run", **RUN | {"model": REPO}), train("unbroken", **RUN), tolerance=0)
    assert read_json("run/final/adapter_config.json")["revision"] == commit


@pytest.mark.parametrize(
    ("settings", "base", "tolerance"),
    [
        ({"precision": "fp16"}, torch.float16, 0.01),
        ({"precision": "bf16"}, torch.bfloat16, 0.02),
        ({"load_in_4bit": True}, torch.uint8, 0.1),
    ],
)
def test_the_frozen_base_is_small_and_the_adapters_are_fp32(settings, base, tolerance):
    seen = set()

    def note(module, *_):
        if isinstance(module, peft.tuners.lora.LoraLayer) and module.training:
            seen.add((module.base_layer.weight.dtype, module.lora_A["default"].weight.dtype))

    save_model("base", hidden_size=64, intermediate_size=128)
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        losses = column(train("run", grad_ckpt=True, **RUN | settings), "loss")
    assert seen == {(base, torch.float32)}
    assert losses[0] == pytest.approx(train("fp32", **RUN)[0]["loss"], rel=tolerance)
    assert losses[-1] < losses[0]
    assert all(tensor.dtype == torch.float32 for tensor in load_file("run/final/adapter_model.safetensors").values())


def test_in_4_bits_the_gradients_are_those_of_the_rounded_weights():
    model = AutoModelForCausalLM.from_pretrained(save_model("base", hidden_size=64, intermediate_size=80))
    for weight in (each for each in model.model.layers.parameters() if each.ndim == 2):
        weight.data = in_nf4(weight.data)
    model.save_pretrained("rounded")
    run = RUN | {"tokenizer": "bytes", "val_data": "rows.jsonl", "val_every": 1}
    assert_matches(train("run", load_in_4bit=True, **run), train("plain", **run | {"model": "rounded"}), 1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_targets": "q_proj,query"}, r"no layer called 'query'.*\n.*down_proj, gate_proj"),
        ({"lora_targets": "norm"}, "cannot adapt"),
        ({"lora_targets": "all-linear,query"}, "no layer called 'query'"),
        ({"lora_targets": "lm_head", "lora_also": "head"}, "both train whole and have an adapter"),
        ({"model": None}, "--lora-rank means nothing without --model"),
        ({"lora_rank": None, "load_in_4bit": True}, "means nothing without --lora-rank"),
        ({"load_in_4bit": True, "engine": "zero2", "dry_run": True}, "4-bit"),
    ],
)
def test_what_cannot_train_is_refused_before_step_1(settings, message):
    with pytest.raises(InputError, match=message):
        train("run", **RUN | settings)


def test_a_base_that_has_moved_is_named_and_the_advice_works():
    train("run", **RUN | {"max_steps": 1})
    expected = open_model("run").load(torch.float32)(IDS).logits
    Path("base").rename("moved")
    with pytest.raises(InputError, match=f"ln -s NEW_PLACE {Path('base').absolute()}"):
        open_model("run").load(torch.float32)
    Path("base").symlink_to("moved")
    assert torch.equal(open_model("run").load(torch.float32)(IDS).logits, expected)
