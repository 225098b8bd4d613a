"""Streams, with pools and parts so small that a few kilobytes have many of each."""

import json
import random
from collections import Counter
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from plimsoll import InputError
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.data.reading import reader
from plimsoll.data.reading.source import Listing, Source
from plimsoll.data.sampling import pools
from plimsoll.data.sampling.bookmark import StreamPosition
from plimsoll.data.sampling.pools import Pools, PoolSpec, Stream
from plimsoll.data.sampling.steps import Cursor, Skip
from support.runs import write_jsonl

EOS = 256
TOKENIZER = load_tokenizer("bytes")


@pytest.fixture(autouse=True)
def _small_pools(monkeypatch):
    monkeypatch.setattr(pools, "POOL_TOKENS", 400)
    monkeypatch.setattr(pools, "BATCH_CHARACTERS", 60)
    monkeypatch.setattr(reader, "PART_BYTES", 300)


def corpus(files=6, rows=25):
    """Every document once, in files of three formats. Returns the documents."""
    generator, documents = random.Random(0), []
    Path("web").mkdir()
    for file in range(files):
        texts = [f"{file}-{row}:" + "x" * generator.randrange(30) for row in range(rows)]
        documents += texts
        lines = write_jsonl("lines", [{"text": text} for text in texts]).read_bytes()
        if file % 3 == 0:
            Path(f"web/{file}.jsonl").write_bytes(lines)
        elif file % 3 == 1:
            Path(f"web/{file}.jsonl.zst").write_bytes(zstandard.compress(lines))
        else:
            pq.write_table(pa.table({"text": texts}), f"web/{file}.parquet", row_group_size=7)
    return documents


def make_pools(name="web", packed=True, seed=0, skip=False, **recipe):
    listing = Listing.of(Source(name, skip_broken=skip))
    return Pools(listing, Encoder(TOKENIZER), PoolSpec(16 if packed else 64, packed, seed, **recipe), 257)


def session(steps, cursor=None, size=(4, None), **options):
    """A new stream, as after a restart. Gives each step's samples and the cursor after it."""
    with closing(Stream(make_pools(**options), "sha", lambda work: work(), *size)) as stream:
        cursor = stream.start(16) if cursor is None else Cursor.parse(cursor.to_bytes(), "cursor.json")
        taken = []
        for _ in range(steps):
            step = stream.after(cursor)
            cursor = step.after
            taken.append(([step.corpus.read(entry).tokens.tolist() for entry in step.entries], cursor))
        return taken


def by_epoch(taken):
    epochs = [[]]
    for samples, cursor in taken:
        epochs[-1] += samples
        epochs += [[]] if cursor.epoch == len(epochs) else []
    return epochs[:-1]


@pytest.mark.parametrize("size", [(4, None), (None, 90)])
def test_each_epoch_has_every_row_once_in_a_new_order_that_mixes_the_files(size):
    documents = corpus()
    taken = session(90, size=size, packed=False)
    first, second = ([bytes(ids[:-1]).decode() for ids in epoch] for epoch in by_epoch(taken)[:2])
    assert sorted(first) == sorted(second) == sorted(documents)
    assert first != second
    assert len({text[0] for text in first[:30]}) >= 3
    assert all(len(samples) <= 4 if size[0] else sum(map(len, samples)) <= 90 for samples, _ in taken)
    assert session(3, size=size, packed=False, seed=1) != taken[:3]


def test_packing_loses_no_token_between_pools():
    documents = corpus(rows=24)
    [windows, *_] = by_epoch(session(60))
    expected = Counter(token for text in documents for token in [*text.encode(), EOS])
    assert expected.total() % 16 > 1
    assert Counter(token for window in windows for token in window) == expected
    assert Counter(map(len, windows)) == {16: expected.total() // 16, expected.total() % 16: 1}


@pytest.mark.parametrize(("packed", "size"), [(True, (4, None)), (False, (5, None)), (False, (None, 90))])
def test_a_resume_after_every_single_step_gives_the_unbroken_stream(packed, size):
    corpus(rows=13)
    unbroken, cursor = session(32, size=size, packed=packed), None
    assert unbroken[-1][1].epoch >= 1
    for expected in unbroken:
        [step] = session(1, cursor, size, packed=packed)
        assert step == expected
        cursor = step[1]


def test_a_late_resume_reads_no_more_than_an_early_one(monkeypatch):
    write_jsonl("one.jsonl", [{"text": f"row {n}"} for n in range(6000)])
    taken, part, opened = session(700, name="one.jsonl"), reader.Reader.part, []
    monkeypatch.setattr(reader.Reader, "part", lambda self, number: opened.append(number) or part(self, number))
    for _, cursor in (taken[5], taken[-1]):
        opened.clear()
        session(1, cursor, name="one.jsonl")
        assert cursor.epoch == 0
        assert 0 < len(opened) <= 12 < Path("one.jsonl").stat().st_size / 300 / 30


def test_a_rollback_leaves_out_exactly_the_skipped_samples():
    corpus()
    unbroken = session(30)
    skipping = unbroken[2][1].model_copy(update={"events": (Skip(step=5, start=16, stop=80),)})
    assert [samples for samples, _ in session(4, skipping)] == [unbroken[n][0] for n in (3, 20, 21, 22)]


def test_data_that_changed_under_the_cursor_is_refused():
    write_jsonl("one.jsonl", [{"text": "a" * 50}] * 40)
    [(_, cursor)] = session(1, name="one.jsonl")
    write_jsonl("one.jsonl", [{"text": "b" * 50}] * 40)
    with pytest.raises(InputError, match="no longer gives the samples"):
        session(1, cursor, name="one.jsonl")


def test_held_out_rows_are_never_trained_on_whatever_the_seed(monkeypatch):
    documents = corpus()
    [trained, *_] = by_epoch(session(40, packed=False, seed=3, held_out=0.2))
    monkeypatch.setattr(pools, "POOL_TOKENS", 1 << 20)
    held = [
        each.tokens.tolist()
        for each in make_pools(packed=False, held_out=0.2, side="validate").at(StreamPosition()).samples
    ]
    assert 15 < len(held) < 45
    assert sorted(bytes(ids[:-1]).decode() for ids in trained + held) == sorted(documents)


def test_broken_rows_stop_a_stream_or_are_counted_once_over_resumes():
    lines = [json.dumps({"text": f"row number {n}"}) if n % 10 != 9 else '{"text": "cut' for n in range(100)]
    Path("one.jsonl").write_text("\n".join(lines))
    with pytest.raises(InputError, match=r"one\.jsonl.*line \d+: this row is not valid JSON"):
        session(30, name="one.jsonl")
    cursor = None
    while cursor is None or not cursor.epoch:
        [(_, cursor)] = session(1, cursor, name="one.jsonl", packed=False, skip=True)
    losses = cursor.state.bookmark.losses
    assert (losses.rows_broken, losses.rows_read, cursor.samples_consumed) == (10, 90, 90)


@pytest.mark.parametrize(
    ("row", "message"),
    [({"prompt": "p" * 99, "completion": "r"}, "has a target token"), ({"input_ids": [1, 999]}, "has token id 999")],
)
def test_a_stream_that_cannot_be_learnt_from_says_so_at_once(row, message):
    write_jsonl("one.jsonl", [row] * 500)
    with pytest.raises(InputError, match=message):
        session(1, name="one.jsonl", packed=False)
