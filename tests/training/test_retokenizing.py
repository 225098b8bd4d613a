"""Runs of format 1, whose reasoning was dropped."""

import shutil
from pathlib import Path

import pytest
import torch

import plimsoll
from plimsoll import DivergedError, InputError
from plimsoll.data.sampling.holdout import hold_out_rows
from plimsoll.data.shards.corpus import StoredRow
from support.faults import gradients_times, on_step
from support.runs import column, metrics, pointed, read_json, tensors


@pytest.fixture(autouse=True)
def _stored(_in_own_folder):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "samples-1", ".", dirs_exist_ok=True)


@pytest.mark.parametrize("out", ["chats", "stream"])
def test_it_goes_on_from_its_weights_and_step_with_the_right_samples_and_says_so_once(out, capsys):
    stored, before, first = tensors(pointed(out)), read_json(pointed(out) / "cursor.json"), {}
    with on_step("before", lambda _, engine: first or first.update({n: t.clone() for n, t in engine.weights()})):
        plimsoll.train(out=out, stop_after_steps=1)
    assert first
    torch.testing.assert_close(first, {name: stored[name] for name in first}, rtol=0, atol=0)
    assert plimsoll.train(out=out).step == 6
    assert capsys.readouterr().err.count("goes on from step 2 with the right ones") == 1
    event = {"kind": "retokenize", "step": 3, "dataset_files_sha": before["dataset_files_sha"]}
    assert read_json(pointed(out) / "cursor.json")["events"] == [event]
    targets = column(metrics(out), "targets")
    assert max(targets[:2]) < 3 * len("<think>why</think>") < min(targets[2:])
    settings = read_json(pointed(out) / "settings.json")["settings"]
    assert (settings["cross_document"], settings["seq_len"], settings["split_version"]) == (True, 80, 1)
    Path("chats.jsonl").write_text(Path("chats.jsonl").read_text().replace("why", "how"))
    with pytest.raises(InputError, match="data differs"):
        plimsoll.train(out=out, max_steps=7)


def test_rows_that_nothing_was_mended_for_must_be_the_same_and_so_must_new_settings():
    with pytest.raises(InputError, match="--train-on: replies -> all"):
        plimsoll.train(out="pairs", train_on="all")
    content = Path("pairs.jsonl").read_text()
    Path("pairs.jsonl").write_text(content.replace("a3", "b3"))
    with pytest.raises(InputError, match="data differs"):
        plimsoll.train(out="pairs")
    Path("pairs.jsonl").write_text(content)
    plimsoll.train(out="pairs")
    assert read_json(pointed("pairs") / "cursor.json")["events"] == []


class Rounds:
    """A corpus in which row `n` has `rounds[n]` samples."""

    longest, packed, fingerprint, sides = 2, False, "", 1

    def __init__(self, rounds):
        self.rows = [row for row, count in enumerate(rounds) for _ in range(count)]
        self.size = len(self.rows)

    def scan(self):
        return (StoredRow(n, [], False, n > 0 and self.rows[n - 1] == row) for n, row in enumerate(self.rows))

    def entries(self, positions):
        return [self.rows[position] for position in positions]


def test_the_same_rows_stay_held_out_when_some_become_several_samples():
    def sides(rounds):
        return [set(part.entries(range(part.size))) for part in hold_out_rows(Rounds(rounds), 0.3)]

    assert sides([1, 3, 1, 2] * 5) == sides([1] * 20)


@pytest.mark.parametrize("out", ["chats", "stream"])
def test_a_rollback_to_the_stored_checkpoint_keeps_the_right_samples(out):
    with gradients_times(float("nan"), {4}):
        plimsoll.train(out=out, on_divergence="rollback", divergence_patience=1, stop_after_steps=1)
        with pytest.raises(DivergedError, match="rollbacks did not help"):
            plimsoll.train(out=out)
    assert plimsoll.train(out=out).step == 6
