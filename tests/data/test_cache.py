"""From a file to samples."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from plimsoll import InputError
from plimsoll.data.encoding.tokenizer import load_tokenizer, tokenizer_sha
from plimsoll.data.reading.rows import PlainText
from plimsoll.data.reading.source import Listing, Source
from plimsoll.data.shards.cache import open_tokenized, tokenized
from plimsoll.data.shards.corpus import Shards, open_corpus
from support.runs import write_jsonl

EOS = 256


def build(rows=None, tokenizer=None, seq_len=32, pack=None, path="data.jsonl"):
    if rows is not None:
        write_jsonl(path, rows)
    listing = Listing.of(Source(path, split="all"))
    packed = isinstance(listing.first, PlainText) if pack is None else pack
    return tokenized(listing, tokenizer or load_tokenizer("bytes"), seq_len, packed, Path("cache"))


def samples_of(corpus):
    entries = [entry for slab in corpus.slabs() for entry in slab]
    samples = [corpus.read(entry) for entry in entries]
    assert [(entry.length, entry.targets) for entry in entries] == [(len(s), len(s.targets)) for s in samples]
    assert corpus.tokens == sum(len(sample) for sample in samples)
    return [(sample.tokens.tolist(), sample.labels.tolist()) for sample in samples]


def read(folder, seq_len=32):
    return samples_of(open_corpus(Shards(folder), seq_len))


def test_the_byte_tokenizer_gives_utf8_bytes_and_survives_saving():
    tokenizer, text = load_tokenizer("bytes"), "a \n\x00é日🙂 ."
    tokenizer.save_pretrained("saved")
    saved = AutoTokenizer.from_pretrained("saved")
    assert saved(text).input_ids == list(text.encode())
    assert saved.decode(list(text.encode())) == text
    assert tokenizer_sha(saved) == tokenizer_sha(tokenizer)


def test_a_reply_and_its_eos_are_the_targets_even_where_the_prompt_has_an_eos():
    folder = build([{"prompt": "a<|endoftext|>", "completion": "bc"}])
    assert read(folder) == [([97, EOS, 98, 99, EOS], [-100, -100, 98, 99, EOS])]


def test_a_tokenizer_that_frames_text_gives_one_bos_and_one_eos():
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A <|endoftext|>", special_tokens=[("<s>", 257), ("<|endoftext|>", EOS)]
    )
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "<s>a", "completion": "b<|endoftext|>"}]
    assert read(build(rows, tokenizer)) == [([257, 97, 98, EOS], [-100, -100, 98, EOS])] * 2


def test_no_token_straddles_the_prompt_and_the_reply():
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_tokens(["ab"])
    assert read(build([{"prompt": "a", "completion": "b"}], tokenizer)) == [([97, 98, EOS], [-100, 98, EOS])]


def test_ready_ids_are_used_as_they_are():
    row = {"input_ids": [70_000, 1, 2], "labels": [-100, 5, 70_001]}
    assert read(build([row])) == [(row["input_ids"], row["labels"])]


@pytest.mark.parametrize("shard_tokens", [3, 1 << 26])
def test_packing_joins_documents_with_eos_across_shards(shard_tokens, monkeypatch):
    monkeypatch.setattr("plimsoll.data.shards.writer.SHARD_TOKENS", shard_tokens)
    windows = read(build([{"text": "abc"}, {"text": " "}, {"text": "d"}, {"text": "efg"}]), seq_len=4)
    assert [tokens for tokens, _ in windows] == [[97, 98, 99, EOS], [100, EOS, 101, 102], [103, EOS]]
    windows = read(build([{"prompt": "abc", "completion": "d"}] * 2, pack=True), seq_len=4)
    assert [labels for _, labels in windows] == [[-100, -100, -100, 100], [EOS, -100, -100, -100], [100, EOS]]


def test_prompts_that_follow_plain_text_are_still_no_targets():
    Path("both").mkdir()
    Path("both/a.txt").write_text("ab")
    write_jsonl("both/b.jsonl", [{"prompt": "c", "completion": "d"}])
    assert read(build(path="both")) == [([97, 98, EOS, 99, 100, EOS], [97, 98, EOS, -100, 100, EOS])]


def test_rows_without_targets_are_counted_and_all_rows_so_is_an_error():
    long, short, cut = ({"prompt": "p" * n, "completion": "reply"} for n in (50, 5, 30))
    stats = Shards(build([short] * 5 + [cut, {"prompt": "p", "completion": None}] + [long] * 3)).manifest.stats
    assert (stats.rows_read, stats.rows_without_targets, stats.rows_truncated) == (10, 4, 1)
    assert stats.longest == 32
    with pytest.raises(InputError, match=r"None of the 10 rows .* within --seq-len 32"):
        build([long] * 10)


def test_the_key_covers_content_tokenizer_and_settings_and_not_the_path():
    rows = [{"prompt": "a", "completion": "b"}]
    grown, templated = load_tokenizer("bytes"), load_tokenizer("bytes")
    grown.add_tokens(["new"])
    templated.chat_template = "{{ messages | map(attribute='content') | join }}"
    first = build(rows)
    built_at = (first / "shards.json").stat().st_mtime_ns
    others = [
        build(rows * 2),
        build(rows, grown),
        build(rows, templated),
        build(rows, seq_len=9),
        build(rows, pack=True),
    ]
    assert len({first, *others}) == 6
    assert build(rows, path="elsewhere.jsonl") == first
    assert (first / "shards.json").stat().st_mtime_ns == built_at


def test_a_message_names_this_runs_file_and_not_that_of_the_run_that_filled_the_cache(caplog):
    folders = set()
    for name in ("first", "second"):
        Path(name).mkdir()
        write_jsonl(f"{name}/a.jsonl", [{"text": "short"}, {"body": "broken"}])
        write_jsonl(f"{name}/a.jsonl-2.jsonl", [{"text": "the longest"}])
        listing = Listing.of(Source(name, skip_broken=True))
        folders.add(folder := tokenized(listing, load_tokenizer("bytes"), 32, False, Path("cache")))
        caplog.clear()
        assert open_tokenized(folder, listing, name, 32)[1].longest_origin == f"{name}/a.jsonl-2.jsonl, line 1"
        assert f"The first is {name}/a.jsonl, line 2" in caplog.text
    assert len(folders) == 1


def test_damaged_shards_are_built_again(caplog):
    folder = build([{"text": "abc"}])
    (folder / "shard-00000.tokens").write_bytes(np.array([1, 2, 3, 4], "<i4").tobytes())
    assert read(build())[0][0] == [97, 98, 99, EOS]
    assert "is damaged" in caplog.text


def test_memory_does_not_grow_with_the_corpus():
    peaks = []
    for rows in (600, 4000):
        write_jsonl("data.jsonl", [{"text": "word " * 200}] * rows)
        tracemalloc.start()
        build()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]
