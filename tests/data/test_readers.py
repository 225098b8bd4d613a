import json
from pathlib import Path

import pytest

from plimsoll import InputError
from plimsoll.data import json_stream
from plimsoll.data.readers import read_examples
from plimsoll.data.rows import Exchange, FieldNames, Text, TokenIds

ROWS = [{"prompt": "café “x”", "completion": "null"}, {"prompt": "a\nb", "completion": "007"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(content, name="data.jsonl", by_line=False, **fields):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [example for _, example in read_examples(Path(name), FieldNames(**fields), by_line)]


@pytest.mark.parametrize("block", [3, 1 << 18])
@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.strip(),
        LINES.replace("\n", "\r\n\r\n"),
        LINES.replace('"prompt"', '" Prompt"'),
        LINES.replace("}\n", ', "extra": [1, {"a": null}]}\n'),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.encode("utf-16-be"),
        LINES.encode("cp1252"),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
    ],
)
def test_every_ordinary_way_to_save_json_reads_the_same(content, block, monkeypatch):
    monkeypatch.setattr(json_stream, "_BLOCK_CHARACTERS", block)
    assert read(content) == [Exchange("café “x”", "null"), Exchange("a\nb", "007")]


@pytest.mark.parametrize(
    ("row", "fields", "example"),
    [
        ({"text": "a"}, {}, Text("a")),
        ({"text": None}, {}, Text("")),
        ({"text": "a", "body": "b"}, {"text": "body"}, Text("b")),
        ({"q": "a", "r": 4}, {"prompt": "q", "response": "r"}, Exchange("a", "4")),
        ({"instruction": "a", "input": "", "output": "c"}, {}, Exchange("### Instruction:\na\n\n### Response:\n", "c")),
        (
            {"instruction": "{a}", "input": "b", "output": "c", "text": "all"},
            {},
            Exchange("### Instruction:\n{a}\n\n### Input:\nb\n\n### Response:\n", "c"),
        ),
        ({"input_ids": [1, 2]}, {}, TokenIds([1, 2], [1, 2])),
        (
            {"input_ids": [0, 1, 2], "labels": [0, -100, 7], "attention_mask": [0, 1, 1]},
            {},
            TokenIds([1, 2], [-100, 7]),
        ),
    ],
)
def test_rows_are_recognised_by_their_fields(row, fields, example):
    assert read(json.dumps(row), **fields) == [example]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n\n{"text": "cut of', "line 3: this row is not valid JSON"),
        ('{"text": "a"}\n{"text": "b\n{"text": "c"}\n', "line 2: this row is not valid JSON"),
        ('[{"text": "a"},\n', "ends inside its JSON array"),
        ('{"text": "a"}\n{"txet": "b"}', "line 2: there is no field `text`, only `txet`"),
        ('{"text": ["a"]}', "line 1: `text` should be text"),
        ('{"text": "\\ud83d"}', "line 1: `text` has half of a surrogate"),
        ('"a"', "line 1: expected an object"),
        ('{"title": "a", "body": "b"}', "among the fields title, body.*\n.*--text-field"),
        ('{"input_ids": [1, 2], "labels": [1]}', "as long as `input_ids`"),
        ('{"input_ids": [1, -2]}', "list of token ids"),
        ('{"text": "é"}\n'.encode() + b'{"text": "\xff"}', "line 2: the bytes are not UTF-8"),
        (b"\x1f\x8b\x08\x00", "binary or compressed"),
    ],
)
def test_a_broken_row_is_named_by_file_and_line(content, message):
    with pytest.raises(InputError, match=f"data.jsonl.*{message}"):
        read(content)


def test_a_huge_row_is_refused(monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_ROW_CHARACTERS", 1 << 18)
    with pytest.raises(InputError, match="line 1: this row is longer than"):
        read(json.dumps({"text": "a" * (1 << 20)}))


def test_plain_text_is_one_document_or_a_row_for_each_line():
    text = "some words on a line\n\n" * 5000
    pieces = read(text, "data.txt")
    assert "".join(piece.text for piece in pieces) == text
    assert [piece.opens for piece in pieces] == [True] + [False] * (len(pieces) - 1)
    assert [piece.closes for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert read(text, "data.txt", by_line=True) == [Text("some words on a line")] * 5000
