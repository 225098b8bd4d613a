"""What a launch has to know of earlier ones, where no checkpoint tells it."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

import plimsoll
from plimsoll import CheckpointError, DivergedError, InputError
from plimsoll.cli.main import main
from support.runs import assert_same_tensors, metrics, ragged_file, read_json, train
from support.stores import REPO, hub_pointer

pytestmark = pytest.mark.usefixtures("kernels_compared_once")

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


def test_a_mistyped_repo_does_not_get_the_demo(hub):
    with pytest.raises(InputError, match="owner/typo holds no run to go on with"):
        plimsoll.train(hub_repo="owner/typo", stop_after_steps=1)


def test_settings_in_the_place_of_a_config_are_refused():
    with pytest.raises(InputError, match=r"not a dict.*\n.*as keywords"):
        plimsoll.train(RUN)


def test_what_prune_has_left_on_the_hub_is_not_called_damaged(hub, capsys):
    train("run", hub_repo=REPO, prune=True, stop_after_steps=1, **RUN)
    assert main(["train", "--resume", "run", "--out", "new"]) == main(["checkpoints", "verify", "run"]) == 4
    printed = capsys.readouterr()
    assert all("--prune has left it on the Hub only" in text and "damaged" not in text.lower() for text in printed)


@pytest.mark.parametrize("name", ["checkpoints", "metrics"])
def test_a_copy_does_not_prune_what_it_shares_with_the_run_by_a_link(name):
    Path("disk").mkdir(), Path("run").mkdir()
    Path("run", name).symlink_to(Path("disk").absolute())
    train("run", stop_after_steps=1, **RUN)
    train("run", resume="never", stop_after_steps=2, **RUN)
    shutil.copytree("run", "copy", symlinks=True)
    with pytest.raises(InputError, match=r"which the run in \S+/run uses"):
        train("copy", **RUN)
    shutil.copytree("run", "whole")
    Path("run").rename("moved")
    assert len(train("whole", **RUN)) == len(train("moved", **RUN)) == 6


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
    assert len(train(shutil.copytree("base", "copy"), max_steps=2, **RUN)) == 2
    Path("adapter").rename("moved")
    assert len(train("base", max_steps=2, **RUN)) == 2
    assert len(train("base", max_steps=3, **RUN)) == 3
    (refuge,) = Path("base").glob("replaced-*")
    assert_same_tensors(refuge / "final", "before")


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


def test_a_folder_that_is_restored_to_its_place_goes_on_from_the_hub(hub):
    train("run", hub_repo=REPO, stop_after_steps=1, **RUN)
    Path("run").rename("snapshot")
    for step in (2, 3):
        shutil.copytree("snapshot", "run")
        assert plimsoll.train(out="run", stop_after_steps=1).step == hub_pointer(hub)["step"] == step
        Path("run").rename(f"gone-{step}")


@pytest.mark.parametrize("loses_its_disk", [False, True])
def test_a_job_that_repeats_its_resume_from_another_folder_goes_on(hub, loses_its_disk):
    train("input", stop_after_steps=1, **RUN)
    job = {"out": "run", "resume": "input", "stop_after_steps": 1, "hub_repo": REPO if loses_its_disk else None}
    for step in (2, 3):
        assert plimsoll.train(data=ragged_file(f"job-{step}.jsonl"), **job).step == step
        if loses_its_disk:
            shutil.rmtree("run")
    assert [plimsoll.train(lr=5e-4, **job).step for _ in range(2)] == [2, 3]
    if not loses_its_disk:
        for weights in Path("run").rglob("model-*.safetensors"):
            weights.write_bytes(b"")
        assert plimsoll.train(lr=5e-4, **job).step == 2


def test_a_job_keeps_its_work_whatever_becomes_of_its_origin():
    train("input", stop_after_steps=1, **RUN)
    job = {"out": "run", "resume": "input", "lr": 5e-4, "stop_after_steps": 1}
    assert plimsoll.train(**job).step == 2
    assert plimsoll.train(**job | {"resume": shutil.copytree("input", "staged")}).step == 3
    assert plimsoll.train(keep=3, max_steps=9, **job).step == 4
    plimsoll.train(out="input")
    assert plimsoll.train(**job).step == 5
    shutil.rmtree("input")
    assert plimsoll.train(**job).step == 6
    with pytest.raises(CheckpointError, match="no checkpoint at typo"):
        plimsoll.train(**job | {"resume": "typo"})


def test_another_branch_that_is_named_is_taken():
    train("a", stop_after_steps=1, **RUN)
    plimsoll.train(out="b", resume="a", lr=5e-4, stop_after_steps=1)
    assert plimsoll.train(out="run", resume="a", lr=5e-4, stop_after_steps=3).step == 4
    assert plimsoll.train(out="run", resume="b", lr=5e-4, stop_after_steps=1).step == 3


def test_a_warm_start_from_a_namesake_is_another_run():
    train("a/base", max_steps=1, **RUN)
    train("run", warmstart_from="a/base", max_steps=1, **RUN)
    shutil.copytree("a", "b")
    with pytest.raises(InputError, match="another run"):
        plimsoll.train(out="run", warmstart_from="b/base")
    shutil.rmtree("a")
    assert plimsoll.train(out="run", warmstart_from="b/base").step == 1


def test_the_way_to_train_anew_names_the_repo_that_the_run_came_from(hub):
    train("run", max_steps=1, hub_repo=REPO, **RUN)
    with pytest.raises(InputError, match="another --out and --hub-repo"):
        train("other", max_steps=1, hub_repo=REPO, lr=5e-4, **RUN)


def test_a_run_that_is_only_named_does_not_go_on_in_the_demos_folder(hub):
    train("mine", hub_repo=REPO, stop_after_steps=1, **RUN)
    assert plimsoll.train(resume="mine", stop_after_steps=1).out == Path("runs/mine")
    assert plimsoll.train(hub_repo=REPO, stop_after_steps=1).out == Path("runs/run")


def test_a_dry_run_describes_the_stored_run_and_changes_nothing(hub, capsys):
    def dry(**given):
        capsys.readouterr()
        return plimsoll.train(dry_run=True, **given).total_steps, capsys.readouterr().out

    train("base", max_steps=1, **RUN)
    train("run", model="base/final", max_steps=None, epochs=1, stop_after_steps=2, **RUN)
    train("pruned", hub_repo=REPO, prune=True, stop_after_steps=2, **RUN)
    parameters = f"{read_json('base/final/run_summary.json')['parameters']:,} parameters"
    shutil.rmtree("base")
    before = set(Path().rglob("*")), hub.count("commit")
    for given, steps in (
        ({"out": "run"}, 5),
        ({"out": "run", "max_steps": 9}, 9),
        ({"out": "new", "resume": "run/checkpoints/step-00000002"}, 5),
        ({"out": "pruned"}, 6),
        ({"hub_repo": REPO}, 6),
    ):
        total, printed = dry(**given)
        assert (total, "resuming at step 2" in printed, parameters in printed) == (steps, True, True)
    for given, message in (({"seed": 1}, "another run"), ({"resume": "never"}, "would train the demo")):
        with pytest.raises(InputError, match=message):
            dry(out="run", **given)
    assert (set(Path().rglob("*")), hub.count("commit")) == before


def test_a_model_is_no_place_for_a_run_and_a_checkpoint_is_no_model():
    train("run", max_steps=1, **RUN)
    for out in (shutil.copytree("run/final", "model"), "run/final", "run/checkpoints/step-00000001"):
        with pytest.raises(InputError, match="holds a model"):
            train(out, model="model", **RUN)
    with pytest.raises(InputError, match=r"is a checkpoint.*\n.*plimsoll export"):
        train("tuned", model="run/checkpoints/step-00000001", **RUN)


def test_a_preview_of_a_stored_run_shows_its_data(capsys):
    train("run", stop_after_steps=1, **RUN)
    capsys.readouterr()
    assert main(["preview", "--out", "run"]) == 0
    assert "ragged.jsonl: 40 rows" in capsys.readouterr().out


def test_a_copy_by_hard_links_keeps_its_launches_to_itself():
    train("run", stop_after_steps=1, **RUN)
    before = Path("run/events.jsonl").read_bytes()
    plimsoll.train(out=shutil.copytree("run", "copy", copy_function=os.link))
    assert (Path("run/events.jsonl").read_bytes(), len(metrics("run"))) == (before, 1)


@pytest.mark.parametrize("data", ["ragged.jsonl", "data/fruit", "data/*/*.jsonl"])
def test_a_resume_from_another_folder_says_where_its_data_path_is_from(data, monkeypatch):
    Path("data/fruit").mkdir(parents=True)
    ragged_file("data/fruit/a.jsonl")
    train("run", data=data, max_steps=2, stop_after_steps=1)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with pytest.raises(InputError, match=r"checkpoint has --data .*elsewhere.*\n.*where the run began"):
        plimsoll.train(out="../run")
    assert plimsoll.train(out="../run", data=f"../{data}").step == 2
