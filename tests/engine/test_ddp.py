"""Two real ranks on gloo, against one process that takes each step in one piece."""

import os
import resource
import signal
import time
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from plimsoll.checkpoint import tensors
from plimsoll.data.shards import cache
from plimsoll.memory.meter import process_bytes
from plimsoll.training import stopping, trainer
from support.compiler import without_code_generation
from support.faults import gradients_times, injected, on_step, rank, several, watching
from support.models import save_model
from support.ranks import Cases
from support.runs import (
    assert_identical,
    assert_matches,
    assert_same_tensors,
    column,
    id_rows,
    metrics,
    pointed,
    ragged_file,
    read_json,
    train,
    write_jsonl,
)
from support.shortcuts import comparing_kernels_once

RUN = {"data": "ragged.jsonl", "val_frac": 0.15, "val_every": 1}
CUTS = [(1, "pad"), (60, "flat"), (60, "pad"), ("auto", "flat")]
OOMS = [("forward", 5), ("backward", 1), ("backward", 5), ("validation", 1)]
UNEVEN = {name: {"data": f"{name}.jsonl", "batch_size": 4, "epochs": 2} for name in ("five", "one")}
DEEP = RUN | {"layers": 3}
DROPOUT = RUN | {"model": "with-dropout", "micro_tokens": 60}
LARGE = {"data": "long.jsonl", "val_data": "long.jsonl", "seq_len": 128, "ffn": 2048, "batch_size": 32, "max_steps": 2}
LARGE |= {"memory_limit": "8GiB", "micro_tokens": 2048}

cases = Cases()


def case(name, fault=nullcontext, **settings):
    def run():
        with comparing_kernels_once(), fault():
            train(name.partition("+")[0], **settings)

    cases.add(run, name)


@contextmanager
def real_shortage(phase):
    """From that moment of step 2 until the next retry, rank 1's allocator really has no memory to give."""
    unlimited, hit = resource.getrlimit(resource.RLIMIT_DATA), []

    def squeeze(moment):
        if hit and moment.micro_batch != hit[0]:
            resource.setrlimit(resource.RLIMIT_DATA, unlimited)
        elif not hit and (moment.phase, moment.step, rank()) == (phase, 2, 1):
            hit.append(moment.micro_batch)
            resource.setrlimit(resource.RLIMIT_DATA, (process_bytes("VmData") + 6 * 2**20, unlimited[1]))

    with ExitStack() as stack, watching(squeeze):
        stack.callback(resource.setrlimit, resource.RLIMIT_DATA, unlimited)
        yield


def slowly(module, name, seconds):
    real = getattr(module, name)
    return mock.patch.object(module, name, lambda *args, **kwargs: time.sleep(seconds) or real(*args, **kwargs))


@contextmanager
def skewed_clocks():
    """A step takes 100 s, and rank 1's clock is 150 s ahead."""
    now = [time.monotonic() + 150 * rank()]
    clock = SimpleNamespace(monotonic=lambda: now[0])

    def tick(moment):
        now[0] += 100 * (moment.phase == "optimizer")

    with mock.patch.object(stopping, "time", clock), mock.patch.object(trainer, "time", clock), watching(tick):
        yield


def compiled_with_an_oom():
    return several(without_code_generation(), injected("backward", 2, on_rank=0))


def buckets_sent_by_mid_backward():
    sent, seen = [], []

    def note(moment):
        if (moment.phase, moment.step) == ("forward", 1):
            sent.clear()
        elif (moment.phase, moment.step) == ("backward", 1):
            seen.append(len(sent))

    real = torch.distributed.all_reduce
    with mock.patch("torch.distributed.all_reduce", lambda *a, **k: sent.append(1) or real(*a, **k)), watching(note):
        train("overlap", data="long.jsonl", layers=4, batch_size=6, micro_tokens=64, max_steps=1)
    Path(f"overlap-{rank()}.json").write_text(str(seen))


def in_bf16(name, **settings):
    """Notes the sum of each of this rank's weights, after each step."""
    sums = []
    with on_step("after", lambda _, engine: sums.extend(each.double().sum().item() for _, each in engine.weights())):
        train(name, optim="adamw_bf16", **RUN | settings)
    Path(f"{name}-{rank()}.json").write_text(str(sums))


def disk_full(*_, **__):
    raise OSError(28, "No space left on device")


