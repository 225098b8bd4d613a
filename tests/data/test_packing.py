"""Where the documents of a window begin, for every way that windows come. Each document has a token of its own."""

import itertools
import json
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
import torch

from plimsoll import InputError
from plimsoll.config.parsing import parse_settings
from plimsoll.config.resolve import with_defaults
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.data.reading import reader
from plimsoll.data.sampling import pools
from plimsoll.data.sampling.growth import CutWindows
from plimsoll.data.sampling.steps import Cursor
from plimsoll.data.shards.corpus import Shards, TokenFiles, Windows
from plimsoll.data.shards.mix import MaskedStream, Mix, as_mask
from plimsoll.data.shards.mix_manifest import MixManifest
from plimsoll.data.shards.packing import by_document, longest_whole_row
from plimsoll.engine.ranks import Ranks
from plimsoll.training.dataset import DataOpener
from plimsoll.training.oom import with_halved_windows
from plimsoll.training.sources import find_data
from support.mixes import EOS, mix, samples_of, text_file
from support.runs import settings_for, write_jsonl

TOKENIZER = load_tokenizer("bytes")
SEQ_LEN = 24
TEXTS = [letter * (3 + 7 * n % 40) for n, letter in enumerate("abcdefghij")] + ["k<|endoftext|>k"]
IDS = [[140 + n] * (5 + 3 * n) for n in range(6)]
CHATS = {170 + n: (2 + n % 5, 1 + 5 * n % 17) for n in range(20)}
"""The lengths of the prompt and the reply."""
FILES = ["texts.jsonl", "book.txt", "ids.jsonl", "chats.jsonl"]
GROWING = {"auto_grow": True, "grow_plan": f"8,{SEQ_LEN}", "grow_every_steps": 9, "seq_len": None}


def chat(token, prompt, reply):
    return {"input_ids": [token] * (prompt + reply), "labels": [-100] * prompt + [token] * reply}


@pytest.fixture(autouse=True)
def _data(_in_own_folder, monkeypatch):
    monkeypatch.setattr(reader, "_PIECE_CHARACTERS", 300)
    monkeypatch.setattr(pools, "POOL_TOKENS", 200)
    monkeypatch.setattr(pools, "BATCH_CHARACTERS", 60)
    text_file("texts.jsonl", TEXTS)
    # Its pieces differ, or a mix would drop them as duplicates.
    Path("book.txt").write_text("".join("z" * n + "Z" for n in range(44)))
    write_jsonl("ids.jsonl", [{"input_ids": ids} for ids in IDS])
    write_jsonl("chats.jsonl", [chat(token, *lengths) for token, lengths in CHATS.items()])


def opened(**given):
    settings = with_defaults(parse_settings(settings_for("run", **{"seq_len": SEQ_LEN, "batch_size": 3} | given)), 1)
    ranks = Ranks(torch.device("cpu"))
    return DataOpener(settings, TOKENIZER, 257, ranks).load(*find_data(settings, ranks))


def epoch_of(**given):
    """Its windows. Every step starts from a cursor that has been stored."""
    with closing(opened(**given).steps) as feed:
        cursor, windows = feed.start(SEQ_LEN), []
        while not cursor.epoch:
            step = feed.after(Cursor.parse(cursor.to_bytes(), "cursor.json"))
            windows += (samples := [step.corpus.read(entry) for entry in step.entries])
            assert step.targets == sum(len(each.targets) for sample in samples for each in sample.documents())
            cursor = step.after
        assert feed.epoch_tokens is None or feed.count_for_epochs(1) == cursor.step
    return windows


def owners(document):
    return {ord("z") if token == ord("Z") else token for token in document.tokens.tolist()} - {EOS}


def assert_apart(windows, chats=CHATS, has_jumps=False):
    documents = [document for window in windows for document in window.documents()]
    assert max(len(owners(each)) for each in documents) == 1
    assert max(map(len, documents)) <= SEQ_LEN
    found = [(each.tokens[0], each.labels.tolist()) for each in documents if each.tokens[0] in CHATS]
    assert sorted(found) == [(token, chat(token, *lengths)["labels"]) for token, lengths in chats.items()]
    for window in [] if has_jumps else windows:
        assert all(owners(one) != owners(other) for one, other in itertools.pairwise(window.documents()))


def tokens_of(windows):
    return Counter(token for window in windows for token in window.tokens.tolist())


