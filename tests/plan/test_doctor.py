import gzip
import json
import math
import tracemalloc
from pathlib import Path

import pytest

from plimsoll.cli.main import main
from plimsoll.plan.doctor.symptoms import read_log

HEALTHY = {"diagnosis": [], "fix": {}, "work": {}}
NOISE = """\
[rank0]: logits have shape [4, 512]
[rank1]: logits have shape [4, 512]
rank 0: device_ids=[0, 1]
rank 1: device_ids=[0, 1]
[rank0] input_ids: [4, 512]
[rank1] input_ids: [4, 512]
hint: lower the batch size if you run out of memory; retry on OOM is off
Non-trainable params: 0
trainable params: 0.42M || all params: 135M
Validation step 1,200: loss 9.1, perplexity 8,955.29
{'eval_loss': nan, 'epoch': 1.0}
loss_scale=65536 loss scale 32768
"""


def steps(*readings, first=1):
    """Each reading is a loss, or a loss and a gradient norm."""
    pairs = [each if isinstance(each, tuple) else (each, 1.1) for each in readings]
    return "".join(f"step {n} loss={loss} grad_norm={norm}\n" for n, (loss, norm) in enumerate(pairs, start=first))


CLIMB = steps(1.6, 1.5, 2.4, (5.0, 9), (11.2, 41), (math.nan, math.nan))
SPIKE = steps(1.3, (1.2, 77), 6.5, 6.1)
GPU = {"gpu_memory_gb": 48, "activation_gb_per_sample": 1.25, "per_device_batch_size": 64}
LENGTH = {"per_device_batch_size": 5, "world_size": 3, "grad_accum_steps": 2, "target_effective_batch": 90}
LENGTH |= {"dataset_examples": 9000, "epochs": 3, "planned_total_steps": 900}
DECAY = {"schedule": "linear_decay", "peak_lr": 1e-3, "min_lr": 1e-4, "audit_step": 60}
TIME = {"dataset_examples": 36000, "epochs": 2, "seq_len": 500, "tokens_per_sec_per_gpu": 2000, "world_size": 2}

