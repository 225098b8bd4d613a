"""SIGKILL, and then the same command, with the automatic budget and with dropout."""

import itertools
import random
import signal
import time
from pathlib import Path

import pytest

from support.models import save_model
from support.runs import assert_identical, assert_same_tensors, metrics, ragged_file, train
from support.victims import kill, victim

RUN = {"data": "ragged.jsonl", "model": "model", "save_every_steps": 2, "keep": 1, "max_steps": 4, "val_frac": 0.1}


@pytest.fixture(autouse=True)
def _inputs(_in_own_folder):
    ragged_file()
    save_model("model", attention_dropout=0.1)


def assert_as_if_unbroken(out):
    assert_identical(out, "unbroken")
    assert_same_tensors(f"{out}/final", "unbroken/final")
    assert not list(Path(out).rglob(".partial-*"))


@pytest.mark.slow
def test_a_kill_at_each_write(warm_python):
    """Every write that matters is followed by an fsync. Those of one folder's files are alike, so a third will do."""
    train("unbroken", **RUN)
    for sync in itertools.count(step=3):
        with victim(warm_python, f"run-{sync}", sync, cache_dir=f"cache-{sync}", **RUN) as process:
            finished = process.finish()
        train(f"run-{sync}", cache_dir=f"cache-{sync}", **RUN)
        assert_as_if_unbroken(f"run-{sync}")
        if finished.status == 0:
            break
        assert finished.status == -signal.SIGKILL, finished.output
    assert sync > 40


@pytest.mark.slow
def test_one_run_killed_again_and_again_at_random_moments(warm_python):
    run, generator = RUN | {"max_steps": 60}, random.Random(0)
    train("unbroken", **run)
    log = Path("run/metrics.jsonl")
    for step in range(3, 50, 7):
        with victim(warm_python, "run", **run) as process:
            process.wait_until(lambda step=step: log.exists() and log.read_text().count("\n") >= step)
            time.sleep(generator.uniform(0, 0.03))
            kill(process)
            assert process.finish().status in (0, -signal.SIGKILL)
    train("run", **run)
    assert len(metrics("run")) == 60
    assert_as_if_unbroken("run")
