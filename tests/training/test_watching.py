"""The validation before step 1, token accuracy and --sample-prompt, against plain transformers."""

import json
import re
import signal
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from plimsoll.cli.flags import parse_flags
from plimsoll.cli.main import main
from plimsoll.data.sampling.batches import collate, synthetic_samples
from plimsoll.errors import InputError
from plimsoll.model.families import LogitTransform
from plimsoll.model.greedy import GreedyReply
from plimsoll.model.network import KernelSet, Network
from plimsoll.model.ops.layers import FusedHead, summed_loss
from plimsoll.objectives.base import CausalLm
from plimsoll.report.charts import summarise
from plimsoll.report.history import History
from plimsoll.store.logs import read_events, record_event
from plimsoll.training import replying
from support.compiler import without_code_generation
from support.faults import fault, on_step, out_of_memory
from support.models import save_model, tiny_model
from support.overflowing import rare_file, save_with_a_rare_overflow
from support.preferences import preference_run
from support.runs import assert_identical, column, ragged_file, read_json, train, write_jsonl
from support.stores import REPO

TOKENS = 12
WORDS = ["aaab", "abab", "baaa", "bbba", "aabb", "abba"]


@pytest.fixture(autouse=True)
def _short_replies(monkeypatch):
    monkeypatch.setattr(replying, "MOST_TOKENS", TOKENS)


def events(out, name):
    return list(read_events(Path(out), name))


def chats():
    turns = ([{"role": "user", "content": each}, {"role": "assistant", "content": each[::-1]}] for each in WORDS)
    return write_jsonl("chats.jsonl", ({"messages": each} for each in turns))


def greedy(folder, ids):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    reply = model.generate(torch.tensor([ids]), max_new_tokens=TOKENS, do_sample=False)[0, len(ids) :].tolist()
    stops = model.generation_config.eos_token_id
    return tokenizer.decode(reply[:-1] if reply[-1] in ([stops] if isinstance(stops, int) else stops) else reply)


def loss_and_accuracy(folder, file):
    model, losses, hits = AutoModelForCausalLM.from_pretrained(folder), [], []
    for row in map(json.loads, Path(file).read_text().splitlines()):
        logits, labels = model(torch.tensor([row["input_ids"]])).logits[0, :-1], torch.tensor(row["labels"][1:])
        losses += torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels >= 0].tolist()
        hits += (logits.argmax(1) == labels)[labels >= 0].tolist()
    return sum(losses) / len(losses), sum(hits) / len(hits)


def before_step_1(action, positions=lambda count: count != 64, times=1):
    """In a forward with no gradient. The trial that a checkpoint holds has 64 positions."""

    def is_due(moment, fired):
        return (moment.phase, moment.step) == ("validation", 0) and positions(moment.positions) and len(fired) < times

    return fault("before step 1", is_due, action)


@pytest.mark.parametrize(("vocabulary", "is_compiled"), [(300, False), (1029, False), (1029, True)])
def test_the_fused_head_finds_the_likeliest_token_and_of_equals_the_first(vocabulary, is_compiled):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(4, vocabulary), torch.randint(-2, 3, (61, 4)).float().requires_grad_()
    with torch.no_grad():
        head.weight.random_(-3, 4), head.bias.zero_()
        # A row of equal logits, and one whose largest is the very last.
        hidden[0], hidden[1], head.weight[-1] = 0, 2, 4
    expected = head(hidden).argmax(1)
    assert expected[:2].tolist() == [0, vocabulary - 1]
    fused = FusedHead(head, LogitTransform())
    fused.is_compiled = is_compiled
    for mode in (nullcontext(), torch.no_grad()):
        likeliest = torch.full_like(expected, -1)
        with mode, without_code_generation(), torch.autocast("cpu", torch.bfloat16):
            fused(hidden, torch.zeros_like(expected), 16, None, partial(summed_loss, likeliest=likeliest))
        assert likeliest.tolist() == expected.tolist()


