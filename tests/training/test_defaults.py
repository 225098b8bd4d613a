"""The length of a sample and the size of a step, where the data decides them."""

import pytest

import plimsoll
from plimsoll import DoesNotFitError, InputError
from plimsoll.cli.main import main
from support.faults import memory_ceiling
from support.mixes import mix
from support.models import save_model
from support.runs import column, id_rows, metrics, pointed, ragged_file, read_json, train, write_jsonl

LENGTHS = [20, 1607, 300, 1100]


def stored(name, out="run"):
    return read_json(pointed(out) / "settings.json")["settings"][name]


@pytest.mark.parametrize("is_new", [False, True])
def test_no_row_is_cut_by_default_and_a_resume_keeps_that(is_new):
    run = {"data": write_jsonl("rows.jsonl", id_rows(LENGTHS)), "seq_len": None, "max_steps": 2}
    run |= {} if is_new else {"model": save_model("model", max_position_embeddings=8192)}
    train("run", stop_after_steps=1, **run)
    plimsoll.train(out="run", val_data=write_jsonl("longer.jsonl", id_rows([1700], lambda _: 0, seed=1)))
    assert column(metrics("run"), "tokens") == [sum(LENGTHS)] * 2
    assert (stored("seq_len"), metrics("run")[-1]["val_targets"]) == (1607, 1699)
    assert read_json("run/final/config.json")["max_position_embeddings"] == (1607 if is_new else 8192)


def test_rows_beyond_the_models_limit_are_counted_and_cut_only_on_request(capsys):
    run = {"data": write_jsonl("rows.jsonl", id_rows(LENGTHS)), "max_steps": 1}
    run["model"] = save_model("model", max_position_embeddings=1000)
    with pytest.raises(InputError, match=r"2 of the 4 rows are longer than 1,000 .*line 2.*\n.*--seq-len 1000"):
        train("run", seq_len=None, **run)
    assert train("run", seq_len=1000, **run)[0]["tokens"] == 2320
    assert "2 of 4 rows are truncated" in capsys.readouterr().err


def test_rows_that_do_not_fit_in_memory_are_counted():
    data = write_jsonl("rows.jsonl", id_rows(LENGTHS))
    with memory_ceiling(600), pytest.raises(DoesNotFitError, match=r"2 of the 4 rows are longer.*(\n.*)+--seq-len"):
        train("run", data=data, seq_len=None)


def test_packed_text_and_streams_keep_1024():
    text = write_jsonl("text.jsonl", [{"text": "word " * 600}])
    assert train("packed", data=text, seq_len=None, batch_size=1, max_steps=1)[0]["tokens"] in (1024, 3001 - 2048)
    assert (
        train("stream", data=text, seq_len=None, batch_size=1, max_steps=1, streaming=True, pack=False)[0]["tokens"]
        == 1024
    )


@pytest.mark.parametrize(
    ("rows", "length", "size"),
    [(48, {}, 1), (48, {"epochs": 3}, 4), (500, {}, 8), (1100, {}, 32), (48, {"max_steps": 9}, 32)],
)
def test_little_data_gets_a_batch_that_leaves_it_enough_steps(rows, length, size):
    run = {"model": save_model("model"), "data": ragged_file(rows=rows), "out": "run", "stop_after_steps": 1}
    first = plimsoll.train(**run | length)
    assert (plimsoll.train(**run).total_steps, stored("batch_size")) == (first.total_steps, size)
    assert metrics("run")[0]["samples"] == size
    assert first.total_steps >= 32 or "max_steps" in length


def test_a_packed_chat_widens_the_windows_and_eval_cuts_no_row_either(capsys):
    rows = [{"prompt": "p" * 1500, "completion": "r"}, {"prompt": "p", "completion": "r" * 9}]
    train("packed", data=write_jsonl("long.jsonl", rows), pack=True, seq_len=None, max_steps=1)
    assert (stored("seq_len", "packed"), metrics("packed")[0]["targets"]) == (1502, 12)
    model = save_model("model", max_position_embeddings=2000)
    train("run", model=model, data=write_jsonl("short.jsonl", rows[1:]), seq_len=None, max_steps=1)
    assert main(["eval", "run", "--data", "long.jsonl"]) == 0
    assert "truncated" not in capsys.readouterr().err
    assert main(["preview", "--data", "long.jsonl", "--tokenizer", "bytes", "--pack", "--seq-len", "64"]) == 0
    assert "--seq-len 64 truncates 1 row." in capsys.readouterr().out


def test_validation_data_is_tokenized_as_the_mix_was():
    chats = [{"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": a}]} for a in "abc"]
    mix(write_jsonl("chats.jsonl", chats), workers=1, train_on="all")
    pairs = write_jsonl("pairs.jsonl", [{"prompt": "12345", "completion": "6"}])
    (step,) = train("run", data="mix", tokenizer=None, val_data=pairs, max_steps=1)
    # All bytes but the first, and the EOS.
    assert step["val_targets"] == len("### User:\n12345\n\n### Assistant:\n6")
