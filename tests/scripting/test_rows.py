"""Rows from Python are the data that the same file is."""

import datetime
import io
import json
import shutil
import stat
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

import plimsoll
from plimsoll import InputError
from plimsoll.config.given_rows import file_of_rows
from plimsoll.scripting.rows import GivenRows, stored, with_rows_apart
from support.runs import TINY, assert_identical, train, write_jsonl

ROWS = [{"prompt": f"How deep is café {number}?", "response": f"{number} feet."} for number in range(24)]
SHORT = {"max_steps": 3, "batch_size": 4}


def written(table):
    name = stored(GivenRows("data", table), "cache")
    return [json.loads(line) for line in file_of_rows(name, Path("cache")).read_text().splitlines()]


def test_rows_are_the_run_of_their_file_and_resume_on_another_machine(monkeypatch):
    train("file", data=write_jsonl("a.jsonl", ROWS[:20]), val_data=write_jsonl("b.jsonl", ROWS[20:]), **SHORT)
    monkeypatch.setenv("PLIMSOLL_CACHE", "cache")
    train("rows", data=ROWS[:20], val_data=ROWS[20:], stop_after_steps=2, encoding="utf-16", **SHORT)
    readable = [path for path in Path("cache").iterdir() if stat.S_IMODE(path.stat().st_mode) & 0o077]
    assert (readable, len(list(Path("cache/rows").iterdir()))) == ([], 2)
    assert not [
        path for path in Path("rows").rglob("*.json*") if "How deep" in (t := path.read_text()) or "cache/" in t
    ]

    shutil.rmtree("cache")
    with pytest.raises(InputError, match="given in Python, and this machine's cache does not have them"):
        plimsoll.train(out="rows")
    with pytest.raises(InputError, match="The data differs from the checkpoint's"):
        train("rows", data=ROWS[1:20], val_data=ROWS[20:], **SHORT)
    train("rows", data=pd.DataFrame(ROWS[:20]), val_data=datasets.Dataset.from_list(ROWS[20:]), **SHORT)
    assert_identical("rows", "file")


def test_a_broken_row_is_named_by_its_place():
    with pytest.raises(InputError, match=r"^data@\w{16}, row 3 \(index 2\): there is no field `response`"):
        plimsoll.preview(data=[*ROWS[:2], {"prompt": "Why?"}], **TINY)


def test_tables_give_their_rows_without_what_their_library_adds():
    calls = [{"calls": [{"depth": 3}]}, {"calls": [{"dock": "A"}]}]
    dataset = datasets.Dataset(datasets.table.pa.Table.from_pylist(calls))
    assert dataset[0] != calls[0]
    on_arrow = dataset.data.table.to_pandas(types_mapper=pd.ArrowDtype)
    for table in (dataset, dataset.with_format("pandas"), dataset.to_pandas(), on_arrow):
        assert written(table) == calls
    assert written(dataset.select([1]).with_transform(lambda rows: {"text": ["a"]})) == [{"text": "a"}]
    frame = pd.DataFrame({"text": ["a", None], "n": pd.array([1, None]), "day": [datetime.datetime(2020, 1, 2), None]})
    assert written(frame) == [{"text": "a", "n": 1, "day": "2020-01-02 00:00:00"}, dict.fromkeys(frame)]
    chat = [{"role": "user", "content": "Hi"}]
    assert written(["a", {"input_ids": np.arange(2)}, chat]) == [
        {"text": "a"},
        {"input_ids": [0, 1]},
        {"messages": chat},
    ]


def test_tables_lose_nothing_that_their_rows_have():
    rows = [{"question": "Deep?", "answer": 42, "score": 0.5}, {"question": "Wide?", "answer": None, "score": None}]
    frame = pd.DataFrame(rows)
    for table in (frame, frame.set_index("question"), frame.set_index("question", drop=False), frame.set_axis([7, 7])):
        assert json.dumps(written(table)) == json.dumps(rows)
    masked = [{"input_ids": [1, 2], "loss_mask": [0, 1]}]
    assert written(datasets.Dataset.from_list(masked).with_format("torch", ["input_ids"], True)) == masked


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="This release of datasets stores every object as a struct.")
def test_a_null_that_a_dataset_has_kept_apart_from_an_absent_key_stays():
    rows = [{"tools": [{"unit": None, "dock": 1}]}, {"tools": [{"name": "a"}]}]
    assert written(datasets.Dataset.from_list(rows, on_mixed_types="use_json")) == rows


def test_the_file_is_written_once_and_mended_if_damaged():
    path = file_of_rows(stored(GivenRows("data", ROWS), "cache"), Path("cache"))
    first = path.stat()
    assert (written(ROWS), path.stat().st_ino, stat.S_IMODE(first.st_mode)) == (ROWS, first.st_ino, 0o600)
    path.write_text("{}")
    assert written(ROWS) == ROWS


@pytest.mark.parametrize(
    "paths",
    [["a.jsonl", "my notes.txt"], ["corpsu"], ["OWNER/NAME", "web/*"], [Path("a b")], [f"{n}.csv" for n in range(30)]],
)
def test_paths_stay_paths_even_if_mistyped(paths):
    assert with_rows_apart("data", iter(paths)) == paths


@pytest.mark.parametrize(
    "texts", [["One text."], ["船很深", "港口"], ["and/or", ".", *"abcdefghi"], ["x" * 5000 + " y"]]
)
def test_other_strings_are_texts(texts):
    assert with_rows_apart("data", tuple(texts)) == [GivenRows("data", texts)]


def test_tables_and_paths_can_be_given_together():
    assert with_rows_apart("data", [ROWS, "a.jsonl"]) == [GivenRows("data", ROWS), "a.jsonl"]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ([], "is empty"),
        ({"a.jsonl", "b.jsonl"}, "another order in each process"),
        (io.StringIO('{"text": "A line of JSON."}'), "an open file"),
        (pd.DataFrame(), "has no rows"),
        (["a.jsonl", "A text."], "'a.jsonl', which looks like a path"),
        (["a.jsonl", ROWS[0]], "'a.jsonl', which looks like a path"),
        ([ROWS[0], 7], r"row 2 \(index 1\) is 7"),
        ([{"text": "a", "image": object()}], r"row 1 \(index 0\): `image` cannot be read"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), "DatasetDict with the keys 'train'"),
        (datasets.Dataset.from_list(ROWS).to_iterable_dataset(), "may have no end"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns called 'text'"),
    ],
)
def test_what_is_not_rows_is_refused(data, said):
    with pytest.raises(InputError, match=said):
        plimsoll.train(data=data, cache_dir="cache")
    assert not list(Path("cache").glob("rows/*"))