@pytest.mark.parametrize("way", [{}, GROWING, {"streaming": True}, GROWING | {"streaming": True}], ids=str)
def test_documents_are_apart_and_chats_whole_and_no_token_is_lost(way):
    windows = epoch_of(data=FILES, pack=True, **way)
    assert_apart(windows, has_jumps=bool(way))
    assert tokens_of(windows) == tokens_of(epoch_of(data=FILES, pack=True, cross_document=True))


@pytest.mark.parametrize("streaming", [False, True])
def test_a_text_in_pieces_is_one_document_and_an_eos_within_a_row_ends_none(streaming):
    text_file("one.jsonl", TEXTS[-1:])
    for data in ("book.txt", "one.jsonl"):
        assert {len(window.documents()) for window in epoch_of(data=data, streaming=streaming)} == {1}


def test_a_mix_with_masks_and_one_without_kinds():
    mix(*FILES, workers=1)
    assert_apart(epoch_of(data="mix"))
    files = Mix(Path("mix")).stream("train").files
    # The last piece of the book, and the first chat.
    rows = (files.rows - len(CHATS) - len(IDS) - 1, files.rows - len(CHATS))
    mask = as_mask([(row, files.locate(row)[0], files.locate(row)[1].length) for row in rows])
    masked = by_document(Windows(MaskedStream(files, mask, {}), SEQ_LEN), "mix")
    assert_apart(samples_of(masked), dict(list(CHATS.items())[1:]))

    path, expected = Path("mix", MixManifest.FILE), [each.seams.tolist() for each in epoch_of(data="mix")]
    stored = json.loads(path.read_text().replace('"has_kinds": true', '"has_kinds": false'))
    path.write_bytes(MixManifest.model_validate(stored).to_bytes())
    assert [each.seams.tolist() for each in epoch_of(data="mix")] == expected


def test_both_sides_of_a_split_and_halved_windows():
    given = {"data": FILES, "pack": True, "val_frac": 0.3}
    validation = opened(**given).validation
    for held_out in (validation, CutWindows(validation, 7)):
        assert_apart(epoch_of(**given) + samples_of(held_out))
    write_jsonl("one.jsonl", [chat(170, 10, 10)])
    with pytest.raises(InputError, match="leaves nothing to train on"):
        opened(**given | {"data": "one.jsonl"})
    halved = with_halved_windows(opened(**given).steps.start(600), 600)
    assert with_halved_windows(halved, 300) and not with_halved_windows(halved, 500)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_chat_beyond_the_length_is_truncated_and_counted(streaming, caplog):
    write_jsonl("long.jsonl", [chat(170, 20, 60), chat(171, 30, 2), chat(172, 3, 4)])
    windows = epoch_of(data=["texts.jsonl", "long.jsonl"], streaming=streaming)
    assert_apart(windows, {170: (20, 4), 172: (3, 4)})
    assert ("2 of 14 rows are truncated" if streaming else "truncates 2 rows with a prompt") in caplog.text
    plain = opened(data=["texts.jsonl", "long.jsonl"], cross_document=True).steps.corpus
    assert isinstance(plain.stream, Shards) and longest_whole_row(plain) == 80


def test_any_window_costs_the_same_few_reads(monkeypatch):
    write_jsonl("many.jsonl", [chat(170, 2, 3 + n % 9) for n in range(3000)])
    corpus, read, counts = opened(data="many.jsonl", pack=True).steps.corpus, TokenFiles._read, []
    monkeypatch.setattr(TokenFiles, "_read", lambda *call: counts.append(call[-1]) or read(*call))
    for number in (0, corpus.size // 2, corpus.size - 1):
        counts.clear()
        corpus.entries([number])
        assert 0 < sum(counts) < 8 * SEQ_LEN


@pytest.mark.parametrize("way", [{}, {"pack": True}, {"streaming": True}], ids=str)
def test_the_rounds_of_a_chat_are_held_out_together(way, monkeypatch):
    encode = Encoder.encode

    def in_rounds(*call):
        for origin, example, whole in encode(*call):
            yield from ((origin, example, whole.part(0, len(whole) - less)) for less in (2, 1, 0))

    monkeypatch.setattr(Encoder, "encode", in_rounds)
    monkeypatch.setattr(pools, "POOL_TOKENS", 10_000)
    write_jsonl("pairs.jsonl", [{"prompt": letter * 2, "completion": letter * 4} for letter in "abcdefghijklmnopqrst"])
    given = way | {"data": "pairs.jsonl", "val_frac": 0.3}
    sides = (epoch_of(**given), samples_of(opened(**given).validation))
    trained, held = (Counter(each.tokens[0] for sample in side for each in sample.documents()) for side in sides)
    assert len(trained) + len(held) == 20 and {*trained.values()} == {*held.values()} == {3}
