"""`token`, `push`, `status` and `run`, through the real Kaggle client."""

import runpy
import threading
from pathlib import Path

import pytest

import plimsoll
from plimsoll.errors import PlimsollError
from plimsoll.kaggle import client
from plimsoll.kaggle.client import KernelState
from plimsoll.kaggle.driver import Driver, SessionState, session_state
from plimsoll.kaggle.heartbeat import HEARTBEAT_BRANCH, Beat, Heartbeat, last_beat
from support.hub import TOKEN
from support.kaggle import HOUR, Dataset, refuse
from support.kaggle_jobs import FOLDER, REPO, render_run, render_script, run_settings

DATASET = "owner/plimsoll-hf-token"


@pytest.fixture
def rendered(cli):
    cli("token")
    render_run(cli)


def play(kaggle, steps=0, exit_status=0, status="COMPLETE"):
    """A session of the last push, in this process. With `exit_status=None` it dies without last words."""
    assert kaggle.pushes[-1].status == "QUEUED"
    job = FOLDER.job()
    heartbeat = Heartbeat(REPO, job.name, job.id, lambda: "the last line", interval=HOUR)
    heartbeat.start()
    if steps:
        plimsoll.train(**run_settings(stop_after_steps=steps))
    if exit_status is not None:
        heartbeat.end(exit_status)
    kaggle.pushes[-1].status = status


def drive(*events, until_done=True):
    """One event happens during each of the driver's waits, and all of them must."""
    pending = list(events)
    try:
        Driver(FOLDER, sleep=lambda _: pending.pop(0)()).run(until_done)
    finally:
        assert not pending


def test_the_token_goes_to_a_private_dataset_and_replaces_the_last(cli, kaggle, monkeypatch):
    assert TOKEN not in cli("token")
    assert kaggle.datasets == {DATASET: Dataset(True, [{"hf_token.txt": TOKEN.encode()}])}
    monkeypatch.setenv("HF_TOKEN", "hf_new")
    cli("token")
    assert kaggle.datasets[DATASET].versions == [{"hf_token.txt": b"hf_new"}]
    kaggle.datasets[DATASET] = Dataset(private=False)
    assert "is public" in cli("token", status=2)
    assert not kaggle.datasets[DATASET].versions


def test_a_push_asks_for_two_t4s_within_the_quota_and_only_once(rendered, cli, kaggle):
    assert "no session has been pushed" in cli("status")
    kaggle.used_seconds = 25 * HOUR
    cli("push")
    request = kaggle.pushes[0].request
    wanted = {"machineShape": "NvidiaTeslaT4", "isPrivate": True, "enableInternet": True}
    assert request.items() >= (wanted | {"datasetDataSources": [DATASET], "sessionTimeoutSeconds": 5 * HOUR}).items()
    Path("pushed.py").write_text(request["text"])
    assert runpy.run_path("pushed.py")["SECONDS_ALLOWED"] == 5 * HOUR
    assert "a second would write to the same repo" in cli("push", status=2)
    assert len(kaggle.pushes) == 1


def test_a_whole_session_stays_below_kaggles_cap_and_knows_its_time(rendered, cli, kaggle):
    cli("push")
    request = kaggle.pushes[0].request
    Path("pushed.py").write_text(request["text"])
    assert runpy.run_path("pushed.py")["SECONDS_ALLOWED"] == request["sessionTimeoutSeconds"] == 12 * HOUR - 1


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (lambda serve: {"error": "Maximum batch GPU session count of 2 reached."}, 1, "count of 2 reached"),
        (lambda serve: serve() | {"invalidDatasetSources": [DATASET]}, 1, "without the dataset"),
        (refuse(401), 2, "kaggle auth login"),
        (refuse(503), 1, "Check the network"),
    ],
)
def test_a_refused_push_is_an_error(rendered, cli, kaggle, fault, status, message):
    kaggle.faults["push"] = fault
    assert message in cli("push", status=status)


def test_what_a_push_needs_is_checked_first(cli, kaggle, monkeypatch):
    assert "holds no rendered job" in cli("push", status=2)
    render_run(cli)
    assert "plimsoll kaggle token" in cli("push", status=2)
    cli("token")
    kaggle.used_seconds = 30 * HOUR - 60
    assert "renews at 2027-01-02 00:00 UTC" in cli("push", status=1)
    kaggle.used_seconds = kaggle.weekly_seconds = 0
    assert "0:00:00 a week" in cli("run", status=1)
    monkeypatch.setenv("KAGGLE_API_TOKEN", "expired")
    assert cli("push", status=2).startswith("error: There is no valid Kaggle login")
    assert not kaggle.pushes


def test_a_cpu_session_needs_no_quota(cli, kaggle):
    kaggle.used_seconds = 30 * HOUR
    render_script(cli, "", "--token-dataset", "none")
    cli("push")
    assert not kaggle.pushes[0].request.get("enableGpu")


def test_a_call_that_hangs_is_given_up(rendered, kaggle, monkeypatch):
    connected, released = client.KaggleClient(), threading.Event()
    kaggle.faults["quota"] = lambda serve: released.wait(60) and serve()
    monkeypatch.setattr(client, "TIMEOUT_SECONDS", 0.1)
    with pytest.raises(client.UnreachableError):
        connected.gpu_quota()
    released.set()


