import shutil
from pathlib import Path

import pytest
import torch

import plimsoll
from plimsoll import InputError
from plimsoll.checkpoint.saved import open_model
from support.models import edit_config, save_model
from support.runs import TINY, assert_identical, metrics, pointed, ragged_file, read_json, tensors, train, write_jsonl
from support.stores import REPO

FROZEN = {"data": "ragged.jsonl", "lr": 0, "max_steps": 1}
IDS = torch.arange(20)[None]


@pytest.fixture(autouse=True)
def _data(_in_own_folder):
    ragged_file()


def test_what_matches_is_copied_and_the_rest_is_listed(capsys):
    train("earlier", data="ragged.jsonl")
    train("cold", ffn=64, layers=3, **FROZEN)
    for index, source in enumerate(["earlier", pointed("earlier"), "earlier/final"]):
        train(f"warm-{index}", warmstart_from=source, ffn=64, layers=3, **FROZEN)
        earlier, cold = tensors("earlier/final"), tensors("cold/final")
        expected = cold | {name: tensor for name, tensor in earlier.items() if ".mlp." not in name}
        torch.testing.assert_close(tensors(f"warm-{index}/final"), expected, rtol=0, atol=0)
    printed = capsys.readouterr().out
    assert "14 of 29 tensors, from earlier, at step 6: its newest intact checkpoint\n" in printed
    assert "from earlier/final, at step 6\n" in printed
    assert "of another shape: model.layers.*.mlp.up_proj.weight (2)" in printed
    assert "not in it: model.layers.*.self_attn.q_proj.weight\n" in printed


@pytest.mark.parametrize("shape", [{}, {"head_rank": 4, "kv_heads": None}])
def test_x2_begins_as_the_earlier_model_and_resumes_without_it(shape):
    train("earlier", data="ragged.jsonl", **shape)
    run = dict.fromkeys(TINY) | {"warmstart_from": "earlier", "x2": True, "data": "ragged.jsonl"}
    train("frozen", **run | FROZEN)
    assert read_json("frozen/final/config.json")["num_hidden_layers"] == 4
    torch.testing.assert_close(*(open_model(each).load(torch.float32)(IDS).logits for each in ("frozen", "earlier")))
    train("unbroken", **run)
    train("run", stop_after_steps=2, **run)
    shutil.rmtree("earlier")
    train("run", **run)
    assert_identical("run", "unbroken")
    assert tensors("run/final")["model.layers.3.self_attn.o_proj.weight"].any()


def test_a_runs_repo_gives_its_weights_and_not_its_optimizer(hub):
    train("earlier", data="ragged.jsonl", hub_repo=REPO)
    first = len(hub.requests)
    train("warm", warmstart_from=REPO, **FROZEN)
    torch.testing.assert_close(tensors("warm/final"), tensors("earlier/final"))
    assert not any("optimizer" in request.path for request in hub.requests[first:])


def test_a_new_model_works_as_the_earlier_one_did_and_another_kind_is_named(capsys):
    save_model("llama", rms_norm_eps=0.1, head_dim=16, attention_bias=True, rope_theta=50.0)
    plimsoll.train(warmstart_from="llama", out="run", **FROZEN)
    torch.testing.assert_close(*(open_model(each).load(torch.float32)(IDS).logits for each in ("run", "llama")))
    train("alibi", warmstart_from="llama", head_rank=4, kv_heads=None, **FROZEN)
    assert capsys.readouterr().err.count("differs in model_type") == 1


def test_a_model_that_lacks_tensors_gives_those_that_it_has(capsys):
    edit_config(save_model("headless", tie_word_embeddings=True), tie_word_embeddings=False)
    plimsoll.train(warmstart_from="headless", out="run", **FROZEN)
    assert "not in it: lm_head.weight" in capsys.readouterr().out


def test_nothing_in_common_is_an_error():
    with pytest.raises(InputError, match="No tensor of gpt2"):
        train("run", warmstart_from=save_model("gpt2", "gpt2"), **FROZEN)
    with pytest.raises(InputError, match="is a gpt2"):
        plimsoll.train(warmstart_from="gpt2", **FROZEN)
    with pytest.raises(InputError, match="holds no trained model"):
        train("run", warmstart_from=".", **FROZEN)
    assert metrics("run") == []


def test_a_tokenizer_that_is_no_longer_at_its_place_comes_from_the_earlier_model():
    train("earlier", tokenizer=save_model("gone"), **FROZEN)
    shutil.rmtree("gone")
    plimsoll.train(warmstart_from="earlier", out="warm", **FROZEN)
    assert read_json("warm/final/tokenizer.json") == read_json("earlier/final/tokenizer.json")


def test_it_keeps_the_earlier_runs_chat_template():
    Path("t.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content ~ eos_token }}{% endfor %}")
    run = {"model": save_model("base"), "data": write_jsonl("pairs.jsonl", [{"prompt": "a", "completion": "b"}])}
    first = train("first", chat_template="t.jinja", lora_rank=2, max_steps=1, **run)
    second = train("second", warmstart_from="first", lora_rank=2, max_steps=1, **run)
    assert first[0]["batch_sha"] == second[0]["batch_sha"]
    shutil.copyfile("t.jinja", "base/chat_template.jinja")
    raw = train("raw", chat_template="none", lora_rank=2, max_steps=1, **run)
    again = train("again", warmstart_from="raw", lora_rank=2, max_steps=1, **run)
    assert raw[0]["batch_sha"] == again[0]["batch_sha"] != first[0]["batch_sha"]
