"""`--continue-from`, against plain torch."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import plimsoll
from plimsoll import InputError
from plimsoll.data.encoding.tokenizer import load_tokenizer
from support.faults import injected
from support.models import save_model, tiny_model
from support.preferences import figures, preference_rows
from support.reference import decay_groups, train_plainly
from support.runs import (
    column,
    id_rows,
    metrics,
    pointed,
    read_json,
    saved_steps,
    tensors,
    train,
    without_reports,
    write_jsonl,
)
from support.stores import REPO

OLD, NEW = id_rows([9, 20, 14]), id_rows([11, 7], seed=1)
FIRST = {"model": "base", "data": "old.jsonl", "max_steps": 2, "schedule": "constant", "warmup_steps": 0}
FIRST |= {"betas": (0.8, 0.9), "weight_decay": 0.1}


@pytest.fixture(autouse=True)
def _data(_in_own_folder):
    write_jsonl("old.jsonl", OLD), write_jsonl("new.jsonl", NEW), save_model("base")


def continued(out="new", **settings):
    plimsoll.train(**{"continue_from": "old", "data": "new.jsonl", "max_steps": 3, "out": out} | settings)
    return metrics(out)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def crash():
    raise KeyError("a crash")


def test_it_is_adamw_going_on_and_needs_the_earlier_run_only_to_begin():
    train("old", **FIRST)
    before, earlier_id = contents("old"), read_json("old/latest.json")["run_id"]
    with injected("backward", 2, crash), pytest.raises(KeyError):
        continued(schedule="constant")
    assert contents("old") == before
    shutil.rmtree("old"), shutil.rmtree("base")
    rows = continued(schedule="constant")
    model = tiny_model()
    adamw = torch.optim.AdamW(decay_groups(model.parameters(), 0.1), 1e-3, (0.8, 0.9))
    train_plainly(model, OLD, [adamw], 2)
    losses, norms = zip(*train_plainly(model, NEW, [adamw], 3), strict=True)
    assert column(rows, "loss") + column(rows, "grad_norm") == pytest.approx(losses + norms, rel=1e-5)
    torch.testing.assert_close(tensors("new/final"), dict(model.state_dict()), atol=1e-5, rtol=0)
    assert column(rows, "step") == [1, 2, 3]
    assert read_json("new/latest.json")["run_id"] != earlier_id


def test_the_defaults_are_a_decay_phase_and_the_model_cannot_be_contradicted(hub, capsys):
    train("old", data="old.jsonl", max_steps=2, batch_size=1, freeze="*embed*", schedule="constant", hub_repo=REPO)
    assert column(continued(continue_from=REPO, max_steps=None), "lr") == [1e-3, 5e-4]
    assert "(--seq-len 64)" in capsys.readouterr().out.partition("Continuing")[2]
    assert tensors(pointed("new"))["model.norm.weight:step"] == 4
    assert not list(Path("new").glob("*/manifest.json"))
    plimsoll.train(continue_from=pointed("old"), dry_run=True, max_steps=9, warmup_steps=2)
    assert "linear with peak 0.001: 2 steps warming up, 7 decaying" in capsys.readouterr().out
    assert plimsoll.preview(continue_from=REPO, data="new.jsonl").truncation.endswith(
        "64, which drops 0.0% of the tokens."
    )
    for given, message in [
        ({"layers": 3, "optim": "sgd"}, r"(?s)--layers: 2 -> 3.*--optim: adamw -> sgd"),
        ({"chat_template": "chatml"}, "2 new tokens"),
        ({"freeze": "*.mlp.*"}, "no optimizer state for 1 tensor"),
        ({"data": None}, "data of its own"),
        ({"continue_from": "old/final"}, "holds no checkpoint"),
        ({"out": "old", "resume": "never"}, "an --out and a --hub-repo of its own"),
    ]:
        with pytest.raises(InputError, match=message):
            continued(**{"out": "refused"} | given)


def test_an_adapter_goes_on_and_the_reference_is_the_model_as_the_new_run_began():
    peft = pytest.importorskip("peft")
    write_jsonl("pairs.jsonl", preference_rows("dpo"))
    train("old", **FIRST | {"data": "pairs.jsonl", "lora_rank": 2, "lr": 0.02, "beta": 0.3})
    run = {"data": "pairs.jsonl", "max_steps": 2, "keep": 1}
    assert continued(stop_after_steps=1, **run)[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert saved_steps("new") == [1]
    held = preference_rows("dpo", 2, seed=1)
    last = continued(val_data=write_jsonl("held.jsonl", held), **run)[-1]
    new, old = (
        peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), f"{out}/final")
        for out in ("new", "old")
    )
    assert last["val_reward_margin"] == pytest.approx(figures("dpo", new, old, held)["reward_margin"].item(), rel=1e-3)
    assert {each.item() for name, each in tensors(pointed("new")).items() if name.endswith(":step")} == {4}


def test_an_adapter_that_cannot_learn_the_new_datas_markers_is_refused():
    pytest.importorskip("peft")
    tokenizer, model = load_tokenizer("bytes"), tiny_model(vocab_size=258)
    tokenizer.add_tokens(["[END]"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}[END]{% endfor %}"
    model.lm_head.weight.data[257] = model.model.embed_tokens.weight.data[257] = 0
    tokenizer.save_pretrained("base"), model.save_pretrained("base")
    chat = [{"role": "user", "content": "Lime?"}, {"role": "assistant", "content": "green"}]
    chats, run = write_jsonl("chats.jsonl", [{"messages": chat}]), FIRST | {"lora_rank": 2, "max_steps": 1}
    with without_reports():
        train("old", **run)
        with pytest.raises(InputError, match=r"(?s)never trained.*--warmstart-from"):
            continued(data=chats)
        train("rows", **run | {"data": chats, "warmstart_from": "old"})
        assert 257 in read_json("rows/final/adapter_config.json")["trainable_token_indices"]["lm_head"]
        assert continued(continue_from="rows", data=chats, max_steps=1)


def test_validating_on_what_the_earlier_run_trained_on_is_warned_of(capsys):
    train("old", **FIRST | {"max_steps": 1, "val_frac": 0.3})
    for given, is_seen in [
        ({"data": ["old.jsonl", "new.jsonl"], "val_frac": 0.3}, True),
        ({"val_data": "./old.jsonl"}, True),
        ({"data": "old.jsonl", "val_frac": 0.3}, False),
    ]:
        continued(probe_only=True, **given)
        assert ("may have seen rows" in capsys.readouterr().err) == is_seen