def test_status_does_not_take_the_last_sessions_heartbeat_for_this_ones(rendered, cli, kaggle):
    cli("push")
    play(kaggle, steps=2)
    assert all(words in cli("status") for words in ("finished:", "step 2 of 6", "the last line"))
    cli("push")
    assert "queued:" in cli("status")
    kaggle.pushes[-1].status = "RUNNING"
    assert "starting:" in cli("status")
    kaggle.pushes[-1].status = "QUEUED"
    kaggle.faults["status"] = lambda serve: {"status": "COMPLETE"}
    assert "queued:" in cli("status")


@pytest.mark.parametrize(
    ("kernel", "age", "exit_status", "state"),
    [
        ("RUNNING", 130, None, SessionState.RUNNING),
        ("RUNNING", 900, None, SessionState.SILENT),
        ("COMPLETE", 900, 0, SessionState.FINISHED),
        ("COMPLETE", 10, None, SessionState.DEAD),
        ("ERROR", 10, 3, SessionState.FAILED),
        ("CANCEL_REQUESTED", 10, None, SessionState.RUNNING),
        ("CANCEL_ACKNOWLEDGED", 10, None, SessionState.CANCELLED),
        (None, 130, None, SessionState.RUNNING),
        (None, 900, None, SessionState.DEAD),
        (None, 900, 0, SessionState.FINISHED),
    ],
)
def test_states_are_told_apart(kernel, age, exit_status, state):
    beat = Beat(job_id="id", started=0, time=1000 - age, exit_status=exit_status, log="")
    assert session_state(kernel and KernelState(kernel, ""), beat, now=1000, seconds_allowed=12 * HOUR) is state


@pytest.mark.parametrize(
    ("ran", "allowed", "exit_status", "state"),
    [
        (12 * HOUR - 600, 12 * HOUR, None, SessionState.DEAD),
        (12 * HOUR - 600, 12 * HOUR, 143, SessionState.FAILED),
        (11 * HOUR, 12 * HOUR, None, SessionState.CANCELLED),
        (11 * HOUR, 12 * HOUR, 143, SessionState.CANCELLED),
        (2 * HOUR - 600, 2 * HOUR, None, SessionState.DEAD),
        (60, 600, None, SessionState.CANCELLED),
    ],
)
def test_the_time_cap_is_told_from_a_users_cancel(ran, allowed, exit_status, state):
    beat = Beat(job_id="id", started=5000, time=5000 + ran, exit_status=exit_status, log="")
    assert session_state(KernelState("CANCEL_ACKNOWLEDGED", ""), beat, beat.time + HOUR, allowed) is state


def test_until_done_goes_on_after_a_session_that_ran_to_the_end_of_the_quota(rendered, hub, kaggle):
    def meet_the_cap():
        play(kaggle, steps=2, exit_status=None, status="CANCEL_ACKNOWLEDGED")
        beat = last_beat(REPO, name := FOLDER.job().name)
        long = beat.model_copy(update={"started": beat.time - 3 * HOUR + 300})
        hub.repo(REPO).write(f"sessions/{name}.json", long.to_bytes(), branch=HEARTBEAT_BRANCH)
        kaggle.used_seconds = 0

    kaggle.used_seconds = 27 * HOUR
    drive(meet_the_cap, lambda: play(kaggle, steps=4))
    assert len(kaggle.pushes) == 2


def test_until_done_sits_out_a_death_the_quota_an_outage_and_a_lost_reply(rendered, cli, kaggle):
    def die_with_the_quota_spent():
        play(kaggle, steps=2, exit_status=None, status="ERROR")
        kaggle.used_seconds = 30 * HOUR

    def kaggle_fails():
        kaggle.faults["status"] = refuse(503)

    def renew_and_lose_the_reply():
        assert len(kaggle.pushes) == 1
        kaggle.used_seconds = 0
        kaggle.faults["push"] = lambda serve: serve() and refuse(504)(serve)

    drive(
        die_with_the_quota_spent,
        kaggle_fails,
        renew_and_lose_the_reply,
        lambda: None,
        lambda: play(kaggle, steps=2),
        lambda: play(kaggle, steps=2),
    )
    assert "nothing is pushed" in cli("push")
    assert len(kaggle.pushes) == 3


@pytest.mark.parametrize(
    ("session", "message"),
    [
        ({"steps": 0}, "no progress"),
        ({"steps": 2, "exit_status": 5, "status": "ERROR"}, "exit status 5"),
        ({"steps": 2, "exit_status": None, "status": "CANCEL_ACKNOWLEDGED"}, "cancelled"),
    ],
)
def test_until_done_stops_where_another_session_would_not_help(rendered, kaggle, session, message):
    with pytest.raises(PlimsollError, match=f"(?s){message}.*the last line"):
        drive(lambda: play(kaggle, **session))
    assert len(kaggle.pushes) == 1


def test_run_alone_follows_one_session(rendered, cli, kaggle):
    cli("push")
    drive(lambda: play(kaggle, steps=2), until_done=False)
    assert len(kaggle.pushes) == 1
