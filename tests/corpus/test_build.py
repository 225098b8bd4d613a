"""From a recipe to shards."""

import hashlib
import multiprocessing
import os
import signal
import tracemalloc
from pathlib import Path

import pytest
from filelock import FileLock

from plimsoll.cli.main import main
from plimsoll.corpus import mixing, prepare
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.data.shards import writer
from plimsoll.data.shards.mix import Mix
from support.chats import TEMPLATES, assistant, user
from support.mixes import (
    EOS,
    mix,
    prose,
    refusal,
    samples_of,
    stored_rows,
    stored_texts,
    text_file,
    tree,
    write_recipe,
)
from support.models import save_model
from support.runs import train, write_jsonl


@pytest.fixture
def small_pieces(monkeypatch):
    """Many batches, shards and commits from little data."""
    monkeypatch.setattr(prepare, "_BATCH_CHARACTERS", 2000)
    monkeypatch.setattr(writer, "SHARD_TOKENS", 5000)
    monkeypatch.setattr(mixing, "SECONDS_BETWEEN_COMMITS", 0)


def rows_of(source, *counts):
    return [source[count]["rows"] for count in counts]


def test_every_row_is_stored_once_or_counted():
    first, second = prose(20), prose(10, seed=1)
    manifest = mix(text_file("a.jsonl", [*first, " ", *first[:3]]), text_file("b.jsonl", first[5:9] + second))
    assert stored_rows("mix") == [[*text.encode(), EOS] for text in first + second]
    a, b = manifest["sources"]
    assert (rows_of(a, "train", "duplicates"), a["empty_rows"]) == ([20, 3], 1)
    assert rows_of(b, "train", "duplicates") == [10, 4]
    assert b["train"]["tokens"] == sum(len(text) + 1 for text in second)
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in tree("mix").items()}
    assert hashes.pop("mix-manifest.json")
    assert {name: entry["sha256"] for name, entry in manifest["files"].items()} == hashes
    assert not any(bytes(Path.cwd()) in content for content in tree("mix").values())


