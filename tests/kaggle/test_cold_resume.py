"""Real training through the rendered script."""

import json
import signal
import threading
from pathlib import Path

import pytest

from plimsoll.cli.main import main
from plimsoll.kaggle.heartbeat import HEARTBEAT_BRANCH
from support.hub import TOKEN
from support.kaggle_jobs import REPO, render_run, run_settings
from support.processes import WARM_PLIMSOLL, started
from support.runs import assert_identical, flags

pytestmark = pytest.mark.usefixtures("warm_ranks")


def stored_step(hub):
    return json.loads(hub.repo(REPO).read("latest.json"))["step"]


@pytest.mark.slow
def test_three_sessions_of_which_one_dies_in_mid_upload_are_the_unbroken_run(cli, kaggle, hub):
    """Of ten steps, session 1 takes four. Session 2 gets step 6 up and dies sending step 8. Session 3 takes four."""
    settings = {"nproc": 2, "max_steps": 10, "val_frac": 0.2, "val_every": 3}
    cli("token")
    render_run(cli, "--cpu", "--session-steps", 4, **settings)

    unbroken = run_settings(**settings, out="unbroken", hub_repo=None, push_every_steps=None)
    with started([*WARM_PLIMSOLL, "train", *flags(unbroken)]) as reference:
        cli("push")
        first = kaggle.run_session("disk-1")
        assert reference.finish().status == 0
    assert (first.status, stored_step(hub)) == (0, 4), first.output

    uploading, killed = threading.Event(), threading.Event()

    def hang(request, serve):
        uploading.set()
        killed.wait(60)
        raise ConnectionAbortedError

    hub.fail(lambda request: request.route == "put" and stored_step(hub) == 6, hang, times=None)
    cli("push")
    with kaggle.session("disk-2") as second:
        second.wait_until(uploading.is_set)
        second.popen.send_signal(signal.SIGKILL)
        second.finish()
    killed.set()
    assert all(words in cli("status") for words in ("dead:", "step 6 of 10"))
    hub.heal()

    cli("push")
    third = kaggle.run_session("disk-3")
    assert third.status == 0, third.output
    assert "resuming at step 6" in third.output
    assert main(["checkpoints", "pull", REPO, "--out", "pulled"]) == 0
    assert_identical("pulled", "unbroken")
    assert hub.repo(REPO).read("final/model.safetensors") == Path("unbroken/final/model.safetensors").read_bytes()

    again = kaggle.run_session("disk-4")
    assert (again.status, "nothing left to do" in again.output) == (0, True)
    assert TOKEN not in first.output + second.output() + third.output


@pytest.mark.slow
def test_a_rehearsal_trains_on_the_real_data_and_leaves_the_run_alone(cli, hub):
    render_run(cli, nproc=1, layers=24, hidden=2048, heads=16, precision="fp16", max_steps=1000)
    cli("rehearse")
    repo = hub.repo(REPO)
    beat = json.loads(repo.read("sessions/plimsoll-run.rehearsal.json", HEARTBEAT_BRANCH))
    assert all(words in beat["log"] for words in ("1,000 steps", "step 2/2"))
    assert list(repo.tree()) == [".gitattributes"]
    assert "no session has been pushed" in cli("status")
