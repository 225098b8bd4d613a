"""train/slurm.sbatch, with stand-ins for srun and scontrol. Its nodes are real processes on loopback."""

import os
import re
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from plimsoll.cli.main import main
from support.processes import ROOT, descendants, free_port, started, with_fault
from support.runs import assert_matches, flags, metrics, ragged_file, read_json, settings_for, train

SCRIPT = ROOT / "train" / "slurm.sbatch"
RUN = {"data": "ragged.jsonl", "val_frac": 0.15, "val_every": 2, "save_every_steps": 2}
RUNNING = "JobId=7 JobState=RUNNING Reason=None PreemptEligibleTime=2026-01-01T00:00:00 PreemptTime=None"
PREEMPTED = RUNNING.replace("PreemptTime=None", "PreemptTime=2026-01-01T01:00:00")
CANCELLED = RUNNING.replace("RUNNING", "COMPLETING")

# One task for each node, and the highest of their statuses.
SRUN = """
while [[ $1 == --* ]]; do shift; done
for ((node = 0; node < SLURM_JOB_NUM_NODES; node++)); do
    SLURM_NODEID=$node "$@" &
    tasks+=($!)
done
echo "${tasks[@]}" > tasks
highest=0
for task in "${tasks[@]}"; do
    wait "$task"
    highest=$(($? > highest ? $? : highest))
done
exit $highest
"""
SCONTROL = """
case "$*" in
    "show job 7") cat job ;;
    "requeue 7") touch requeued ;;
    *) exit 1 ;;
esac
"""


@pytest.fixture
def sbatch(warm_python, warm_ranks):
    ragged_file()
    Path("bin").mkdir()
    plimsoll = f'exec {warm_python} -m support.warm_launcher "$@"'
    for name, body in {"srun": SRUN, "scontrol": SCONTROL, "plimsoll": plimsoll}.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o700)

    @contextmanager
    def sbatch(*faults, nodes=2, **settings):
        Path("job").write_text(RUNNING)
        for name in ("requeued", "waiting", "go"):
            Path(name).unlink(missing_ok=True)
        environment = (with_fault(".", f"several({', '.join(faults)})") if faults else dict(os.environ)) | {
            "PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}",
            "SLURM_JOB_ID": "7",
            "SLURM_JOB_NUM_NODES": str(nodes),
            "SLURM_CPUS_PER_TASK": "1",
            "SLURMD_NODENAME": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
        }
        with started([SCRIPT, *flags(settings_for("run", **RUN | settings))], environment) as job:
            yield job
        assert not list(Path().glob(".plimsoll-job-*"))

    return sbatch


def waiting_in(step):
    """Holds the run until the test has sent its signal."""
    wait = "[time.sleep(0.05) for _ in iter(Path('go').exists, True)]"
    return f"injected('forward', {step}, lambda: (Path('waiting').touch(), {wait}, None)[-1], on_rank=0)"


def signal_the_step(job, number, state=RUNNING):
    """As Slurm does: every process of each task, but neither srun nor the script."""
    job.wait_until(Path("waiting").exists)
    Path("job").write_text(state)
    for pid in [pid for task in Path("tasks").read_text().split() for pid in descendants(int(task))]:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    job.wait_until(lambda: any(Path().glob(".plimsoll-job-*/stop.json")))
    Path("go").touch()
    return job.finish()


@pytest.mark.slow
def test_two_nodes_come_through_restarts_and_a_requeue_as_the_same_run(sbatch):
    pytest.importorskip("deepspeed")
    settings = {"engine": "zero2", "batch_size": 16}
    # As under NCCL, the first node does not notice that the second has gone.
    stuck = "injected('forward', 2, lambda: time.sleep(600), on_rank=0, marker='stuck')"
    oom = "injected('forward', 2, lambda: (time.sleep(0.5), out_of_memory()), on_rank=1, marker='oom')"
    warning = re.search(r"^#SBATCH --signal=(\w+)@", SCRIPT.read_text(), re.MULTILINE)[1]
    with sbatch(stuck, oom, waiting_in(3), **settings) as job:
        first = signal_the_step(job, signal.Signals[f"SIG{warning}"])
    assert (first.status, Path("requeued").exists()) == (0, True), first.output
    assert read_json("run/latest.json")["step"] == len(metrics("run")) == 3
    assert metrics("run")[0]["micro_batches"] > 2, "the second node's lower execution was lost"

    kill = "injected('backward', 5, lambda: signal.raise_signal(signal.SIGKILL), on_rank=0, marker='killed')"
    with sbatch(kill, waiting_in(6), **settings) as job:
        last = signal_the_step(job, signal.SIGUSR1)
    assert (last.status, Path("requeued").exists(), Path("run/final").exists()) == (0, False, True), last.output
    assert "Traceback" not in first.output + last.output
    assert_matches(metrics("run"), train("reference", batch_size=16, **RUN))


def test_one_nodes_failure_ends_both_with_its_status(sbatch):
    failing = 'lambda: exec(\'from plimsoll.errors import *; raise CheckpointError("Lost.", "None.")\')'
    with sbatch(f"injected('forward', 1, {failing}, on_rank=1)") as job:
        finished = job.finish()
    assert (finished.status, finished.output.count("error: Lost."), Path("requeued").exists()) == (4, 2, False)


def test_a_preempted_node_stops_on_a_checkpoint_and_is_requeued(sbatch):
    with sbatch(waiting_in(3), nodes=1) as job:
        finished = signal_the_step(job, signal.SIGTERM, PREEMPTED)
    assert (finished.status, read_json("run/latest.json")["step"], Path("requeued").exists()) == (0, 3, True)


@pytest.mark.parametrize(
    ("state", "name", "has_trained", "status", "is_requeued"),
    [
        (CANCELLED, "SIGTERM", True, 0, False),
        (CANCELLED, "SIGUSR1", True, 0, False),
        (RUNNING, "SIGTERM", True, 0, False),
        (RUNNING, "SIGUSR1", False, 138, False),
        (RUNNING, "SIGUSR1", True, 1, True),
        (RUNNING, None, False, 2, False),
        (PREEMPTED, "SIGTERM", False, 143, True),
        (PREEMPTED, None, False, 143, True),
        (PREEMPTED, None, True, 5, False),
        (PREEMPTED, None, True, 0, False),
    ],
)
def test_which_ends_are_requeued(sbatch, state, name, has_trained, status, is_requeued):
    note = f'{{"signal": "{name}", "has_trained": {str(has_trained).lower()}}}'
    lines = [f"echo {state} > job", f"echo '{note}' > $PLIMSOLL_SHARED_NOTES/interrupted.json" if name else ""]
    Path("bin/plimsoll").write_text("\n".join(["#!/bin/bash", *lines, f"exit {status}"]))
    with sbatch(nodes=1) as job:
        finished = job.finish()
    assert (finished.status, Path("requeued").exists()) == (0 if is_requeued else status, is_requeued)
    assert ("a longer --time" in finished.output) == (status == 138)


@pytest.mark.parametrize(
    ("folder", "resume", "words"), [(".", "never", "afresh each time"), ("elsewhere", "auto", "all nodes share")]
)
def test_a_job_that_could_not_work_is_refused(folder, resume, words, monkeypatch, capsys):
    monkeypatch.setenv("PLIMSOLL_SHARED_NOTES", folder)
    assert main(["train", "--resume", resume]) == 2
    assert words in capsys.readouterr().err
