"""What a launch has to know of earlier ones, where no checkpoint tells it."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

import plimsoll
from plimsoll import DivergedError, InputError
from support.runs import assert_same_tensors, metrics, ragged_file, read_json, train
from support.stores import REPO, hub_pointer

RUN = {"data": "ragged.jsonl"}


@pytest.fixture(autouse=True)
def _data(_in_own_folder):
    ragged_file()


def test_the_demo_never_takes_the_place_of_a_run_that_has_no_checkpoint(hub):
    with pytest.raises(DivergedError):
        train("diverged", lr=1e25, hub_repo=REPO, **RUN)
    with mock.patch("plimsoll.training.dataset.tokenized", side_effect=SystemExit), pytest.raises(SystemExit):
        train("killed", **RUN)
    for given in ({"out": "diverged", "lr": 1e-3}, {"out": "killed"}, {"out": "new", "hub_repo": REPO}):
        with pytest.raises(InputError, match=r"has no checkpoint yet.*\n.*whole command"):
            plimsoll.train(**given)
    assert len(train("diverged", max_steps=2, layers=1, **RUN)) == 2
    with pytest.raises(InputError, match="--resume never takes no settings"):
        plimsoll.train(out="diverged", resume="never")
    assert read_json("diverged/final/run_summary.json")["settings"]["lr"] == 1e-3


@pytest.mark.parametrize("where_it_was", [False, True])
def test_a_folder_and_its_copy_do_not_share_a_repo_unasked(hub, where_it_was):
    train("run", hub_repo=REPO, stop_after_steps=1, **RUN)
    Path("run").rename("old")
    copy = shutil.copytree("old", "run" if where_it_was else "copy")
    if not where_it_was:
        with pytest.raises(InputError, match="copy is a copy of"):
            plimsoll.train(out=copy)
    plimsoll.train(out=copy, stop_after_steps=1, **{} if where_it_was else {"hub_repo": REPO})
    with pytest.raises(InputError, match="a copy of it has taken owner/run over"):
        plimsoll.train(out="old")
    assert len(metrics("old")) == 1
    assert plimsoll.train(out="old", hub_repo=REPO, stop_after_steps=1).step == 3
    assert plimsoll.train(out="old", stop_after_steps=1).step == hub_pointer(hub)["step"] == 4


def test_a_run_is_renamed_and_goes_to_another_machine_and_back(hub):
    train("run", hub_repo=REPO, stop_after_steps=1, **RUN)
    plimsoll.train(out=Path("run").rename("renamed"), stop_after_steps=1)
    plimsoll.train(out="away", hub_repo=REPO, stop_after_steps=1)
    assert plimsoll.train(out="renamed", stop_after_steps=1).step == 4
    assert plimsoll.train(out="away").step == plimsoll.train(out="late", hub_repo=REPO).step == 6
    assert plimsoll.train(out="late", max_steps=7).step == hub_pointer(hub)["step"] == 7
    assert str(Path.cwd()).encode() not in hub.repo(REPO).read("events.jsonl")


def test_the_base_of_an_adapter_is_not_replaced():
    pytest.importorskip("peft")
    train("base", max_steps=1, **RUN)
    shutil.copytree("base/final", "before")
    train("adapter", model="base/final", lora_rank=2, max_steps=1, **RUN)
    for change in ({}, {"resume": "never"}):
        with pytest.raises(InputError, match=r"would replace its final/.*/adapter is of no use"):
            train("base", max_steps=2, **RUN | change)
    assert len(train("longer", resume="base", max_steps=2, **RUN)) == 2
    assert plimsoll.train(out="base").step == 1
    assert_same_tensors("base/final", "before")
    Path("base/.adapters").unlink()
    assert len(train("base", max_steps=2, **RUN)) == 2


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_line_that_the_user_added_to_the_metrics_is_kept(has_checkpoint):
    train("run", stop_after_steps=2, **RUN)
    if not has_checkpoint:
        shutil.rmtree("run/checkpoints")
        Path("run/latest.json").unlink()
    with Path("run/metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 2, "bleu": 0.2}) + "\n")
    train("run", stop_after_steps=1, **RUN)
    with Path("run/metrics.jsonl").open("a") as file:
        file.write(json.dumps(metrics("run")[0]) + '\n{"step": 5, "lo')
    assert len(train("run", **RUN)) == 6
    (refuge,) = Path("run").glob("replaced-*")
    assert metrics(refuge)[-1]["bleu"] == 0.2


@pytest.mark.parametrize("name", ["out", "data", "val_data", "resume", "cache_dir"])
def test_a_path_that_cannot_be_looked_for_is_refused(name):
    for path, message in (("~no-such-user/x", "no user's home"), ("x" * 300, "name too long")):
        with pytest.raises(InputError, match=message):
            train(**{"out": "run"} | RUN | {name: path})