def test_near_duplicates_go_only_on_request_and_rows_that_merely_overlap_stay():
    texts = prose(40, words=200)
    edited = [text.upper().replace(text.split()[100].upper(), "other,", 1) for text in texts[:20]]
    halves = [text[: len(text) // 2] + other for text, other in zip(texts, prose(20, 100, seed=1), strict=False)]
    data = text_file("a.jsonl", [*texts, *edited, *halves, "?", "!"])
    assert rows_of(mix(data, out="exact")["sources"][0], "train", "near_duplicates") == [82, 0]
    assert rows_of(mix(data, near_duplicates=0.8)["sources"][0], "train", "near_duplicates") == [62, 20]
    assert stored_texts("mix") == [*texts, *halves, "?", "!"]


def test_the_budget_is_met_after_duplicates_contamination_and_val_or_the_shortfall_is_named(small_pieces, capsys):
    big, other, small = prose(400), prose(400, seed=1), prose(5, seed=2)
    sources = [
        {"data": text_file("big.jsonl", [text for text in big for _ in range(2)]), "weight": 6},
        {"data": text_file("other.jsonl", other), "weight": 3},
        {"data": text_file("small.jsonl", small), "name": "scarce"},
    ]
    benchmarks = [{"data": text_file("dev.jsonl", big[:30])}]
    first, second, third = mix(*sources, budget_tokens="30k", val_frac=0.2, benchmarks=benchmarks)["sources"]
    longest = max(map(len, big + other)) + 1
    assert 18_000 <= first["train"]["tokens"] < 18_000 + longest
    assert 9_000 <= second["train"]["tokens"] < 9_000 + longest
    assert first["contaminated"]["rows"] == 30
    assert min(rows_of(first, "val", "duplicates")) > 10
    assert not set(big[:30]) & {*stored_texts("mix"), *stored_texts("mix", "val")}
    assert sum(map(len, stored_rows("mix"))) == sum(each["train"]["tokens"] for each in (first, second, third))
    warnings = capsys.readouterr().err
    assert f"scarce is {3000 - third['train']['tokens']:,} tokens short of its 3,000" in warnings
    assert warnings.count("short") == 1


def test_a_text_is_held_out_whatever_its_place_its_company_and_the_tokenizer():
    texts, tokenizer = prose(300, words=5), load_tokenizer("bytes")
    tokenizer.add_tokens(["w1"])
    tokenizer.save_pretrained("other-tokenizer")
    mix(text_file("a.jsonl", texts), val_frac=0.2)
    manifest = mix(text_file("b.jsonl", texts[:99:-1]), val_frac=0.2, tokenizer="other-tokenizer", out="other")
    held = set(stored_texts("mix", "val"))
    assert 40 < len(held) < 80
    assert set(stored_texts("mix")) == set(texts) - held
    assert {tokenizer.decode(row[:-1]) for row in stored_rows("other", "val")} == held & set(texts[100:])
    assert manifest["tokenizer"] == "other-tokenizer"


def test_wide_ids_and_labels_survive_among_rows_that_need_neither():
    rows = [{"input_ids": [1, 65_535]}, {"input_ids": [70_000, 2]}, {"input_ids": [3, 4], "labels": [-100, 70_001]}]
    manifest = mix(write_jsonl("ids.jsonl", [*rows, {"input_ids": [5, 6]}]))
    samples = samples_of(Mix(Path("mix")).training(8))
    assert [each.tokens.tolist() for each in samples] == [[1, 65_535], [70_000, 2], [3, 4], [5, 6]]
    assert [each.labels.tolist() for each in samples] == [[1, 65_535], [70_000, 2], [-100, 70_001], [5, 6]]
    assert manifest["highest_id"] == 70_001
    assert [shard["token_type"] for shard in manifest["parts"]["train"]["shards"]] == ["<u2", "<i4", "<i4"]


def build_until_killed(argv, rows):
    """In a child of the test, which gets a real SIGKILL once it has written so many rows."""
    add, written = writer.ShardWriter.add, iter(range(rows))

    def add_then_die(self, *arguments):
        add(self, *arguments)
        if next(written, None) is None:
            self.sync()
            os.kill(os.getpid(), signal.SIGKILL)

    def build():
        writer.ShardWriter.add = add_then_die
        main(argv)

    child = multiprocessing.get_context("fork").Process(target=build)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    # Its workers hold the lock too, so this also shows that they have ended.
    with FileLock("killed/.lock", timeout=60):
        pass


def test_kills_and_the_number_of_workers_change_no_byte(small_pieces, capsys):
    texts = prose(150, words=40)
    pairs = [{"prompt": text, "completion": text[:20]} for text in prose(150, seed=1)]
    first = text_file("a.jsonl", [*texts, *texts[::7], *(f"{text} more" for text in texts[::9])])
    second = write_jsonl("b.jsonl", [*pairs[:10], {"prompt": ["broken"]}, *pairs])
    sources = [{"data": first, "weight": 3}, {"data": str(second), "skip_broken_rows": True}]
    benchmarks = [{"data": text_file("dev.jsonl", texts[::11])}]
    recipe = {"budget_tokens": 60_000, "val_frac": 0.1, "near_duplicates": 0.8, "benchmarks": benchmarks}
    a, b = mix(*sources, workers=1, **recipe)["sources"]
    assert min(*rows_of(a, "val", "duplicates", "near_duplicates", "contaminated"), b["broken_rows"]) > 0

    argv = ["mix", "recipe.json", "--out", "killed", "--workers"]
    for workers, rows in ((3, 2), (2, 45), (1, 70), (3, 60)):
        build_until_killed([*argv, str(workers)], rows)
    assert "is not finished" in refusal(capsys, 2, "verify", "killed")
    assert "unfinished build of another recipe" in refusal(capsys, 2, *argv, 1, "--budget-tokens", 9)
    assert main([*argv, "2"]) == 0
    assert "Continuing the build after row" in capsys.readouterr().out
    assert tree("killed") == tree("mix")
    assert not Path("killed/.building").exists()


def test_memory_does_not_grow_with_the_corpus(monkeypatch):
    add_source, peaks = mixing.ShardFiller.add_source, []

    # Only from here on, since the workers would be slowed by the tracing that they inherit.
    def traced(*arguments):
        tracemalloc.start()
        add_source(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    monkeypatch.setattr(mixing.ShardFiller, "add_source", traced)
    monkeypatch.setattr(prepare, "_BATCH_CHARACTERS", 1 << 14)
    for rows in (3_000, 30_000):
        mix(write_jsonl("a.jsonl", [{"text": f"{n:070}", "url": "x" * 570} for n in range(rows)]), out=f"mix-{rows}")
    assert peaks[1] < 1.3 * peaks[0]


def test_a_broken_row_stops_the_build_which_goes_on_once_skipping_is_allowed(small_pieces, capsys):
    texts = prose(60)
    data = str(write_jsonl("a.jsonl", [{"text": text} for text in [*texts[:40], ["a list"], *texts[40:]]]))
    message = refusal(capsys, 2, "mix", write_recipe(data), "--out", "mix")
    assert "a.jsonl, line 41" in message
    assert "skip_broken_rows = true" in message
    assert mix({"data": data, "skip_broken_rows": True})["sources"][0]["broken_rows"] == 1
    assert stored_texts("mix") == texts
    # The workers read that far ahead, but the budget is met before the row is needed.
    assert mix(data, out="short", workers=3, budget_tokens=500)["sources"][0]["broken_rows"] == 0


def test_an_unfinished_build_that_is_damaged_is_not_continued(small_pieces, capsys):
    argv = ["mix", write_recipe(text_file("a.jsonl", prose(60))), "--out", "killed"]
    build_until_killed(argv, 40)
    os.truncate("killed/train/shard-00000.tokens", 10)
    assert "shard-00000.tokens is missing or cut short" in refusal(capsys, 2, *argv)
    Path("killed/.building/journal.sqlite").write_text("no database " * 100)
    assert "cannot be continued" in refusal(capsys, 2, *argv)


def test_a_worker_that_is_killed_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(prepare.Preparer, "__call__", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    assert "--workers" in refusal(capsys, 3, "mix", write_recipe(text_file("a.jsonl", prose(3))), "--out", "mix")


def test_no_folder_is_written_over(capsys):
    data = text_file("a.jsonl", prose(5))
    mix(data)
    built = tree("mix")
    mix(data)
    assert "built already" in capsys.readouterr().out
    text_file(data, prose(6))
    assert "a mix of another recipe" in refusal(capsys, 2, "mix", "recipe.json", "--out", "mix")
    with FileLock("mix/.lock"):
        assert "Another process" in refusal(capsys, 2, "mix", "recipe.json", "--out", "mix")
    assert "is not a mix" in refusal(capsys, 2, "mix", "recipe.json", "--out", "mix/train")
    assert "a.jsonl" in refusal(capsys, 2, "mix", "recipe.json", "--out", "a.jsonl")
    assert "inside the source" in refusal(capsys, 2, "mix", write_recipe("."), "--out", "new")
    assert "is a mix already" in refusal(capsys, 2, "mix", write_recipe("mix"), "--out", "new")
    assert tree("mix") == built


def test_sources_that_give_nothing_are_refused(capsys):
    assert "missing.jsonl" in refusal(capsys, 2, "mix", write_recipe("missing.jsonl"), "--out", "mix")
    assert "no sources" in refusal(capsys, 2, "mix", write_recipe(), "--out", "mix")
    assert "no sources" in refusal(capsys, 2, "mix", write_recipe(), "--dry-run")
    assert "no budget" in refusal(capsys, 2, "mix", write_recipe("a", {"data": "b", "weight": 2}), "--out", "mix")
    assert not Path("mix").exists()
    assert "No row is left" in refusal(capsys, 2, "mix", write_recipe(text_file("a.jsonl", [" "])), "--out", "mix")


def test_a_glob_takes_in_neither_a_test_file_nor_the_mix_itself():
    texts = prose(6)
    text_file("a.jsonl", texts[:4])
    text_file("test.jsonl", texts[4:])
    for _ in range(2):
        mix("**/*.jsonl", workers=1)
        text_file("mix/stray.jsonl", texts)
        assert stored_texts("mix") == texts[:4]


def test_a_data_set_on_the_hub_is_read_at_one_commit(hub):
    texts, repo = prose(8), hub.create("owner/web", "dataset")
    repo.write("data/train-00000-of-00001.jsonl", Path(text_file("a.jsonl", texts)).read_bytes())
    repo.write("data/validation-00000-of-00001.jsonl", Path(text_file("b.jsonl", texts[:2])).read_bytes())
    (source,) = mix("owner/web", benchmarks=[{"data": "owner/web"}])["sources"]
    assert (source["origin"], source["revision"]) == ("owner/web", repo.resolve("main"))
    assert stored_texts("mix") == texts[2:]


def test_a_model_that_a_mix_of_chats_gave_the_default_template_still_reads_that_mix():
    turns = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": "Aye."}] for text in prose(40, words=2)
    ]
    mix(write_jsonl("chats.jsonl", [{"messages": chat} for chat in turns]), val_frac=0.3, workers=1)
    train("run", data="mix", max_steps=1)
    assert Path("run/final/chat_template.jinja").exists()
    assert len(train("run", data="mix", max_steps=2)) == 2
    assert len(train("again", model="run/final", data="mix", max_steps=1)) == 1
    assert main(["preview", "--model", "run/final", "--data", "mix"]) == 0
    assert main(["eval", "run", "--data", "mix"]) == 0
    Path("run/final/chat_template.jinja").write_text("{{ messages | map(attribute='content') | join(eos_token) }}")
    assert main(["preview", "--model", "run/final", "--data", "mix"]) == 2


def test_a_mix_writes_chats_as_a_run_would_and_hands_the_run_its_template():
    def rounds(text):
        return [user(text), assistant("Aye.", reasoning_content="Hm."), user("So?"), assistant("Nay.")]

    Path("last.jinja").write_text(TEMPLATES["lastonly"].replace("[END]", "<|end|>") + "{{ Mark }}")
    data = write_jsonl("chats.jsonl", [{"messages": rounds(text)} for text in prose(12, words=1)])
    chosen = {"chat_template": "last.jinja", "system": "Be brief.", "template_args": {"Mark": ""}}
    manifest = mix(data, val_frac=0.3, workers=1, **chosen)
    tokenizer = load_tokenizer("mix/tokenizer")
    for part in ("train", "val"):
        texts = [tokenizer.decode(row) for row in stored_rows("mix", part)]
        assert len(texts) == manifest["sources"][0][part]["rows"] > 0
        assert [second.split("[assistant]")[0] for second in texts[1::2]] == [
            t.split("[assistant]")[0] for t in texts[::2]
        ]
        assert texts[0].startswith("[system]Be brief.<|end|>")
        assert texts[0].endswith("[T]Hm.[/T]Aye.<|end|>")
    train("run", model=str(save_model("base")), data="mix", max_steps=1)
    assert load_tokenizer("run/final").chat_template == tokenizer.chat_template
    assert main(["train", "--data", "mix", "--system", "Be long.", "--out", "other"]) == 2


def test_a_text_file_is_held_out_whole_unless_it_is_the_only_one(monkeypatch):
    monkeypatch.setattr("plimsoll.data.reading.reader._PIECE_CHARACTERS", 100)
    Path("books").mkdir()
    for letter in "abcdefgh":
        Path(f"books/{letter}.txt").write_text(" ".join(f"{letter}{n}" for n in range(500)))
    for data, out, shared in [("books", "all", set()), ("books/a.txt", "one", {"a"})]:
        mix(data, val_frac=0.4, workers=1, out=out)
        train, val = (set(filter(str.isalpha, "".join(stored_texts(out, part)))) for part in ("train", "val"))
        assert train and val and train & val == shared
