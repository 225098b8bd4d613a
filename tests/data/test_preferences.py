"""From files of pairs and labelled replies to what the preference objectives train on."""

import csv
import json
from itertools import groupby
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import plimsoll
from plimsoll import InputError
from plimsoll.cli.main import main
from plimsoll.config.resolve import with_defaults
from plimsoll.config.settings import Settings
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.data.reading.auto_objective import foreseen
from plimsoll.data.reading.rows import IGNORE, PromptFormat
from plimsoll.data.shards import writer
from plimsoll.engine.ranks import Ranks
from plimsoll.training.dataset import DataOpener
from plimsoll.training.preferences import find_run_data
from support.chats import assistant, user
from support.runs import TINY, column, pointed, read_json, train, write_jsonl

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role + ':' + m.content + '<e>' }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
PAIR = {"prompt": "Lime?", "chosen": "green", "rejected": "red"}
ASKED, GREEN, RED = user("Lime?"), assistant("green"), assistant("red")
AS_CHATS = ["user:Lime?<e>assistant:[green<e>]", "user:Lime?<e>assistant:[red<e>]"]


def load(rows, template=TEMPLATE, split_version=4, **given):
    """The settings, the data, and its tokenizer, which spells each byte."""
    data = rows if isinstance(rows, str | Path) else write_jsonl("rows.jsonl", rows)
    given, ranks = Settings(**TINY | {"data": data} | given), Ranks(torch.device("cpu"))
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_tokens(["<e>"], special_tokens=True)
    tokenizer.chat_template = template
    settings = with_defaults(given, 1).model_copy(update={"split_version": split_version})
    settings, *found = find_run_data(given, settings, ranks)
    return settings, DataOpener(settings, tokenizer, len(tokenizer), ranks).load(*found), tokenizer


def spelled(corpus, tokenizer):
    """Every sequence, with its targets in brackets, and a minus before it if it is labelled as bad."""
    texts = []
    for entry in corpus.entries(range(corpus.size)):
        sample = corpus.read(entry)
        assert entry == sample.entry(entry.number)
        for side in sample.documents():
            runs = groupby(zip(side.tokens.tolist(), side.labels != IGNORE, strict=True), lambda each: each[1])
            parts = ((tokenizer.decode([token for token, _ in run]), is_target) for is_target, run in runs)
            text = "".join(f"[{text}]" if is_target else text for text, is_target in parts)
            texts.append("-" * (not sample.is_good) + text.replace(tokenizer.eos_token, "$"))
    return texts


def read(rows, **given):
    _, data, tokenizer = load(rows, **given)
    return spelled(data.rows[0], tokenizer)


def shared_gpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


FORMS = {
    "strings": PAIR,
    "messages": {"prompt": [ASKED], "chosen": [GREEN], "rejected": [RED]},
    "strings after messages": {**PAIR, "prompt": [ASKED]},
    "messages after a string": {"prompt": "Lime?", "chosen": GREEN, "rejected": [RED]},
    "implicit": {"chosen": [ASKED, GREEN], "rejected": [ASKED, RED]},
    "repeated prompt": {"prompt": [ASKED], "chosen": [ASKED, GREEN], "rejected": [ASKED, RED]},
    "ultrafeedback": {**PAIR, "chosen": [ASKED, GREEN], "rejected": [ASKED, RED], "messages": [ASKED, GREEN]},
    "sharegpt": {"conversations": [shared_gpt(ASKED)], "chosen": shared_gpt(GREEN), "rejected": shared_gpt(RED)},
    "alpaca": {"instruction": "Lime?", "input": "", "chosen": "green", "rejected": "red"},
    "orca": {"system": "", "question": "Lime?", "chosen": "green", "rejected": "red"},
    "argilla": {"instruction": "Lime?", "chosen_response": "green", "rejected_response": "red", "reasoning": "A wins"},
    "an empty column": {"prompt": "", "chosen": [ASKED, GREEN], "rejected": [ASKED, RED]},
}


@pytest.mark.parametrize("row", FORMS.values(), ids=FORMS)
def test_every_form_of_a_pair_gives_the_same_tokens(row):
    pq.write_table(pa.Table.from_pylist([row]), "rows.parquet")
    with Path("rows.csv").open("w", newline="") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
        csv.writer(file).writerows([row, cells])
    assert read([row]) == read("rows.parquet") == read("rows.csv") == AS_CHATS
    assert read([row], objective="lm") == AS_CHATS[:1]
    assert read([row], objective="kto") == [AS_CHATS[0], "-" + AS_CHATS[1]]


def test_only_what_follows_the_prompt_is_a_target():
    before = [user("Hi"), assistant("Hello"), ASKED]
    row = {"system": "Be brief.", "chosen": [*before, GREEN, user("Sure?"), GREEN], "rejected": [*before, RED]}
    prompt = "system:Be brief.<e>user:Hi<e>assistant:Hello<e>user:Lime?<e>assistant:"
    assert read([row]) == [prompt + "[green<e>]user:Sure?<e>assistant:[green<e>]", prompt + "[red<e>]"]
    labelled = {"system": "Be brief.", "messages": [*before, RED], "kto_tag": False}
    assert read([labelled], objective="kto") == ["-" + prompt + "[red<e>]"]


