"""`plimsoll import`. The configs are written here, in each trainer's keys."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import yaml
from transformers import TrainingArguments, get_scheduler

from plimsoll.cli.main import main
from plimsoll.config.parsing import load_settings
from plimsoll.config.resolve import with_defaults
from plimsoll.plan.schedule import Schedule
from support.models import save_model
from support.runs import write_jsonl

AXOLOTL = {"base_model": "a/model", "datasets": [{"path": "a/data", "type": "chat_template"}], "learning_rate": 1e-4}
FACTORY = {"model_name_or_path": "a/model", "dataset": "hub", "template": "qwen"}
TRL = {"model_name_or_path": "a/model", "dataset_name": "a/data"}
CHAT = [{"role": "user", "content": "How deep?"}, {"role": "assistant", "content": "3 feet."}]
DATASET_INFO = {
    "hub": {"hf_hub_url": "a/data", "ms_hub_url": "b/data"},
    "docks": {"file_name": "docks.json"},
    "talks": {"file_name": "talks.json", "formatting": "sharegpt", "columns": {"messages": "conversations"}},
    "named": {"hf_hub_url": "a/qa", "subset": "en", "split": "big", "columns": {"prompt": "q", "response": "a"}},
    "books": {"file_name": "books.jsonl", "columns": {"prompt": "body"}},
    "photos": {"file_name": "photos.json", "columns": {"images": "images"}},
}


@pytest.fixture
def run_import(capsys):
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(DATASET_INFO))

    def run(config, *flags):
        Path("theirs.yaml").write_text(config if isinstance(config, str) else yaml.safe_dump(config))
        status = main(["import", "theirs.yaml", *flags])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def imported(run_import):
    """The settings of the run, with our defaults filled in, on more GPUs than the config knows of."""

    def settings(config, *flags):
        status, out, err = run_import(config, *flags)
        assert status == 0, err
        Path("ours.toml").write_text(out)
        return with_defaults(load_settings("ours.toml", {}), world_size=4)

    return settings


def datasets(*entries):
    return {"datasets": [{"type": "chat_template"} | entry for entry in entries]}


def pairs(**formats):
    return datasets({"path": "a/b", "type": {"field_instruction": "q", "field_output": "a"} | formats})


# fmt: off
CASES = {
    "axolotl's defaults": (AXOLOTL, {
        "batch_size": 1, "epochs": 1, "schedule": "cosine", "warmup_frac": 0.03, "seq_len": 512, "cuts_rows": True,
        "seed": 42, "lora_rank": None, "balance_weight": 0, "train_on": "replies", "chat_template": None}),
    "LLaMA-Factory's defaults": (FACTORY, {
        "batch_size": 8, "epochs": 3, "lr": 5e-5, "schedule": "linear", "warmup_frac": 0, "seq_len": 2048,
        "lora_rank": 8, "lora_alpha": 16, "lora_dropout": 0, "lora_targets": ["all-linear"], "data": "a/data"}),
    "TRL's defaults": (TRL | {"use_peft": True}, {
        "batch_size": 8, "epochs": 3, "lr": 2e-5, "seq_len": 1024, "pack": False, "train_on": "all", "lora_rank": 16,
        "lora_alpha": 32, "lora_dropout": 0.05, "lora_targets": ["q_proj", "v_proj"], "objective": "lm"}),
    "qlora": (AXOLOTL | {
        "adapter": "qlora", "lora_r": 32, "lora_alpha": 16, "lora_dropout": 0.1, "lora_target_linear": True,
        "lora_target_modules": ["lm_head"], "lora_modules_to_save": ["embed_tokens"], "optimizer": "paged_adamw_8bit",
        "micro_batch_size": 2, "gradient_accumulation_steps": 8, "adam_beta2": 0.95, "saves_per_epoch": 4}, {
        "load_in_4bit": True, "lora_rank": 32, "lora_alpha": 16, "lora_dropout": 0.1, "lora_also": ["embeddings"],
        "lora_targets": ["all-linear", "lm_head"], "optim": "adamw_8bit", "batch_size": 16, "micro_batch": None,
        "betas": [0.9, 0.95], "save_every_epochs": 0.25}),
    "no adapter": (AXOLOTL | {"adapter": None, "lora_r": 8}, {"lora_rank": None}),
    "packed rows": (AXOLOTL | {"sample_packing": True, "micro_batch_size": 3, "sequence_len": 100}, {
        "batch_tokens": 300, "batch_size": None, "pack": False}),
    "packed text": (AXOLOTL | datasets({"path": "a/b", "type": "completion"}) | {"sample_packing": True}, {
        "batch_size": 1, "pack": True, "cross_document": False, "text_field": "text"}),
    "wrapped": (TRL | {"packing": True, "packing_strategy": "wrapped"}, {"pack": True, "cross_document": True}),
    "GPUs that share samples": (AXOLOTL | {"dp_shard_size": 4, "context_parallel_size": 2}, {"batch_size": 4}),
    "alpaca": (AXOLOTL | datasets({"path": "a/b", "type": "alpaca"}) | {"chat_template": "chatml"}, {
        "chat_template": "none"}),
    "a share of a split": (AXOLOTL | datasets({"path": "a/b", "split": "train[:5%]"}), {"max_rows": "5%"}),
    "weights": (AXOLOTL | datasets({"path": "csv", "data_files": ["a.csv", "b.csv"]}, {"path": "c/d", "weight": 0.5}), {
        "data": ["a.csv", "b.csv", "c/d"], "data_weights": [1, 1, 0.5]}),
    "first rows": (AXOLOTL | datasets({"path": "a/b", "split": "big[:50]", "name": "en"}), {
        "max_rows": 50, "data_split": "big", "data_config": "en"}),
    "early stopping": (AXOLOTL | {"val_set_size": 0.1, "eval_steps": 5, "early_stopping_patience": 3}, {
        "val_frac": 0.1, "val_every": 5, "early_stop": 3}),
    "nothing to validate on": (TRL | {"eval_steps": 5, "load_best_model_at_end": True}, {
        "val_every": None, "keep_best": False}),
    "steps win": (TRL | {"max_steps": 70, "num_train_epochs": 1, "warmup_steps": 7, "warmup_ratio": 0.5}, {
        "max_steps": 70, "epochs": None, "warmup_steps": 7}),
    "no warm-up": (AXOLOTL | {"warmup_steps": 0}, {"warmup_frac": 0}),
    "no limits": (TRL | {"max_length": None, "max_grad_norm": None}, {"cuts_rows": False, "max_grad_norm": 0}),
    "thinking": (FACTORY | {"enable_thinking": False}, {"template_args": {"enable_thinking": False}}),
    "named files": (FACTORY | {"dataset": "docks, talks", "max_samples": 9, "finetuning_type": "full"}, {
        "data": ["data/docks.json", "data/talks.json"], "max_rows": 9, "lora_rank": None}),
    "named columns": (FACTORY | {"dataset": "named"}, {
        "data": "a/qa", "data_config": "en", "data_split": "big", "prompt_field": "q", "response_field": "a"}),
    "pretraining": (FACTORY | {"dataset": "books", "stage": "pt"}, {"text_field": "body", "pack": True}),
    "axolotl's dpo": (AXOLOTL | {"rl": "dpo", "rl_beta": 0.3, "adapter": "lora", "lora_r": 4, "lora_dropout": 0.1}, {
        "objective": "dpo", "beta": 0.3, "lora_dropout": 0}),
    "axolotl's earlier adapter": (AXOLOTL | {"adapter": "lora", "lora_r": 4, "lora_model_dir": "sft", "rl": "dpo"}, {
        "warmstart_from": "sft", "lora_rank": 4, "lora_targets": [], "ref_model": None}),
    "LLaMA-Factory's earlier adapter": (FACTORY | {"adapter_name_or_path": "sft", "stage": "dpo"}, {
        "warmstart_from": "sft", "ref_model": "a/model"}),
    "axolotl's orpo": (AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.2}, {"objective": "orpo", "beta": 0.2}),
    "LLaMA-Factory's simpo": (FACTORY | {"stage": "dpo", "pref_loss": "simpo"}, {
        "objective": "simpo", "beta": 0.1, "simpo_gamma": 0.5, "lr": 5e-5}),
    "LLaMA-Factory's kto": (FACTORY | {"stage": "kto", "kto_rejected_weight": 2}, {
        "objective": "kto", "kto_weights": [1, 2]}),
    "TRL's dpo": (TRL | {"beta": 0.2, "use_peft": True}, {"objective": "dpo", "lr": 1e-6, "lora_dropout": 0}),
    "TRL's ipo": (TRL | {"loss_type": ["ipo"]}, {"objective": "ipo"}),
    "TRL's kto": (TRL | {"desirable_weight": 1.5}, {"objective": "kto", "kto_weights": [1.5, 1]}),
    "one warm-up step": (AXOLOTL | {"warmup_steps": 1}, {"warmup_steps": 2}),
    "no steps win in axolotl": (AXOLOTL | {"warmup_steps": 0, "warmup_ratio": 0.1}, {"warmup_frac": 0}),
    "a ratio wins in the Trainer": (TRL | {"warmup_steps": 0, "warmup_ratio": 0.1}, {"warmup_frac": 0.1}),
    "LLaMA-Factory's no clipping": (FACTORY | {"max_grad_norm": None}, {"max_grad_norm": 0}),
    "axolotl's blank is its default": (AXOLOTL | {"max_grad_norm": None}, {"max_grad_norm": 1}),
    "pairs are not packed": (FACTORY | {"stage": "dpo", "packing": True}, {"batch_size": 8, "batch_tokens": None}),
    "Ray's workers": (FACTORY | {"ray_num_workers": 4}, {"batch_size": 32}),
    "experts' GPUs": (AXOLOTL | {"dp_shard_size": 2, "expert_parallel_size": 4}, {"batch_size": 8}),
    "a batch that is split": (TRL | {"num_processes": 4, "accelerator_config": {"split_batches": True}}, {
        "batch_size": 8}),
    "new tokens": (FACTORY | {"add_special_tokens": "<a>,<b>"}, {"lora_also": ["embeddings", "head"]}),
    "a new vocabulary": (FACTORY | {"resize_vocab": True}, {"lora_also": ["embeddings", "head"]}),
    "a source twice": (FACTORY | {"dataset": "docks,talks,docks"}, {
        "data": ["data/docks.json", "data/talks.json"], "data_weights": [2, 1]}),
    "axolotl's files": (AXOLOTL | datasets({"path": "data", "data_files": "data/a.json"}), {"data": "data/a.json"}),
    "TRL's files": (TRL | {"datasets": [{"path": "data", "data_files": "a.json"}]}, {"data": "data/a.json"}),
    "a split that TRL does not make": (TRL | {"test_split_size": 0.1, "dataset_config": "en"}, {
        "val_frac": 0, "data_config": "en"}),
    "a source's template": (AXOLOTL | datasets({"path": "a/b", "chat_template": "qwen3"}) | {
        "chat_template": "chatml"}, {"chat_template": None}),
    "one template, said twice": (AXOLOTL | datasets({"path": "a/b", "chat_template": "chatml"}, {"path": "c/d"}) | {
        "chat_template": "chatml"}, {"chat_template": "chatml"}),
    "a bare prompt": (AXOLOTL | pairs(no_input_format="{instruction}"), {
        "prompt_field": "q", "response_field": "a", "chat_template": "none"}),
    "text has no turns": (FACTORY | {"dataset": "books", "stage": "pt", "default_system": "Hi"}, {"system": None}),
    "TRL's simpo": (TRL | {"loss_type": "simpo", "cpo_alpha": 0}, {"objective": "simpo", "beta": 0.1}),
}
REFUSALS = {
    "all at once": (AXOLOTL | {"peft_use_dora": True, "optimizer": "lion_8bit", "lernrate": 1, "qat": {"a": 1, "b": 2}},
        ["lernrate", "optimizer", "peft_use_dora", "qat"]),
    "the end of a split": (AXOLOTL | datasets({"path": "a/b", "split": "train[5%:]"}), ["datasets[0].split"]),
    "two splits": (AXOLOTL | datasets({"path": "a/b", "split": "x"}, {"path": "c/d"}), ["datasets[1]"]),
    "a regex": (AXOLOTL | {"adapter": "lora", "lora_r": 4, "lora_target_modules": ".*_proj"}, ["lora_target_modules"]),
    "an adapter that is not trained": (AXOLOTL | {"lora_model_dir": "sft"}, ["lora_model_dir"]),
    "two adapters": (FACTORY | {"adapter_name_or_path": "a,b"}, ["adapter_name_or_path"]),
    "a new adapter": (FACTORY | {"adapter_name_or_path": "a", "create_new_adapter": True}, ["create_new_adapter"]),
    "a default": (AXOLOTL | {"rl": "simpo"}, ["cpo_alpha"]),
    "false that means something": (FACTORY | {"double_quantization": False}, ["double_quantization"]),
    "no such data": (FACTORY | {"dataset": "docks,nope"}, ["dataset"]),
    "no list of data": (FACTORY | {"dataset_dir": "nowhere"}, ["dataset_dir"]),
    "pictures": (FACTORY | {"dataset": "photos"}, ["dataset_info.json[photos].columns.images"]),
    "bad values": (TRL | {"learning_rate": "0,001", "per_device_train_batch_size": [1]},
        ["learning_rate", "per_device_train_batch_size"]),
    "two values": (TRL | {"max_length": 8, "max_seq_length": 9}, ["max_seq_length"]),
    "no model or data": ({"output_dir": "x"}, ["model_name_or_path", "dataset_name"]),
    "a zero that is not off": (TRL | {"ld_alpha": 0.0}, ["ld_alpha"]),
    "a false that is not off": (AXOLOTL | {"model_config": {"tie_word_embeddings": False}}, ["model_config"]),
    "more than kernels": (AXOLOTL | {"liger_use_token_scaling": True, "s2_attention": True},
        ["liger_use_token_scaling", "s2_attention"]),
    "no training": (FACTORY | {"do_train": False}, ["do_train"]),
    "a line break": (AXOLOTL | pairs(no_input_format="{instruction}\n"), ["datasets[0].type.no_input_format"]),
    "a space": (AXOLOTL | pairs(), ["datasets[0].type.no_input_format"]),
    "files on the Hub": (AXOLOTL | datasets({"path": "a/b", "ds_type": "json", "data_files": "x.json"}),
        ["datasets[0].data_files"]),
    "no end": (TRL | {"warmup_steps": "inf"}, ["warmup_steps"]),
}
LORA = {"adapter": "lora", "lora_r": 4}
NOTES = {
    "-experts": AXOLOTL | LORA | {"lora_target_linear": True},
    "take out load_in_4bit": AXOLOTL | LORA | {"load_in_4bit": True},
    "take out system": AXOLOTL | {"default_system_message": "Hi"},
    "take out warmstart_from": AXOLOTL | LORA | {"lora_model_dir": "sft", "rl": "dpo"},
    "only the first source": AXOLOTL | {"pretraining_dataset": [{"path": "c/d"}], "max_steps": 9},
    "each epoch has other rows": AXOLOTL | datasets({"path": "a/b", "weight": 0.5}),
    "the chat template too": AXOLOTL | datasets({"path": "a/b"}, {"path": "c/d", "type": "alpaca"}) | {
        "chat_template": "chatml"},
    "Reasoning in the replies": FACTORY | {"dataset": "talks", "enable_thinking": False, "finetuning_type": "full"},
    "does not name them": FACTORY | {"finetuning_type": "full"},
}
WAYS_OUT = {
    "set `freeze`": (FACTORY | {"finetuning_type": "freeze", "freeze_trainable_layers": 2}, "finetuning_type=full"),
    "globs of the other": (AXOLOTL | {"unfrozen_parameters": ["lm_head"]}, "unfrozen_parameters=null"),
    "ends of the layers' names": (AXOLOTL | LORA | {"lora_target_modules": "[qv]_proj"},
        "lora_target_modules=[q_proj, v_proj]"),
    'optim = "muon"': (AXOLOTL | {"optimizer": "muon"}, "optimizer=null"),
    "KEY=null": (FACTORY | {"double_quantization": False}, "double_quantization=null"),
}
# fmt: on


@pytest.mark.parametrize(("config", "expected"), CASES.values(), ids=CASES)
def test_the_run_is_the_same(imported, config, expected):
    settings = imported(config).model_dump(mode="json")
    if "lora_targets" in expected:
        settings["lora_targets"].sort()
    assert {name: settings[name] for name in expected} == expected


@pytest.mark.parametrize(("config", "keys"), REFUSALS.values(), ids=REFUSALS)
def test_what_would_be_another_run_is_named(run_import, config, keys):
    status, out, err = run_import(config)
    assert (status, out) == (2, "")
    assert [line.split(": ")[0].strip() for line in err.splitlines() if line.startswith("  ")] == keys


@pytest.mark.parametrize("words", NOTES)
def test_a_difference_has_its_note_and_no_other(run_import, words):
    status, _, err = run_import(NOTES[words])
    assert (status, [each for each in NOTES if each in err]) == (0, [words])


@pytest.mark.parametrize("words", WAYS_OUT)
def test_a_refusal_names_a_way_out_that_works(run_import, words):
    config, assignment = WAYS_OUT[words]
    assert words in run_import(config)[2]
    assert run_import(config, "--set", assignment)[0] == 0


def test_each_dropped_key_has_a_comment_and_no_secret_is_copied(run_import):
    dropped = {"gradient_checkpointing": False, "fsdp_config": {"a": 1}, "hub_token": "hf_secret", "liger_x\ny = 1": 1}
    _, out, err = run_import(AXOLOTL | dropped | {"unheard_of": None, "nor_this": False, "lisa_n_layers": 0})
    assert all(f"# Dropped {key.split()[0]}" in out for key in dropped)
    assert "hf_secret" not in out + err
    assert "y" not in tomllib.loads(out)
    assert "1 GPU" in err


def test_flags_give_what_the_config_cannot(imported):
    flags = ["--gpus", "3", "--set", "trainer=orpo", "--set", "use_dora=false", "--set", "dataset_name=c/d"]
    settings = imported(TRL | {"use_dora": True}, *flags)
    assert (settings.batch_size, settings.objective, settings.data) == (24, "orpo", ("c/d",))


def test_a_schedule_in_deepspeeds_config_is_not_passed_over(run_import):
    Path("ds.json").write_text('{"zero_optimization": {"stage": 2}, "scheduler": {"type": "WarmupLR"}}')
    assert "deepspeed.scheduler.type" in run_import(TRL | {"deepspeed": "ds.json"})[2]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "How deep?", "completion": "3 feet."}, ("lm", "replies", None)),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, ("lm", "replies", None)),
        ({"messages": CHAT}, ("lm", "all", None)),
        ({"instruction": "How deep?", "output": "3 feet.", "text": "It is 3 feet deep."}, ("lm", "all", "text")),
        ({"prompt": "How deep?", "chosen": "3 feet.", "rejected": "Wet."}, ("dpo", "replies", None)),
    ],
)
def test_trls_targets_follow_from_the_rows(imported, row, expected):
    Path("rows").mkdir()
    write_jsonl("rows/train.jsonl", [row])
    settings = imported(TRL | {"dataset_name": "rows"})
    assert (settings.objective, settings.train_on, settings.text_field) == expected


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"lr_scheduler_type": "cosine", "warmup_steps": 0.25},
        {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}},
        {"lr_scheduler_type": "constant", "warmup_steps": 5},
    ],
)
def test_all_the_trainers_arguments_give_its_optimizer_and_rates(imported, given):
    theirs = TrainingArguments("out", max_steps=20, use_cpu=True, **given)
    ours = imported(json.loads(theirs.to_json_string()) | TRL)
    assert (ours.batch_size, ours.eps, ours.seed) == (theirs.train_batch_size, theirs.adam_epsilon, theirs.seed)
    assert (*ours.betas, ours.weight_decay) == (theirs.adam_beta1, theirs.adam_beta2, theirs.weight_decay)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=theirs.learning_rate)
    shape = (theirs.lr_scheduler_type, optimizer, theirs.get_warmup_steps(20), 20, theirs.lr_scheduler_kwargs)
    factor, schedule = get_scheduler(*shape).lr_lambdas[0], Schedule.of(ours, 20)
    for step in range(1, 21):
        # Our warm-up is a step ahead, so that no step has a rate of zero.
        done = step if step <= schedule.warmup_steps else step - 1
        assert schedule.rate(step) == pytest.approx(theirs.learning_rate * factor(done))


def test_it_loads_no_torch_and_train_takes_what_it_prints():
    pytest.importorskip("peft")
    write_jsonl("docks.jsonl", [{"instruction": f"Dock {number}?", "output": "3 feet."} for number in range(12)])
    Path("theirs.yml").write_text(f"""
        base_model: {save_model(Path("base"))}
        datasets:
          - path: docks.jsonl
            type: alpaca
        adapter: lora
        lora_r: 2
        lora_target_linear: true
        micro_batch_size: 2
        gradient_accumulation_steps: 3
        learning_rate: 2e-4
        sequence_len: 256
        output_dir: run
    """)
    code = "import sys; from plimsoll.cli.main import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    with Path("ours.toml").open("w") as out:
        subprocess.run([sys.executable, "-c", code, "import", "theirs.yml"], stdout=out, check=True)
    assert main(["train", "--config", "ours.toml"]) == 0
    assert len(Path("run/metrics.jsonl").read_text().splitlines()) == 2
    assert json.loads(Path("run/final/adapter_config.json").read_text())["r"] == 2
