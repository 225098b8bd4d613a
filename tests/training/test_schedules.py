"""Warm-up in steps, saves by epochs, and stopping early."""

import shutil
from pathlib import Path

import pytest

import plimsoll
from plimsoll import DivergedError, DoesNotFitError, InputError
from plimsoll.config.parsing import load_settings, parse_settings
from plimsoll.config.resolve import resumed_settings, storable, with_defaults
from plimsoll.kaggle.job_spec import read_progress
from plimsoll.plan.schedule import Schedule
from plimsoll.store.local import LocalStore
from plimsoll.store.logs import read_events
from support.faults import gradients_times, injected
from support.runs import (
    assert_identical,
    assert_same_tensors,
    column,
    id_rows,
    metrics,
    pointed,
    ragged_file,
    read_json,
    saved_steps,
    settings_for,
    train,
    without_reports,
    write_jsonl,
)

# It learns its few random rows by heart, which soon does the held-out ones no good.
OVERFITS = {"data": "few.jsonl", "val_data": "held.jsonl", "val_every": 1, "max_steps": 20, "layers": 1}
OVERFITS |= {"batch_size": 2, "lr": 1e-2, "schedule": "constant", "keep": 1}


@pytest.fixture(autouse=True)
def _data(_in_own_folder):
    write_jsonl("few.jsonl", id_rows([12] * 2))
    write_jsonl("held.jsonl", id_rows([30] * 4, seed=2))


def rates(settings, steps):
    return [Schedule.of(settings, steps).rate(step) for step in range(1, steps + 1)]


def test_warmup_steps_take_the_place_of_the_share():
    def resolved(**given):
        return with_defaults(parse_settings({"lr": 1, "schedule": "constant"} | given), 1)

    assert rates(resolved(warmup_steps=4), 100)[:5] == [0.25, 0.5, 0.75, 1, 1]
    assert rates(resolved(warmup_steps=0), 100)[0] == 1
    assert rates(resolved(warmup_steps=10, schedule="cosine"), 2) == [0.1, 0.2]
    for before, after in (({"warmup_steps": 2}, {"warmup_frac": 0.4}), ({"warmup_frac": 0.2}, {"warmup_steps": 4})):
        stored = storable(resolved(**before))
        assert rates(resumed_settings(parse_settings({}), stored, 1)[0], 10)[0] == 0.5
        assert rates(resumed_settings(parse_settings(after), stored, 1)[0], 10)[0] == 0.25
    Path("run.toml").write_text("warmup_frac = 0.5")
    assert load_settings("run.toml", {"warmup_steps": 3}).given() == {"warmup_steps": 3}
    with pytest.raises(InputError, match="contradict"):
        resolved(warmup_steps=0, warmup_frac=0.1)


def test_saves_come_at_the_steps_that_reach_each_share_of_an_epoch():
    # An epoch has steps of 4, 4 and 2 rows, so they end at 0.4, 0.8, 1, 1.4, 1.8, 2 and 2.4 epochs.
    run = {"data": ragged_file(rows=10), "batch_size": 4, "max_steps": 8, "keep": 9, "layers": 1}
    train("run", save_every_epochs=0.6, stop_after_steps=2, **run)
    train("run", **run)
    assert saved_steps("run") == [2, 4, 5, 7, 8]
    with pytest.raises(InputError, match="streams its data"):
        train("stream", streaming=True, save_every_epochs=1, **run)


def test_an_early_stop_completes_the_run_after_any_resume_and_can_be_raised(capsys):
    run = OVERFITS | {"early_stop": 3}
    result = plimsoll.train(**settings_for("unbroken", **run))
    losses = column(metrics("unbroken"), "val_loss")
    best = losses.index(min(losses)) + 1
    assert result.step == len(losses) == best + 3 == read_json(result.final / "run_summary.json")["steps"]
    assert saved_steps("unbroken") == [best, best + 3]
    assert f"plimsoll export unbroken --step {best} --out DIR" in capsys.readouterr().out
    train("run", stop_after_steps=best + 2, **run)
    assert not read_progress(LocalStore(Path("run")), parse_settings({})).is_complete
    train("run", **run)
    shutil.rmtree("run/final")
    assert plimsoll.train(**settings_for("run", **run)).final.exists()
    assert_identical("run", "unbroken")
    for given, is_complete in (({}, True), ({"early_stop": 4}, False)):
        assert read_progress(LocalStore(Path("run")), parse_settings(given)).is_complete == is_complete
    with pytest.raises(InputError, match="stopped early"):
        train("run", **run | {"lr": 1e-3})
    assert len(train("run", **run | {"early_stop": 4})) == best + 4 == read_json("run/final/run_summary.json")["steps"]


def test_a_validation_that_an_oom_ends_is_made_up_so_the_best_and_the_stop_do_not_move():
    run = OVERFITS | {"early_stop": 2}
    with without_reports():
        losses = column(train("unbroken", **run), "val_loss")
        best, last = losses.index(min(losses)) + 1, len(losses)
        for step in (best, last):
            with injected("validation", step, times=99), pytest.raises(DoesNotFitError):
                train("run", **run)
        assert len(train("run", **run)) == last
    made_up = {each["step"]: each["val_loss"] for each in read_events(Path("run"), "validation") if each["step"]}
    assert made_up == pytest.approx({best: losses[best - 1], last: losses[-1]})
    assert saved_steps("run") == saved_steps("unbroken") == [best, last]
    assert_same_tensors(pointed("run"), pointed("unbroken"))


def test_a_run_is_not_complete_without_its_last_validation():
    run = OVERFITS | {"max_steps": 1}
    with injected("validation", 1, times=99), pytest.raises(DoesNotFitError):
        train("run", **run)
    train("run", **run)
    assert read_json("run/final/run_summary.json")["val_loss"] > 0


def test_an_early_stop_needs_validation_and_hides_no_divergence():
    with pytest.raises(InputError, match="--early-stop needs data to validate on"):
        train("none", data="few.jsonl", early_stop=1)
    with gradients_times(float("nan"), [2]), pytest.raises(DivergedError):
        train("run", early_stop=1, **OVERFITS)
    assert not Path("run/final").exists()
