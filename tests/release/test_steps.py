"""Which step `export`, `eval`, `generate` and `publish` take."""

import shutil
from pathlib import Path

import pytest
import torch

from support.hub import refuse
from support.runs import assert_same_tensors, ragged_file, read_json, tensors, train, write_jsonl

OVERFITTING = {"val_frac": 0.2, "val_every": 1, "keep_best": True, "keep": 1, "lr": 0.05}


def exported_step(cli, *words):
    shutil.rmtree("x", ignore_errors=True)
    said = cli("export", *words, "--out", "x").out
    step = read_json("x/run_summary.json")["steps"]
    assert f"Using step {step} of" in said
    return step


def best_of(rows):
    best = min(rows, key=lambda row: row["val_loss"])["step"]
    assert best < len(rows)
    return best


def test_under_keep_best_every_command_takes_the_best_step(cli, texts):
    best = best_of(train("run", data=ragged_file(), **OVERFITTING))
    assert exported_step(cli, "run/final") == exported_step(cli, "run", "--step", 6) == 6
    assert_same_tensors("run/final", "x")
    assert exported_step(cli, "run") == best
    stored = tensors(f"run/checkpoints/step-{best:08d}")
    assert all(torch.equal(tensor, stored[name]) for name, tensor in tensors("x").items())
    said = f"Using step {best} of run: its best"
    assert said in cli("generate", "run", "--prompt", "a", "--max_new=1").err
    assert said in cli("eval", "run", "--data", texts, "--limit", 1).out
    assert f"| Steps | {best} |" in cli("publish", "run", "--repo", "owner/model", "--dry-run").out
    assert f"one of: {best}, 6." in cli("generate", "run", "--prompt", "a", "--step", 7, status=2).err
    assert "not that of step 6" in cli("export", "x", "--out", "y", "--step", 6, status=2).err


def test_a_best_step_that_only_the_hub_has_is_fetched(cli, hub):
    run = {"data": ragged_file(), "hub_repo": "owner/run"} | OVERFITTING
    train("first", stop_after_steps=5, **run)
    best = best_of(train("second", **run))
    assert not Path(f"second/checkpoints/step-{best:08d}").exists()
    assert exported_step(cli, "second") == exported_step(cli, "owner/run") == best


@pytest.mark.parametrize("prune", [True, False])
def test_a_stale_final_is_never_taken_for_the_run(cli, hub, prune):
    run = {"data": ragged_file(), "hub_repo": "owner/run", "prune": prune}
    train("run", max_steps=3, **run)
    assert exported_step(cli, "run") == 3
    train("run", max_steps=20, stop_after_steps=4, **run)
    assert exported_step(cli, "run") == exported_step(cli, "owner/run") == 7
    assert "--step 3" in cli("export", "run/final", "--out", "y", status=2).err
    for base in ("--model", "--warmstart-from"):
        refusal = cli("train", base, "run/final", "--data", run["data"], "--out", "tuned", status=2).err
        assert "`plimsoll export run --out DIR`" in refusal
    assert exported_step(cli, "run/final", "--step", 3) == exported_step(cli, "run", "--step", 3) == 3
    shutil.rmtree("run/checkpoints")
    Path("run/events.jsonl").unlink()
    assert "Give the run's Hub repo" in cli("export", "run", "--out", "y", status=4).err


def test_a_folder_stands_for_its_run_although_another_machine_has_taken_that_further(cli, hub, monkeypatch):
    run = {"data": ragged_file(), "hub_repo": "owner/run"}
    train("here", max_steps=2, **run)
    shutil.copytree("here", "backup")
    train("there", max_steps=4, **run)
    assert exported_step(cli, "here") == exported_step(cli, "here", "--step", 4) == 4
    assert_same_tensors("x", "there/final")
    assert "--step 2" in cli("export", "here/final", "--out", "y", status=2).err
    assert exported_step(cli, "backup") == exported_step(cli, "here", "--step", 2) == 2
    shutil.copytree("there", "branch")
    train("branch", max_steps=5, lr=0.1, **run)
    assert "a copy of it has gone on to step 5" in cli("export", "there", "--out", "y", status=2).err
    monkeypatch.setattr("plimsoll.checkpoint.choice._PATIENCE_TO_LOOK_SECONDS", 0)
    hub.fail(lambda request: True, refuse(503), times=99)
    assert "Going by here alone" in "".join(cli("export", "here", "--out", "y"))


def test_a_repo_never_stands_for_two_models(cli, hub, quick_room):
    run = {"data": ragged_file(), "hub_repo": "owner/both", "keep": 1}
    tune = ("train", "--data", run["data"], "--max-steps", 1, "--model", "owner/both", "--out")
    train("run", max_steps=2, **run)
    train("other", data=run["data"], max_steps=1)
    assert "--hub-repo of another run" in cli("publish", "other", "--repo", "owner/both", status=2).err
    cli("publish", "run", "--repo", "owner/both")
    cli(*tune, "tuned")
    assert "would lose its base" in cli(*tune, "adapted", "--lora-rank", 2, status=2).err
    train("run", max_steps=4, **run)
    assert "both a published model of step 2, and a run" in cli(*tune, "stale", status=2).err
    assert "not the step 2 that is published" in cli("export", "owner/both", "--out", "y").out
    assert exported_step(cli, "owner/both", "--step", 2) == 2

    cli("publish", "other", "--repo", "owner/model")
    refusal = cli("train", "--out", "run", "--hub-repo", "owner/model", status=2).err
    assert "holds a model that is not from this run" in refusal
    train("adapter", model="owner/model", lora_rank=2, data=run["data"], max_steps=1)
    assert "this adapter's base" in cli("publish", "adapter", "--repo", "owner/model", status=2).err
    assert "y holds a model" in cli("checkpoints", "pull", "run", "--out", "y", status=2).err
    assert len(train("other", data=run["data"], max_steps=2, hub_repo="owner/model")) == 2


def test_a_foreign_latest_json_is_no_run(cli, hub, trained):
    shutil.copytree(trained / "final", "model")
    Path("model/latest.json").write_text('{"version": 3}')
    assert exported_step(cli, "model") == 60
    shutil.rmtree("x")
    hub.create("owner/notes").write("latest.json", b'{"version": 3}')
    refusal = cli("train", "--data", ragged_file(), "--tokenizer", "bytes", "--hub-repo", "owner/notes", status=2).err
    assert "holds no run, but has latest.json" in refusal
    assert "holds no trained model" in cli("export", "owner/notes", "--out", "x", status=2).err
    assert "hf auth login" in cli("export", "owner/hidden", "--out", "x", status=2).err


@pytest.mark.parametrize(
    ("names", "scored"), [("train val test", "val"), ("train test", "test"), ("Train holdout", "holdout")]
)
def test_eval_scores_what_a_folder_holds_out(cli, trained, names, scored):
    Path("d").mkdir()
    for name in names.split():
        write_jsonl(f"d/{name}.jsonl", [{"text": f"The {name} is deep."}])
    for data, out in (("d", "folder"), (f"d/{scored}.jsonl", "file")):
        cli("eval", trained, "--data", data, "--out", out)
    folder, file = (read_json(next(Path(out).rglob("*.json")))["scores"] for out in ("folder", "file"))
    assert [each["value"] for each in folder] == [each["value"] for each in file]
