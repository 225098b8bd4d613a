"""Whole launches: exit statuses, restarts, signals, and several nodes."""

import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import plimsoll
from plimsoll.errors import DoesNotFitError, PlimsollError
from plimsoll.launch.causes import curable_cause
from plimsoll.training.stopping import _ECHO_SECONDS, StopListener, handling_stops
from support.hub import slow
from support.processes import (
    PLIMSOLL,
    TORCHRUN,
    TRAIN_SCRIPT,
    WARM_PLIMSOLL,
    Process,
    descendants,
    for_tests,
    free_port,
    run,
    started,
    torchrun,
    with_fault,
)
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
from support.warm_launcher import warm_torchrun

pytestmark = pytest.mark.usefixtures("warm_ranks")

RUN = {"data": "ragged.jsonl", "val_frac": 0.15, "val_every": 2, "save_every_steps": 2, "layers": 1}
LONG = {"max_steps": 100_000, "schedule": "constant", "warmup_frac": 0}


@pytest.fixture(autouse=True)
def _data(_in_own_folder):
    ragged_file()


def command(program=WARM_PLIMSOLL, **settings):
    return [*program, "train", *flags(settings_for("run", **RUN | {"nproc": 2} | settings))]


def steps_done(out="run"):
    path = Path(out) / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def faults(*expressions):
    return with_fault(".", f"several({', '.join(expressions)})")


@pytest.mark.parametrize(
    ("engine", "phases"), [("zero2", ["backward", "validation"]), ("zero3", ["forward", "backward"])]
)
@pytest.mark.slow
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


def train_with_one_restart(monkeypatch, environment, is_warm=True, **settings):
    monkeypatch.setattr("plimsoll.launch.launcher.MAX_RESTARTS", 1)
    with mock.patch.dict(os.environ, for_tests(environment)), warm_torchrun() if is_warm else nullcontext():
        plimsoll.train(**settings_for("run", **RUN | {"nproc": 1} | settings))


def test_moves_down_the_order_are_free_and_its_end_is_tried_twice(monkeypatch, capfd):
    pytest.importorskip("deepspeed")
    always = faults("injected('forward', 1)")
    with pytest.raises(DoesNotFitError, match="Out of memory in step 1, on a single sample"):
        train_with_one_restart(monkeypatch, always, engine="zero2", grad_ckpt=False, batch_size=4)
    restarts = [line for line in capfd.readouterr().err.splitlines() if "The workers restart" in line]
    assert ["a single sample" in line for line in restarts] == [False, True], restarts


def test_deaths_use_up_the_restarts_even_before_a_worker_runs(monkeypatch):
    Path("dying").write_text("#!/bin/sh\necho >> deaths\nsleep 0.5\nexit 1\n")
    Path("dying").chmod(0o700)
    with pytest.raises(PlimsollError, match="The workers kept dying, and no restart is left"):
        train_with_one_restart(monkeypatch, os.environ | {"PYTHON_EXEC": "./dying"}, is_warm=False)
    # The launcher ends the attempt that is one too many as soon as it sees it.
    assert Path("deaths").read_text().count("\n") in (2, 3)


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
        ("gradients_times(float('nan'), range(1, 99), on_rank=1)", 5, "The run has diverged"),
        ("injected('forward', 2, lambda: 1 / 0, on_rank=1)", 1, "crashed with ZeroDivisionError"),
    ],
)
def test_a_failure_is_shown_once_keeps_its_status_and_is_not_restarted(fault, status, message):
    finished = run(command(), environment=faults(fault))
    assert (finished.status, finished.output.count(message)) == (status, 1), finished.output
    assert finished.output.count("Tokenizer") == 1
    assert finished.output.count("Traceback") == (status == 1)


def test_signals_stop_on_a_checkpoint_and_a_kill_leaves_no_worker_behind():
    for number in (signal.SIGUSR1, signal.SIGKILL, signal.SIGINT):
        goal = steps_done() + 5
        # Only a worker that is torchrun's own child shows that it dies with it.
        is_real = number == signal.SIGKILL
        environment = os.environ | ({"PYTHON_EXEC": sys.executable} if is_real else {})
        with started(command(PLIMSOLL if is_real else WARM_PLIMSOLL, **LONG), environment) as process:
            process.wait_until(lambda goal=goal: steps_done() >= goal)
            process.popen.send_signal(number)
            finished = process.finish()
        if number == signal.SIGKILL:
            continue  # A worker that lived on would hold the folder's lock against the next start.
        assert (finished.status, read_json("run/latest.json")["step"]) == (0, steps_done()), finished.output
        assert f"on {number.name}" in finished.output
        assert "Traceback" not in finished.output
    with warm_torchrun():
        result = plimsoll.train(**settings_for("unbroken", nproc=2, stop_after_steps=steps_done(), **RUN | LONG))
    assert (result.step, result.final) == (steps_done(), None)
    assert_identical("run", "unbroken")


