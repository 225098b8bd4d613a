"""Whole launches: exit statuses, restarts, signals, and several nodes."""

import os
import signal
import sys
from pathlib import Path

import pytest

import plimsoll
from support.processes import PLIMSOLL, TORCHRUN, TRAIN_SCRIPT, free_port, run, started, torchrun, with_fault
from support.runs import (
    assert_identical,
    assert_matches,
    flags,
    metrics,
    ragged_file,
    read_json,
    settings_for,
    train,
)

pytestmark = pytest.mark.usefixtures("warm_ranks")

RUN = {"data": "ragged.jsonl", "val_frac": 0.15, "val_every": 2, "save_every_steps": 2}


@pytest.fixture(autouse=True)
def _data(_in_own_folder):
    ragged_file()


def command(out="run", **settings):
    return [*PLIMSOLL, "train", *flags(settings_for(out, **RUN | {"nproc": 2} | settings))]


def steps_done(out="run"):
    path = Path(out) / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def faults(*expressions):
    return with_fault(".", f"several({', '.join(expressions)})")


@pytest.mark.parametrize(
    ("engine", "phases"), [("zero2", ["backward", "validation"]), ("zero3", ["forward", "backward"])]
)
def test_zero_restarts_with_a_smaller_budget_and_keeps_the_launchs_stop_step(engine, phases):
    pytest.importorskip("deepspeed")
    ooms = [
        f"injected('{phase}', {step}, on_rank=1, marker='{step}')" for phase, step in zip(phases, (3, 4), strict=True)
    ]
    finished = run(command(engine=engine, resume="never", stop_after_steps=5, batch_size=16), environment=faults(*ooms))
    assert (finished.status, finished.output.count("The workers restart")) == (0, 2), finished.output
    assert "Traceback" not in finished.output
    rows = metrics("run")
    assert rows[3]["micro_batches"] > rows[0]["micro_batches"] == 2
    assert_matches(rows, train("reference", batch_size=16, **RUN)[:5])


def test_a_dead_worker_and_an_oom_in_the_optimizer_are_survived_by_restarts():
    kill = "injected('backward', 3, lambda: signal.raise_signal(signal.SIGKILL), on_rank=0, marker='killed')"
    finished = run(command(), environment=faults(kill, "injected('optimizer', 5, on_rank=1, marker='oom')"))
    assert finished.status == 0, finished.output
    assert Path("killed").exists()
    assert "update of step 5" in finished.output
    assert_matches(metrics("run"), train("reference", **RUN))


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("gradients_times(float('nan'), range(99), on_rank=1)", 5, "The run has diverged"),
        ("injected('forward', 2, lambda: 1 / 0, on_rank=1)", 1, "crashed with ZeroDivisionError"),
    ],
)
def test_a_failure_is_shown_once_keeps_its_status_and_is_not_restarted(fault, status, message):
    finished = run(command(), environment=faults(fault))
    assert (finished.status, finished.output.count(message)) == (status, 1), finished.output
    assert finished.output.count("Tokenizer") == 1
    assert finished.output.count("Traceback") == (status == 1)


def test_signals_stop_on_a_checkpoint_and_a_kill_leaves_no_worker_behind():
    long = {"max_steps": 100_000, "schedule": "constant", "warmup_frac": 0}
    for number in (signal.SIGUSR1, signal.SIGKILL, signal.SIGINT):
        goal = steps_done() + 5
        # Only a worker that is torchrun's own child shows that it dies with it.
        environment = os.environ | ({"PYTHON_EXEC": sys.executable} if number == signal.SIGKILL else {})
        with started(command(**long), environment) as process:
            process.wait_until(lambda goal=goal: steps_done() >= goal)
            process.popen.send_signal(number)
            finished = process.finish()
        if number == signal.SIGKILL:
            continue  # A worker that lived on would hold the folder's lock against the next start.
        assert (finished.status, read_json("run/latest.json")["step"]) == (0, steps_done()), finished.output
        assert f"on {number.name}" in finished.output
        assert "Traceback" not in finished.output
    result = plimsoll.train(**settings_for("unbroken", nproc=2, stop_after_steps=steps_done(), **RUN | long))
    assert (result.step, result.final) == (steps_done(), None)
    assert_identical("run", "unbroken")


@pytest.mark.parametrize("nproc", [None, 1])
def test_a_second_ctrl_c_leaves_at_once(nproc):
    stuck = faults("injected('forward', 2, lambda: time.sleep(600))")
    with started(command(nproc=nproc), environment=stuck | ({} if nproc else {"LOCAL_RANK": "0"})) as process:
        process.wait_until(lambda: steps_done() == 1)
        process.popen.send_signal(signal.SIGINT)
        process.wait_until(lambda: "Ctrl-C again" in process.output())
        process.popen.send_signal(signal.SIGINT)
        assert process.finish(timeout=30).status == 130


def test_two_nodes_without_a_shared_disk_continue_one_run():
    train("run", stop_after_steps=2, **RUN)
    Path("second").mkdir()
    ragged_file("second/ragged.jsonl")
    rendezvous = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = [TRAIN_SCRIPT, *flags(settings_for("run", cache_dir="cache", **RUN))]
    with (
        started([*TORCHRUN, *rendezvous, "--node-rank=0", *script]) as first,
        started([*TORCHRUN, *rendezvous, "--node-rank=1", *script], cwd="second") as second,
    ):
        for finished in (first.finish(), second.finish()):
            assert finished.status == 0, finished.output
        assert "2 ranks" in first.output()
    assert not Path("second/run").exists()
    assert_matches(metrics("run"), train("reference", **RUN))


def test_under_bare_torchrun_a_mistake_is_shown_once():
    finished = run(torchrun(2, TRAIN_SCRIPT, "--max-stepz", 3))
    assert (finished.status, finished.output.count("Did you mean --max-steps")) == (1, 1)


def test_dry_run_under_torchrun_needs_no_data_and_no_download():
    geometry = ["--layers", 22, "--hidden", 576, "--tokens", "1e9", "--micro-batch", 4, "--accum", 32]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty"}
    finished = run(torchrun(2, TRAIN_SCRIPT, "--dry-run", *geometry), environment=offline)
    assert finished.status == 0, finished.output
    for expected in ("106,194,240 parameters", "262,144 tokens", "3,815 steps", "1.58 GiB per rank"):
        assert finished.output.count(expected) == 1
    assert not Path("runs").exists()
