"""A later stage writes its prompts as the earlier one taught them, or says that it does not."""

import json
import shutil
from pathlib import Path

import pytest

import plimsoll
from plimsoll import InputError
from plimsoll.cli.main import main
from plimsoll.config.parsing import parse_settings
from plimsoll.config.settings import flag
from plimsoll.training.continuing import as_continued
from support.models import save_model
from support.runs import read_json, train, without_reports, write_jsonl

CHAT = {"messages": [{"role": "user", "content": "Deep?"}, {"role": "assistant", "content": "3 feet."}]}
PAIR = {"prompt": "Deep?", "chosen": "3 feet.", "rejected": "Quite."}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content ~ eos_token }}{% endfor %}"
STEP = {"model": "base", "max_steps": 1, "batch_size": 1}


@pytest.fixture(autouse=True)
def _files(_in_own_folder):
    save_model("base"), write_jsonl("chats.jsonl", [CHAT]), write_jsonl("pairs.jsonl", [PAIR])
    with without_reports():
        yield


def chat_model(folder):
    Path(shutil.copytree("base", folder), "chat_template.jinja").write_text(TEMPLATE)
    return folder


def previewed(capsys, *words):
    capsys.readouterr()
    assert main(["preview", *words]) == 0
    return "".join(capsys.readouterr())


@pytest.mark.parametrize("way", ["warmstart_from", "continue_from"])
def test_pairs_go_through_the_template_that_chats_gave_a_base(way, capsys):
    (imitated,) = train("sft", data="chats.jsonl", lora_rank=2, **STEP)
    (continued,) = train("next", data="pairs.jsonl", objective="lm", lora_rank=2, **STEP, **{way: "sft"})
    assert continued["batch_sha"] == imitated["batch_sha"]
    assert read_json("next/final/prompt_format.json")["kind"] == "chat"
    assert Path("next/final/chat_template.jinja").read_text() == Path("sft/final/chat_template.jinja").read_text()
    text = previewed(capsys, "--model", "base", flag(way), "sft", "--data", "pairs.jsonl")
    assert "### User:\nDeep?" in text and "warning" not in text
    if way == "warmstart_from":
        assert main(["publish", "next", "--merge", "--repo", "owner/model", "--dry-run"]) == 0
        assert "| Began with the weights of | `sft` |" in capsys.readouterr().out


def test_a_continued_run_keeps_pairs_raw_if_that_was_asked_for(capsys):
    run = STEP | {"model": chat_model("chat"), "data": "pairs.jsonl", "objective": "lm"}
    (raw,) = train("raw", chat_template="none", **run)
    assert train("next", continue_from="raw", **run)[0]["batch_sha"] == raw["batch_sha"]
    assert read_json("next/final/prompt_format.json")["kind"] == "completion"
    assert as_continued(parse_settings({"continue_from": "raw", "dry_run": True})).chat_template == "none"
    shutil.rmtree("chat")
    assert "Deep?[[3 feet." in previewed(capsys, "--continue-from", "raw", "--data", "pairs.jsonl")


def test_preferences_in_another_form_than_the_fine_tunes_are_warned_of(capsys):
    train("sft", data=write_jsonl("alpaca.jsonl", [{"instruction": "Deep?", "output": "3 feet."}]), **STEP)
    train("dpo", data="pairs.jsonl", **STEP | {"model": "sft/final"})
    assert "takes its prompts as '### Instruction:" in "".join(capsys.readouterr())
    write_jsonl("alike.jsonl", [{"instruction": "Deep?", "chosen": "3 feet.", "rejected": "Quite."}])
    assert "warning" not in previewed(capsys, "--model", "sft/final", "--data", "alike.jsonl")


def test_transcripts_that_miss_a_chat_models_template_are_warned_of(capsys):
    write_jsonl("hh.jsonl", [{side: f"Human: Deep?\n\nAssistant: {PAIR[side]}" for side in ("chosen", "rejected")}])
    words = ["--model", chat_model("chat"), "--data", "hh.jsonl"]
    assert "in a chat template, and this run writes them as bare text" in previewed(capsys, *words)
    assert "warning" not in previewed(capsys, *words, "--chat-template", "none")


