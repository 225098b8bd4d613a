"""A checkpoint, final/, `eval` and a merge are all the model that was trained, for plain transformers and peft too."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, GenerationConfig

from plimsoll import InputError
from plimsoll.checkpoint.saved import open_model
from plimsoll.cli.main import main
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.model.lora.adapters import initial_adapter
from plimsoll.model.tables import never_trained
from plimsoll.release.loading import Compute
from support.models import edit_config, save_in_4bit, save_model, tiny_model
from support.reference import loss_per_target, train_plainly
from support.runs import assert_identical, id_rows, read_json, tensors, train, write_jsonl

ROWS = id_rows([9, 14, 5])
WITH_NEW = [*ROWS, dict.fromkeys(("input_ids", "labels"), (5, 257, 9, 258, 257))]
RUN = {"model": "base", "data": "rows.jsonl", "val_data": "rows.jsonl", "batch_size": 4, "max_steps": 2, "lr": 2e-2}
LORA, NEW, QLORA = {"lora_rank": 2}, {"add_tokens": "<a>,<b>"}, {"lora_rank": 2, "load_in_4bit": True}
# On some CPUs, plain bitsandbytes decodes only rows that are a multiple of 64 wide correctly.
SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
BASES = {
    "untied": lambda: save_model("base", **SHAPE),
    "tied": lambda: save_model("base", tie_word_embeddings=True, **SHAPE),
    "mistied": lambda: edit_config(save_model("base", **SHAPE), tie_word_embeddings=True),
    "nf4": lambda: save_in_4bit("base", save_model("plain", **SHAPE)),
    "gemma": lambda: save_model("base", "gemma", head_dim=16, **SHAPE),
    "gpt_neox": lambda: save_model("base", "gpt_neox"),
    "bloom": lambda: save_model("base", "bloom"),
    "mixtral": lambda: save_model("base", "mixtral"),
}


@pytest.fixture(autouse=True)
def _inputs(_in_own_folder):
    write_jsonl("rows.jsonl", ROWS)


@torch.no_grad()
def loss_of(model, rows=ROWS):
    return loss_per_target(model, rows).item()


def as_its_user_loads_it(folder, settings):
    options = {"dtype": torch.float32}
    if settings.get("load_in_4bit"):
        rounding = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        options |= {"quantization_config": rounding, "device_map": "cpu"}
    kind = peft.AutoPeftModelForCausalLM if open_model(folder).outgrows_base else AutoModelForCausalLM
    torch.manual_seed(0)  # peft adds a little noise to new rows.
    model = kind.from_pretrained(folder, **options)
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False
    return model


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        ("tied", NEW),
        ("mistied", {}),
        ("tied", LORA | {"lora_targets": "lm_head"}),
        ("tied", LORA | NEW | {"lora_targets": "all-linear,embed_tokens"}),
        ("tied", LORA | {"lora_also": "head"}),
        ("gemma", QLORA | NEW),
        ("untied", QLORA | NEW | {"lora_also": "head"}),
        ("gpt_neox", LORA | NEW),
        ("bloom", LORA | NEW),
        ("mixtral", LORA | {"lora_targets": "all-linear,lm_head", "lora_also": "embeddings"}),
        ("mistied", LORA | {"add_tokens": "A"}),
        ("nf4", LORA),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_every_way_out_has_the_runs_validation_loss(base, settings):
    BASES[base]()
    rows = WITH_NEW if NEW.items() <= settings.items() else ROWS
    write_jsonl("rows.jsonl", rows)
    train("run", stop_after_steps=1, **RUN | settings)
    trained = train("run", **RUN | settings)[-1]["val_loss"]
    open_model("run").export(Path("merged"), merge=True)
    models = {name: Compute.choose("fp32", False).load(open_model(name)) for name in ("run", "run/final")}
    models |= {"merged": AutoModelForCausalLM.from_pretrained("merged")}
    models |= {"transformers": as_its_user_loads_it("run/final", settings)}
    if "lora_rank" in settings and "load_in_4bit" not in settings:
        shutil.copytree("run/final", "foreign", ignore=shutil.ignore_patterns("run_summary.json"))
        open_model("foreign").export(Path("merged-by-peft"), merge=True)
        models |= {"merged by peft": AutoModelForCausalLM.from_pretrained("merged-by-peft")}
    losses = {name: loss_of(model, rows) for name, model in models.items()}
    assert losses == pytest.approx(dict.fromkeys(models, trained), rel=1e-4)
    is_one_matrix = "lm_head.weight" not in tensors("merged") and base != "gpt_neox"
    assert read_json("merged/config.json")["tie_word_embeddings"] == is_one_matrix


def test_all_linear_in_a_list_is_every_linear_layer_too():
    BASES["untied"]()
    for out, targets in (("alone", None), ("listed", "all-linear,embed_tokens")):
        train(out, lora_targets=targets, **RUN | LORA | {"max_steps": 1})
    assert tensors("alone/final").keys() < tensors("listed/final").keys()


@pytest.mark.parametrize("base", ["gemma", "untied"])
def test_rows_train_as_pefts_own_do_and_on_the_fused_loss(base, capsys):
    model = AutoModelForCausalLM.from_pretrained(BASES[base]())
    model.resize_token_embeddings(259)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[257:] = table.weight[:257].mean(dim=0)
    tokens = {"embed_tokens": [257, 258], "lm_head": [257, 258]}
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", trainable_token_indices=tokens)
    model = peft.get_peft_model(model, config)
    trained = {name: p for name, p in model.base_model.model.named_parameters() if p.requires_grad}
    for name, parameter in trained.items():
        parameter.data = initial_adapter(name, parameter.shape, seed=0) if ".lora_" in name else parameter.data
    expected = train_plainly(model, WITH_NEW, [torch.optim.AdamW(trained.values(), 2e-2, weight_decay=0)], steps=3)
    write_jsonl("rows.jsonl", WITH_NEW)
    rows = train("run", schedule="constant", warmup_frac=0, **RUN | LORA | NEW | {"max_steps": 3})
    torch.testing.assert_close([(row["loss"], row["grad_norm"]) for row in rows], expected, rtol=1e-3, atol=0)
    printed = capsys.readouterr().out
    assert "fused loss" in printed and "rows of <a>, <b>" in printed


def test_a_base_rounds_to_the_same_4_bits_in_every_precision():
    for stored in (torch.float32, torch.bfloat16):
        base = open_model(save_model(str(stored), dtype=stored, **SHAPE)).blueprint
        wide, narrow = (base.build_frozen(each, None, "cpu", True) for each in (torch.float32, torch.bfloat16))
        assert torch.equal(wide.model.layers[0].mlp.up_proj.weight, narrow.model.layers[0].mlp.up_proj.weight)
        assert narrow(torch.tensor([[1]])).logits.dtype == torch.bfloat16


def test_what_would_not_give_a_model_is_refused():
    BASES["nf4"]()
    with pytest.raises(InputError, match=r"stored quantized.*\n.*--lora-rank"):
        train("run", **RUN)
    with pytest.raises(InputError, match="zero2 cannot"):
        train("run", engine="zero2", dry_run=True, **RUN | LORA)
    with pytest.raises(InputError, match="two different matrices"):
        train("run", **RUN | LORA | NEW | {"model": edit_config("plain", tie_word_embeddings=True)})
    edit_config(save_model("headless", tie_word_embeddings=True), tie_word_embeddings=False)
    for settings in ({}, LORA):
        with pytest.raises(InputError, match=r"lacks its head.*\n.*tie_word_embeddings"):
            train("run", **RUN | settings | {"model": "headless"})


@pytest.mark.parametrize("settings", [{}, LORA])
def test_an_export_takes_a_dtype_and_a_resumed_run_knows_its_bases(settings):
    save_model("base", dtype=torch.bfloat16, **SHAPE)
    train("run", stop_after_steps=1, **RUN | settings)
    train("run", **RUN | settings)
    for number, saved in enumerate(map(open_model, ("run", "run/final"))):
        assert saved.base_dtype == torch.bfloat16
        saved.export(Path(f"{number}"), merge=True, dtype=torch.float16)
        assert read_json(f"{number}/config.json")["dtype"] == "float16"
        torch.testing.assert_close(tensors(f"{number}"), saved.load(torch.float32).half().state_dict())


def test_a_weight_that_overflows_fp16_is_refused():
    model = tiny_model()
    model.lm_head.weight.data[0, 0] = -1e5
    model.save_pretrained("large")
    with pytest.raises(InputError, match=r"lm_head\.weight has values beyond"):
        open_model("large").export(Path("half"), dtype=torch.float16)


def test_rows_that_were_never_trained_are_told_from_the_others():
    torch.manual_seed(0)
    table = 0.05 * torch.randn(5000, 256) + 0.03
    table[0], table[1], table[2] = 0, table[4999] + 0.001 * torch.randn(256), 0.02 * torch.randn(256)
    assert never_trained(table.bfloat16(), [*range(100), 5000], initial_std=0.02) == {0, 1, 2}
    assert never_trained(0.02 * torch.randn(500, 256), range(100), initial_std=0.02) == set()


def test_a_model_whose_end_marker_was_never_trained_learns_to_stop(capsys):
    tokenizer, model = load_tokenizer("bytes"), tiny_model(vocab_size=258, **SHAPE)
    tokenizer.add_tokens(["[END]"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}[END]{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    model.lm_head.weight.data[257] = model.model.embed_tokens.weight.data[257] = 0
    for part in (tokenizer, model):
        part.save_pretrained("base")
    chat = [{"role": "user", "content": "Lime?"}, {"role": "assistant", "content": "green"}]
    write_jsonl("rows.jsonl", [{"messages": chat}])
    train("run", **RUN | {"lora_rank": 8, "max_steps": 30})
    assert read_json("run/final/adapter_config.json")["trainable_token_indices"] == {
        "model.embed_tokens": [257],
        "lm_head": [257],
    }
    main(["generate", "run", "--prompt", "Lime?", "--greedy"])
    assert capsys.readouterr().out.strip().endswith("green")
    open_model("run").export(Path("merged"), merge=True)
    assert 257 in read_json("merged/config.json")["eos_token_id"]
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt")
    for folder, stops in (("merged", None), ("run/final", GenerationConfig.from_pretrained("run/final"))):
        written = AutoModelForCausalLM.from_pretrained(folder).generate(prompt.input_ids, stops, max_new_tokens=20)
        assert tokenizer.decode(written[0]).endswith("[assistant]green[END]")


def foreign_adapter(**options):
    model = AutoModelForCausalLM.from_pretrained("base")
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 16, "target_modules": ["q_proj", "up_proj"]} | options)
    model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained("foreign")
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {"up_proj": 5}},
        {"target_modules": r".*(v_proj|embed_tokens)", "modules_to_save": ["norm"]},
        {"trainable_token_indices": [7, 3, *ROWS[0]["input_ids"][:1]]},
    ],
)
def test_a_warm_start_is_the_earlier_adapter_also_after_a_resume(options):
    BASES["tied"]()
    expected = loss_of(foreign_adapter(**options))
    run = RUN | LORA | {"warmstart_from": "foreign"}
    assert train("unbroken", **run)[0]["loss"] == pytest.approx(expected, rel=1e-5)
    train("run", stop_after_steps=1, **run)
    shutil.rmtree("foreign")
    trained = train("run", **run)[-1]["val_loss"]
    assert_identical("run", "unbroken")
    assert loss_of(AutoModelForCausalLM.from_pretrained("run/final")) == pytest.approx(trained, rel=1e-5)


def test_a_warm_start_keeps_a_runs_scale_tokens_and_rounding_and_may_add_to_them():
    BASES["untied"]()
    write_jsonl("rows.jsonl", WITH_NEW)
    trained = train("earlier", lora_alpha=64, lora_targets="q_proj", **RUN | QLORA | NEW)[-1]["val_loss"]
    run = RUN | LORA | {"warmstart_from": "earlier", "max_steps": 1}
    assert train("same", **run)[0]["loss"] == pytest.approx(trained, rel=1e-5)
    more = train("more", add_tokens="<c>", lora_targets="all-linear", **run)
    assert more[0]["loss"] == pytest.approx(trained, rel=1e-3)
    assert AutoTokenizer.from_pretrained("more/final").convert_tokens_to_ids(["<a>", "<c>"]) == [257, 259]


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"use_dora": True}, {}, "use_dora=True"),
        ({"bias": "all"}, {}, "bias=all"),
        ({"modules_to_save": ["lm_head"]}, {}, "untied the head"),
        ({}, {"lora_rank": 4}, "--lora-rank 2"),
        ({}, {"lora_alpha": 4}, "--lora-alpha 16"),
        ({}, {"lora_targets": "q_proj"}, "up_proj.* has no place"),
    ],
)
def test_an_adapter_that_cannot_be_kept_is_refused_and_still_merges(options, settings, message):
    BASES["tied"]()
    expected = loss_of(foreign_adapter(**options))
    with pytest.raises(InputError, match=f"{message}.*\n.*--merge"):
        train("run", warmstart_from="foreign", **RUN | LORA | settings)
    open_model("foreign").export(Path("merged"), merge=True)
    assert loss_of(AutoModelForCausalLM.from_pretrained("merged")) == pytest.approx(expected, rel=1e-5)
