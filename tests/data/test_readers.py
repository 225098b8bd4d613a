"""One file, in every format and however it was saved."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import zstandard

from plimsoll import InputError
from plimsoll.data.reading import json_rows, reader
from plimsoll.data.reading import rows as row_module
from plimsoll.data.reading.rows import BrokenRows, Chat, Exchange, FieldNames, PlainText, TokenIds
from plimsoll.data.reading.source import Listing, Source
from support.processes import run

ROWS = [{"prompt": "café “x”; y, z", "completion": "null"}, {"prompt": 'a\n"b"', "completion": "007"}]
EXPECTED = [Exchange(row["prompt"], row["completion"]) for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, **options):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **options).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def save(content, name):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(content, name="data.jsonl", by_line=False, broken=None, **fields):
    source = Source(save(content, name), fields=FieldNames(**fields), by_line=by_line, skip_broken=bool(broken))
    return [example for _, example in Listing.of(source).examples(broken)]


def columnar(write, rows=ROWS):
    file = io.BytesIO()
    write(pa.Table.from_pylist(rows), file)
    return file.getvalue()


def write_arrow_stream(rows, file):
    with pa.ipc.new_stream(file, rows.schema) as writer:
        writer.write_table(rows)


SAVINGS = {
    "utf-8": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last line end": str.rstrip,
    "blank lines": lambda text: f"\n{text}  \n\n",
    "names in another case": lambda text: text.replace("prompt", " Prompt").replace("completion", "COMPLETION "),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd in two frames": lambda text: zstandard.compress(text[:9].encode()) + zstandard.compress(text[9:].encode()),
    "utf-8 with a BOM": lambda text: text.encode("utf-8-sig"),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize(("name", "text"), [("a.jsonl", LINES), ("a.json", LINES), ("a.CSV", table())])
def test_however_a_file_was_saved_it_reads_the_same(name, text, saving):
    assert read(SAVINGS[saving](text), name) == EXPECTED


@pytest.mark.parametrize("block", [3, 1 << 18])
@pytest.mark.parametrize(
    "content",
    [
        LINES.replace("}\n", ', "extra": [1, {"a": null}]}\n'),
        LINES.replace("}\n", "}\n{}\nnull\n"),
        f"// exported today\n```json\n{LINES}```",
        LINES.replace("}\n", ', "extra": [1, ], }\n'),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        json.dumps(ROWS[:1]) + json.dumps(ROWS[1:]),
        json.dumps({"version": 1, "data": ROWS}),
        json.dumps(dict(enumerate(ROWS))),
        json.dumps(dict(zip("ab", ROWS, strict=True))),
        json.dumps({"columns": [*ROWS[0]], "index": [0, 1], "data": [[*row.values()] for row in ROWS]}),
        json.dumps({name: {str(n): row[name] for n, row in enumerate(ROWS)} for name in ROWS[0]}),
        json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    ],
)
def test_every_layout_of_json_reads_the_same(content, block, monkeypatch):
    monkeypatch.setattr(json_rows, "_BLOCK_CHARACTERS", block)
    assert read(content) == EXPECTED


@pytest.mark.parametrize(
    "content",
    [
        table(delimiter=";"),
        table(delimiter="\t"),
        table(delimiter="|", quoting=csv.QUOTE_ALL),
        "sep=;\n" + table(delimiter=";"),
        "Support tickets, March,\n,\n# exported\n" + table() + ",\n,\n",
        f"```csv\n{table()}```\n",
        table() + table(ROWS[:1]).splitlines()[0],
        table([{"": n} | row | {"notes": "x"} for n, row in enumerate(ROWS)]),
        table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    ],
)
def test_every_layout_of_a_table_reads_the_same(content):
    assert read(content, "data.csv") == EXPECTED


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.parquet", columnar(pq.write_table)),
        ("a.parquet", columnar(lambda rows, file: pq.write_table(rows, file, row_group_size=1))),
        ("a.parquet.gz", gzip.compress(columnar(pq.write_table))),
        ("a.arrow", columnar(write_arrow_stream)),
        ("a.feather", columnar(pa.feather.write_feather)),
        ("a.jsonl.zst", zstandard.compress(LINES.encode())),
        ("a.csv.txt", table().encode()),
        ("from-excel.txt", table(delimiter="\t").encode()),
        ("rows.txt", LINES.encode()),
        ("no-extension.gz", gzip.compress(LINES.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_format_reads_the_same(name, content):
    assert read(content, name) == EXPECTED


def test_a_spreadsheets_cells_come_through_unchanged():
    cells = ["null", "NA", "007", "1.50", "TRUE", " padded ", "two\nlines", 'a "quote", and; more', "x" * 200_000]
    saved = table([{"Text": cell, "id": 1} for cell in cells]).replace("\n", "\r\n").encode("utf-8-sig")
    assert read(saved, "data.csv") == [PlainText(cell) for cell in cells]


def test_a_single_column_and_tabs_need_no_quoting():
    cells = ["Well, yes; no", '"Hi," he said', '"never closed', "last"]
    assert read("\n".join(["text", *cells]), "data.csv") == [PlainText(cell) for cell in cells]
    assert read("\n".join(f"{each}\t1" for each in ["text", *cells]), "data.tsv") == [PlainText(cell) for cell in cells]


def test_valid_jsonl_is_never_cast_to_one_schema():
    rows = [{"id": n, "text": None, "note": None} for n in range(5000)]
    rows += [{"id": "x7", "text": "a", "note": "b", "more": [1]}, {"text": 7}, {"text": float("nan")}]
    content = "\n\n".join(map(json.dumps, rows)) + '\n{"text": 2.50}'
    assert read(content) == [PlainText("")] * 5000 + [PlainText("a"), PlainText("7"), PlainText(""), PlainText("2.50")]


USER, ASSISTANT = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
CALL = {"type": "function", "id": "call00001", "function": {"name": "f", "arguments": {"x": 1}}}
WITH_TOOLS = Chat(
    [
        USER,
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "2", "tool_call_id": "call00001"},
        ASSISTANT,
    ],
    [{"type": "function", "function": {"name": "f"}}],
)
OPENAI = {
    "messages": [
        USER,
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]},
        {"role": "tool", "content": "2"},
        ASSISTANT,
    ],
    "tools": WITH_TOOLS.tools,
}
TURNS = [("human", "a"), ("function_call", json.dumps(CALL["function"])), ("observation", "2"), ("gpt", "b")]
SHAREGPT = {"conversations": [{"from": who, "value": what} for who, what in TURNS], "tools": '[{"name": "f"}]'}


@pytest.mark.parametrize(
    ("row", "fields", "example"),
    [
        ({"text": "a"}, {}, PlainText("a")),
        ("a", {}, PlainText("a")),
        ({"text": "a", "Body Text": "b"}, {"text": "body_text"}, PlainText("b")),
        ({"q": "a", "r": 4}, {"prompt": "q", "response": "r"}, Exchange("a", "4")),
        ({"prompt": None, "completion": "b"}, {}, Exchange("", "")),
        ({"question": "a", "answer": "b"}, {}, Exchange("a\n", "b")),
        ({"input": "a", "output": "b"}, {}, Exchange("a\n", "b")),
        ({"0": {"title": "a", "body": "b"}}, {"text": "body"}, PlainText("b")),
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
        *(
            ({"input_ids": [4, 5, 6], name: mask}, {}, TokenIds([4, 5, 6], [-100, 5, 6]))
            for name in ("completion_mask", "assistant_masks", "loss_mask", "labels")
            for mask in ([0, 1, 1], [False, True, True])
        ),
        ({"input_ids": [0, 1], "labels": [0, 1], "attention_mask": [True, True]}, {}, TokenIds([0, 1], [0, 1])),
        ({"input_ids": [4, 5], "labels": [7, 8], "loss_mask": [0, 1]}, {}, TokenIds([4, 5], [-100, 8])),
        ({"prompt": "a", "completion": "b", "label": False}, {}, Exchange("a", "")),
        ({"prompt": "a", "completion": "b", "label": 0}, {}, Exchange("a", "b")),
        ({"text": "a", "label": False}, {}, PlainText("a")),
        ({"messages": [USER, ASSISTANT], "train": False}, {}, Chat([])),
        ({"context": ["c", "d"], "question": "a", "answer": "b"}, {}, Exchange("c\n\nd\n\na\n", "b")),
        ({"context": "c d", "prompt": "c d?", "input": "i", "response": "b"}, {}, Exchange("c d?\n\ni", "b")),
        ({"question": "a", "reasoning": "r", "answer": "b"}, {}, Exchange("a\n", "<think>\nr\n</think>\n\nb")),
        (
            {"history": [["a", "b"]], "context": "c", "messages": [USER]},
            {},
            Chat([USER, ASSISTANT, USER | {"content": "c\n\na"}], context=2),
        ),
        (
            {"system": "s", "messages": [{"role": "system", "content": "t"}]},
            {},
            Chat([{"role": "system", "content": "s\n\nt"}]),
        ),
        (OPENAI, {}, WITH_TOOLS),
        (SHAREGPT, {}, WITH_TOOLS),
        ({"messages": [{"role": "User", "content": [{"type": "text", "text": "a"}]}]}, {}, Chat([USER])),
        ({"system": "s", "messages": [USER]}, {}, Chat([{"role": "system", "content": "s"}, USER])),
        ({"chosen": [USER, ASSISTANT]}, {"text": "chosen"}, Chat([USER, ASSISTANT])),
        (
            {"prompt": [USER, ASSISTANT, USER], "completion": [ASSISTANT]},
            {},
            Chat([USER, ASSISTANT, USER, ASSISTANT], context=3),
        ),
    ],
)
def test_rows_are_recognised_by_their_fields(row, fields, example):
    assert read(json.dumps(row), **fields) == [example]


def test_a_chat_is_the_same_in_parquet_and_in_a_cell():
    assert read(columnar(pq.write_table, [OPENAI]), "a.parquet") == [WITH_TOOLS]
    assert read(table([SHAREGPT]), "a.csv") == [WITH_TOOLS]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "cut of', "line 3: this row is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n{"text": "c"}\n', "line 2: this row is not valid JSON"),
        ("a.jsonl", '[{"text": "a"},\n', "ends inside its JSON array"),
        ("a.jsonl", '{"text": "a"}\n{"txet": "b"}', "line 2: there is no field `text`, only `txet`"),
        ("a.jsonl", '{"text": ["a"]}\n{"text": "b"}', "line 1: `text` should be text"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: `text` has .* half of a surrogate"),
        ("a.jsonl", "Some prose.\n" * 200, "line 1: the rows are not JSON objects"),
        ("a.jsonl", '{"text": "a"}\n[1]', "line 2: expected an object"),
        ("a.jsonl", '{"title": "a", "body": "b"}', "among the fields title, body.*\n.*--text-field"),
        ("a.jsonl", f"{json.dumps(USER)}\n{json.dumps(ASSISTANT)}", "among the fields role, content"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1]}', "as long as `input_ids`"),
        ("a.json", '{"0": {"title": "a", "body": "b"}}', "among the fields title, body"),
        ("a.json", '{"data": [{"title": "a", "body": "b"}]}', "among the fields title, body"),
        ("a.jsonl", '{"input_ids": [1, 2], "loss_mask": [1, 0.5, 1]}', "`loss_mask` should be a list of 0s and 1s"),
        ("a.jsonl", json.dumps({"messages": [USER, ASSISTANT | {"weight": 0.5}]}), "only 0 and 1"),
        ("a.jsonl", '{"input_ids": [1, -2]}', "list of token ids"),
        ("a.jsonl", '{"messages": [{"role": "narrator", "content": "a"}]}', "line 1: .* the role 'narrator'"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "of type 'image'"),
        ("a.jsonl", '{"text": "é"}\n'.encode() + b'{"text": "\xff"}', "line 2, byte 26: this is not UTF-8"),
        ("a.jsonl", gzip.compress(LINES.encode())[:-9], "\n.*cut off"),
        ("a.jsonl", zstandard.compress(LINES.encode())[:-9], "\n.*cut off"),
        ("a.txt", "é\n\n".encode() + b"\xff", "line 3, byte 5: this is not UTF-8"),
        ("a.txt", b"PK\x03\x04", "binary file"),
        ("a.csv", "Report\n\ntitle;body\na;b", "line 3: .* among the fields title, body"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4: this row has 3 cells"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: a quote in this row does not close"),
        ("a.csv", "text,Text\na,b\n", "two columns are called `text`"),
        ("a.parquet", columnar(pq.write_table)[:-20], "as Parquet"),
        ("a.parquet", columnar(pq.write_table, [{"input_ids": [1]}, {"input_ids": [-1]}]), "row 2: `input_ids`"),
        ("a.xls", "", "\nFix: Save it as .xlsx or CSV"),
        ("a.xlsx", "", "as an Excel workbook"),
        ("a.csv", "Fig?,brown\nLime?,green\n", "line 1: the header is missing"),
        ("a.csv", "text,See you at six.\ncall,Ring me back soon.\n", "line 1: the header is missing"),
        ("a.csv", "call,Ring me back soon.\ntext,See you.\nmail,Attached.\n", "line 1: the header is missing"),
        ("a.csv", "text,hello\ncall,ring me back soon\n", "line 1: the header is missing"),
        ("a.txt", "text\t7\ncall\t8\ntext\t9\n", "line 1: the header is missing"),
        ("a.csv", "fig,brown\nlime,green\n", "among the fields fig, brown.\n.*the header is missing"),
        ("a.csv", "fig,brown\nprompt,completion\nsloe,blue\n", "line 2: .* rows above it"),
        ("a.csv", "apple\nbread\ncheese\ncontent\ndate\n", "line 4: .* rows above it"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_what_is_broken_is_named_by_file_and_line(name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(content, name)


def test_a_field_flag_that_names_no_column_lists_the_columns():
    with pytest.raises(InputError, match="there is no `body` among the fields prompt, completion"):
        read(table(), "a.csv", text="body")


@pytest.mark.parametrize(
    ("name", "content", "count", "first"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "x\n[INFO] hi\n{"txet": 1}\n{"text": "b"}\n{"text": "cut', 4, 2),
        ("a.json", '[\n  {\n    "text": "a"\n  },\n  {\n    "text": x,\n    "y": {}\n  },\n  {"text": "b"}\n]', 1, 5),
        ("a.jsonl", '{"exported": 2}\n{"text": "a"}\n{"text": "b"}', 1, 1),
        ("a.csv", 'id,text\n1,a\n2,"x\n3,y,z\n4,"b"\n', 2, 3),
        ("a.txt", "a\né".encode() + b"\xff\nb", 1, 2),
    ],
)
def test_broken_rows_can_be_skipped_and_counted_without_losing_good_ones(name, content, count, first, monkeypatch):
    monkeypatch.setattr(json_rows, "_BLOCK_CHARACTERS", 5)
    broken = BrokenRows(skip=True)
    assert read(content, name, by_line=True, broken=broken) == [PlainText("a"), PlainText("b")]
    assert broken.count == count
    assert broken.first.startswith(f"{name}, line {first}:")


def test_skipping_never_drops_the_rest_of_a_file_as_one_row():
    with pytest.raises(InputError, match="no row can be found after it"):
        read('[{"text": "a"}, {"text": x}, {"text": "b"}]', broken=BrokenRows(skip=True))


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", '{"text": "%s"}\n'), ("a.txt", "%s\n")])
def test_a_huge_row_is_refused_or_skipped(name, form, monkeypatch):
    for module in (json_rows, row_module):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1 << 18)
    content = form % ("a" * (1 << 20)) + form % "b"
    with pytest.raises(InputError, match="line 1: this row is longer than"):
        read(content, name, by_line=True)
    assert read(content, name, by_line=True, broken=BrokenRows(skip=True)) == [PlainText("b")]


def test_plain_text_is_one_document_or_a_row_for_each_line():
    text = "some words on a line\n\n" * 5000
    pieces = read(text, "data.md")
    assert "".join(piece.text for piece in pieces) == text
    assert [piece.opens for piece in pieces] == [True] + [False] * (len(pieces) - 1)
    assert [piece.closes for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert read(text, "data.txt", by_line=True) == [PlainText("some words on a line")] * 5000


@pytest.mark.parametrize(
    ("name", "head", "row"),
    [("a.txt", "", "word " * 200), ("a.csv", "text\n", "word " * 200 + "\n"), ("a.json", "", f'"{"word " * 200}"\n')],
    ids=["text", "csv", "json"],
)
def test_reading_takes_bounded_memory(name, head, row):
    save(gzip.compress((head + row * 12_000).encode(), 1), name)
    tracemalloc.start()
    characters = sum(len(example.text) for _, example in Listing.of(Source(name)).examples())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert characters == 12_000_000
    assert peak < 2_500_000


@pytest.mark.parametrize("part_bytes", [4, 7, 16, 17, 100])
def test_the_parts_of_a_file_hold_each_row_once(part_bytes, monkeypatch):
    monkeypatch.setattr(reader, "PART_BYTES", part_bytes)
    rows = "".join(json.dumps({"text": "é" * (n % 9 + 1)}, ensure_ascii=False) + "\r\n" for n in range(30))
    for name, content in (("a.jsonl", rows), ("a.txt", rows.replace("{", "("))):
        listing = Listing.of(Source(save(content.encode("utf-8-sig"), name), by_line=True))
        opened = listing.open(listing.files[0])
        parts = [example for part in range(opened.parts) for _, example in opened.part(part)]
        opened.close()
        assert opened.parts > 5
        assert parts == [example for _, example in listing.examples()]


def test_a_plain_source_loads_no_heavy_library():
    save(LINES, "a.jsonl")
    program = (
        "import sys; from plimsoll.data.reading.source import *\n"
        "assert len(list(Listing.of(Source('.')).examples())) == 2\n"
        "assert not {'pyarrow', 'datasets', 'huggingface_hub', 'transformers', 'torch'} & sys.modules.keys()"
    )
    finished = run([sys.executable, "-c", program])
    assert finished.status == 0, finished.output


def test_messages_in_any_cell_of_a_table_are_a_chat_and_other_json_is_text():
    question, reply = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
    pair = table([{"prompt": json.dumps([question]), "completion": str([reply])}])
    assert read(pair, "pair.csv") == [Chat([question, reply], context=1)]
    column = table([{"talk": json.dumps([question, reply])}, {"talk": '[{"role": "admin"}]'}])
    assert read(column, "talk.csv", text="talk") == [Chat([question, reply]), PlainText('[{"role": "admin"}]')]


def test_what_lies_beside_a_pair_is_read_from_every_format():
    rows = [{"system": "s", "history": [["q", "r"]], "context": "c", "question": "a", "answer": "b", "label": True}]
    rows.append(rows[0] | {"label": False})
    expected = [Exchange("s\n\nq\nr\n\nc\n\na\n", "b"), Exchange("c\n\na\n", "")]
    assert read(columnar(pq.write_table, rows), "a.parquet") == read(table(rows), "a.csv") == expected


def test_a_null_gives_way_to_another_name_and_is_no_question():
    mixed = [USER | {"value": None}, ASSISTANT | {"content": None, "value": "b"}]
    rows = [{"messages": mixed}, {"messages": [USER | {"content": None}, ASSISTANT]}]
    assert read(columnar(pq.write_table, rows), "a.parquet") == [Chat([USER, ASSISTANT]), Chat([])]


def test_bare_lists_of_messages_are_chats():
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    line = json.dumps(turns) + "\n"
    assert read(line * 2) == read(json.dumps([turns] * 2, indent=2), "data.json") == [Chat(turns)] * 2
    assert read(line, text="content") == [PlainText("q"), PlainText("a")]


@pytest.mark.parametrize(
    ("content", "fields"),
    [
        ("text,Is this spam?\nSee you at six,no\n", {}),
        ("Exported,today\n\ntext,label\nSee you at six,no\n", {}),
        ("My inbox\ntext\nSee you at six\n", {}),
        ("text,label\nSee you at six,no\ntext,label\n", {}),
        ("Your message?,Is it spam?\nSee you at six,no\n", {"text": "Your message?"}),
    ],
)
def test_a_header_that_is_wordy_or_under_a_title_is_one(content, fields):
    assert read(content, "a.csv", **fields) == [PlainText("See you at six")]


def test_a_title_that_is_a_known_name_is_no_header():
    assert read("Content\n\n" + table(), "data.csv") == EXPECTED


def test_quotes_in_a_tsv_without_quoting_join_neither_rows_nor_cells():
    rows = [('"Well', "a"), ("b", "c"), ('she said"', "d"), ('"e', 'f"'), ("g", '"h'), ("i", 'j"')]
    content = "".join(f"{prompt}\t{reply}\n" for prompt, reply in [("prompt", "completion"), *rows])
    assert read(content, "a.tsv") == [Exchange(*row) for row in rows]
    quoted = table([{"prompt": "a\n\nb\tc", "completion": "d\te"}], delimiter="\t")
    assert read(quoted, "a.tsv") == [Exchange("a\n\nb\tc", "d\te")]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.jsonl", lambda rows: "".join(json.dumps(row) + "\n" for row in rows)),
        ("a.csv", table),
        ("a.parquet", lambda rows: columnar(pq.write_table, rows)),
        ("a.arrow", lambda rows: columnar(write_arrow_stream, rows)),
    ],
)
def test_a_field_that_is_null_throughout_decides_nothing(name, write, monkeypatch):
    rows = [{"text": text, "messages": None, "id": 1} for text in (None, "a", "b")]
    assert read(write(rows), name) == [PlainText(""), PlainText("a"), PlainText("b")]
    monkeypatch.setattr(reader, "PART_BYTES", 20)
    listing = Listing.of(Source(name))
    opened = listing.open(listing.files[0])
    assert [example.text for part in range(opened.parts) for _, example in opened.part(part)] == ["", "a", "b"]
    opened.close()
    rows = [{"text": "x", "prompt": "a", "completion": reply} for reply in (None, "b")]
    assert read(write(rows), name) == [Exchange("a", ""), Exchange("a", "b")]
