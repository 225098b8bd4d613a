"""A row with an image, a sound or a video is refused, and not trained on without it."""

import pyarrow as pa
import pytest
from pyarrow import parquet

from plimsoll.config.settings import Settings
from plimsoll.data.reading.source import Listing, Source
from plimsoll.errors import InputError
from support.runs import write_jsonl

PAIR = {"question": "What is it?", "answer": "A ship."}
TEXT_PART = {"type": "text", "text": "What is it?"}


def chat(content, role="user", **beside):
    return {"messages": [{"role": role, "content": content, **beside}, {"role": "assistant", "content": "A ship."}]}


def read(path, **settings):
    return [example for _, example in Listing.of(Source.of(str(path), Settings(**settings))).examples()]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (PAIR | {"Image": "ship.png"}, "image"),
        (chat("<image>What is it?") | {"images": ["ship.png"]}, "images"),
        ({"text": "A horn.", "audio": {"path": "horn.wav"}}, "audio"),
        (chat([{"type": "image", "text": None}, TEXT_PART]), "image"),
        (chat([{"video": "ship.mp4"}, {"text": "What is it?"}]), "video"),
        (chat({"type": "input_audio", "input_audio": {}}), "audio"),
        (chat("What is it?", images=["aGk="]), "images"),
    ],
)
def test_it_is_refused_unless_the_run_began_before_that(row, name):
    path = write_jsonl("rows.jsonl", [row])
    with pytest.raises(InputError, match=f"line 1: .* has `{name}`"):
        read(path)
    assert len(read(path, split_version=1)) == 1


def test_of_a_table_only_the_rows_that_have_one_are_broken():
    rows = [PAIR | {"images": []}, PAIR | {"images": [{"bytes": b"\x89PNG"}]}, PAIR | {"images": None}]
    parquet.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    with pytest.raises(InputError, match="row 2: this row has `images`"):
        read("rows.parquet", prompt_field="question", response_field="answer")
    assert len(read("rows.parquet", skip_broken_rows=True)) == 2


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"text": "A ship.", "image": "ship.png"}, {"text_field": "text"}),
        ({"image": "What is it?", "answer": "A ship."}, {"prompt_field": "image", "response_field": "answer"}),
        (chat([TEXT_PART | {"image": None}]), {}),
        (chat({"image": "ubuntu"}, role="tool"), {}),
    ],
)
def test_text_that_is_only_called_so_is_read(row, settings):
    (example,) = read(write_jsonl("rows.jsonl", [row]), **settings)
    assert "A ship." in example.plain_text