# code: config, log, fix, some of the work
FAULTS = {
    "OOM_BATCH_TOO_LARGE": (GPU | {"fixed_memory_gb": 9}, "", {"per_device_batch_size": 31}, {}),
    "BATCH_FROM_MEMORY_COMPONENTS": (
        GPU | {"params_billions": 1.2},
        "",
        {"per_device_batch_size": 23},
        {"fixed_memory_gb": 19.2, "remaining_memory_gb": 28.8},
    ),
    "OPTIMIZER_MEMORY_BATCH": (
        GPU | {"params_billions": 2.3, "optimizer": "paged_adamw_8bit"},
        "",
        {"per_device_batch_size": 20},
        {"bytes_per_param": 10},
    ),
    "ZERO_SHARDED_BATCH_SIZE": (
        GPU | {"params_billions": 5, "zero_stage": 2, "world_size": 5},
        "",
        {"per_device_batch_size": 6},
        {"bytes_per_param_per_rank": 8},
    ),
    "PARALLEL_SHARDED_BATCH": (
        GPU | {"params_billions": 12, "tensor_parallel": 2, "pipeline_parallel": 3},
        "",
        {"per_device_batch_size": 12},
        {"params_per_rank_billions": 2},
    ),
    "CHECKPOINTED_BATCH_AND_ACCUM": (
        LENGTH
        | {"planned_total_steps": None, "per_device_batch_size": 16, "gradient_checkpointing": True}
        | {"gpu_memory_gb": 24, "fixed_memory_gb": 11, "activation_gb_per_sample_uncheckpointed": 4},
        "",
        {"per_device_batch_size": 10, "grad_accum_steps": 3},
        {"activation_per_sample_gb": 1, "max_per_device_batch": 13},
    ),
    "ACTIVATION_MEMORY_NO_CHECKPOINTING": (
        {"per_device_batch_size": 1, "gpu_name": "L4", "fixed_memory_gb": 5, "activation_gb_per_sample": 30},
        "",
        {"gradient_checkpointing": True},
        {},
    ),
    "EFFECTIVE_BATCH_MISMATCH": (LENGTH | {"planned_total_steps": 300}, "", {"grad_accum_steps": 6}, {}),
    "ACCUM_AND_TOTAL_STEPS": (
        LENGTH,
        "",
        {"grad_accum_steps": 6, "planned_total_steps": 300},
        {"steps_per_epoch": 100},
    ),
    "ACCUM_STEPS_AND_LR": (
        LENGTH | DECAY,
        "",
        {"grad_accum_steps": 6, "planned_total_steps": 300, "current_learning_rate": 8.2e-4},
        {"audit_step": 60},
    ),
    "LR_VALUE_AT_STEP": (
        DECAY | {"total_steps": 100},
        "step 60 loss=2.0 lr=1e-3\nstep 61 loss=2.0 lr=4.6e-4\n",
        {"current_learning_rate": 4.6e-4},
        {"step_fraction": 0.6},
    ),
    "TRAINING_TIME_ESTIMATE": (
        TIME | {"planned_time_hours": 2.4},
        "",
        {"planned_time_hours": 2.5},
        {"total_tokens": 36e6},
    ),
    "PACKED_TRAINING_TIME": (
        TIME | {"planned_time_hours": 2.5, "packing": True, "avg_len": 100},
        "",
        {"planned_time_hours": 0.5},
        {"total_real_tokens": 7.2e6, "total_padded_tokens": 36e6},
    ),
    "CHECKPOINT_RETENTION_LIMIT": (
        {"params_billions": 0.1, "max_checkpoints_to_keep": 4, "checkpoint_disk_budget_gb": 4.8},
        "",
        {"max_checkpoints_to_keep": 3},
        {"checkpoint_size_gb": 1.6},
    ),
    "SHARD_SIZE_PER_RANK": (
        {"world_size": 3, "dataset_examples": 100, "examples_per_rank": 100, "dataset_size_gb": 9, "shard_size_gb": 9},
        "",
        {"examples_per_rank": 34, "shard_size_gb": 3},
        {},
    ),
    "LR_TOO_HIGH_NO_WARMUP": (
        {"learning_rate": 8e-4, "warmup_ratio": 0, "max_grad_norm": 0},
        CLIMB,
        {"learning_rate": 2e-5, "warmup_ratio": 0.03},
        {},
    ),
    "NO_GRADIENT_CLIPPING": (
        {"learning_rate": 8e-4, "max_grad_norm": 0},
        SPIKE + steps(math.nan, first=5),
        {"max_grad_norm": 1},
        {},
    ),
    "PRECISION_UNSUPPORTED_ON_GPU": (
        {"dtype": "bfloat16", "gpu_name": "Tesla P100-PCIE-16GB"},
        "",
        {"dtype": "fp16", "use_grad_scaler": True},
        {},
    ),
    "FP16_NO_GRAD_SCALER": (
        {"dtype": "fp16", "use_grad_scaler": False},
        steps((2.2, 1e-3), (2.1, 3e-6), (2.1, 2e-8)),
        {"use_grad_scaler": True},
        {},
    ),
    "DUPLICATE_DATA_NO_DISTRIBUTED_SAMPLER": (
        {"world_size": 2},
        "[rank0] first indices: [7, 3, 9]\n[rank1] first indices: [7, 3, 9]\n",
        {"sampler": "DistributedSampler"},
        {},
    ),
    "ADAPTERS_FROZEN_ZERO_TRAINABLE": (
        {"lora_r": 8},
        "trainable params: 0 || all params: 135,000,000 || trainable%: 0.0\n",
        {"adapter_requires_grad": True},
        {},
    ),
    "DATALOADER_FORK_WITH_CUDA": (
        {"dataloader_num_workers": 2, "dataset_initialises_cuda": True},
        "",
        {"dataloader_multiprocessing_context": "spawn"},
        {},
    ),
    "DEVICE_MISMATCH_LOSS": ({"model_device": "cuda:1", "loss_device": "cpu"}, "", {"loss_device": "cuda:1"}, {}),
    "EMBEDDING_VOCAB_MISMATCH": (
        {"embedding_vocab_size": 500, "tokenizer_vocab_size": 503},
        "",
        {"embedding_vocab_size": 503},
        {},
    ),
}


@pytest.fixture
def doctor(capsys):
    def doctor(config, log=None, *flags, name="config.json", as_json=True):
        Path(name).write_text(config if isinstance(config, str) else json.dumps(config))
        if log is not None:
            Path("train.log").write_bytes(log if isinstance(log, bytes) else log.encode())
        status = main(["doctor", name, *flags, *["--log", "train.log"] * (log is not None), *["--json"] * as_json])
        printed = capsys.readouterr()
        if not as_json:
            return status, printed.out + printed.err
        assert printed.out, printed.err
        answer = json.loads(printed.out)
        assert status == bool(answer["diagnosis"])
        return answer

    return doctor


