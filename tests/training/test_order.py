"""One run goes down the whole order of cost, and stays the same run."""

import itertools
import json
import os
from pathlib import Path
from unittest import mock

import pytest

from plimsoll import DoesNotFitError
from support.executions import ModelledCard
from support.faults import injected, on_step
from support.processes import PLIMSOLL, run
from support.ranks import Cases
from support.runs import (
    assert_matches,
    column,
    flags,
    id_rows,
    metrics,
    read_json,
    settings_for,
    train,
    write_jsonl,
)
from support.shortcuts import comparing_kernels_once

LENGTH = 120
RUN = {"data": "long.jsonl", "layers": 6, "heads": 1, "kv_heads": 1, "seq_len": LENGTH, "batch_size": 3, "headroom": 0}
RUN |= {"max_steps": 100, "schedule": "constant", "warmup_frac": 0, "lr": 1e-4}
TWO = Cases()


def write_rows(folder=Path()):
    write_jsonl(folder / RUN["data"], id_rows([LENGTH, 10, 6] * 2))


def measures_of(probe):
    placement, plan = probe["placement"], probe["recomputation"]
    is_sharded = placement["engine"] != "ddp"
    taken = {
        "micro-batch": probe["micro_tokens"] == LENGTH,
        "chunk": probe["loss_chunk"] < 400,
        "optimizer sharded": is_sharded,
        "cheap parts": plan["cheap_parts"],
        "some blocks": plan["blocks"] > 0,
        "all blocks": plan["blocks"] == RUN["layers"],
        "tiles": plan["tile_tokens"],
        "inputs on the host": plan["offloaded_inputs"],
        "weights sharded": is_sharded and not placement["keeps_weights"],
        "optimizer on the host": placement["offload"],
    }
    return [name for name, is_taken in taken.items() if is_taken]


@TWO.add
def lowered_between_launches():
    """Each launch takes one step, in a little less memory than the one before has needed."""
    limit, probes = 2**30, []
    while True:
        try:
            with ModelledCard(limit).installed(), comparing_kernels_once():
                train("lowered", stop_after_steps=1, micro_tokens=None if probes else 2 * LENGTH, **RUN)
        except DoesNotFitError as error:
            return probes, str(error)
        probes.append(read_json("lowered/probe.json"))
        # The first measures save little. The later ones are passed in strides, which take less time.
        is_repeating = "weights sharded" in measures_of(probes[-1])
        limit = round(probes[-1]["estimate_bytes"] * (0.7 if is_repeating else 0.9 if len(probes) > 6 else 0.999))


@TWO.add
def an_oom_that_sharding_cures():
    with ModelledCard(3_000_000).installed() as card, on_step("after", lambda *_: shrink_once(card)):
        train("sharded", stop_after_steps=3, micro_tokens=LENGTH, **RUN)
    return [event["execution"]["placement"] for event in events("sharded") if event["event"] == "start"]


def shrink_once(card):
    if card.limit == 3_000_000:
        card.limit = max(card.needs) - 50_000


