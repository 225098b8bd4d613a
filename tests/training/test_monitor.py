import json
import os
import re
import sqlite3
import sys
import threading
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from plimsoll.training import monitor, trackers
from support.faults import injected
from support.processes import run
from support.runs import (
    assert_identical,
    column,
    id_rows,
    metrics,
    ragged_file,
    read_json,
    settings_for,
    train,
    write_jsonl,
)

WRITER = "torch.utils.tensorboard.SummaryWriter"
# Neither library may call out, nor look at the machine.
LOCAL_ONLY = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
LOCAL_ONLY |= {f"WANDB_X_DISABLE_{what}": "true" for what in ("STATS", "META", "MACHINE_INFO")}


def scalars(out, name):
    (folder,) = Path(out, "tensorboard").iterdir()
    return EventAccumulator(str(folder)).Reload().Scalars(name)


def test_the_progress_line(capsys):
    train("run", data=ragged_file(), save_every_steps=1)
    last = [line for line in capsys.readouterr().out.splitlines() if "step 6/6" in line][-1]
    assert re.search(
        r"loss \d\.\d{4}  accuracy [\d.]+%  [\d,]+ tok/s  [\d.]+ .iB \(\d+%\)  0:00:00 left  saved [45]$", last
    )


def test_utilisation_is_the_models_flops_over_the_peak(capsys):
    data = write_jsonl("full.jsonl", id_rows([64] * 8, masked=lambda length: 0))
    with mock.patch.object(monitor, "_peak_flops", return_value=1e10):
        rows = train("run", data=data, report_to="tensorboard")
    parameters, attention = read_json("run/final/run_summary.json")["parameters"], 6 * 2 * 32 * 64
    expected = [(6 * parameters + attention) * row["tokens"] / row["seconds"] / 1e10 for row in rows]
    assert [event.value for event in scalars("run", "mfu")] == pytest.approx(expected, rel=0.01)
    assert " tok/s  MFU " in capsys.readouterr().out


def test_tensorboard_shows_one_run_after_a_crash_and_changes_no_bit():
    settings = {"data": ragged_file(), "save_every_steps": 3}
    with injected("forward", 6, action=lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        train("run", report_to="tensorboard", **settings)
    assert [event.step for event in scalars("run", "loss")] == [1, 2, 3, 4, 5]
    rows = train("run", report_to="tensorboard", **settings)
    assert [event.step for event in scalars("run", "loss")] == column(rows, "step")
    assert [event.value for event in scalars("run", "loss")] == pytest.approx(column(rows, "loss"))
    train("plain", **settings)
    assert_identical("run", "plain")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda stuck: mock.patch(f"{WRITER}.__init__", side_effect=OSError("No space left")), "No space left"),
        (lambda stuck: mock.patch(f"{WRITER}.add_scalar", side_effect=SystemExit("gone")), "gone"),
        (lambda stuck: mock.patch(f"{WRITER}.add_scalar", lambda *_, **__: stuck.wait()), "did not finish"),
        (lambda stuck: mock.patch.dict(sys.modules, tensorboard=None), "pip install 'tensorboard>="),
    ],
    ids=["start", "log", "hang", "missing"],
)
def test_a_tracker_cannot_kill_training(fault, message, capsys):
    stuck = threading.Event()
    with fault(stuck), mock.patch.object(trackers, "_SECONDS_TO_FINISH", 1 if message == "did not finish" else 60):
        rows = train("run", data=ragged_file(), report_to="tensorboard")
    stuck.set()
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "--report-to tensorboard is off" in line]
    assert (len(rows), message in warning) == (6, True)


@pytest.mark.skipif(not (find_spec("wandb") and find_spec("trackio")), reason="needs the wandb and trackio extras")
def test_wandb_and_trackio_continue_the_same_run_on_another_machine(tmp_path):
    settings = json.dumps(settings_for("run", data=str(ragged_file()), report_to="wandb,trackio"))
    program = (
        "import plimsoll, shutil\n"
        f"plimsoll.train(**{settings}, stop_after_steps=3)\n"
        "shutil.move('run/wandb', 'first')\n"
        f"plimsoll.train(**{settings})"
    )
    homes = {name: str(tmp_path / "home") for name in ("TRACKIO_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR")}
    own = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "TRACKIO"))}
    finished = run([sys.executable, "-c", program], environment=own | LOCAL_ONLY | homes)
    assert (finished.status, " is off" in finished.output) == (0, False), finished.output
    run_id = read_json("run/latest.json")["run_id"]
    for folder in ("first", "run/wandb"):
        (journal,) = Path(folder).glob(f"offline-run-*/run-{run_id}.wandb")
        assert b"grad_norm" in journal.read_bytes()
    with closing(sqlite3.connect("home/plimsoll.db")) as database:
        logged = database.execute("select run_id, step, metrics from metrics order by step").fetchall()
    assert len({row[0] for row in logged}) == 1
    assert [json.loads(row[2])["loss"] for row in logged] == column(metrics("run"), "loss")