@contextmanager
def in_a_shell(warm_python, nproc, output):
    """The command leads a process group, as a shell's job does."""
    words = [warm_python, *command(PLIMSOLL, nproc=nproc, save_every_steps=None, **LONG)[1:]]
    options = {"env": for_tests(os.environ), "start_new_session": True}
    with subprocess.Popen(words, stdout=output, stderr=output, **options) as popen:
        try:
            yield Process(popen, Path(os.devnull))
        finally:
            popen.kill()


@pytest.mark.parametrize("nproc", [None, 1])
@pytest.mark.parametrize(("ends", "number"), [(os.pipe, signal.SIGINT), (pty.openpty, signal.SIGHUP)])
def test_a_run_outlives_its_output_and_stops_on_a_checkpoint(ends, number, nproc, warm_python):
    """Ctrl-C ends `tee` first, and a terminal is gone before its hang-up comes."""
    reader, writer = ends()
    with in_a_shell(warm_python, nproc, writer) as process:
        os.close(writer)
        process.wait_until(lambda: steps_done() >= 2)
        os.close(reader)
        goal = steps_done() + 20
        process.wait_until(lambda: steps_done() >= goal)
        os.killpg(process.popen.pid, number)
        assert process.finish().status == 0
    assert read_json("run/latest.json")["step"] == steps_done()


def test_under_nohup_a_hang_up_is_no_stop_and_a_full_disk_for_the_log_is_no_failure():
    words = ["nohup", *command(PLIMSOLL, nproc=1, **LONG)]
    with Path("/dev/full").open("w") as full, subprocess.Popen(words, stdout=full, stderr=full) as popen:
        process = Process(popen, Path(os.devnull))
        process.wait_until(lambda: steps_done() >= 2)
        popen.send_signal(signal.SIGHUP)
        goal = steps_done() + 50
        process.wait_until(lambda: steps_done() >= goal)
        popen.terminate()
        assert process.finish().status == 0
    assert read_json("run/latest.json")["step"] == steps_done()


def test_the_same_crash_on_every_rank_is_shown_once_whatever_its_words():
    crash = "injected('forward', 1, lambda: __import__('torch').distributed.no_such_nccl_name)"
    finished = run(command(), environment=faults(crash))
    assert (finished.status, finished.output.count("Traceback")) == (1, 1), finished.output
    assert finished.output.count("error: A worker crashed with AttributeError") == 1
    assert "The workers restart" not in finished.output