def test_text_stays_raw_without_a_template_or_without_a_prompt():
    assert read([PAIR], chat_template="none", system="Hm.") == ["Hm.\n\nLime?[green$]", "Hm.\n\nLime?[red$]"]
    start = "\n\nHuman: Lime?\n\nAssistant: It"
    row = {"chosen": start + " grows", "rejected": start + " grates"}
    assert read([row]) == [start + "[ grows$]", start + "[ grates$]"]
    formatted = {"chosen": "user:Lime?<e>assistant:\ngreen<e>", "rejected": "user:Lime?<e>assistant:\ngrey<e>"}
    assert read([formatted]) == ["user:Lime?<e>assistant:\n[green<e>]", "user:Lime?<e>assistant:\n[grey<e>]"]


def test_both_sides_have_one_prompt_where_only_one_reasons_or_calls():
    switched = "{% if enable_thinking %}Think.{% endif %}" + TEMPLATE.replace(
        "m.content", "(m.reasoning_content if enable_thinking and m.reasoning_content else '') + m.content"
    )
    row = {**PAIR, "chosen": assistant("green", reasoning_content="Unripe, so ")}
    prompt = "Think.user:Lime?<e>assistant:"
    assert read([row], template=switched) == [prompt + "[Unripe, so green<e>]", prompt + "[red<e>]"]
    calling = assistant("", tool_calls=[{"name": "colour", "arguments": {"of": "lime"}}])
    chosen, rejected = read([{**PAIR, "chosen": calling, "tools": [{"name": "colour"}]}])
    assert chosen.startswith(rejected.removesuffix("[red<e>]") + "[<tool_call>")
    assert "colour" in rejected


def test_pairs_that_teach_nothing_are_left_out_and_counted(caplog):
    rows = [
        {"prompt": "a", "chosen": "bcdefgh", "rejected": "x"},
        {"prompt": "a", "chosen": "b", "rejected": "b"},
        *[{"prompt": "a", "chosen": "bcdefgh", "rejected": "bcdefgi"}] * 2,
        {"prompt": "a", "chosen": "b", "rejected": None},
        {"prompt": None, "chosen": "So b", "rejected": "So c"},
        {"prompt": "abcde", "chosen": "b", "rejected": "c"},
    ]
    assert read(rows, template=None, seq_len=5) == ["a[bcde]", "a[x$]"]
    for words in (
        "1 of 7 rows are left out, because the chosen and the rejected side are the same",
        "2 of 7 rows are left out, because the sides differ only past --seq-len 5",
        "3 of 7 rows are left out, because a side has no target",
        "1 of 7 rows are truncated",
    ):
        assert words in caplog.text
    with pytest.raises(InputError, match="in 1, the chosen and the rejected side are the same"):
        read([{"chosen": [ASKED, GREEN], "rejected": [ASKED, GREEN]}])


def test_a_pair_may_lie_in_two_shards(monkeypatch):
    monkeypatch.setattr(writer, "SHARD_TOKENS", 1)
    _, data, tokenizer = load([{**PAIR, "prompt": "Lemon or lime?"}, PAIR])
    assert spelled(data.rows[0], tokenizer)[2:] == AS_CHATS
    assert data.rows[0].lengths().tolist() == [70, 52]
    assert (data.longest, data.rows_over(30)) == (36, "1 of the 2 pairs is longer than 30 tokens")


def test_labels_are_read_as_people_write_them(caplog):
    rows = [{"prompt": "a", "completion": "b", "label": label} for label in (True, "True", 1, False, " false", 0)]
    assert read(rows, template=None, objective="kto") == ["a[b$]"] * 3 + ["-a[b$]"] * 3
    assert not caplog.text
    read(rows[:3], objective="kto")
    assert "every `label` is true" in caplog.text


def test_a_bad_reply_is_never_imitated(caplog):
    rows = [
        {"prompt": "a", "completion": reply, "label": label}
        for reply, label in zip("bcd", (True, False, 0), strict=True)
    ]
    assert read([*rows, {"prompt": "a", "completion": "e", "kto_tag": False}], template=None) == ["a[b$]", "a[d$]"]
    assert "1 of 4 rows have a `label` of 0" in caplog.text
    assert read([PAIR, {**PAIR, "rejected": None}], objective="lm") == AS_CHATS[:1] * 2
    assert "2 of 2 rows are pairs, of which only the chosen side is used" in caplog.text


def test_a_stored_run_reads_such_rows_as_it_did():
    rows = [{"messages": [ASKED, RED], "chosen": "green", "rejected": "blue", "kto_tag": False}]
    assert read(rows, objective="lm", split_version=3) == AS_CHATS[1:]


FORGETFUL = TEMPLATE.replace("m.content", "m.content + ('!' if loop.last and m.role == 'assistant' else '')")
LABELLED = {"prompt": "a", "completion": "b"}