def events(out):
    return [json.loads(line) for line in Path(out, "events.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory, warm_python):
    write_rows(folder := tmp_path_factory.mktemp("order"))
    with mock.patch.dict(os.environ, PYTHON_EXEC=warm_python):
        return folder, TWO.launch(__file__, "TWO", 2, folder)


def assert_same_run(rows):
    write_rows()
    assert_matches(rows, train("reference", stop_after_steps=len(rows), **RUN))


@pytest.mark.slow
def test_a_falling_limit_takes_one_run_through_every_measure_in_its_order(on_two_ranks):
    folder, outcomes = on_two_ranks
    probes, refusal = outcomes["lowered_between_launches"][0]
    assert measures_of(probes[0]) == []
    assert list(dict.fromkeys(itertools.chain(*map(measures_of, probes)))) == [
        *("micro-batch", "chunk", "optimizer sharded", "cheap parts", "some blocks", "all blocks", "tiles"),
        *("inputs on the host", "weights sharded", "optimizer on the host"),
    ]
    assert {probe["recomputation"]["blocks"] for probe in probes} >= {0, 1, RUN["layers"]}
    assert all(probe["estimate_bytes"] <= probe["limit_bytes"] for probe in probes)
    assert "does not fit in memory" in refusal
    rows = metrics(folder / "lowered")
    assert len(rows) == len(probes) and not any(column(rows, "oom_retries"))
    assert_same_run(rows)


def test_after_an_oom_two_ranks_save_and_go_on_with_a_sharded_optimizer(on_two_ranks):
    folder, outcomes = on_two_ranks
    placements = outcomes["an_oom_that_sharding_cures"][0]
    assert [(each["engine"], each["keeps_weights"]) for each in placements] == [("ddp", False), ("fsdp", True)]
    first, second = (event["step"] for event in events(folder / "sharded") if event["event"] == "start")
    assert first == 0 < second, "no step is done twice"
    assert_same_run(metrics(folder / "sharded"))


def test_ooms_take_a_running_launch_down_the_same_order(capsys):
    write_rows()

    def shrink(*_):
        """To just below what the step has ended on."""
        card.limit, card.needs = max(need for need in card.needs if need <= card.limit) - 1, []

    refused = pytest.raises(DoesNotFitError, match="on a single sample of 120 tokens")
    with ModelledCard(4_000_000).installed() as card, on_step("after", shrink), refused:
        train("run", micro_tokens=2 * LENGTH, **RUN | {"batch_size": 6})
    warnings = capsys.readouterr().err
    said = ["micro-batches of", "the loss in chunks", "cheap parts", "2 of 6 blocks", "6 of 6 blocks", "in tiles"]
    places = [warnings.index(words) for words in (*said, "the inputs of 2 blocks", "the optimizer's state in host")]
    assert places == sorted(places)
    assert_matches(rows := metrics("run"), train("reference", stop_after_steps=len(rows), **RUN | {"batch_size": 6}))


def test_micro_batches_grow_again_with_another_engine():
    run = {"data": write_jsonl("rows.jsonl", id_rows([8] * 4)), "batch_size": 4, "max_steps": 2, "grad_ckpt": False}
    with ModelledCard(3_000_000).installed(), injected("forward", step=2, times=3):
        rows = train("run", layers=4, **run)
    assert read_json("run/probe.json")["placement"]["offload"] and column(rows, "micro_batches") == [1, 1]


def test_an_oom_with_nothing_left_to_give_up_is_tried_once_more():
    run = {"data": write_jsonl("rows.jsonl", id_rows([8] * 4)), "batch_size": 1, "grad_ckpt": False}
    with injected("backward", step=2):
        rows = train("run", **run)
    assert column(rows, "oom_retries") == [0, 1, 0, 0, 0, 0]
    assert_matches(rows, train("reference", **run), tolerance=0)


@pytest.mark.slow
def test_a_sample_whose_feed_forward_activations_in_one_block_exceed_the_limit_trains_with_no_flag():
    length, ffn, limit = 2048, 24576, 720 * 2**20
    assert 4 * length * ffn * 4 > limit, "the gate, its activation, the other projection and their product, in fp32"
    wide = {"data": write_jsonl("one.jsonl", id_rows([length])), "layers": 1, "hidden": 8, "heads": 1, "kv_heads": 1}
    wide |= {"ffn": ffn, "seq_len": length, "batch_size": 1, "max_steps": 1}
    finished = run([*PLIMSOLL, "train", *flags(settings_for("run", memory_limit=limit, **wide))])
    assert finished.status == 0, finished.output
    assert "without the following, a sample of 2,048 tokens would need" in finished.output
    assert "feed-forward layers in tiles" in finished.output
    assert max(column(metrics("run"), "peak_bytes")) < limit
    assert_matches(metrics("run"), train("reference", **wide))


@pytest.mark.slow
def test_two_ranks_shard_by_themselves_when_one_copy_does_not_fit():
    # 16 bytes for each of its 40M parameters, and the libraries, come to more than the limit allows.
    large = {"data": write_jsonl("rows.jsonl", id_rows([8] * 4)), "layers": 12, "hidden": 512, "ffn": 1664}
    large |= {"batch_size": 2, "stop_after_steps": 2, "lr": 1e-5}
    settings = settings_for("run", memory_limit="1150MiB", nproc=2, **large)
    finished = run([*PLIMSOLL, "train", *flags(settings)])
    assert finished.status == 0, finished.output
    probe = read_json("run/probe.json")
    assert probe["engine"] == "fsdp" and probe["cheapest_bytes"] > 0.85 * probe["limit_bytes"]
    assert max(column(metrics("run"), "peak_bytes")) < probe["limit_bytes"]
    assert_matches(metrics("run"), train("reference", **large))