SICK_GPU = "lambda: exec('raise RuntimeError(\"CUDA error: unknown error\")')"


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (RuntimeError("CUDA error: device-side assert triggered"), None),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), None),
        (RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasGemmEx`"), None),
        (RuntimeError("NCCL error: invalid usage\nLast error: connection refused"), None),
        (RuntimeError("The shapes of the residual connection differ"), None),
        (ValueError("no connection called gloo"), None),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered\nTo enable device-side assertions"), "device"),
        (RuntimeError("NCCL communicator was aborted on rank 1"), "device"),
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"), "peer"),
    ],
)
def test_what_a_restart_may_cure(error, cause):
    assert curable_cause(error) == cause


@pytest.mark.parametrize("step", [0, 3])
def test_a_device_that_fails_alike_twice_at_one_step_is_not_tried_again(step):
    finished = run(command(nproc=1), environment=faults(f"injected('forward', {step}, {SICK_GPU})"))
    counts = [finished.output.count(words) for words in ("The workers restart", "Traceback", "error: A worker crashed")]
    assert (finished.status, counts) == (1, [1, 1, 1]), finished.output


def test_a_segfault_before_step_1_is_shown_and_tried_twice():
    segfault = "injected('forward', 0, lambda: signal.raise_signal(signal.SIGSEGV))"
    finished = run(command(nproc=1), environment=faults(segfault))
    counts = [finished.output.count(words) for words in ("Segmentation fault", "error: The workers died twice")]
    assert (finished.status, counts) == (1, [2, 1]), finished.output


def test_an_error_that_outlasts_every_restart_gets_its_traceback_at_the_end():
    launch = torchrun(1, "--max-restarts=1", TRAIN_SCRIPT, *flags(settings_for("run", **RUN)))
    lost_peer = SICK_GPU.replace("CUDA error: unknown error", "Connection reset")
    output = run(launch, environment=faults(f"injected('forward', 1, {lost_peer})")).output
    counts = [
        output.count(words) for words in ("The workers restart", "RuntimeError: Connection reset", "error: This rank")
    ]
    assert counts == [1, 1, 1], output


def breaking(module, statement):
    """An environment in which importing `module` runs `statement`. It is for processes that load their libraries."""
    Path("broken").mkdir()
    Path(f"broken/{module}.py").write_text(statement)
    search = os.pathsep.join(filter(None, [str(Path("broken").absolute()), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": search, "PYTHON_EXEC": sys.executable}


@pytest.mark.parametrize(("module", "who"), [("transformers", "A worker"), ("torch", "torchrun")])
def test_a_library_that_cannot_be_imported_is_shown_once_with_its_traceback(module, who):
    statement = "open('imports', 'a').write('x'); raise ImportError('libnccl.so.2: cannot open shared object file')"
    finished = run(command(PLIMSOLL), environment=breaking(module, statement))
    assert (finished.status, finished.output.count("Traceback")) == (1, 1), finished.output
    assert f'{module}.py", line 1' in finished.output
    assert finished.output.count(f"error: {who} crashed with ImportError") == 1
    assert len(Path("imports").read_text()) <= 2


@pytest.mark.parametrize(("module", "number"), [("torch", signal.SIGTERM), ("transformers", signal.SIGINT)])
def test_a_signal_before_step_1_ends_the_run_without_a_restart(module, number):
    """The first is before there is any worker."""
    environment = breaking(module, "import time; open('imports', 'a').write('x'); time.sleep(600)")
    with started(command(PLIMSOLL), environment) as process:
        process.wait_until(Path("imports").exists)
        process.popen.send_signal(number)
        finished = process.finish(timeout=20)
    assert (finished.status, "Traceback" in finished.output) == (128 + number, False), finished.output
    assert len(Path("imports").read_text()) <= 2


def test_a_signal_to_every_process_while_final_is_pushed_lets_the_push_end(hub):
    """As a scheduler sends it. tests/versions/check.py waits out torchrun's 30 s too."""
    hub.fail(lambda request: request.route == "preupload" and b"final/" in request.body, slow(2))
    with started(command(PLIMSOLL, hub_repo="owner/run", max_steps=2)) as process:
        process.wait_until(lambda: any(b"final/" in each.body for each in hub.requests if each.route == "preupload"))
        for pid in descendants(process.popen.pid):
            os.kill(pid, signal.SIGTERM)
        finished = process.finish()
    assert finished.status == 0, finished.output
    assert hub.repo("owner/run").read("final/model.safetensors") == Path("run/final/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("nproc", "end", "message"),
    [
        (1, "signal.raise_signal(signal.SIGKILL)", "A worker died while the run was stopping on SIGTERM"),
        (2, "out_of_memory()", "could not stop on a new checkpoint. Out of memory"),
    ],
)
def test_a_stop_that_cannot_save_says_so_and_is_not_restarted(nproc, end, message):
    stuck = f"injected('optimizer', 2, lambda: (open('stuck', 'w').close(), time.sleep(1.5), {end}))"
    with started(command(nproc=nproc), environment=faults(stuck)) as process:
        process.wait_until(Path("stuck").exists)
        process.popen.terminate()
        finished = process.finish()
    assert (finished.status, finished.output.count(message)) == (1, 1), finished.output
    assert finished.output.count("Tokenizer") == 1


def test_a_ctrl_c_that_a_wrapper_delivers_twice_counts_once(monkeypatch):
    received = []
    with monkeypatch.context() as patch, handling_stops(received.append):
        for now in (100.0, 100.2, 101.0):
            patch.setattr("plimsoll.training.stopping.time", SimpleNamespace(monotonic=lambda now=now: now))
            signal.raise_signal(signal.SIGINT)
            assert len(received) == (2 if now == 101 else 1)


def test_a_repl_outlives_a_second_ctrl_c(monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    monkeypatch.setattr("plimsoll.training.stopping._ECHO_SECONDS", 0)
    with closing(StopListener()) as listener:
        listener.start()
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("nproc", [None, 1])
def test_a_second_ctrl_c_leaves_at_once(nproc, warm_python):
    stuck = faults("injected('forward', 2, lambda: time.sleep(600))")
    words = command(PLIMSOLL if nproc else [warm_python, *PLIMSOLL[1:]], nproc=nproc)
    with started(words, environment=stuck | ({} if nproc else {"LOCAL_RANK": "0"})) as process:
        process.wait_until(lambda: steps_done() == 1)
        process.popen.send_signal(signal.SIGINT)
        process.wait_until(lambda: "Ctrl-C again" in process.output())
        time.sleep(_ECHO_SECONDS)
        process.popen.send_signal(signal.SIGINT)
        assert process.finish(timeout=30).status == 130


def test_two_nodes_without_a_shared_disk_continue_one_run(warm_python):
    train("run", stop_after_steps=2, **RUN)
    Path("second").mkdir()
    ragged_file("second/ragged.jsonl")
    rendezvous = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = [TRAIN_SCRIPT, *flags(settings_for("run", cache_dir="cache", **RUN))]
    with (
        started([warm_python, *TORCHRUN[1:], *rendezvous, "--node-rank=0", *script]) as first,
        started([warm_python, *TORCHRUN[1:], *rendezvous, "--node-rank=1", *script], cwd="second") as second,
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