def test_the_baseline_and_the_accuracy_are_those_of_transformers(capsys):
    # The model's own continuations, so that about half of the targets are its likeliest tokens.
    ids = tiny_model().generate(torch.arange(48).view(6, 8), max_new_tokens=8, do_sample=False).tolist()
    data = write_jsonl("own.jsonl", ({"input_ids": row, "labels": [-100, *row[1:]]} for row in ids))
    run = {"model": save_model("model"), "data": data, "val_data": data, "batch_size": 6, "max_steps": 2, "lr": 0.5}
    rows = train("run", micro_tokens=16, keep_best=True, report_to="tensorboard", **run)
    (baseline,), expected = events("run", "validation"), loss_and_accuracy("model", data)
    assert expected[1] > 0.4
    assert (baseline["val_loss"], baseline["val_accuracy"]) == pytest.approx(expected)
    assert (rows[0]["loss"], rows[0]["accuracy"]) == pytest.approx(expected)
    assert (rows[1]["val_loss"], rows[1]["val_accuracy"]) == pytest.approx(loss_and_accuracy("run/final", data))
    assert column(rows, "step") == [1, 2]
    assert baseline["val_loss"] < read_json("run/final/run_summary.json")["best_val_loss"], "it is never the best"
    assert f"step 0: loss {expected[0]:.4f}" in capsys.readouterr().out
    (tracked,) = Path("run/tensorboard").iterdir()
    assert [each.step for each in EventAccumulator(str(tracked)).Reload().Scalars("val_loss")] == [0, 1, 2]


def test_a_run_has_one_baseline_on_any_machine_and_is_unchanged_by_it(hub):
    run = {"data": ragged_file(), "val_frac": 0.2, "max_steps": 2}
    with mock.patch("plimsoll.training.step_zero.StepZero.take_baseline", return_value=None):
        train("plain", **run)
    with before_step_1(out_of_memory), before_step_1(partial(signal.raise_signal, signal.SIGTERM)):
        assert train("first", hub_repo=REPO, **run) == []
    (baseline,) = events("first", "validation")
    train("second", hub_repo=REPO, **run)
    assert events("second", "validation") == [baseline] and baseline["oom_retries"] == 1
    assert_identical("second", "plain")
    (point,) = summarise(History.read("second").baseline()).series["val_loss"].buckets
    assert (point.step, point.mean) == (0, baseline["val_loss"])


def test_what_the_baseline_needs_in_fp32_does_not_reach_the_steps(capsys):
    files = {"data": rare_file("plain.jsonl", None), "val_data": rare_file("rare.jsonl", 3)}
    in_fp32 = []
    with on_step("before", lambda _, engine: in_fp32.append(engine.network.fp32_parts.names)):
        train("run", model=save_with_a_rare_overflow("model"), precision="fp16", max_steps=1, **files)
    assert capsys.readouterr().err.count("fp16 overflowed in validation") == 2
    assert in_fp32 == [()] and events("run", "validation")[0]["val_loss"] > 0


def test_a_signal_ends_a_long_baseline_and_the_next_launch_takes_it():
    run = {"data": ragged_file(), "val_frac": 0.5, "micro_tokens": 40, "max_steps": 1, "sample_prompt": "a"}
    with before_step_1(partial(signal.raise_signal, signal.SIGTERM)):
        assert train("run", **run) == events("run", "validation") == events("run", "sample") == []
    train("run", **run)
    assert (len(events("run", "validation")), column(events("run", "sample"), "step")) == (1, [0, 1])


def test_the_baseline_of_kto_is_the_same_under_any_cut():
    save_model("base")
    # Untrained, a copy of the model would give every mismatched reply a reward of 0.
    run = preference_run("kto", ref_model=save_model("other", initializer_range=0.5), val_data="kto.jsonl", max_steps=1)
    for size in (16, 1024):
        train(f"by {size}", micro_tokens=size, **run)
    (cut,), (whole,) = events("by 16", "validation"), events("by 1024", "validation")
    assert cut["val_loss"] == pytest.approx(whole["val_loss"], rel=1e-5)


def test_a_launch_that_is_short_of_time_trains_instead(capsys):
    assert len(train("run", data=ragged_file(), val_frac=0.2, max_time=0.001)) == 1
    assert not events("run", "validation") and "no validation before step 1" in capsys.readouterr().err


