"""Rows that are too long and files that expand are refused in little memory, and what is merely large is read."""

import bz2
import gzip
import lzma
import random
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import zstandard
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from plimsoll import InputError
from plimsoll.data.encoding import encode
from plimsoll.data.reading import columnar, expansion
from plimsoll.data.reading.rows import BrokenRows, PlainText
from plimsoll.data.reading.source import Listing, Source
from support.processes import run
from support.runs import write_jsonl

# The peak is this program's own: the one that `getrusage` gives begins at its parent's.
FIRST_ROWS = """
import re, sys
from plimsoll import InputError
from plimsoll.data.reading.source import Listing, Source
for name in sys.argv[1:]:
    try:
        _ = Listing.of(Source(name)).first
    except InputError as error:
        print(error.cause)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def shared(value, rows):
    return pa.DictionaryArray.from_arrays(pa.array([0] * rows, pa.int32()), [value])


def parquet(name, **columns):
    options = {"store_schema": False, "dictionary_pagesize_limit": 1 << 30, "write_statistics": False}
    pq.write_table(pa.table(columns), name, compression="zstd", **options)
    return name


def examples(name, broken=None):
    return [example for _, example in Listing.of(Source(name)).examples(broken)]


def test_gigabytes_in_a_few_kilobytes_are_refused_before_their_first_row_and_in_little_memory():
    value = shared("a" * 20_000_000, 200)
    turns = pa.StructArray.from_arrays([pa.array(["user"] * 200), value], ["role", "content"])
    names = [
        parquet("flat.parquet", text=value),
        parquet("one-chat.parquet", messages=pa.ListArray.from_arrays([0, 200], turns)),
    ]
    pa.feather.write_feather(pa.table({"text": value}), "shared.feather", compression="zstd")
    names.append("shared.feather")
    for suffix, compress in (
        ("gz", gzip.compress),
        ("zst", zstandard.compress),
        ("xz", lzma.compress),
        ("bz2", bz2.compress),
    ):
        names.append(f"a.txt.{suffix}")
        Path(names[-1]).write_bytes(compress(b"a" * (4 << 20)) * 1000)
    *causes, peak = run([sys.executable, "-c", FIRST_ROWS, *names]).output.splitlines()
    assert [cause.partition(",")[0] for cause in causes] == names
    assert all(" 1: from here the file expands" in cause for cause in causes)
    assert int(peak) < 500_000


def feather(name, **columns):
    pa.feather.write_feather(pa.table(columns), name, compression="zstd")
    return name


def deltas(name, **columns):
    pq.write_table(pa.table(columns), name, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")
    return name


@pytest.mark.parametrize(
    "write",
    [
        lambda: parquet("a.parquet", text=["a" * (4 << 20)]),
        lambda: parquet("a.parquet", text=pa.nulls(2_000_000, pa.string())),
        lambda: parquet("a.parquet", input_ids=[[1] * 1_000_000]),
        lambda: deltas("a.parquet", text=["a" * 10_000] * 2000),
        lambda: feather("a.feather", text=["a" * (4 << 20)]),
        lambda: feather("a.feather", text=pa.nulls(20_000_000)),
    ],
)
def test_so_is_any_other_way_to_expand(write, monkeypatch):
    monkeypatch.setattr(expansion, "FREE_BYTES", 1 << 20)
    with pytest.raises(InputError, match=r"row \d+: from here the file expands"):
        examples(write())


def test_the_line_is_named_however_much_honest_text_comes_first(monkeypatch):
    monkeypatch.setattr(expansion, "FREE_BYTES", 1 << 20)
    honest = "".join(random.Random(line).randbytes(50).hex() + "\n" for line in range(9000))
    Path("a.txt.zst").write_bytes(zstandard.compress(honest.encode()) + zstandard.compress(b"a" * (20 << 20)))
    with pytest.raises(InputError, match=r"a.txt.zst, line 9001: from here"):
        examples("a.txt.zst")


@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())]
)
def test_a_shared_prompt_and_one_long_row_are_no_expansion(kind, monkeypatch):
    monkeypatch.setattr(expansion, "FREE_BYTES", 0)
    monkeypatch.setattr(columnar, "_BYTES_AT_A_TIME", 50_000)
    replies = [random.Random(row).randbytes(40_000 if row == 7 else 30).hex() for row in range(1000)]
    table = pa.table({"prompt": pa.array(["Be brief. " * 300] * 1000, kind), "completion": pa.array(replies, kind)})
    pq.write_table(table, "a.parquet", row_group_size=600, dictionary_pagesize_limit=1000, write_batch_size=50)
    pa.feather.write_feather(table, "a.feather", compression="zstd")
    for name in ("a.parquet", "a.feather"):
        assert [example.reply for example in examples(name)] == replies


def test_a_long_reply_is_a_broken_row_and_a_book_is_not():
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": "b" * 30_000_000}]
    with pytest.raises(InputError, match=r"a.jsonl, line 2: this row is longer than 4,194,304 characters"):
        examples(str(write_jsonl("a.jsonl", rows)))
    assert len(examples("a.jsonl", BrokenRows(skip=True))) == 1
    assert examples(str(write_jsonl("a.jsonl", [{"text": "word " * 2_000_000}]))) == [PlainText("word " * 2_000_000)]


@pytest.mark.parametrize("style", ["byte level", "a space before every text"])
def test_a_long_text_is_tokenized_in_pieces_to_the_same_ids(style, monkeypatch):
    words = ["plum", "it's", "fig,", "\n", "  ", "12345", "梅の実。", "sloe\n\n", "a"]
    text = " ".join(random.Random(0).choices(words, k=4000)) + "\n" + "梅の実。" * 400
    backend = Tokenizer(models.BPE())
    if style == "byte level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        backend.normalizer = normalizers.Prepend(" ")
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?\w+|\W"), "isolated")
    backend.train_from_iterator([text], trainers.BpeTrainer(vocab_size=90, special_tokens=["$"], show_progress=False))
    encoder = encode.Encoder(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="$"))
    monkeypatch.setattr(encode, "_LONG_CHARACTERS", 1000)
    monkeypatch.setattr(encode, "BATCH_CHARACTERS", 300)
    whole, sizes = encoder._tokenize_whole, []
    monkeypatch.setattr(encoder, "_tokenize_whole", lambda texts: sizes.extend(map(len, texts)) or whole(texts))
    [(_, [sample])] = encoder.encode_batch([PlainText(text)])
    assert sample.tokens.tolist() == [*backend.encode(text).ids, 0]
    assert max(sizes) < 400


def test_a_table_that_is_too_wide_and_an_unpacked_book_are_refused():
    Path("wide.csv").write_text("text" + "," * 20_000 + "\na\n")
    with pytest.raises(InputError, match="line 1 has over 16,384 columns"):
        examples("wide.csv")
    book = Listing.of(Source(str(write_jsonl("book.jsonl", [{"text": "word " * 10**6}]))))
    assert book.packed(True).first.text
    with pytest.raises(InputError, match=r"line 1: .*unpacked text"):
        _ = book.packed(False).first