@pytest.mark.parametrize(
    ("rows", "given", "words"),
    [
        ([LABELLED], {"objective": "dpo"}, "line 1: this row has no `chosen` and `rejected`"),
        ([LABELLED], {"objective": "kto"}, "needs a `label`"),
        ([{**LABELLED, "label": "good"}], {"objective": "kto"}, "`label` should be true or false, and is 'good'"),
        ([{**LABELLED, "label": None}], {"objective": "kto"}, "`label` should be true or false, and is empty"),
        ([{"text": "a", "label": True}], {"objective": "kto"}, "needs a prompt and its reply"),
        ([{"ask": "a", "chosen": "b", "rejected": "c"}], {}, "there is no `prompt`"),
        ([PAIR, {"chosen": "So b", "rejected": "So c"}], {}, "line 2: there is no field `prompt`"),
        ([{"chosen": [ASKED, GREEN], "rejected": [user("Fig?"), RED]}], {}, "do not begin with the same prompt"),
        (
            [{"chosen": [ASKED, RED, ASKED, GREEN], "rejected": [ASKED, RED, user("Fig?"), RED]}],
            {},
            "do not follow the same prompt",
        ),
        ([{**PAIR, "chosen": [GREEN, ASKED, GREEN]}], {"template": FORGETFUL}, "cannot be scored as one sequence"),
        ([{**PAIR, "chosen": f"[{ASKED}\n {GREEN}]"}], {}, "begins as a list of messages"),
        ([{**PAIR, "images": ["a.png"]}], {}, "only text can be trained on"),
        ([PAIR], {"pack": True}, "--pack does not go with this run's objective, dpo"),
        ([PAIR], {"streaming": True}, "--streaming does not go"),
        ([PAIR], {"train_on": "all", "objective": "kto"}, "--train-on all does not go"),
        ([PAIR], {"teacher": "other"}, "without --objective distill"),
    ],
)
def test_what_cannot_be_meant_is_refused(rows, given, words):
    with pytest.raises(InputError, match=words):
        load(rows, **given)


def test_auto_is_the_same_in_a_plan_and_in_a_run_whatever_the_order_of_files():
    pairs, others = write_jsonl("pairs.jsonl", [PAIR]), write_jsonl("others.jsonl", [LABELLED])
    for data, objective in ((pairs, "dpo"), (others, "lm")):
        assert load(data)[0].objective == foreseen(Settings(data=data)).objective == objective
    assert foreseen(Settings(data="owner/set")).objective == "auto"
    for files in ([pairs, others], [others, pairs]):
        assert foreseen(Settings(data=files)).objective == "dpo"
        with pytest.raises(InputError, match=r"others\.jsonl, line 1: this row has no `chosen`"):
            load(pairs, data=files)


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_a_prompt_is_held_out_with_all_its_replies(objective):
    def sides(rows, **given):
        _, data, tokenizer = load(rows, template=None, objective=objective, **given)
        return [[text.lstrip("-") for text in spelled(corpus, tokenizer)] for corpus in data.rows]

    rows = [{"prompt": f"{n % 10}:", "chosen": f"good {n}", "rejected": f"bad {n}"} for n in range(30)]
    training, validation = sides(rows, val_frac=0.2)
    assert (len(training), len(validation)) == (48, 12)
    assert not {text[0] for text in training} & {text[0] for text in validation}
    _, validation = sides([{**row, "prompt": "a"} for row in rows], val_frac=0.2)
    assert [text.replace("good", "bad") for text in validation[::2]] == validation[1::2]
    assert list(map(len, sides(rows, val_data=write_jsonl("held.jsonl", rows[:4])))) == [52, 8]


def test_the_preview_shows_both_sides_or_the_label(capsys):
    tiny = ["preview", "--tokenizer", "bytes", "--data"]
    assert main([*tiny, str(write_jsonl("pairs.jsonl", [PAIR]))]) == 0
    assert main([*tiny, str(write_jsonl("kto.jsonl", [{**LABELLED, "label": 0}])), "--objective", "kto"]) == 0
    shown = "".join(capsys.readouterr())
    for words in (
        "dpo, on 1 pair",
        "line 1, chosen: 11 tokens, 6 targets\nLime?[[green",
        "line 1, rejected: 9 tokens, 4 targets\nLime?[[red",
        "kto, on 0 good and 1 bad replies",
        "line 1, label false",
    ):
        assert words in shown


def test_a_run_keeps_its_objective_and_its_labels():
    data = write_jsonl("pairs.jsonl", [FORMS["implicit"]] * 4)
    train("dpo", data=data, max_steps=2, stop_after_steps=1)
    plimsoll.train(out="dpo")
    assert read_json(pointed("dpo") / "settings.json")["settings"]["objective"] == "dpo"
    assert PromptFormat.in_folder(Path("dpo/final")).kind == "chat"

    def kto(first):
        rows = [{"prompt": str(n), "completion": "b", "label": n % 2 == first} for n in range(4)]
        return train("kto", data=write_jsonl("kto.jsonl", rows), objective="kto", max_steps=2, stop_after_steps=1)

    assert column(kto(0), "loss") == [0.5]
    with pytest.raises(InputError, match="The data differs"):
        kto(1)
