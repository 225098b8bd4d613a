"""A model that is read a tensor at a time is the one that transformers loads whole."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from plimsoll import CheckpointError, InputError
from plimsoll.model.blueprint import Blueprint, separable_blocks
from support.models import OWN_FORWARD, PUBLISHED, VOCABULARY, edit_config, save_model
from support.packed import PACKED, save_packed
from support.published import LAYOUTS, save_published

FILE = Path("m/model.safetensors")


def blueprint(vocabulary=VOCABULARY):
    return Blueprint.of_base("m", vocabulary, trust_remote_code=False).as_stored()


def assert_loads_alike(blueprint, dtype=torch.float32):
    whole, empty = blueprint.build_pretrained(dtype, None, seed=0), blueprint.build_unallocated(dtype, None)
    assert all(parameter.is_meta for parameter in empty.parameters())
    read, names = blueprint.pretrained_weights()
    assert sorted(names) == sorted(blueprint.shapes)
    actual = {name: read(name).to(empty.get_parameter_or_buffer(name).dtype) for name in names}
    expected = dict(whole.named_parameters()) | dict(whole.named_buffers())
    torch.testing.assert_close(dict(empty.named_buffers()) | actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", [*PUBLISHED, *OWN_FORWARD])
def test_every_family_as_transformers_saves_it(family):
    save_model("m", family)
    assert_loads_alike(blueprint())


@pytest.mark.parametrize("family", LAYOUTS)
def test_published_layouts_with_all_their_towers(family):
    save_published("m", family)
    assert_loads_alike(replace(blueprint(), whole=True))


@pytest.mark.parametrize("family", PACKED)
def test_mxfp4_and_fp8(family):
    save_packed("m", "twin", family)
    assert_loads_alike(blueprint())


@pytest.mark.parametrize("family", ["gemma4", "phi"])
def test_tables_that_grow(family):
    save_model("m", family, torch.bfloat16)
    assert_loads_alike(blueprint(VOCABULARY + 3))


def test_more_than_ten_experts_stay_in_order():
    save_model("m", "qwen3_moe", num_experts=12)
    assert_loads_alike(blueprint())


def test_a_pickle_without_the_prefix_and_a_tied_table_under_the_heads_name():
    save_model("m", tie_word_embeddings=True)
    stored = {name.removeprefix("model."): tensor for name, tensor in load_file(FILE).items()}
    stored["lm_head.weight"] = stored.pop("embed_tokens.weight")
    torch.save(stored, "m/pytorch_model.bin")
    FILE.unlink()
    assert_loads_alike(blueprint())


def without(name):
    save_file({key: tensor.clone() for key, tensor in load_file(FILE).items() if key != name}, FILE)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda: without("lm_head.weight"), InputError, "lacks its head"),
        (lambda: without("model.layers.1.mlp.experts.2.up_proj.weight"), InputError, "gate_up_proj"),
        (lambda: edit_config("m", moe_intermediate_size=8), InputError, "by its config"),
        (lambda: FILE.write_text("version https://git-lfs.github.com/spec/v1\n"), CheckpointError, "is damaged"),
        (FILE.unlink, InputError, "no file of weights"),
    ],
)
def test_files_that_do_not_hold_the_model_are_refused(spoil, error, message):
    save_model("m", "qwen3_moe")
    spoil()
    with pytest.raises(error, match=message):
        read, names = blueprint().pretrained_weights()
        list(map(read, names))


def test_blocks_that_share_a_weight_are_not_sharded_apart():
    save_model("m", num_hidden_layers=3)
    model = blueprint().skeleton
    first, second, third = model.model.layers
    third.mlp = first.mlp
    assert separable_blocks(model) == [second]
