import sys

import pytest

from plimsoll import plan
from plimsoll.cli.main import main
from plimsoll.engine.specs import ENGINES, ModelSize
from plimsoll.memory.execution import Placement
from plimsoll.memory.machine import Machine
from plimsoll.plan.gpus import find_gpu
from support.processes import ROOT, run


def test_the_public_functions_give_olmo_3s_figures():
    assert plan.n_steps(5.5e12, 8_388_608) == 655_652
    assert isinstance(plan.n_steps(5.5e12, 8_388_608), int)
    assert f"{plan.train_flops(32_233_522_176, 5.5e12):.2e}" == "1.06e+24"
    assert round(plan.ideal_days(5.5e12, 1960, 1024), 1) == 31.7
    assert plan.gpu_days([(9.5, 512), (35, 1024)]) == 40_704
    assert plan.cost_usd(plan.gpu_days([(56, 1024)]), 2) == 2_752_512


@pytest.mark.parametrize(("precision", "weights"), [("fp32", 4), ("bf16", 6), ("fp16", 6)])
def test_ddp_keeps_a_16_bit_copy_of_what_it_trains_in_half_precision(precision, weights):
    model, machine = ModelSize(1000, 1000, 10, 10, optimizer_bytes=8000), Machine("any", "cuda", precision, 10**9)
    state = ENGINES["ddp"].memory(model, Placement(), machine)
    assert (state.weights, state.gradients, state.optimizer_state) == (weights * 1000, 4000, 8000)


def test_the_worked_example(capsys):
    assert main(["plan", str(ROOT / "config" / "olmo3-32b.yaml")]) == 0
    printed = capsys.readouterr().out
    for figure in ("655,652", "1.06e+24", " 31.7 ", "40,704", "38.3%"):
        assert figure in printed


def test_flags_override_the_file(ask):
    assert ask(f"{ROOT}/config/olmo3-32b.yaml --target-tokens 8388608 --amp")["steps"] == 1
    assert ask(f"{ROOT}/config/olmo3-32b.yaml --segments 56x1024")["cost_usd"] == 2_752_512


@pytest.mark.parametrize("spelling", ["1B", "1e9", "1,000,000,000", "1_000M", "0.001T"])
def test_numbers_as_people_write_them(spelling, ask):
    answer = ask(f"--params {spelling}")
    assert (answer["token_target"], answer["flops"]) == (25 * 10**9, 1.5e20)


@pytest.mark.parametrize(
    ("flags", "gigabytes"),
    [
        ("", 96),
        ("--optim sgd", 72),
        ("--optim adamw_8bit", 60),
        ("--optim adafactor", 48),
        ("--gpus 4 --engine zero1", 60),
        ("--gpus 4 --engine zero2", 51),
        ("--gpus 4 --engine zero3", 24),
        ("--tensor-parallel 2 --pipeline-parallel 3", 16),
        ("--tensor-parallel 2 --gpus 8 --engine zero3", 12),
    ],
)
def test_memory_per_rank(flags, gigabytes, ask):
    assert ask(f"--params 6B {flags}")["state_per_rank_bytes"] == gigabytes * 10**9


def test_the_largest_batch_and_its_accumulation(ask):
    flags = "--params 1B --gpu A100-40GB --gpus 2 --activations 3.5GB --batch-size 120"
    assert [ask(flags)[key] for key in ("largest_batch", "accumulation", "fits")] == [6, 10, True]
    assert [ask(f"{flags} --grad-ckpt")[key] for key in ("largest_batch", "accumulation")] == [27, 3]
    assert not ask(f"{flags} --micro-batch 7")["fits"]
    assert not ask("--params 7B --gpu T4")["fits"]


def test_steps_and_time_with_and_without_packing(ask):
    flags = (
        "--examples 9k --epochs 2 --seq-len 1000 --avg-len 400 --gpus 2 --micro-batch 4 --accum 4 --tokens-per-sec 500"
    )
    padded, packed = ask(flags), ask(f"{flags} --pack --price 3")
    assert (padded["effective_batch"], padded["steps"], packed["steps"]) == (32, 2 * 282, 2 * 113)
    assert (padded["hours"], padded["hours_packed"]) == pytest.approx((5, 2))
    assert (packed["hours"], packed["hours_padded"], packed["cost_usd"]) == pytest.approx((2, 5, 12))


def test_the_shortest_length_counts(ask):
    assert ask("--tokens 1M --batch-tokens 1k --max-steps 70")["steps"] == 70
    assert ask("--tokens 1M --batch-tokens 1k --max-steps 7000")["steps"] == 1000


def test_the_rate_the_disk_and_the_shards(ask):
    answer = ask("--params 2B --disk 100GB --gpus 4 --examples 1001 --data-size 10GB")
    assert [answer[key] for key in ("checkpoints_that_fit", "examples_per_rank", "shard_bytes")] == [3, 251, 2.5e9]
    schedule = "--schedule linear --lr 1e-3 --min-lr 2e-4 --max-steps 400 --at-step"
    rates = [ask(f"{schedule} {step}")["lr_at_step"] for step in (0, 100, 400, 999)]
    assert rates == pytest.approx([1e-3, 8e-4, 2e-4, 2e-4])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "nothing to plan"),
        ("--params many", "--params cannot be 'many'"),
        ("--params 0", "greater than 0"),
        ("--params 1B --gpu Voodoo", "the known GPUs are"),
        ("--segments 9.5", "DAYSxGPUS"),
        ("--parms 1B", "Did you mean --params?"),
        ("--params 1B --seqlen 8", "Did you mean --seq-len?"),
        ("--params 1B --price 2", "Also give --segments"),
        ("--tokens 1B --avg-len 300", "Also give --examples"),
        ("--params 7B --gpu T4 --lora-rank 16", "--lora-rank changes the memory"),
        ("--params 7B --gpu T4 --engine zero2 --offload", "--offload changes the memory"),
        ("--params 1B --gpus 6 --tensor-parallel 4", "multiple of --tensor-parallel"),
        ("absent.toml", "Cannot read absent.toml"),
    ],
)
def test_a_mistake_is_named(flags, message, capsys):
    assert main(["plan", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Tesla T4", ("T4", 16)),
        ("NVIDIA A100-SXM4-40GB", ("A100", 40)),
        ("NVIDIA H100 80GB HBM3", ("H100", 80)),
        ("NVIDIA H100 PCIe", ("H100 PCIe", 80)),
        ("NVIDIA A10G", ("A10G", 24)),
        ("rtx4090", ("RTX 4090", 24)),
        ("NVIDIA T400", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_gpus_by_the_names_that_drivers_give(name, expected):
    gpu = find_gpu(name)
    assert (gpu and (gpu.name, gpu.memory_gb)) == expected


def test_bare_numbers_and_the_doctor_load_nothing_heavy():
    program = (
        "import sys\n"
        "from plimsoll.cli.main import main\n"
        "assert main(['plan', '--params', '7B']) == 0\n"
        f"assert main(['doctor', '{ROOT}/tests/fixtures/format-1/run']) == 0\n"
        "assert not {'torch', 'transformers', 'numpy', 'matplotlib', 'huggingface_hub'} & set(sys.modules)"
    )
    finished = run([sys.executable, "-c", program])
    assert finished.status == 0, finished.output