@pytest.mark.parametrize("code", FAULTS)
def test_each_fault_is_found_and_its_fix_cures_it(code, doctor):
    config, log, fix, work = FAULTS[code]
    answer = doctor(config, NOISE + log)
    assert answer["diagnosis"] == [code]
    assert answer["fix"] == pytest.approx(fix)
    assert {name: answer["work"][name] for name in work} == pytest.approx(work)
    assert doctor(config | answer["fix"]) == doctor(config | answer["fix"], NOISE + steps(2, 1.9, 1.95)) == HEALTHY


def test_many_faults_at_once_get_fixes_that_hold_together(doctor):
    codes = ["OOM_BATCH_TOO_LARGE", "ACCUM_AND_TOTAL_STEPS", "PRECISION_UNSUPPORTED_ON_GPU", "DEVICE_MISMATCH_LOSS"]
    config = {name: value for code in reversed(codes) for name, value in FAULTS[code][0].items()}
    answer = doctor(config)
    assert answer["diagnosis"] == codes
    assert (answer["fix"]["per_device_batch_size"], answer["fix"]["grad_accum_steps"]) == (30, 1)
    assert doctor(config | answer["fix"]) == HEALTHY


@pytest.mark.parametrize(
    ("config", "log"),
    [
        ({"learning_rate": 2e-5}, CLIMB),
        ({"learning_rate": 8e-4, "method": "lora"}, CLIMB),
        ({"learning_rate": 8e-4, "method": "pretraining"}, CLIMB),
        ({"learning_rate": 8e-4, "max_grad_norm": 1}, SPIKE + steps(math.nan, first=5)),
        ({"learning_rate": 8e-4}, CLIMB + steps(1.6, 1.5)),
        ({"learning_rate": 8e-4}, steps(2, 1.9, 2.6, 1.8, 1.7)),
        ({"max_grad_norm": 0}, steps(1.3, (1.2, 77), 1.25)),
        ({"max_grad_norm": 0}, steps(1.3, (1.2, 49), 6.5)),
        ({"max_grad_norm": 0}, steps(1.3, (1.2, math.inf), 6.5)),
        ({"max_grad_norm": 0}, steps((1.2, 77), first=900) + steps(6.5)),
        ({"dtype": "bf16", "gpu_name": "NVIDIA RTX A4000"}, None),
        ({"dtype": "bf16", "use_grad_scaler": False, "gpu_name": "A100"}, None),
        ({"model_device": "cuda", "loss_device": "cuda:0"}, None),
        ({"embedding_vocab_size": 512, "tokenizer_vocab_size": 503}, None),
        ({"world_size": 1, "sampler": "RandomSampler"}, None),
        ({"world_size": 2}, "rank 0: [1, 2, 3]\nrank 1: [4, 5, 6]\nrank 0: [1, 2, 3]\n"),
        ({"dataloader_num_workers": 0, "dataset_initialises_cuda": True}, None),
        ({"per_device_batch_size": 8}, "CUDA out of memory. Trying again.\n" + steps(2, 1.9)),
        (GPU | {"fixed_memory_gb": 8, "per_device_batch_size": 32}, None),
        (GPU | {"params_billions": 7, "method": "lora"}, None),
        (LENGTH | {"grad_accum_steps": 6, "dataset_examples": 9050, "planned_total_steps": 300}, None),
        (DECAY | {"total_steps": 200, "warmup_steps": 100, "current_learning_rate": 6e-4}, None),
        (TIME | {"planned_time_hours": 2.49}, None),
        ({"output_dir": "out", "num_train_epochs": -1, "max_steps": 100}, None),
        ({"output_dir": "out", "train_batch_size": 8, "eval_batch_size": 8, "world_size": 2}, None),
    ],
)
def test_what_only_looks_like_a_fault(config, log, doctor):
    assert doctor(config, log) == HEALTHY


