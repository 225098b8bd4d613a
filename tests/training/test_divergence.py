from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from plimsoll import DivergedError
from plimsoll.checkpoint.saved import open_model
from support.faults import gradients_times, on_step
from support.ledger import expect
from support.runs import assert_identical, assert_same_tensors, column, metrics, pointed, ragged_file, read_json, train

RUN = {"data": "ragged.jsonl", "max_steps": 14, "divergence_patience": 3, "save_every_steps": 1, "keep": 1}


@pytest.fixture(autouse=True)
def _data(_in_own_folder):
    ragged_file(rows=200)


def poisoned_sample(position, factor=300.0):
    """The step that ends at this position in the data wrecks the weights."""
    fulfil = expect("the poisoned sample")

    def wreck(step, engine):
        if step.after.samples_consumed == position:
            engine.network.model.model.norm.weight.data.mul_(factor)
            fulfil()

    return on_step("updated", wreck)


def test_a_step_with_an_infinite_gradient_changes_nothing():
    with gradients_times(float("inf"), {3}):
        rows = train("run", **RUN | {"stop_after_steps": 3})
    train("before", **RUN | {"stop_after_steps": 2})
    assert column(rows, "skipped") == [False, False, True]
    assert_same_tensors(pointed("run"), pointed("before"))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_gradients_that_stay_nan_stop_the_run(precision):
    with (
        gradients_times(float("nan"), range(5, 99)),
        pytest.raises(DivergedError, match="3 had a gradient that was not"),
    ):
        train("run", precision=precision, **RUN)
    assert len(metrics("run")) == 7
    assert read_json("run/latest.json")["step"] == 3


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_short_run_that_ends_with_steps_that_are_not_finite_has_diverged(precision):
    with pytest.raises(DivergedError, match="from 2 on, 3 had a gradient that was not finite"):
        train("run", data="ragged.jsonl", max_steps=4, lr=1e25, precision=precision)
    assert not Path("run/final").exists()


@pytest.mark.parametrize(("lr", "precision"), [(1e25, "fp32"), (1e10, "fp32"), (1e3, "fp32"), (1e25, "fp16")])
def test_a_run_that_its_very_last_update_ruins_has_diverged(lr, precision):
    run = {"data": "ragged.jsonl", "precision": precision}
    with pytest.raises(DivergedError, match=r"step 1 are ruined. No checkpoint.*\n.*lower --lr"):
        train("run", max_steps=1, lr=lr, **run)
    assert not Path("run/final").exists()
    train("run", max_steps=2, **run)
    with pytest.raises(DivergedError, match=r"step 3 are ruined.*names step 2"):
        train("run", max_steps=3, lr=lr, **run)
    assert open_model("run").step == open_model("run/final").step == 2


def test_a_rollback_undoes_the_last_update_too():
    with poisoned_sample(4 * 8, factor=1e9):
        rows = train("run", **RUN | {"max_steps": 4, "on_divergence": "rollback"})
    assert read_json("run/final/cursor.json")["events"] == [{"kind": "skip", "step": 5, "start": 24, "stop": 32}]
    assert column(rows, "step") == [1, 2, 3, 4]


@pytest.mark.parametrize("steps", [1, 4])
def test_a_diverging_run_is_no_success_when_it_is_shortened(steps):
    train("run", data="ragged.jsonl", max_steps=50, stop_after_steps=steps, lr=1e25)
    with pytest.raises(DivergedError, match=f"cannot end at step {steps}"):
        train("run", data="ragged.jsonl", max_steps=steps, lr=1e25)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_run_that_was_stopped_on_ruined_weights_goes_back_at_its_next_launch(steps):
    run = {"data": "ragged.jsonl", "max_steps": 20, "save_every_steps": 1, "keep": 9}
    train("run", stop_after_steps=4, **run)
    train("run", stop_after_steps=steps, lr=1e25, **run)
    with pytest.raises(DivergedError, match="names step 4"):
        train("run", **run)
    assert not any(column(train("run", **run), "skipped"))


@pytest.mark.parametrize("saving", [{"save_every_steps": 1}, {"stop_after_steps": 3}, {"stop_after_steps": 1}])
def test_a_run_whose_only_checkpoint_is_ruined_says_so_and_is_not_exported(saving):
    run = {"data": "ragged.jsonl", "max_steps": 8}
    with nullcontext() if "stop_after_steps" in saving else pytest.raises(DivergedError):
        train("run", lr=1e25, **run | saving)
    with pytest.raises(DivergedError, match="run was diverging at step"):
        open_model("run")
    assert open_model("run", step=read_json("run/latest.json")["step"]).manifest
    with pytest.raises(DivergedError, match=r"has diverged.*\n.*than 1e\+25, and with --resume never"):
        train("run", **run)
    assert not any(column(train("run", resume="never", **run), "skipped"))
    assert open_model("run").step == 8


def test_at_the_end_one_such_step_is_enough_unless_it_is_an_overflow_of_the_loss_scale():
    run = {"data": "ragged.jsonl", "max_steps": 7}
    with gradients_times(float("inf"), {7}), pytest.raises(DivergedError):
        train("fp32", **run)
    with gradients_times(float("inf"), range(2, 8)):
        assert column(train("fp16", precision="fp16", **run), "skipped") == [False] + [True] * 6
    assert Path("fp16/final").exists()


def test_a_loss_that_stays_high_stops_the_run_on_the_last_good_weights():
    with poisoned_sample(5 * 8), pytest.raises(DivergedError, match=r"far above.*names step 4.*\n.*lower --lr"):
        train("run", **RUN)
    train("good", **RUN | {"stop_after_steps": 4})
    assert_same_tensors(pointed("run"), pointed("good"))
    train("run", **RUN)
    train("good", **RUN)
    assert_identical("run", "good")


def test_weights_that_are_not_finite_are_never_saved():
    with poisoned_sample(5 * 8, factor=torch.inf), pytest.raises(DivergedError, match="no longer finite"):
        train("run", **RUN)
    assert read_json("run/latest.json")["step"] == 4


@pytest.mark.parametrize("save_every_steps", [1, 3, None])
def test_a_rollback_skips_the_offending_steps_and_records_it(save_every_steps):
    run = RUN | {"on_divergence": "rollback", "save_every_steps": save_every_steps}
    clean = column(train("clean", **run | {"max_steps": 18}), "batch_sha")
    with poisoned_sample(5 * 8):
        rows = train("run", **run)
        train("resumed", stop_after_steps=6, **run)
        train("resumed", **run)
    assert column(rows, "step") == list(range(1, 15))
    assert column(rows, "batch_sha") == clean[:4] + clean[8:]
    assert max(column(rows, "loss")) < 6
    assert read_json(pointed("run") / "cursor.json")["events"] == [{"kind": "skip", "step": 6, "start": 32, "stop": 64}]
    assert_identical("resumed", "run")


def test_rollbacks_that_do_not_help_come_to_an_end():
    with gradients_times(float("nan"), range(5, 99)), pytest.raises(DivergedError, match="3 rollbacks did not help"):
        train("run", on_divergence="rollback", **RUN)