# First, while the heap has no freed blocks that could serve an allocation without asking the kernel.
for phase in ("forward", "backward", "validation"):
    case(f"real-{phase}", partial(real_shortage, phase), **LARGE)
for budget, batching in CUTS:
    case(f"cut-{budget}-{batching}", micro_tokens=budget, batching=batching, **RUN)
for phase, step in OOMS:
    case(f"oom-{phase}-{step}", partial(injected, phase, step, on_rank=1, times=1), **RUN | {"batch_size": 9})
case("oom-last", partial(injected, "backward", 2, on_rank=1, micro_batch=2), micro_tokens=60, **RUN)
# With three blocks, the last one's gradients are on their way when the fault comes, after the second's backward.
case("oom-sent", partial(injected, "backward", 2, on_rank=1, times=2), **DEEP)
case("oom-sent-lasting", partial(injected, "backward", 3, on_rank=1, times=99), **DEEP)
case("compiled", compiled_with_an_oom, torch_compile=True, **DEEP)
case("oom-lasting", partial(injected, "forward", 3, on_rank=1, times=99), **RUN)
for name, settings in UNEVEN.items():
    case(name, **settings)
cases.add(buckets_sent_by_mid_backward)
case("no-targets", data="prompts.jsonl", pack=True, cross_document=True, seq_len=8, batch_size=2)
case("overflow", partial(gradients_times, float("inf"), {2}, on_rank=1), precision="fp16", **RUN)
cases.add(partial(in_bf16, "bf16-whole"), "bf16-whole")
cases.add(partial(in_bf16, "bf16-cut", micro_tokens=60, offload=True), "bf16-cut")
case("dropout", **DROPOUT)
case("stopped", stop_after_steps=2, offload=True, **DROPOUT)
case("stopped+resumed", offload=True, **DROPOUT)
case("relay", stop_after_steps=2, **RUN | {"batch_size": None, "micro_batch": 2, "accum": 2})
case("from-one", **RUN)
case("slow-tokens", partial(slowly, cache, "_build", 3.5), collective_timeout=2, data="fresh.jsonl")
case("slow-save", partial(slowly, tensors, "save_file", 2), collective_timeout=2, max_steps=1, data="ragged.jsonl")
case("broken", data="broken.jsonl")
case("disk-full", partial(mock.patch.object, tensors, "save_file", disk_full), save_every_steps=2, **RUN)
case("deadline", skewed_clocks, max_time=600, **RUN | {"max_steps": 20})
case("deadline+next", skewed_clocks, max_time=600, **RUN | {"max_steps": 20})
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    case(number.name, partial(injected, "validation", 3, partial(signal.raise_signal, number), on_rank=1), **RUN)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    ragged_file(folder / "ragged.jsonl")
    ragged_file(folder / "fresh.jsonl", seed=1234)
    write_jsonl(folder / "five.jsonl", id_rows([2, 4, 21, 61, 9], masked=lambda _: 0))
    write_jsonl(folder / "one.jsonl", id_rows([9]))
    write_jsonl(folder / "long.jsonl", id_rows([128] * 32))
    write_jsonl(folder / "prompts.jsonl", [{"prompt": "p" * 11, "completion": "repl"}] * 6)
    (folder / "broken.jsonl").write_text('{"text": "a"}\n{"text": \n')
    save_model(folder / "with-dropout", attention_dropout=0.2)
    train(folder / "from-one", stop_after_steps=3, **RUN | {"data": folder / "ragged.jsonl"})
    return folder


@pytest.fixture(scope="module")
def outcomes(folder, warm_python):
    with mock.patch.dict(os.environ, PYTHON_EXEC=warm_python):
        return cases.launch(__file__, "cases", 2, folder)


@pytest.fixture(autouse=True)
def _in_the_ranks_folder(folder, outcomes, _in_own_folder, monkeypatch):
    monkeypatch.chdir(folder)


def reference(name="reference", **settings):
    return metrics(name) or train(name, **(settings or RUN) | {"micro_tokens": 10_000, "memory_limit": None})


def test_only_the_cases_that_should_fail_do_and_on_both_ranks_alike(outcomes):
    failed = {name: both for name, both in outcomes.items() if any(both)}
    assert all(first == second for first, second in failed.values())
    statuses = {name: both[0]["status"] for name, both in failed.items()}
    assert statuses == {"oom-lasting": 3, "oom-sent-lasting": 3, "broken": 2, "disk-full": 4}
    assert "broken.jsonl, line 2" in failed["broken"][1]["error"]
    assert read_json("oom-lasting/latest.json")["step"] == read_json("oom-sent-lasting/latest.json")["step"] == 2