@pytest.mark.parametrize(
    ("config", "log", "fix"),
    [
        ({"params_billions": 7, "gpu_name": "A40", "world_size": 4}, None, {"zero_stage": 3}),
        ({"params_billions": 7, "gpu_name": "T4", "world_size": 2}, None, {}),
        (GPU | {"fixed_memory_gb": 47}, None, {"per_device_batch_size": 1, "gradient_checkpointing": True}),
        ({"per_device_batch_size": 9}, "torch.OutOfMemoryError", {"per_device_batch_size": 3, "grad_accum_steps": 3}),
        (
            {"per_device_batch_size": 1, "gpu_memory_gb": 16},
            "weights 1.1 GB, activations 14.5 GB\nRuntimeError: CUDA out of memory.",
            {"gradient_checkpointing": True},
        ),
        (
            LENGTH | {"planned_total_steps": None, "per_device_batch_size": 7},
            None,
            {"per_device_batch_size": 6, "grad_accum_steps": 5},
        ),
        (
            LENGTH | {"planned_total_steps": None, "target_effective_batch": 64},
            None,
            {"grad_accum_steps": 4, "target_effective_batch": 60},
        ),
        (
            {"total_tokens": "1B", "batch_tokens": 2**20, "planned_total_steps": 1000},
            None,
            {"planned_total_steps": 954},
        ),
        ({"output_dir": "out", "max_grad_norm": None}, SPIKE, {"max_grad_norm": 1}),
        ({"output_dir": "out", "warmup_steps": 0}, CLIMB, {"learning_rate": 2e-5, "warmup_steps": 0.03}),
        ({"gradient_clipping": 1, "optimizer": {"params": {"lr": 1e-3}}}, CLIMB, {"optimizer.params.lr": 2e-5}),
        ({"mixed_precision": "fp16"}, steps((2.2, 1e-3), (2.1, 2e-8)), {"use_grad_scaler": True}),
        (
            {"model_device": "cuda", "loss_device": "cuda:1"},
            "RuntimeError: Expected all tensors to be on the same device, but found at least two devices",
            {"loss_device": "cuda"},
        ),
    ],
)
def test_the_smallest_fix_when_the_usual_one_cannot_work(config, log, fix, doctor):
    answer = doctor(config, log)
    assert (len(answer["diagnosis"]), answer["fix"]) == (1, fix)


@pytest.mark.parametrize(
    "summary",
    [
        "***** train metrics *****\n  epoch = 3.0\n  train_loss   =   1.5833\n",
        "wandb: Run summary:\nwandb:   train/loss 1.5\n",
        "Done. Best loss 1.5 at step 2\n",
    ],
)
def test_a_closing_summary_is_no_recovery(summary, doctor):
    config = {"learning_rate": 8e-4, "per_device_batch_size": 8}
    assert doctor(config, CLIMB + summary)["diagnosis"] == ["LR_TOO_HIGH_NO_WARMUP"]
    assert doctor(config, steps(2, 1.9) + "CUDA out of memory.\n" + summary)["diagnosis"] == ["OOM_BATCH_TOO_LARGE"]


@pytest.mark.parametrize(
    ("config", "log", "code"),
    [
        ({"per_device_batch_size": 8}, "4/9 [00:03, loss=2.0]RuntimeError: CUDA out of memory.", "OOM_BATCH_TOO_LARGE"),
        ({"lora_r": 8}, "step 1 loss=2.3 trainable params: 0", "ADAPTERS_FROZEN_ZERO_TRAINABLE"),
        (
            {"learning_rate": 8e-4},
            "epoch 1 step 10 loss=2.3\nepoch 1 step 20 loss=9\nepoch 2 step 10 loss=nan",
            "LR_TOO_HIGH_NO_WARMUP",
        ),
        (
            {"per_device_batch_size": 1, "gpu_memory_gb": 48},
            "CUDA out of memory.\nactivations: 34 GB (85% of allocated)\nactivation checkpointing saves 75%",
            "ACTIVATION_MEMORY_NO_CHECKPOINTING",
        ),
    ],
)
def test_symptoms_among_other_figures(config, log, code, doctor):
    assert doctor(config, log)["diagnosis"] == [code]


@pytest.mark.parametrize(("gpu", "advice"), [("Tesla T4", "Use fp32."), ("A100", "Use bf16.")])
def test_a_sudden_nan_in_fp16_is_not_blamed_on_the_rate(gpu, advice, doctor):
    config = {"dtype": "fp16", "use_grad_scaler": True, "gpu_name": gpu}
    _, text = doctor(config, steps((2.2, 1.0), (2.1, 1.0), ("nan", "nan")), as_json=False)
    assert advice in " ".join(text.split()) and "lower rate" not in text


