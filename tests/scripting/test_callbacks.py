import os
import signal

import numpy as np
import pytest
import torch

import plimsoll
from plimsoll.scripting.callbacks import calling_back
from plimsoll.training.callers import StepReport
from support.models import save_model
from support.processes import for_tests, with_fault
from support.ranks import Cases
from support.runs import assert_identical, column, id_rows, metrics, saved_steps, settings_for, train

ROWS = id_rows(range(8, 40))
RANKS = Cases()


def test_callbacks_hear_each_step_stop_on_a_checkpoint_and_change_no_bit():
    settings, heard = {"model": save_model("model", attention_dropout=0.2), "data": ROWS, "max_steps": 5}, []

    def meddle(row):
        torch.rand(3)
        row.clear()
        return 1

    def stop(row):
        assert row["step"] != 4, "Four."
        return np.int64(row["step"]) == 2

    result = plimsoll.train(callbacks=[meddle, heard.append, stop], **settings_for("run", **settings))
    assert (result.step, result.final, saved_steps("run")) == (2, None, [2])
    with pytest.raises(AssertionError, match="Four"):
        train("run", callbacks=[meddle, heard.append, stop], **settings)
    assert saved_steps("run") == [2, 4]
    assert train("run", callbacks=[heard.append], **settings) == heard
    train("plain", **settings)
    assert_identical("run", "plain")


def test_workers_that_restart_repeat_no_step_to_their_caller(warm_ranks, monkeypatch):
    kill = "injected('forward', 4, lambda: os.kill(os.getpid(), signal.SIGKILL), on_rank=0, marker='killed')"
    for name, value in for_tests(with_fault(".", kill)).items():
        monkeypatch.setenv(name, value)
    heard = []

    def stop(row):
        heard.append((row["step"], row["loss"], os.getpid()))
        if row["step"] == 5:
            raise SystemExit("Five.")

    with pytest.raises(SystemExit, match="Five"):
        train("run", data=ROWS, nproc=1, callbacks=[stop])
    assert heard == [(step, loss, os.getpid()) for step, loss in enumerate(column(metrics("run"), "loss"), start=1)]
    assert saved_steps("run") == [5]


def test_a_second_interrupt_ends_a_callback_that_the_workers_wait_for(warm_ranks, monkeypatch):
    monkeypatch.setattr("plimsoll.training.stopping._ECHO_SECONDS", 0)
    outlasted = []

    def hang(_):
        for count in (1, 2):
            signal.raise_signal(signal.SIGINT)
            outlasted.append(count)

    with pytest.raises(KeyboardInterrupt):
        train("run", data=ROWS, nproc=1, callbacks=[hang])
    assert outlasted == [1]


def test_a_stop_holds_for_workers_that_die_before_or_after_their_save():
    heard = []
    with calling_back([lambda row: heard.append(row["step"]) or row["step"] == 2]) as caller:
        reports = [(0, None), (1, {}), (2, {}), (0, None), (1, {}), (2, {}), (2, None)]
        answers = [caller.hear(StepReport("run", n, 9, None if m is None else {"step": n}, "")) for n, m in reports]
    assert (heard, answers) == ([1, 2], [False, False, True, False, False, True, True])


def test_what_is_no_function_is_refused():
    with pytest.raises(plimsoll.InputError, match="which is not a function"):
        plimsoll.train(callbacks=[object()])


@RANKS.add
def one_rank_stops_both():
    heard = []

    def stop(row):
        heard.append(row["loss"])
        return os.environ["RANK"] == "1" and row["step"] == 2

    return plimsoll.train(callbacks=[stop], **settings_for("run", data=ROWS)).step, heard


@RANKS.add
def rows_that_were_dealt_out():
    train("dealt", data=ROWS[int(os.environ["RANK"]) :: 2])


def test_under_the_users_torchrun_every_rank_is_a_caller(warm_ranks, tmp_path):
    outcomes = RANKS.launch(__file__, "RANKS", 2, tmp_path)
    assert outcomes["one_rank_stops_both"] == [[2, column(metrics("run"), "loss")]] * 2
    assert all("different rows as `data`" in each["error"] for each in outcomes["rows_that_were_dealt_out"])
