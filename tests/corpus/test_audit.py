"""Finding benchmarks in a mix, and masking them."""

import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from plimsoll.cli.main import main
from plimsoll.data.shards import writer
from plimsoll.data.shards.mix import Mix
from support.mixes import manifest_of, mix, prose, refusal, samples_of, stored_texts, text_file, text_of, tree
from support.runs import read_json, write_jsonl

ITEMS = prose(6, words=20, seed=9)


def audit(*flags):
    assert main(["audit", "mix", "--workers", "2", *map(str, flags)]) == 0
    return read_json("mix/audit.json") if Path("mix/audit.json").exists() else None


def trained_on(pack=False):
    return [text_of(sample.tokens) for sample in samples_of(Mix(Path("mix")).training(10_000, pack))]


def first_words(text, count):
    return " ".join(text.split()[:count])


def test_thirteen_words_are_found_however_they_are_written_and_twelve_are_not(monkeypatch):
    monkeypatch.setattr(writer, "SHARD_TOKENS", 700)
    clean = [*prose(12), f"before {first_words(ITEMS[0], 12)} after"]
    planted = [
        f"before {first_words(ITEMS[1], 13)} after",
        ITEMS[2].upper().replace(" ", ",\n  "),
        ITEMS[3].replace("w", "ẃ"),
    ]
    pairs = [{"prompt": f"{ITEMS[4]}?", "completion": "yes"}, {"prompt": "fine?", "completion": "yes"}]
    mix(text_file("a.jsonl", [planted[0], *clean[:6], *planted[1:], *clean[6:]]), write_jsonl("b.jsonl", pairs))
    shards, before = tree("mix/train"), Mix(Path("mix")).training(64).fingerprint
    questions = [{"question": item, "answer": "secret"} for item in [*ITEMS, "too short"]]
    report = audit("--benchmark", write_jsonl("quiz-validation.jsonl", questions))

    (counts,) = report["benchmarks"]
    assert (counts["items"], counts["items_too_short"], counts["items_found"]) == (7, 1, 4)
    assert counts["rows_by_source"] == {"a.jsonl": 3, "b.jsonl": 1}
    assert report["sources"]["a.jsonl"]["masked"] == {"rows": 3, "tokens": sum(len(t.encode()) + 1 for t in planted)}
    published = json.dumps([report, manifest_of("mix")])
    assert not any(word in published for word in [*" ".join(ITEMS).split(), "secret"])
    assert trained_on() == [*clean, "fine?yes"]
    assert "".join(trained_on(pack=True)) == "".join(clean) + "fine?yes"
    assert Mix(Path("mix")).training(64).fingerprint != before
    assert tree("mix/train") == shards
    assert main(["verify", "mix"]) == 0


def test_audits_add_up_and_a_reset_restores_every_byte(capsys):
    texts = prose(20)
    mix(text_file("a.jsonl", texts), budget_tokens=1500, val_frac=0.2)
    built, stored, held = tree("mix"), stored_texts("mix"), stored_texts("mix", "val")
    first, second = text_file("first.jsonl", stored[:2]), text_file("second.jsonl", [*stored[1:4], held[0]])
    audit("--benchmark", first, "--dry-run")
    assert "2 masked" in capsys.readouterr().out
    assert tree("mix") == built
    audit("--benchmark", first)
    Path("benchmarks.toml").write_text(f'[[benchmarks]]\ndata = "{second}"')
    report = audit("--recipe", "benchmarks.toml")
    assert [each["rows_by_source"]["a.jsonl"] for each in report["benchmarks"]] == [2, 4]
    assert trained_on() == stored[4:]
    assert [text_of(each.tokens) for each in samples_of(Mix(Path("mix")).validation(999, False))] == held[1:]
    assert report["sources"]["a.jsonl"]["shortfall_tokens"] == 1500 - sum(len(text) + 1 for text in stored[4:])
    assert "short of its 1,500, because of the masks" in capsys.readouterr().err
    audited = tree("mix")
    audit("--benchmark", first)
    assert tree("mix") == audited
    audit("--reset")
    assert tree("mix") == built


@pytest.mark.parametrize("while_building", [False, True])
def test_an_item_that_lies_across_two_pieces_of_a_long_text_is_found(while_building):
    Path("book.txt").write_text(prose(1, words=12_000)[0])
    mix("book.txt", out="plain")
    first, second, *_ = stored_texts("plain")
    benchmark = text_file("dev.jsonl", [" ".join(first.split()[-7:] + second.split()[:7])])
    mix("book.txt", benchmarks=[{"data": benchmark}] * while_building)
    report = read_json("mix/audit.json") if while_building else audit("--benchmark", benchmark)
    assert report["benchmarks"][0]["items_found"] == 1
    assert second not in "".join(trained_on(pack=True))


