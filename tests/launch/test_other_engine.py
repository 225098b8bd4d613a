"""A stop that comes while a launch changes its engine."""

import signal

import pytest

import plimsoll
from support.faults import injected, out_of_memory
from support.other_engine import second_engine
from support.processes import WARM_PLIMSOLL, run, with_fault
from support.runs import assert_matches, flags, metrics, ragged_file, read_json, settings_for, train

RUN = {"data": "ragged.jsonl", "val_frac": 0.15, "val_every": 2, "batch_size": 1}


@pytest.fixture(autouse=True)
def _data(_in_own_folder):
    ragged_file()


def stop():
    signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize(("phase", "step", "saved"), [("forward", 1, 0), ("forward", 3, 2), ("validation", 2, 2)])
def test_a_stop_in_the_step_builds_no_other_engine(phase, step, saved):
    with second_engine() as built, injected(phase, step, lambda: (stop(), out_of_memory())):
        result = plimsoll.train(**settings_for("run", **RUN))
    assert (len(built), result.step, result.final) == (1, saved, None)
    assert result.checkpoint.exists()


def test_a_stop_while_the_other_engine_is_built_takes_no_further_step():
    handler = signal.getsignal(signal.SIGUSR1)
    with second_engine(stop) as built, injected("forward", 3):
        result = plimsoll.train(**settings_for("run", **RUN))
    assert (len(built), result.step, result.final) == (2, 2, None)
    assert signal.getsignal(signal.SIGUSR1) == handler
    assert_matches(train("run", **RUN), train("reference", **RUN))


@pytest.mark.usefixtures("warm_ranks")
def test_under_the_launcher_one_ranks_signal_stops_them_all():
    module = "__import__('support.other_engine').other_engine"
    stopping = f"{module}.second_engine(lambda: rank() and signal.raise_signal(signal.SIGUSR1))"
    environment = with_fault(".", f"several({stopping}, injected('forward', 3))")
    words = flags(settings_for("run", **RUN | {"batch_size": 2, "nproc": 2, "engine": "ddp"}))
    finished = run([*WARM_PLIMSOLL, "train", *words], environment=environment)
    assert (finished.status, read_json("run/latest.json")["step"], len(metrics("run"))) == (0, 2, 2), finished.output
    assert "at step 2, on SIGUSR1" in finished.output