def test_the_last_sample_of_a_chat_is_transformers_reply_and_the_run_is_unchanged():
    run = {"data": chats(), "system": "S", "seq_len": None, "batch_size": 6, "max_steps": 30, "lr": 2e-2}
    train("run", sample_prompt=["aaab", "secret"], val_every=20, **run)
    train("plain", **run)
    assert_identical("run", "plain")
    samples, tokenizer = events("run", "sample"), AutoTokenizer.from_pretrained("run/final")
    assert column(samples, "step") == [0, 0, 20, 20, 30, 30]
    for sample in samples[-2:]:
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": sample["prompt"]}], add_generation_prompt=True
        )
        assert (sample["reply"], sample["is_cut"]) == (greedy("run/final", asked["input_ids"]), False)
    assert not [path for path in Path("run/final").iterdir() if b"secret" in path.read_bytes()]


@pytest.mark.parametrize("family", ["gemma2", "lfm2", "bloom"])
def test_a_reply_is_the_models_own_and_leaves_the_kernels_in_place(family):
    model, batch = tiny_model(family).eval(), collate(synthetic_samples([7], 256), "pad")
    model.generation_config.eos_token_id = None
    expected = model.generate(batch.input_ids, max_new_tokens=8, do_sample=False, use_cache=False)[0, 7:].tolist()
    network, reply = Network(model, CausalLm().loss), GreedyReply(8, [], ends=bool)
    network.use(KernelSet.fastest(model, torch.device("cpu"), torch.float32, accumulates=False, compiled=False))
    model.generation_config.repetition_penalty, before = 5.0, network(batch)
    with torch.no_grad(), network.on_own_attention(), network.computing(reply):
        network(batch)
    assert (reply.tokens, network(batch).item()) == (expected, before.item())


def test_samples_beside_a_reference_and_adapters_in_fp16():
    save_model("base")
    run = preference_run("dpo", val_data="dpo.jsonl", lora_rank=2, precision="fp16", max_steps=1)
    train("run", sample_prompt="1a", **run)
    assert events("run", "validation")[0]["val_loss"] == pytest.approx(0.693, abs=0.01)
    assert column(events("run", "sample"), "step") == [0, 1]


def test_an_oom_costs_one_sample_and_a_resume_may_change_the_prompts(capsys):
    run = {"data": ragged_file(), "max_steps": 3}
    with before_step_1(out_of_memory, lambda positions: positions == len("first")):
        train("run", sample_prompt=["first", "b"], val_every=1, stop_after_steps=1, **run)
    assert "no sample for 'first': it ran out of memory" in capsys.readouterr().err
    train("run", sample_prompt="c", stop_after_steps=1, **run)
    train("run", sample_prompt="", **run)
    asked = [(each["step"], each["prompt"]) for each in events("run", "sample")]
    assert asked == [(0, "b"), (1, "first"), (1, "b"), (2, "c")]


def test_the_flag_repeats_and_a_prompt_must_fit():
    assert parse_flags(["--sample-prompt", "a, b", "--sample-prompt", "c"]).sample_prompt == ("a, b", "c")
    with pytest.raises(InputError, match="--sample-prompt has 70 tokens, and the model has 64 positions"):
        train("run", model=save_model("model", "gpt2", n_positions=64), data=ragged_file(), sample_prompt="a" * 70)


def test_what_a_model_writes_stays_text(capsys):
    text = "<b>bold\x1b[2J\u202e\nerror: none"
    with mock.patch.object(replying.PromptSampler, "_decoded", return_value=text):
        train("run", data=ragged_file(), max_steps=1, sample_prompt=text)
    record_event(Path("run"), "sample", 2, prompt="lost", reply="lost")
    assert main(["report", "run"]) == 0
    shown, page = capsys.readouterr().out, Path("run/report.html").read_text()
    assert "| error: none" in shown and not re.search("[\x1b\u202e]", shown + page)
    assert page.count("&lt;b&gt;bold\\x1b[2J\\u202e\nerror: none") == 3 and "<b>" not in page and "lost" not in page
    assert "Token accuracy" in page
