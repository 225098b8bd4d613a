"""The compiled route is the same run as the plain one."""

import json
import re
import sys
from pathlib import Path

import pytest

from plimsoll import InputError
from plimsoll.cli.flags import parse_flags
from plimsoll.training.probe import compiling
from support.compiler import without_code_generation
from support.counting import counting_steps
from support.curves import RUNS, assert_follows_its_curve, curve_settings, write_inputs
from support.faults import injected, memory_ceiling
from support.models import save_model
from support.processes import run
from support.runs import assert_matches, column, flags, id_rows, metrics, settings_for, train, write_jsonl

ALL = "compiled (blocks, loss, clipping)"


def assert_all_was_compiled(capsys):
    printed = capsys.readouterr()
    assert ALL in printed.out and "Going on without" not in printed.err, printed


@pytest.mark.parametrize("kind", [kind for kind in RUNS if kind != "fine-tuning"])
def test_the_stored_curves_hold(kind, capsys):
    """The tests below follow that of fine-tuning, and differentiate the graphs too."""
    write_inputs()
    with without_code_generation("eager"):
        rows = train("run", torch_compile=True, **curve_settings(kind, "fp32"))
    assert_follows_its_curve(rows, kind, "fp32")
    assert_all_was_compiled(capsys)


@pytest.mark.slow
def test_inductor_follows_the_curve_and_a_second_launch_compiles_nothing_anew(monkeypatch, warm_python):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    write_inputs()
    settings = curve_settings("fine-tuning", "bf16") | {"torch_compile": True, "cache_dir": "my cache"}
    words, kernels = ["-m", "plimsoll", "train", *flags(settings_for("run", stop_after_steps=6, **settings))], []
    # The second has another hash seed, which must not reach a graph's key.
    for python in (warm_python, sys.executable):
        finished = run([python, *words])
        assert finished.status == 0 and ALL in finished.output and "Compiling" in finished.output, finished.output
        kernels.append({path: path.stat().st_mtime_ns for path in Path("my cache/compiled").rglob("*.so")})
    assert "compiled_blocks" in json.loads(Path("run/events.jsonl").read_text().splitlines()[0])["route"]
    assert kernels[0] == kernels[1] != {}
    assert_follows_its_curve(metrics("run"), "fine-tuning", "bf16")


@pytest.mark.parametrize(("batching", "lora_rank"), [("flat", None), ("pad", 4)])
def test_no_graph_is_new_and_one_value_is_read_in_50_lengths_with_ooms(batching, lora_rank, capsys):
    data = write_jsonl("lengths.jsonl", id_rows(range(2, 52)))
    settings = {"model": save_model("model", num_hidden_layers=3), "data": data, "batching": batching}
    settings |= {"val_data": data, "val_every": 25, "batch_size": 2, "max_steps": 25, "lora_rank": lora_rank}
    shortage = memory_ceiling(20, from_step=9, relieved_by_checkpointing=True)
    with without_code_generation(), shortage, counting_steps() as steps:
        rows = train("run", torch_compile=True, **settings)
    printed = capsys.readouterr()
    assert ALL in printed.out and "with activation checkpointing" in printed.err
    assert [step.new_graphs for step in steps] == [0] * 25
    assert [step.reads for step in steps[:-1]] == [1] * 24
    assert_matches(rows, train("reference", **settings))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_plain_step_reads_one_value_too(precision):
    with counting_steps() as steps:
        train("run", data=write_jsonl("rows.jsonl", id_rows(range(4, 52))), micro_tokens=60, precision=precision)
    assert [step.reads for step in steps[:-1]] == [1] * 5


def test_an_oom_in_backward_and_a_resume_on_the_plain_route(capsys):
    write_inputs()
    settings = curve_settings("fine-tuning", "fp32")
    with without_code_generation(), injected("backward", 3) as fired:
        train("run", torch_compile=True, stop_after_steps=6, **settings)
    assert_all_was_compiled(capsys)
    rows = train("run", **settings)
    assert len(fired) == sum(column(rows, "oom_retries")) == 1
    assert_follows_its_curve(rows, "fine-tuning", "fp32")


@pytest.mark.slow
def test_qlora_with_dropout(capsys):
    pytest.importorskip("bitsandbytes")
    # The rows of `down_proj` are no multiple of a 4-bit block, and those of the other layers are.
    settings = {"model": save_model("model", hidden_size=64, intermediate_size=48), "lora_rank": 4, "max_steps": 3}
    settings |= {"data": write_jsonl("rows.jsonl", id_rows(range(4, 28))), "load_in_4bit": True, "lora_dropout": 0.1}
    settings |= {"lora_targets": "q_proj,down_proj"}
    with without_code_generation():
        rows = train("run", torch_compile=True, **settings)
    assert_all_was_compiled(capsys)
    assert_matches(rows, train("reference", **settings), tolerance=1e-4)


@pytest.mark.parametrize(
    ("words", "value"),
    [("", "auto"), ("--torch-compile", True), ("--no-torch-compile", False), ("--torch-compile auto", "auto")],
)
def test_the_flag(words, value):
    assert parse_flags([*words.split(), "--lr", "1"]).torch_compile == value


def test_a_wrong_value_names_all_the_right_ones():
    with pytest.raises(InputError, match="cannot be 'always': expected auto, true or false"):
        parse_flags(["--torch-compile", "always"])


@pytest.mark.parametrize(
    ("steps", "tokens", "layers", "width", "bandwidth", "repays"),
    [
        (32, 5300, 30, 576, 3e12, False),  # 1,000 Alpaca rows on SmolLM2-135M and an H100
        (32, 2650, 30, 576, 320e9, False),  # The same on two T4s
        (4875, 2650, 30, 576, 320e9, True),  # Three epochs of all 52,000
        (4875, 5300, 30, 576, 3e12, True),
        (10_000, 262_144, 22, 576, 3e12, True),  # Pretraining
    ],
)
def test_the_arithmetic_of_auto(steps, tokens, layers, width, bandwidth, repays):
    assert (
        compiling.RunSize(steps, tokens, layers, width).seconds_spared(bandwidth) > compiling.COMPILE_SECONDS
    ) == repays


def test_auto_is_off_on_a_cpu_and_on_a_gpu_follows_the_whole_runs_length(monkeypatch, capsys):
    settings = {"data": write_jsonl("rows.jsonl", id_rows([8] * 8)), "stop_after_steps": 1}
    train("cpu", max_steps=10**6, **settings)
    assert "ompil" not in capsys.readouterr().out
    monkeypatch.setattr(compiling, "_bytes_per_second", lambda _: 320e9)
    train("short", max_steps=10**3, **settings)
    assert re.search(r"Compile +off: by an estimate", capsys.readouterr().out)
    with without_code_generation("eager"):
        train("long", max_steps=10**6, **settings)
    assert_all_was_compiled(capsys)


def test_a_model_on_its_own_forward_says_what_is_not_compiled(capsys):
    with without_code_generation("eager"):
        train("run", model=save_model("model", "bloom"), data=write_jsonl("r.jsonl", id_rows([8])), torch_compile=True)
    printed = capsys.readouterr()
    assert "Going on without compiled blocks" in printed.err and "compiled (clipping)" in printed.out
