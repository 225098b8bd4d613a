"""Models as they are found in the wild, through training, a resume and an export."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from plimsoll import InputError
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.memory.torch_private import AllocationTracker
from plimsoll.model.tables import grow_tables
from support.models import edit_config, save_model, tiny_model
from support.runs import column, pointed, ragged_file, tensors, train, write_jsonl

EMBEDDINGS = "model.embed_tokens.weight"


def train_in_two_starts(**settings):
    train("run", model="model", max_steps=4, stop_after_steps=2, **settings)
    train("run", model="model", max_steps=4, **settings)
    model, report = AutoModelForCausalLM.from_pretrained("run/final", output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("tied", [True, False])
def test_a_tie_is_kept_or_stays_absent(tied):
    save_model("model", tie_word_embeddings=tied)
    exported = train_in_two_starts(data=ragged_file())
    assert (exported.lm_head.weight is exported.model.embed_tokens.weight) == tied
    trained = tiny_model(tie_word_embeddings=tied)
    missing = trained.load_state_dict(tensors(pointed("run")), strict=False).missing_keys
    assert missing == ["lm_head.weight"] * tied
    ids = torch.arange(20)[None]
    torch.testing.assert_close(exported(ids).logits, trained(ids).logits)


@pytest.mark.parametrize(("added", "rows"), [(2, 280), (30, 287)])
def test_embeddings_grow_for_added_tokens_and_never_shrink(added, rows):
    before = tensors(save_model("model", vocab_size=280))[EMBEDDINGS]
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_tokens([f"<{n}>" for n in range(added)])
    tokenizer.save_pretrained("model")
    data = write_jsonl("data.jsonl", [{"text": f"a<{added - 1}>b"}] * 40)
    train("still", model="model", data=data, lr=0.0, max_steps=1)
    initial = tensors("still/final")[EMBEDDINGS]
    trained = train_in_two_starts(data=data).model.embed_tokens.weight
    assert len(trained) == rows
    assert torch.equal(initial[:280], before)
    assert not torch.equal(trained[256 + added], initial[256 + added])


@pytest.mark.parametrize("family", ["gemma4_text", "phi"])
def test_new_rows_are_the_mean_and_cost_no_wider_copy(family):
    """Gemma 4 has a second table, and Phi's head a bias."""
    sizes = {"vocab_size": 60_000} | ({"vocab_size_per_layer_input": 60_000} if family == "gemma4_text" else {})
    model = tiny_model(family, **sizes).bfloat16()
    before = {name: table.detach().clone() for name, table in model.named_parameters() if len(table) == 60_000}
    with AllocationTracker() as tracker:
        grow_tables(model, 60_002)
    assert len(before) > 1 and tracker.peak < 2 * sum(table.nbytes for table in before.values())
    for name, table in before.items():
        grown = model.get_parameter(name)
        assert torch.equal(grown[:-2], table)
        torch.testing.assert_close(grown[-2:], table.float().mean(dim=0).bfloat16().expand_as(grown[-2:]))


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16])
def test_half_precision_weights_get_fp32_masters(stored):
    before = tensors(save_model("model", dtype=stored))[EMBEDDINGS].float()
    rows = train("run", model="model", data=ragged_file(), precision="fp16", lr=1e-6, max_steps=3)
    after = tensors("run/final")[EMBEDDINGS]
    assert not all(column(rows, "skipped"))
    assert after.dtype == torch.float32
    assert 0 < (after - before).abs().max() < 1e-5


def test_a_tuned_model_stops_by_itself_when_pad_is_eos():
    pairs = {"a": "x", "b": "yyyyyyy", "c": "zz", "d": "www"}
    tokenizer = load_tokenizer("bytes")
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained("tokenizer")
    data = write_jsonl("data.jsonl", [{"prompt": prompt, "completion": reply} for prompt, reply in pairs.items()])
    rows = train("run", data=data, tokenizer="tokenizer", batching="pad", lr=1e-2, max_steps=200)
    assert (rows[0]["targets"], rows[0]["padding"]) == (2 + 8 + 3 + 4, 6 + 5 + 4)
    model, tokenizer = AutoModelForCausalLM.from_pretrained("run/final"), AutoTokenizer.from_pretrained("run/final")
    for prompt, reply in pairs.items():
        ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=30)
        assert tokenizer.decode(ids[0]) == prompt + reply + tokenizer.eos_token


def test_a_resume_keeps_its_shape_though_the_model_has_changed():
    save_model("model")
    train("run", model="model", data=ragged_file(), stop_after_steps=1)
    save_model("model", num_hidden_layers=3)
    train("run", model="model", data="ragged.jsonl")
    assert AutoModelForCausalLM.from_pretrained("run/final").config.num_hidden_layers == 2


def test_data_that_the_model_cannot_take_is_refused():
    save_model("model", "gpt2", n_positions=16)
    with pytest.raises(InputError, match="Use --seq-len 16"):
        train("run", model="model", data=ragged_file())
    assert max(column(train("run", model="model", data="ragged.jsonl", seq_len=16), "tokens")) <= 8 * 16
    with pytest.raises(InputError, match="has token id 300"):
        train("other", model="model", data=write_jsonl("ids.jsonl", [{"input_ids": [1, 300]}]))


@pytest.mark.parametrize(("saved_by", "fix"), [("99.1.0.dev0", "transformers>=99.1.0"), ("4.0.0", "Give --model")])
def test_a_config_that_only_a_later_transformers_can_build_names_the_version(saved_by, fix):
    edit_config(save_model("model"), transformers_version=saved_by, rope_parameters={"rope_type": "yet to come"})
    with pytest.raises(InputError, match="yet to come") as refusal:
        train("run", model="model", data=ragged_file())
    assert fix in refusal.value.fix


def test_a_model_folder_without_a_tokenizer_is_named_as_that():
    tiny_model().save_pretrained("model")
    with pytest.raises(InputError, match="--tokenizer"):
        train("run", model="model", data=ragged_file())


def test_a_models_own_code_runs_only_on_the_flag():
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}))
    Path("model/code.py").write_text("open('ran', 'w')")
    with pytest.raises(InputError, match="--trust-remote-code"):
        train("run", model="model", data=ragged_file())
    assert not Path("ran").exists()