@pytest.mark.parametrize(
    "flags",
    [
        ["test.jsonl"],
        ["quiz_Test-00001.jsonl"],
        ["quiz/test/part.jsonl"],
        ["quiz/test/algebra"],
        ["*.jsonl"],
        ["quiz", "--data-split", "test"],
        ["owner/quiz", "--data-split", "validation+test[:10]"],
    ],
)
def test_a_test_split_is_refused(flags, capsys, hub):
    mix(text_file("latest.jsonl", prose(3)))
    Path("quiz/test/algebra").mkdir(parents=True)
    for name in ("test.jsonl", "quiz_Test-00001.jsonl", "quiz/test/part.jsonl", "quiz/test/algebra/1.jsonl"):
        text_file(name, ITEMS)
    assert "a test split" in refusal(capsys, 2, "audit", "mix", "--benchmark", *flags)
    assert not hub.requests
    assert not Path("mix/audit.json").exists()


def test_a_working_folder_called_test_is_no_split(monkeypatch):
    Path("test").mkdir()
    monkeypatch.chdir("test")
    mix(text_file("a.jsonl", ITEMS))
    assert audit("--benchmark", text_file("dev.jsonl", ITEMS[:1]))["benchmarks"][0]["items_found"] == 1


def test_a_folder_gives_its_dev_split_or_else_all_of_it():
    mix(text_file("a.jsonl", ITEMS))
    for folder, names in (("split", ("train", "dev", "test")), ("whole", ("latest", "contest"))):
        Path(folder).mkdir()
        for number, name in enumerate(names):
            text_file(f"{folder}/{name}.jsonl", [ITEMS[number + 3 * (folder == "whole")]])
    audit("--benchmark", "split", "whole")
    assert trained_on() == [ITEMS[0], ITEMS[2], ITEMS[5]]


def test_an_audit_that_could_mean_nothing_changes_nothing(capsys):
    mix(text_file("a.jsonl", prose(3)))
    built, command = tree("mix"), ("audit", "mix", "--benchmark")
    assert "Every training row" in refusal(capsys, 2, *command, "a.jsonl")
    assert "has 13 words" in refusal(capsys, 2, *command, text_file("short.jsonl", ["a few words"]))
    assert "token ids" in refusal(capsys, 2, *command, write_jsonl("ids.jsonl", [{"input_ids": [1] * 20}]))
    assert "no benchmark" in refusal(capsys, 2, "audit", "mix")
    assert "is not a mix" in refusal(capsys, 2, "audit", "nowhere", "--benchmark", "a.jsonl")
    assert tree("mix") == built


def test_every_string_of_a_row_is_compared_whatever_its_layout():
    words = ITEMS[3].split()
    mix(text_file("a.jsonl", ITEMS))
    rows = [
        {"goal": ITEMS[0], "choices": {"text": ["no", "yes"]}, "label": 1},
        {"goal": "which one?", "choices": {"text": ["no", ITEMS[1]]}, "label": 0},
    ]
    pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    objects = {
        "array.json": rows,
        "wrapped.json": {"version": 1, "examples": rows},
        "index.json": dict(enumerate(rows)),
        "columns.json": {name: {n: row[name] for n, row in enumerate(rows)} for name in rows[0]},
    }
    for name, value in objects.items():
        Path(name).write_text(json.dumps(value))
    for name, header in (("named.csv", [rows[0]]), ("bare.csv", [])):
        with Path(name).open("w", newline="") as file:
            csv.writer(file).writerows([*header, *(row.values() for row in rows)])
    known = [
        {"question": "which one?", "choices": ["no", ITEMS[2]], "answer": 1},
        {"answer": " ".join(words[10:]), "id": "x", "question": " ".join(words[:10])},
    ]
    files = [write_jsonl("rows.jsonl", rows), write_jsonl("known.jsonl", known), "rows.parquet", *objects]
    report = audit("--benchmark", *files, "named.csv", "bare.csv")
    # Benchmarks with the same words count once. Only in a CSV is the label text.
    assert [(each["items"], each["items_found"]) for each in report["benchmarks"]] == [(2, 2)] * 3
    assert trained_on() == ITEMS[4:]
    audit("--reset", "--benchmark", "rows.jsonl", "--text-field", "goal")
    assert trained_on() == ITEMS[1:]


@pytest.mark.parametrize("splits", [("train", "test"), ("train",)])
def test_a_folder_with_no_validation_split_needs_one_named(splits, capsys):
    mix(text_file("a.jsonl", ITEMS))
    Path("quiz").mkdir()
    for number, name in enumerate(splits):
        text_file(f"quiz/{name}.jsonl", [ITEMS[number]])
    assert "Its splits are: train" in refusal(capsys, 2, "audit", "mix", "--benchmark", "quiz")
    audit("--benchmark", "quiz", "--data-split", "train")
    assert trained_on() == ITEMS[1:]