def test_a_divergence_that_no_rule_explains_is_a_warning_with_advice(doctor):
    status, text = doctor({"learning_rate": 8e-3, "method": "pretrain"}, CLIMB, as_json=False)
    assert (status, "Warning: The run diverged" in text, "with a lower rate" in text) == (0, True, True)


def test_the_text_has_evidence_arithmetic_fix_and_what_was_not_checked(doctor):
    status, text = doctor(GPU | {"params_billions": 1.2, "dtype": "bf16", "max_grad_nrom": 0}, as_json=False)
    assert status == 1
    for part in (
        "per_device_batch_size = 64 needs 99.2 GB of 48 GB",
        "1.2B parameters x 16 bytes (the textbook's figure for adamw)",
        "Fix         per_device_batch_size = 23",
        "bf16 support: needs gpu_name",
        "clipping: needs max_grad_norm",
        "No rule uses max_grad_nrom",
    ):
        assert part in text


def test_the_trainers_own_arguments_and_log(doctor, capsys):
    from transformers import PrinterCallback, TrainerState, TrainingArguments

    arguments = TrainingArguments("out", learning_rate=5e-4, max_steps=1000, use_cpu=True).to_json_string()
    state = TrainerState()
    for step, (loss, norm) in enumerate([(1.6, 2.0), (2.5, 8.0), (7.0, 30.0), (0.0, math.nan)], start=1):
        state.log_history.append({"loss": loss, "grad_norm": norm, "learning_rate": 5e-4, "step": 10 * step})
        PrinterCallback().on_log(None, state, None, {"loss": loss, "grad_norm": norm, "epoch": step / 10})
    PrinterCallback().on_log(None, state, None, {"train_runtime": 9.0, "train_loss": 1.7})
    printed = capsys.readouterr().out
    state.save_to_json("trainer_state.json")
    assert doctor(arguments) == HEALTHY
    for log in (printed, Path("trainer_state.json").read_text()):
        assert doctor(arguments, log)["fix"] == {"learning_rate": 2e-5, "warmup_steps": 30}


def test_fixes_are_in_the_trainers_names_and_those_of_its_deepspeed_file(doctor):
    Path("ds.json").write_text(
        json.dumps({"bf16": {"enabled": True}, "train_batch_size": "auto", "zero_optimization": {"stage": 3}})
    )
    config = "per_device_train_batch_size: 16\nbf16: yes\ndeepspeed: ds.json\nactivation_gb_per_sample: 1\n"
    facts = [f"--fact={fact}" for fact in ("gpu_name=T4", "params_billions=2", "world_size=4")]
    answer = doctor(config, None, *facts, name="args.yaml")
    assert answer["diagnosis"] == ["ZERO_SHARDED_BATCH_SIZE", "PRECISION_UNSUPPORTED_ON_GPU"]
    switches = {"bf16": False, "fp16": True, "deepspeed.bf16.enabled": False, "deepspeed.fp16.enabled": True}
    assert answer["fix"] == {"per_device_train_batch_size": 8} | switches


def test_a_deepspeed_config(doctor):
    config = {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 8, "gradient_accumulation_steps": 2}
    config |= {"gradient_clipping": 0, "fp16": {"enabled": True, "loss_scale": 1}, "zero_optimization": {"stage": 1}}
    facts = [f"--fact={fact}" for fact in ("gpu_memory_gb=16", "params_billions=1", "activation_gb_per_sample=1")]
    assert doctor(config, SPIKE, *facts)["fix"] == {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 4,
        "gradient_clipping": 1,
        "fp16.loss_scale": 0,
    }


def test_a_plimsoll_config_and_what_plimsoll_prints(doctor):
    config = 'model = "a/b"\ndata = "d.jsonl"\nlr = 1e-3\nwarmup-frac = 0\nprecision = "bf16"\nmicro_batch = 8\n'
    log = "".join(
        f"[##....] step {n}/90  loss {loss}  91 tok/s  1.0 GiB (2%)\n" for n, loss in enumerate([2, 5, "nan"])
    )
    answer = doctor(config, log, "--fact", "gpu_name=T4", name="run.toml")
    assert answer["fix"] == {"lr": 2e-5, "warmup_frac": 0.03, "precision": "fp16"}
    refusal = "error: Micro-batches of 8,192 tokens do not fit in memory."
    assert doctor(config, refusal, name="run.toml")["fix"] == {"micro_batch": 4, "accum": 2}
    single, oom = config.replace("micro_batch = 8", "micro_batch = 1"), "error: Out of memory in backward."
    assert "grad_ckpt" not in doctor(single, oom, name="run.toml")["fix"]
    assert doctor(f"{single}grad_ckpt = false", oom, name="run.toml")["fix"] == {"grad_ckpt": True}
    status, text = doctor(config, name="run.toml", as_json=False)
    assert (status, "Warning: lr = 0.001 is high" in text, "sampler" in text) == (0, True, False)


