"""Several sources in one run. Samples are read back as text, and compared with the files."""

import itertools
import json
import math
from collections import Counter
from pathlib import Path

import datasets
import pytest
import torch

import plimsoll
from plimsoll import InputError
from plimsoll.config.parsing import parse_settings
from plimsoll.config.resolve import run_folder, with_defaults
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.data.reading.source import Listing, Source
from plimsoll.engine.ranks import Ranks
from plimsoll.report.page import write_report
from plimsoll.training.dataset import DataOpener
from plimsoll.training.sources import find_data
from support.mixes import EOS, mix, prose, samples_of, text_file
from support.models import save_model, tiny_model
from support.preferences import preference_rows, preference_run, train_plainly
from support.runs import TINY, assert_matches, column, train, write_jsonl


def pairs(name, numbers, word=None):
    rows = [{"prompt": f"{word or name}{n}?", "completion": "!" * (1 + n % 7)} for n in numbers]
    return str(write_jsonl(f"{name}.jsonl", rows))


def load(**given):
    settings = with_defaults(parse_settings(TINY | {"batch_size": 4, "max_steps": 1} | given), 1)
    ranks = Ranks(torch.device("cpu"))
    return DataOpener(settings, load_tokenizer("bytes"), 257, ranks).load(*find_data(settings, ranks))


def documents(samples):
    parts = (each.tokens.tolist() for sample in samples for each in sample.documents())
    return ["".join("$" if token == EOS else chr(token) for token in tokens) for tokens in parts]


def prompts(samples):
    return Counter(text.partition("?")[0] for text in documents(samples))


def epochs(data, count):
    """The samples of each, and how many steps that took."""
    seen, cursor = [[] for _ in range(count)], data.steps.start(64)
    while cursor.epoch < count:
        step = data.steps.after(cursor)
        samples = [step.corpus.read(entry) for entry in step.entries]
        assert [sample.entry(entry.number) for sample, entry in zip(samples, step.entries, strict=True)] == step.entries
        assert len({entry.number for entry in step.entries}) == len(samples)
        seen[cursor.epoch] += samples
        cursor = step.after
    return seen, cursor.step


@pytest.mark.parametrize("size", [{}, {"batch_size": None, "batch_tokens": 50}])
def test_an_epoch_has_each_source_so_many_times_and_fractions_take_turns(size):
    data = load(
        data=[pairs("a", range(5)), pairs("b", range(12)), pairs("c", range(4))], data_weights="3,0.25,1.5", **size
    )
    seen, steps = epochs(data, 4)
    for epoch in map(prompts, seen):
        assert [sorted(n for key, n in epoch.items() if key[0] == name) for name in "abc"] == [
            [3] * 5,
            [1] * 3,
            [1, 1, 2, 2],
        ]
    assert prompts(itertools.chain(*seen)) == {
        f"{name}{n}": times for name, rows, times in (("a", 5, 12), ("b", 12, 1), ("c", 4, 6)) for n in range(rows)
    }
    assert data.steps.count_for_epochs(4) == steps
    assert data.steps.epoch_tokens == pytest.approx(sum(map(len, itertools.chain(*seen))) / 4, abs=1)
    far = data.steps.start(64).model_copy(update={"samples_consumed": 24 * 10**15})
    assert data.steps.after(far).entries


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("copies", [0, 30])
def test_rows_are_held_out_before_they_are_repeated_and_with_their_copies_in_other_sources(pack, copies):
    sources = [pairs("a", range(40)), pairs("b", range(40 - copies, 80), word="a")]
    data = load(data=sources, data_weights=[3, 2], val_frac=0.25, pack=pack, seq_len=32)
    held, apart = prompts(samples_of(data.validation)), data.validation_by_source
    files = [
        Counter(f"a{n}" for n in numbers if f"a{n}" not in held) for numbers in (range(40), range(40 - copies, 80))
    ]
    assert prompts(epochs(data, 1)[0][0]) == sum([files[0]] * 3 + [files[1]] * 2, Counter())
    assert prompts(samples_of(apart["a.jsonl"])) == {key: 1 for key in held if int(key[1:]) < 40}
    assert prompts(samples_of(apart["b.jsonl"])) == {key: 1 for key in held if int(key[1:]) >= 40 - copies}


