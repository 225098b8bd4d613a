from pathlib import Path

import numpy as np
import pytest

from plimsoll import DoesNotFitError, InputError
from plimsoll.config.parsing import parse_settings
from plimsoll.config.resolve import with_defaults
from support.faults import injected, memory_ceiling, on_step, several
from support.runs import assert_identical, column, metrics, pointed, read_json, train, write_jsonl

GROWING = {"data": "ids.jsonl", "pack": True, "seq_len": None, "batch_size": 3, "max_steps": 12}
GROWING |= {"auto_grow": True, "grow_plan": "10,14,24", "grow_every_steps": 3}
IDS = list(range(250)) * 2


@pytest.fixture(autouse=True)
def _data(_in_own_folder):
    write_jsonl("ids.jsonl", [{"input_ids": IDS[start : start + 50]} for start in range(0, len(IDS), 50)])


def windows_of(out, **settings):
    """What each step really read."""
    seen = {}

    def note(step, _):
        seen[step.number] = [step.corpus.read(entry).tokens.tolist() for entry in step.entries]

    with on_step("before", note):
        train(out, **settings)
    return list(seen.values())


@pytest.mark.parametrize("streaming", [False, True])
def test_an_epoch_has_every_token_once_and_any_resume_is_the_unbroken_run(streaming):
    run = GROWING | {"streaming": streaming}
    steps = windows_of("unbroken", **run)
    assert [len(step[0]) for step in steps] == [10] * 3 + [14] * 3 + [24] * 6
    assert column(metrics("unbroken"), "tokens") == [30] * 3 + [42] * 3 + [72, 72, 72, 68, 72, 72]
    epoch = [token for step in steps[:10] for window in step for token in window]
    assert sorted(epoch) == sorted(IDS) and epoch != IDS
    assert np.count_nonzero(np.diff(epoch) % 250 != 1) <= 5
    for length in (2, 1, 4, 3, None):
        train("resumed", stop_after_steps=length, **run)
    assert_identical("resumed", "unbroken")
    cursor = read_json(pointed("resumed") / "cursor.json")
    assert cursor["events"] == [{"kind": "grow", "step": 4, "seq_len": 14}, {"kind": "grow", "step": 7, "seq_len": 24}]
    assert (cursor["seq_len"], cursor["epoch"]) == (24, 1)


def test_lengths_in_tokens_and_epochs_and_validation_at_the_full_length():
    assert len(train("epoch", **GROWING | {"max_steps": None, "epochs": 1})) == 10
    rows = train(
        "tokens",
        **GROWING | {"max_steps": None, "tokens": 200, "batch_size": None, "batch_tokens": 48, "val_frac": 0.2},
    )
    assert column(rows, "samples") == [4, 4, 4, 3, 3]
    assert rows[-1]["val_targets"] == 100 - 5 - 1  # Two documents of 50 tokens, in five windows.


def test_a_rollback_leaves_out_whole_blocks():
    run = GROWING | {"on_divergence": "rollback", "divergence_patience": 2, "save_every_steps": 1, "max_steps": 7}
    clean = windows_of("clean", **run)
    with several(*(injected("backward", step, lambda: float("nan")) for step in (5, 6))):
        steps = windows_of("run", **run)
    skip = read_json(pointed("run") / "cursor.json")["events"][-2]
    assert (skip["kind"], skip["start"]) == ("skip", 0)
    assert steps[:3] == clean[:3] and steps[3] not in clean


def test_a_plan_whose_end_does_not_fit_is_refused_before_step_1():
    with memory_ceiling(20), pytest.raises(DoesNotFitError, match="of 24 tokens"):
        train("run", **GROWING)
    assert metrics("run") == []


def test_halving_is_a_last_resort_that_keeps_the_tokens_and_is_recorded():
    Path("text.txt").write_text(" ".join(map(str, range(4000))))
    run = {"data": "text.txt", "seq_len": 400, "batch_size": 2, "halve_on_oom": True, "val_frac": 0.1, "val_every": 2}
    whole = windows_of("whole", **run)
    with memory_ceiling(150, from_step=3):
        halved = windows_of("run", stop_after_steps=4, **run)
    with memory_ceiling(150):
        halved += windows_of("run", **run)
    assert [max(map(len, step)) for step in halved] == [400, 400, 128, 128, 128, 128]
    assert [np.concatenate(step).tolist() for step in halved] == [np.concatenate(step).tolist() for step in whole]
    assert [event["seq_len"] for event in read_json(pointed("run") / "cursor.json")["events"]] == [200, 128]
    with memory_ceiling(100, from_step=2), pytest.raises(DoesNotFitError, match="single sample of 128 tokens"):
        train("hopeless", **run)


@pytest.mark.parametrize(
    ("given", "plan"),
    [
        ({}, (576, 640, 768, 896, 1024)),
        ({"block": 600, "grow_plan": "576,640,1024"}, (600, 640, 1024)),
        ({"seq_len": 64, "grow_plan": "8,64"}, (8, 64)),
    ],
)
def test_the_plan(given, plan):
    settings = with_defaults(parse_settings({"preset": "small", "auto_grow": True, "grow_every_steps": 5} | given), 1)
    assert (settings.grow_plan, settings.seq_len) == (plan, plan[-1])
    assert (settings.data, settings.streaming) == (("HuggingFaceFW/fineweb-edu",), True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"grow_plan": "24,10"}, "do not rise"),
        ({"seq_len": 30}, "beyond the end"),
        ({"pack": None}, "in rows"),
        ({"grow_every_steps": None}, "without --grow-every-steps"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=message):
        train("run", **GROWING | settings)