@pytest.mark.parametrize(("budget", "batching"), CUTS)
def test_any_cut_on_two_ranks(budget, batching):
    assert_matches(metrics(f"cut-{budget}-{batching}"), reference())
    assert_same_tensors(pointed(f"cut-{budget}-{batching}"), pointed("reference"), tolerance=2e-5)


@pytest.mark.parametrize(("phase", "step"), OOMS)
def test_an_oom_on_one_rank(phase, step):
    rows = metrics(f"oom-{phase}-{step}")
    assert [row["step"] for row in rows if row["oom_retries"]] == [step]
    assert_matches(rows, reference("nine", **RUN | {"batch_size": 9}))


def test_gradients_are_sent_during_the_last_backward_and_not_before():
    assert read_json("overlap-0.json") == read_json("overlap-1.json") == [0, 0, 2]


@pytest.mark.parametrize(("name", "retries"), [("oom-sent", 2), ("compiled", 1)])
def test_after_an_oom_with_gradients_on_their_way_both_ranks_redo_the_step(name, retries):
    assert column(metrics(name), "oom_retries") == [0, retries, 0, 0, 0, 0]
    assert_matches(metrics(name), reference("deep", **DEEP))


def test_an_oom_in_a_later_micro_batch_drops_the_earlier_ones_too():
    assert sum(column(metrics("oom-last"), "oom_retries")) == 1
    assert_matches(metrics("oom-last"), reference())


@pytest.mark.parametrize("phase", ["forward", "backward", "validation"])
def test_a_real_allocator_failure_on_one_rank(phase):
    rows = metrics(f"real-{phase}")
    assert rows[1]["oom_retries"] >= 1
    assert_matches(rows, reference("large", **LARGE))


@pytest.mark.parametrize(("name", "samples"), [("five", [4, 1, 4, 1]), ("one", [1, 1])])
def test_a_rank_with_no_samples(name, samples):
    assert column(metrics(name), "samples") == samples
    assert_matches(metrics(name), reference(f"{name}-alone", **UNEVEN[name]))


def test_a_rank_with_samples_and_no_targets():
    rows = metrics("no-targets")
    assert 5 in column(rows, "targets"), "one window of prompt beside one with the reply"
    assert_matches(
        rows,
        reference("no-targets-alone", data="prompts.jsonl", pack=True, cross_document=True, seq_len=8, batch_size=2),
    )


def test_an_overflow_on_one_rank_skips_the_step_on_both():
    with gradients_times(torch.inf, {2}):
        assert_matches(metrics("overflow"), reference("overflowed", **RUN), tolerance=1e-2)
    assert column(metrics("overflow"), "loss_scale") == [65536] * 2 + [32768] * 4


def test_a_resume_with_dropout_is_bit_identical():
    assert_identical("stopped", "dropout")


def test_the_global_batch_outlives_a_change_of_world_size():
    assert_matches(train("relay", **RUN | {"batch_size": None, "micro_batch": 2, "accum": 2}), reference())
    assert_matches(metrics("from-one"), reference())


def test_slow_work_on_the_lead_outlasts_the_collective_timeout():
    assert (len(metrics("slow-tokens")), read_json("slow-save/latest.json")["step"]) == (6, 1)


def test_the_fastest_clock_stops_both_ranks_in_time_and_the_next_start_gets_a_new_budget():
    """After its third step rank 1 reads 450 s of 600, too late for another with a margin. Rank 0 would go on."""
    pointer = read_json("deadline/latest.json")
    assert (pointer["previous"]["step"], pointer["step"]) == (3, 6)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_to_one_rank_during_validation_stops_both_on_a_checkpoint(name):
    assert read_json(f"{name}/latest.json")["step"] == 3
    assert_matches(metrics(name), reference()[:3])


@pytest.mark.parametrize("name", ["bf16-whole", "bf16-cut"])
def test_ranks_round_their_bf16_weights_alike(name):
    assert read_json(f"{name}-0.json") == read_json(f"{name}-1.json") != []
    assert read_json(f"{name}/probe.json")["placement"]["accumulates"] == (name == "bf16-cut")
    assert_matches(metrics(name), reference(), 1e-2)