@pytest.mark.parametrize("growth", [{}, {"auto_grow": True, "grow_plan": "64,96", "grow_every_steps": 2}])
def test_beside_text_all_is_packed_and_no_prompt_is_parted_from_its_reply(growth):
    Path("book.txt").write_text("xy\n" * 300)
    data = load(
        data=[pairs("a", range(30)), "book.txt"], data_weights="2,3", **{"seq_len": None if growth else 64} | growth
    )
    seen = documents(epochs(data, 1)[0][0])
    assert data.steps.packed
    assert Counter(each for each in seen if "x" not in each and len(each) > 3) == {
        f"a{n}?{'!' * (1 + n % 7)}$": 2 for n in range(30)
    }
    # A window's edge may leave the book's first token alone, where it has nothing to predict.
    assert "".join(seen).count("y") == 900
    assert data.sources[1].startswith("book.txt: 1 row read, 901 tokens to train on")


def test_a_weighted_run_is_the_same_under_any_cut_and_after_a_resume_and_weights_of_1_are_none():
    given = {
        "data": [pairs("a", range(3)), pairs("b", range(8))],
        "val_frac": 0.2,
        "schedule": "constant",
        "max_steps": 4,
    }
    assert load(**given, data_weights="1,1").steps.start(64) == load(**given).steps.start(64)
    given |= {"data_weights": (4, 0.5), "warmup_frac": 0, "val_every": 2}
    whole = train("whole", **given)
    train("cut", **given | {"max_steps": 2, "micro_batch": 1})
    assert_matches(train("cut", **given | {"data_weights": None}), whole)
    for change in ({"data_weights": "1,1"}, {"max_rows": 2}):
        with pytest.raises(InputError, match="another run"):
            train("cut", **given | change)


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_preferences_that_a_step_has_twice_count_twice_and_later_turns_have_their_reference(objective):
    save_model("base")
    rows = preference_rows(objective)
    sources = [write_jsonl("a.jsonl", rows[:2]), write_jsonl("b.jsonl", rows[2:])]
    run = preference_run(objective, data=sources, data_weights="2,2", batch_size=12, max_steps=2)
    expected, twice = train_plainly(objective, tiny_model(), steps=2), train("twice", **run, micro_tokens=64)
    assert column(twice, "samples") == [12, 12]
    for name in ("loss", "grad_norm"):
        assert column(twice, name) == pytest.approx(column(expected, name), rel=2e-4)
    more = write_jsonl("c.jsonl", preference_rows(objective, 3, seed=1))
    held = {"val_data": [more, write_jsonl("d.jsonl", preference_rows(objective, 2, seed=2))], "val_every": 4}
    last = train("turns", **run | held | {"data_weights": "3,0.25", "max_steps": 4})[-1]
    assert last["val_loss"] == pytest.approx((3 * last["val_loss/c.jsonl"] + 2 * last["val_loss/d.jsonl"]) / 5)


@pytest.mark.parametrize("pack", [False, True])
def test_each_source_has_the_validation_loss_that_it_has_alone(pack):
    Path("private").mkdir()
    first, second = pairs("v", range(11)), pairs("private/v", range(20, 29), word="other")
    given = {"data": pairs("a", range(20)), "max_steps": 1, "pack": pack}
    both = train("both", **given, val_data=[first, second])[-1]
    alone = [train(f"alone{n}", **given, val_data=each)[-1] for n, each in enumerate((first, second))]
    assert [both["val_loss/v.jsonl"], both["val_loss/v.jsonl (2)"]] == pytest.approx(column(alone, "val_loss"))
    assert both["val_targets"] == sum(column(alone, "val_targets"))
    assert both["val_loss"] * both["val_targets"] == pytest.approx(sum(e["val_loss"] * e["val_targets"] for e in alone))
    assert not any("/" in name for name in alone[0]) and "private" not in json.dumps(both)
    if pack:
        assert "Validation loss: v.jsonl (2)" in write_report(["both"]).read_text()


def test_a_mix_validates_on_each_source_and_keeps_its_own_weights():
    mix(text_file("a.jsonl", ["a " + each for each in prose(30, 3)]), pairs("b", range(30)), val_frac=0.3, workers=1)
    data = load(data="mix", seq_len=64)
    apart = {name: documents(samples_of(each)) for name, each in data.validation_by_source.items()}
    assert apart["a.jsonl"] + apart["b.jsonl"] == documents(samples_of(data.validation))
    assert all("?" in each for each in apart["b.jsonl"]) and not any("?" in each for each in apart["a.jsonl"])
    with pytest.raises(InputError, match="is a mix, whose recipe"):
        load(data="mix", max_rows=3)


def test_max_rows_takes_the_first_of_each_source_and_looks_at_no_more():
    Path("set").mkdir()
    pairs("set/1", range(2), word="b"), pairs("set/2", range(2, 9), word="b")
    Path("set/3.jsonl").write_text("{broken")
    sources = [pairs("a", range(9)), "set"]
    data = load(data=sources, max_rows=3, val_data=pairs("v", range(6)))
    assert sorted(prompts(epochs(data, 1)[0][0])) == ["a0", "a1", "a2", "b0", "b1", "b2"]
    assert data.validation.size == 6
    assert load(data=sources, max_rows=4).steps.corpus.size == 8
    assert run_folder(parse_settings({"data": sources, "max_rows": 3})) != run_folder(parse_settings({"data": sources}))


