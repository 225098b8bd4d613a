"""Real runs against the loopback Hub."""

import json
import shutil
import threading
import time
from pathlib import Path

import pytest
from safetensors.torch import load

import plimsoll
from plimsoll import CheckpointError, DivergedError, InputError
from support.faults import gradients_times, injected
from support.hub import READ_ONLY_TOKEN, TOKEN, refuse
from support.processes import WARM_PLIMSOLL, started
from support.runs import assert_identical, flags, metrics, ragged_file, saved_steps, settings_for, tensors, train
from support.stores import REPO, hub_pointer, hub_steps

LOCAL = {"data": "ragged.jsonl"}
RUN = LOCAL | {"hub_repo": REPO}


@pytest.fixture(autouse=True)
def _data(_in_own_folder):
    ragged_file()


def test_sessions_on_empty_disks_are_the_unbroken_run(hub, xet, capsys):
    train("unbroken", **LOCAL)
    for session in ("first", "second"):
        train(session, stop_after_steps=2, push_every_steps=1, **RUN)
        shutil.rmtree(session)
    assert hub_pointer(hub)["step"] == 4
    result = plimsoll.train(out="third", hub_repo=REPO)
    assert_identical("third", "unbroken")
    final = load(hub.repo(REPO).read("final/model.safetensors"))
    assert all(final[name].equal(tensor) for name, tensor in tensors("unbroken/final").items())
    events = [json.loads(line) for line in Path("third/events.jsonl").read_text().splitlines()]
    assert [event["step"] for event in events if event["event"] == "start"] == [0, 2, 4]
    assert (hub.count("put"), hub.count("xorb") > 0) == (0, True)
    commits = hub.count("commit")
    assert plimsoll.train(out="fourth", hub_repo=REPO).loss == result.loss
    assert hub.count("commit") == commits
    written = [path.read_bytes() for path in Path("third").rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in content for content in [*written, "".join(capsys.readouterr()).encode()])


def test_cadences_milestones_and_pruning_here_and_there(hub):
    run = RUN | {"max_steps": 11, "push_every_steps": 4, "save_every_steps": 2, "milestone_steps": 5, "hub_keep": 1}
    result = plimsoll.train(**settings_for("run", prune=True, stop_after_steps=9, **run))
    assert (result.step, result.checkpoint, saved_steps("run"), hub_steps(hub)) == (9, None, [], [5, 9])
    pushed = {int(text.split()[-1]) for text in hub.repo(REPO).messages if text.startswith("Point")}
    assert {5, 9} <= pushed <= {4, 5, 8, 9}
    assert plimsoll.train(**settings_for("run", prune=True, **run)).final == Path("run/final")
    assert (len(metrics("run")), saved_steps("run"), hub_steps(hub)) == (11, [], [5, 10, 11])
    with pytest.raises(CheckpointError, match="give its --hub-repo"):
        train("run", **LOCAL | {"hub_repo": "none"})


def test_a_run_that_is_made_longer_frees_its_earlier_export(hub):
    train("run", keep=1, max_steps=2, public=True, **RUN)
    assert not hub.repo(REPO).private
    stored = hub.repo(REPO).stored_bytes
    train("run", keep=1, max_steps=3, public=True, **RUN)
    assert hub.repo(REPO).stored_bytes == stored
    assert json.loads(hub.repo(REPO).read("final/run_summary.json"))["steps"] == 3


def test_an_outage_does_not_stop_training_and_the_same_command_finishes_the_push(hub, capsys):
    run = RUN | {"push_every_steps": 1, "hub_patience": 0.05}
    outage = injected("forward", 2, lambda: hub.fail("commit", refuse(503), times=None))
    with outage, pytest.raises(CheckpointError, match="Step 6 is verified in run, but is not on the Hub"):
        train("run", **run)
    assert len(metrics("run")) == 6
    hub.heal()
    train("run", **run)
    assert hub_pointer(hub)["step"] == 6
    assert "no steps left" in capsys.readouterr().out


def test_what_would_fail_later_is_reported_before_step_1(hub, monkeypatch, capsys):
    with pytest.raises(InputError, match="not a multiple of --save-every-steps 2"):
        train("run", push_every_steps=3, save_every_steps=2, **RUN)
    hub.repo(REPO).private = False
    with pytest.raises(InputError, match=r"owner/run is public.*\n.*--public"):
        train("run", **RUN)
    assert hub.count("preupload") == 0
    hub.repo(REPO).private = True
    monkeypatch.setenv("HF_TOKEN", READ_ONLY_TOKEN)
    monkeypatch.setattr("plimsoll.store.mirror._FREE_PRIVATE_BYTES", 1000)
    with pytest.raises(CheckpointError, match=r"HTTP 403.*\n.*a token that can write"):
        train("run", **RUN)
    assert "a free account has 100 GB" in capsys.readouterr().err
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(CheckpointError, match="needs a Hugging Face token"):
        train("run", **RUN)
    assert metrics("run") == []


def test_a_divergence_after_a_cold_start_points_the_hub_to_good_weights(hub):
    run = RUN | {"max_steps": 14, "divergence_patience": 3, "push_every_steps": 2}
    with gradients_times(float("nan"), range(5, 99)):
        train("first", stop_after_steps=2, **run)
        train("first", stop_after_steps=3, **run)
        assert hub_pointer(hub)["step"] == 5
        with pytest.raises(DivergedError, match="names step 2"):
            train("second", **run)
    assert hub_pointer(hub)["step"] == 2


def test_two_ranks_train_on_during_an_upload_that_outlasts_the_collective_timeout(hub, warm_ranks):
    trained = threading.Event()

    def held_back(request, serve):
        trained.wait(120)
        return serve()

    hub.fail("put", held_back, times=None)
    settings = settings_for("run", nproc=2, collective_timeout=5, push_every_steps=1, **RUN)
    with started([*WARM_PLIMSOLL, "train", *flags(settings)]) as process:
        process.wait_until(lambda: 6 in saved_steps("run") and hub.count("put"))
        time.sleep(6)
        trained.set()
        finished = process.finish()
    assert finished.status == 0, finished.output
    assert hub_pointer(hub)["step"] == 6