@pytest.mark.parametrize(
    "log",
    [
        SPIKE.replace("\n", "\r\n").encode("utf-8-sig"),
        gzip.compress(SPIKE.encode()),
        b"\x00 a stray NUL\n" + SPIKE.replace("\n", "\r").encode(),
        SPIKE.replace("loss=", "\x1b[1mLoss:\x1b[0m ").replace("grad_norm=", "| Grad norm: ").encode(),
        SPIKE.replace("loss=", "val_loss=1.0 train/loss=").encode(),
        SPIKE.replace("loss=", "| loss: ").replace("grad_norm=", "| norm: ").encode(),
    ],
    ids=["bom", "gzip", "stray", "coloured", "prefixed", "bars"],
)
def test_logs_as_they_come(log, doctor):
    assert doctor({"max_grad_norm": 0}, log)["diagnosis"] == ["NO_GRADIENT_CLIPPING"]


@pytest.mark.parametrize(
    ("name", "config", "flags", "message"),
    [
        ("c.json", '{"world_size": "many"}', [], "world_size cannot be 'many'"),
        ("c.json", '{"gpu_memory_gb": -1}', [], "gpu_memory_gb cannot be -1"),
        ("c.json", '{"learning_rate": true}', [], "expected a number"),
        ("c.json", '{"epochs": 1, "epochs": 2}', [], "epochs is given twice"),
        ("c.json", '{"epochs": 1,', [], "cannot be parsed"),
        ("c.json", "[1]", [], "expected names"),
        ("c.json", '{"colour": "red"}', [], "No field of c.json"),
        ("c.toml", 'model = "a/b"\nseqlen = 8', [], "Did you mean --seq-len?"),
        ("training_args.bin", "", [], "is a pickle"),
        ("c.json", '{"epochs": 1}', ["--log", "absent.log"], "Cannot read absent.log"),
        ("c.json", '{"epochs": 1}', ["--fact", "gpu=T4"], "No rule uses a fact called 'gpu'"),
        ("c.json", '{"epochs": 1}', ["--fact", "gpu_name"], "NAME=VALUE"),
    ],
)
def test_bad_input_is_no_finding(name, config, flags, message, doctor):
    status, text = doctor(config, None, *flags, name=name, as_json=False)
    assert (status, message in text) == (2, True), text


def test_a_log_is_read_in_memory_that_does_not_grow_with_it():
    def peak(lines):
        with Path("long.log").open("w") as file:
            file.writelines(f"step {n} loss=1.5 grad_norm=2\nrank 0: [{n}, 1]\n" for n in range(lines))
            file.write("x" * 100 * lines + "\n" + steps((1.5, 99), 7, first=lines))
        tracemalloc.start()
        try:
            assert read_log(Path("long.log")).curve.jump
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10_000) < 1.5 * peak(1_000)


def test_a_config_that_was_pasted_from_a_web_page(doctor):
    config = "```yaml\nmodel_device:\xa0cuda\nloss_device: cpu\n```\n"
    assert doctor(config, name="pasted.yaml")["fix"] == {"loss_device": "cuda"}


@pytest.mark.parametrize(
    "form",
    [
        "step {n} loss={loss}\nstep {n} grad_norm={norm}\n",
        "step {n} loss={loss}\nsaving\n  grad_norm: {norm}\n",
        "step {n} grad_norm={norm}\nstep {n} loss={loss}\nstep {n} grad_norm={norm}\n",
        "gradient norm {norm}\nstep {n} loss={loss}\n",
    ],
)
def test_a_norm_on_a_line_of_its_own_belongs_to_its_step(form):
    readings = enumerate([(1.3, 1), (1.2, 77), (6.5, 2), (6.1, 3)], start=1)
    lines = "".join(form.format(n=n, loss=loss, norm=norm) for n, (loss, norm) in readings)
    Path("train.log").write_text(f"max_grad_norm=100\n{lines}")
    curve = read_log(Path("train.log")).curve
    assert (*curve.jump, curve.last) == (("step 2", 1.2, 77), ("step 3", 6.5, 2), ("step 4", 6.1, 3))