def test_max_rows_cuts_validation_data_only_where_that_is_the_training_data():
    a, b, v = pairs("a", range(9)), pairs("b", range(9)), pairs("v", range(6))
    for held in ([a, v], [v, a]):
        assert load(data=[a, b], max_rows=3, val_data=held).validation.size == 15
    assert load(data=[a, b], max_rows=3, val_data="[ab].jsonl").validation.size == 6


def test_an_edit_among_the_first_rows_is_not_hidden_by_the_cache():
    path = Path(pairs("a", range(2000)))
    load(data=path, max_rows=1000)
    path.write_text(path.read_text().replace("a999?", "z999?"))
    assert "z999" in prompts(samples_of(load(data=path, max_rows=1000).steps.corpus))


def test_max_rows_fetches_only_the_start_of_a_data_set(hub):
    repo, content = hub.create("owner/set", "dataset"), (json.dumps({"text": "x" * 1000}) + "\n").encode() * 4000
    for name in ("a.jsonl", "b.jsonl"):
        repo.write(name, content, large=True)
    assert load(data="owner/set", max_rows=5, pack=False).steps.corpus.size == 5
    fetched = [request for request in hub.requests if request.route == "resolve" and "jsonl" in request.path]
    assert fetched and all("a.jsonl" in each.path and each.headers["Range"].startswith("bytes=0-") for each in fetched)
    assert max(int(each.headers["Range"].partition("-")[2]) for each in fetched) < len(content) / 4


def test_max_rows_fetches_only_the_ends_of_a_parquet_file(hub, monkeypatch):
    monkeypatch.setattr("plimsoll.data.reading.hub._COPY_BLOCK_BYTES", 1 << 14)
    datasets.Dataset.from_dict({"text": prose(4000)}).to_parquet("a.parquet", batch_size=100)
    hub.create("owner/set", "dataset").write("a.parquet", content := Path("a.parquet").read_bytes(), large=True)
    assert len(list(Listing.of(Source("owner/set", max_rows=5)).examples())) == 5
    spans = [request.headers["Range"][6:].split("-") for request in hub.requests if request.route == "resolve"]
    assert sum(int(last) - int(first) for first, last in spans) < len(content) / 4


@pytest.mark.parametrize("percent", [10, 15, 25, 100])
def test_a_percentage_is_as_many_rows_as_in_datasets(percent):
    instruction = datasets.ReadInstruction.from_spec(f"train[:{percent}%]").to_absolute({"train": 30})[0]
    assert len(list(Listing.of(Source(pairs("a", range(30)), max_rows=f"{percent}%")).examples())) == instruction.to


def test_the_preview_shows_each_source_with_its_share():
    rows = [{"prompt": "abcd", "completion": "efghi"}] * 3
    seen = plimsoll.preview(
        **TINY, data=[rows, text_file("a.jsonl", ["x" * 9] * 9)], data_weights="2,1", max_rows=4, samples=1
    )
    lines = [text for topic, text in seen.facts if not topic]
    assert [each.partition(": ")[2] for each in lines] == [
        "3 rows, x 2: 60.0% of the tokens",
        "4 rows, x 1: 40.0% of the tokens",
    ]
    assert len(seen.samples) == 2


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"data_weights": "1"}, "has 1 weight, and --data has 2 sources"),
        ({"data_weights": "1,0"}, "greater than 0"),
        ({"data_weights": [1, math.inf]}, "--data-weights cannot be"),
        ({"data_weights": "1,2", "data": ["a.jsonl", "a.jsonl"]}, "names a.jsonl twice"),
        ({"data_weights": "1,2", "data": ["*.jsonl", "b.jsonl"]}, "b.jsonl has a weight, and no row of its own"),
        ({"data_weights": "1,2", "val_data": "b.jsonl"}, "b.jsonl has a weight, and no row of its own"),
        ({"data_weights": "1,2", "streaming": True}, "--no-streaming"),
        ({"max_rows": 2, "streaming": True}, "--no-streaming"),
        *(({"max_rows": limit}, "--max-rows cannot be") for limit in (0, "0%", "101%", "half", 0.5, True)),
    ],
)
def test_what_cannot_be_meant_is_refused(given, words):
    with pytest.raises(InputError, match=words):
        load(**{"data": [pairs("a", range(3)), pairs("b", range(3))]} | given)
