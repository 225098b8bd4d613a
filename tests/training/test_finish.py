import json
from pathlib import Path
from unittest import mock

import pytest

from plimsoll import DivergedError
from plimsoll.cli.main import main
from support.models import save_model
from support.runs import pointed, ragged_file, read_json, train, write_jsonl

pytestmark = pytest.mark.reports


def test_a_high_rate_is_a_warning_and_never_a_refusal(capsys):
    settings = {"data": ragged_file(), "max_steps": 1}
    assert len(train("high", model=save_model("model"), lr=1e-3, **settings)) == 1
    assert "warning: lr = 0.001 is high for a full fine-tune" in capsys.readouterr().err
    train("usual", model="model", lr=None, **settings)
    train("new", lr=1e-3, **settings)
    assert "is high" not in capsys.readouterr().err


def test_a_run_that_diverges_is_diagnosed_by_the_trainer_the_doctor_and_the_report(capsys):
    with pytest.raises(DivergedError):
        train("run", model=save_model("model"), data=ragged_file(), lr=5, warmup_frac=0, max_steps=40)
    assert "warning: LR_TOO_HIGH_NO_WARMUP: the loss climbs" in capsys.readouterr().err
    assert main(["doctor", "run", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["fix"] == {"lr": 2e-5, "warmup_frac": 0.03}
    assert "LR_TOO_HIGH_NO_WARMUP" in Path("run/report.html").read_text()


def test_a_report_that_cannot_be_drawn_does_not_fail_the_run(capsys):
    with mock.patch("matplotlib.figure.Figure.savefig", side_effect=MemoryError):
        train("run", data=ragged_file(), max_steps=1)
    assert "warning: The report was not written" in capsys.readouterr().err
    assert Path("run/final").exists()


def test_the_textbooks_memory_figures_do_not_overrule_a_run_that_has_fitted():
    train("run", data=ragged_file(), max_steps=1)
    facts = ["gpu_name=A100", "gpu_memory_gb=40", "params_billions=7", "zero_stage=2", "world_size=8"]
    assert main(["doctor", "run", *(f"--fact={fact}" for fact in facts)]) == 0


def test_the_best_checkpoint_is_named_by_its_folder(capsys):
    rows = train("run", data=ragged_file(), val_frac=0.2, val_every=1, keep_best=True, keep=1, lr=0.05)
    best = min(rows, key=lambda row: row["val_loss"])["step"]
    assert best < len(rows)
    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("Best"))
    assert Path(line.split()[-1]).samefile(f"run/checkpoints/step-{best:08d}")


@pytest.mark.parametrize("settings", [{}, {"hub_repo": "owner/run", "hub_keep": 1}])
def test_a_best_step_from_before_keep_best_was_given_is_said_to_be_gone(settings, hub, capsys):
    run = {"data": ragged_file(), "val_frac": 0.2, "val_every": 1, "keep": 1, "lr": 0.05} | settings
    train("run", stop_after_steps=5, **run)
    kept = train("run", keep_best=True, **run)[-2:]
    assert "was not kept" in next(line for line in capsys.readouterr().out.splitlines() if line.startswith("Best"))
    assert main(["export", "run", "--out", "model"]) == 0
    assert f"Using step {min(kept, key=lambda row: row['val_loss'])['step']} " in capsys.readouterr().out


def test_a_streams_place_stays_out_of_final_because_it_holds_training_text():
    data = write_jsonl("text.jsonl", [{"text": "a secret line"}] * 50)
    train("run", data=data, streaming=True, max_steps=1)
    assert read_json(pointed("run") / "cursor.json")["state"]
    assert read_json("run/final/cursor.json")["state"] is None