def test_a_teacher_that_is_given_another_template_than_its_own_is_warned_of(capsys):
    run = {"objective": "distill", "teacher": chat_model("chat"), "data": "chats.jsonl", **STEP}
    train("default", **run)
    assert "--chat-template chat gives the student" in "".join(capsys.readouterr())
    train("borrowed", chat_template="chat", **run)
    assert "gives the student" not in "".join(capsys.readouterr())


@pytest.mark.parametrize("field", ["label", "kto_tag"])
def test_labelled_rows_without_their_objective_name_it(field, capsys):
    rows = [{"prompt": "Deep?", "completion": "3 feet.", field: is_good} for is_good in (True, False)]
    write_jsonl("rows.jsonl", [*rows, rows[0] | {"completion": None}])
    text = previewed(capsys, "--model", "base", "--data", "rows.jsonl")
    assert "1 of 3 rows are left out, because they are marked as bad. To learn from those too, give --obj" in text
    assert "1 of 3 rows are left out, because they are empty or marked as bad, or --seq-len cuts off" in text


def test_a_mistyped_reference_is_named_by_its_flag():
    with pytest.raises(InputError, match="--ref-model: runs/sft/finall is neither"):
        plimsoll.train(data="pairs.jsonl", ref_model="runs/sft/finall", out="run", **STEP)


@pytest.mark.parametrize("way", ["warmstart_from", "continue_from"])
def test_pairs_alone_turn_off_the_dropout_of_an_earlier_adapter(way):
    train("sft", data="chats.jsonl", lora_rank=2, lora_dropout=0.5, **STEP)
    (step,) = train("dpo", data="pairs.jsonl", lora_rank=2, **STEP, **{way: "sft"})
    assert step["reward_margin"] == pytest.approx(0, abs=1e-5)
    assert read_json("dpo/final/adapter_config.json")["lora_dropout"] == 0


@pytest.mark.parametrize("way", ["model", "warmstart_from", "continue_from", "mix"])
def test_pairs_beside_chats_go_through_the_template_that_a_base_gets(way, capsys):
    write_jsonl("alpaca.jsonl", [{"instruction": "Deep?", "output": "3 feet."}])
    run = STEP | {"max_steps": 2, "schedule": "constant"}
    (as_a_chat,) = train("chats", data="chats.jsonl", **STEP)
    run["data"] = ["alpaca.jsonl", "chats.jsonl"]
    if way == "mix":
        Path("recipe.json").write_text(
            json.dumps({"tokenizer": "base", "sources": [{"data": "alpaca.jsonl"}, {"data": "other.jsonl"}]})
        )
        write_jsonl("other.jsonl", [{"messages": [CHAT["messages"][0], {"role": "assistant", "content": "4 feet."}]}])
        assert main(["mix", "recipe.json", "--out", "mix", "--workers", "1"]) == 0
        run["data"] = "mix"
    elif way != "model":
        train("earlier", data="alpaca.jsonl", **STEP)
        run[way] = "earlier"
    train("run", **run)
    assert [step["tokens"] for step in train("run", **run | {"max_steps": 4})] == [as_a_chat["tokens"]] * 4
    assert "two forms" not in "".join(capsys.readouterr())


def test_chats_beside_pairs_that_stay_out_of_the_template_are_pointed_out(capsys):
    write_jsonl("alpaca.jsonl", [{"instruction": "Deep?", "output": "No."}])
    words = ["--model", "base", "--data", "alpaca.jsonl", "--data", "chats.jsonl"]
    assert "two forms" not in previewed(capsys, *words)
    words += ["--chat-template", "none"]
    assert "two forms" in previewed(capsys, *words)
    assert main(["train", *words, "--max-steps", "1", "--batch-size", "1"]) == 0
    assert "two forms" in capsys.readouterr().err


def test_rows_on_one_line_are_told_apart(capsys):
    Path("all.json").write_text(json.dumps([CHAT] * 3))
    assert "all.json, line 1, row 3:" in previewed(capsys, "--model", "base", "--data", "all.json")
