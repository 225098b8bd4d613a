"""However a step is cut, and whatever happens to it, it is the same step. On one rank."""

import math

import pytest
import torch

from plimsoll import DoesNotFitError
from plimsoll.training.oom import FIRST_PATIENCE
from support import ledger
from support.faults import injected, memory_ceiling
from support.models import save_model, tiny_model
from support.reference import loss_per_target
from support.runs import (
    assert_matches,
    assert_same_tensors,
    column,
    id_rows,
    metrics,
    pointed,
    ragged_file,
    read_json,
    train,
    write_jsonl,
)

pytestmark = pytest.mark.usefixtures("kernels_compared_once")

RUN = {"data": "ragged.jsonl", "val_frac": 0.15, "val_every": 3}


@pytest.fixture
def reference():
    ragged_file()
    rows = train("reference", micro_tokens=10_000, **RUN)
    assert set(column(rows, "micro_batches")) == {1}
    return rows


def test_a_fault_that_never_fires_is_reported():
    with injected("forward", step=7), injected("backward", step=2):
        train("run", data=ragged_file())

    assert [name.partition(" ")[2] for name in ledger.settle()] == ["in the forward of step 7"]


@pytest.mark.parametrize("batching", ["flat", "pad"])
@pytest.mark.parametrize("budget", [1, 50, 130, "auto"])
def test_any_budget_and_either_batching(reference, budget, batching):
    rows = train("run", micro_tokens=budget, batching=batching, **RUN)
    assert_matches(rows, reference)
    assert_same_tensors(pointed("run"), pointed("reference"), tolerance=2e-5)
    assert any(column(rows, "padding")) == (batching == "pad" and budget != 1)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_follows_fp32(reference, precision):
    assert_matches(train("run", precision=precision, micro_tokens=50, **RUN), reference, tolerance=1e-2)


@pytest.mark.parametrize("budget", [1, 60, 1000])
def test_validation_is_the_hand_computed_loss_per_token(budget):
    rows = [{"prompt": "p" * n, "completion": "é" * (n % 4) + "r"} for n in (1, 2, 3, 9, 14, 20, 33)]
    ids = [{"input_ids": [*(row["prompt"] + row["completion"]).encode(), 256]} for row in rows]
    ids = [
        r | {"labels": [-100] * len(row["prompt"]) + r["input_ids"][len(row["prompt"]) :]}
        for r, row in zip(ids, rows, strict=True)
    ]
    data = write_jsonl("data.jsonl", rows)
    (row,) = train("run", model=save_model("model"), data=data, val_data=data, lr=0.0, max_steps=1, micro_tokens=budget)
    loss, n_bytes = loss_per_target(tiny_model(), ids).item(), sum(len(row["completion"].encode()) for row in rows)
    assert row["val_targets"] == n_bytes + 7
    assert (row["val_loss"], row["val_perplexity"]) == pytest.approx((loss, math.exp(loss)), rel=1e-5)
    assert row["val_bits_per_byte"] == pytest.approx(loss * (n_bytes + 7) / math.log(2) / n_bytes, rel=1e-5)


@pytest.mark.parametrize(("phase", "times"), [("forward", 1), ("backward", 2), ("validation", 1)])
def test_an_oom_is_redone_finer(reference, phase, times):
    with injected(phase, step=3, times=times):
        rows = train("run", **RUN)
    assert column(rows, "oom_retries") == [0, 0, times, 0, 0, 0]
    assert_matches(rows, reference)


def test_validation_after_an_oom_leaves_the_model_in_training_mode():
    run = RUN | {"model": save_model("model", attention_dropout=0.3), "data": ragged_file()}
    with injected("validation", step=3):
        rows = train("run", **run)
    assert_matches(rows, train("reference", **run))


def test_the_budget_halves_twice_and_the_schedule_does_not_move():
    run = {"data": write_jsonl("even.jsonl", id_rows([8] * 320)), "batch_size": 16, "max_steps": 12}
    with memory_ceiling(4 * 8, from_step=2):
        rows = train("run", stop_after_steps=7, **run)
        assert column(rows, "oom_retries") == [0, 2, 0, 0, 0, 0, 0]
        rows = train("run", **run)
    assert column(rows, "micro_batches") == [1] + [4] * 11
    assert_matches(rows, train("reference", **run))


def test_the_budget_grows_back_without_thrashing():
    run = {"data": write_jsonl("even.jsonl", id_rows([8] * 8)), "max_steps": 100, "layers": 1}
    with injected("forward", step=1):
        passing = train("passing", **run | {"max_steps": 20})
    with memory_ceiling(32, from_step=1):
        lasting = train("lasting", **run)
    assert column(passing, "micro_batches") == [2] * (1 + FIRST_PATIENCE) + [1] * (19 - FIRST_PATIENCE)
    assert [row["step"] for row in lasting if row["oom_retries"]] == [1, 2 + FIRST_PATIENCE, 3 + 5 * FIRST_PATIENCE]


def test_the_next_rung_is_activation_checkpointing(reference, capsys):
    with memory_ceiling(20, from_step=2, relieved_by_checkpointing=True):
        assert_matches(train("run", **RUN), reference)
    assert "with activation checkpointing" in capsys.readouterr().err


@pytest.mark.parametrize(("phase", "saved"), [("forward", 2), ("validation", 3)])
def test_the_last_rung_is_a_checkpoint_and_an_error(reference, phase, saved):
    message = rf"in {'step 3' if phase == 'forward' else phase}, on a single sample of \d+ tokens.*\n.*--seq-len"
    with injected(phase, step=3, times=99) as fired, pytest.raises(DoesNotFitError, match=message):
        train("run", **RUN)
    assert len(fired) <= 8
    assert read_json("run/latest.json")["step"] == len(metrics("run")) == saved
    assert column(train("run", **RUN), "loss") == pytest.approx(column(reference, "loss"), rel=1e-5)


def test_an_error_that_is_not_an_oom_is_not_retried():
    with injected("backward", 2, lambda: torch.ones(2) @ torch.ones(3), times=99) as fired, pytest.raises(RuntimeError):
        train("run", data=ragged_file())
    assert len(fired) == 1


def test_a_half_applied_optimizer_step_is_neither_repeated_nor_saved():
    run = {"data": ragged_file(), "optim": "muon", "save_every_steps": 1}
    # This comes after Muon has moved the matrices, and before AdamW has moved the rest.
    with injected("optimizer", step=4) as fired, pytest.raises(DoesNotFitError, match="update of step 4"):
        train("run", **run)
    assert len(fired) == 1
    assert read_json("run/latest.json")["step"] == len(metrics("run")) == 3
    assert_matches(train("run", **run), train("reference", **run), tolerance=0)
