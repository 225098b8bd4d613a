"""Which step `export`, `eval`, `generate` and `publish` take."""

import shutil
from pathlib import Path

import pytest
import torch

from support.runs import assert_same_tensors, ragged_file, read_json, tensors, train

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
    hub.requests.clear()
    assert (exported_step(cli, "run"), hub.requests) == (3, [])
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
