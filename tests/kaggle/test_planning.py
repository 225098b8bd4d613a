import shlex
import statistics
import sys

import pytest
from transformers import LlamaConfig

import plimsoll
from plimsoll.cli.flags import parse_flags
from support.hub import refuse
from support.kaggle_jobs import run_settings
from support.processes import ROOT, run
from support.runs import flags, metrics

REFERENCE = ["--max-steps", 3814, "--step-seconds", 21.3, "--push-every-steps", 127, "--session-steps", 762]


def table(output, columns=6):
    return [line.split() for line in output.splitlines() if len(line.split()) == columns and line.split()[0].isdigit()]


def next_settings(output):
    line = next(line for line in output.splitlines() if line.startswith("Next"))
    launcher, _, words = line.partition("train/train.py")
    assert "torchrun --standalone --nproc-per-node 2" in launcher
    return parse_flags(shlex.split(words))


def test_the_reference_plan_from_the_script_in_kernels():
    output = run([sys.executable, ROOT / "kernels" / "plan_sessions.py", *REFERENCE]).output
    assert [row[4] for row in table(output)] == ["762"] * 5 + ["4"]
    assert "45 minutes" in output
    assert (next_settings(output).stop_after_steps, next_settings(output).max_time) == (762, 12 * 3600 - 600)


def test_the_quota_shortens_the_next_session(cli):
    output = cli("plan", *REFERENCE, "--quota-left", "2h")
    assert [row[1] for row in table(output)][:2] == ["1", "2"]
    assert (next_settings(output).stop_after_steps, next_settings(output).max_time) == (254, 2 * 3600 - 600)
    assert table(cli("plan", *REFERENCE, "--quota-left", "0"))[0][1] == "2"


def test_the_sweep_and_a_length_in_tokens(cli):
    length = ["--tokens", "1B", "--micro-batch", 4, "--accum", 32]
    output = cli("plan", *length, "--step-seconds", 21.3, "--hub-repo", "owner/new", "--sweep", "127,254")
    assert "does not exist yet" in output
    assert [row[3] for row in table(output)][-3:] == ["3,815", "0:45:05", "1:30:10"]
    assert "15 minutes" in output


def test_the_plan_reads_the_pointer_and_the_measured_step(cli, hub):
    settings = run_settings(max_steps=11)
    plimsoll.train(**settings | {"stop_after_steps": 3, "out": "run"})
    output = cli("plan", *flags(settings), "--session-steps", 4)
    assert f"step 3 of 11; {statistics.fmean(row['seconds'] for row in metrics('run')):.3g} s a step" in output
    assert [row[3] for row in table(output)] == ["6", "10", "11"]
    assert "step 3 of 11" in cli("plan", "--out", "run")
    hub.fail("tree", refuse(403))
    assert "step 0" not in cli("plan", *flags(settings), "--step-seconds", 1, status=4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--max-steps", 9], "--step-seconds"),
        (["--step-seconds", 1], "--max-steps"),
        (["--sweep", "x"], "whole number"),
    ],
)
def test_what_the_plan_lacks_is_named(cli, words, message):
    assert message in cli("plan", *words, status=2)


def test_what_a_sessions_host_cannot_hold_is_refused_before_anything_is_sent(cli, hub):
    shape = {"hidden_size": 12288, "intermediate_size": 38912, "num_hidden_layers": 2, "vocab_size": 257}
    LlamaConfig(**shape, dtype="bfloat16").save_pretrained("4b")
    run = ["--model", "4b", "--tokenizer", "bytes", "--max-steps", 9, "--hub-repo", "owner/run", "--data", "a/b"]
    for verb in (["render"], ["plan", "--step-seconds", 1]):
        refusal = cli(*verb, *run, status=3)
        assert "before any activations" in refusal and "--lora-rank 16" in refusal
    refusal = cli(*verb, *run, "--engine", "zero3", "--offload", status=3)
    assert all(words in refusal for words in ("offloaded state 8", "a Kaggle session has 27.01 GiB", "--lora-rank 16"))
    assert not hub.requests
    assert "1 session" in cli("plan", "--step-seconds", 1, *run, "--lora-rank", 16, "--load-in-4bit")
    assert "Only a session can check" in cli("plan", "--step-seconds", 1, *run[2:-2], "--model", "owner/gated")
