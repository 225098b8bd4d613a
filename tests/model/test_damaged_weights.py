"""A download that was cut off, or a git clone without LFS."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import plimsoll
from plimsoll import CheckpointError
from plimsoll.cli.main import main
from support.models import save_model, tiny_model
from support.runs import ragged_file


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "a shard"])
def test_weights_that_cannot_be_read_are_called_damaged(name, capsys):
    pytest.importorskip("gguf")
    save_model(Path("m"), "llama")
    Path("m/model.safetensors").unlink()
    if name == "a shard":
        tiny_model("llama").save_pretrained("m", max_shard_size=1)
        name = sorted(Path("m").glob("*.safetensors"))[-2].name
    Path("m", name).write_text("version https://git-lfs.github.com/spec/v1\n")
    for flag in ("model", "warmstart_from"):
        with pytest.raises(CheckpointError, match="is damaged"):
            plimsoll.train(data=ragged_file(), max_steps=1, **{flag: "m"})
    assert main(["export", "m", "--out", "m.gguf"]) == CheckpointError.exit_status
    assert "is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("is_shard", [False, True])
@pytest.mark.parametrize("size", [0, 3000, 20_000])
def test_a_pickle_that_is_cut_off_is_called_damaged(size, is_shard):
    save_model(Path("m"), "llama")
    weights, file = load_file("m/model.safetensors"), Path("m/pytorch_model.bin")
    torch.save(weights, file)
    whole = file.read_bytes()
    Path("m/model.safetensors").unlink()
    if is_shard:
        file.rename("m/a.bin")
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "a.bin") | {"model.norm.weight": "b.bin"}}
        Path("m/pytorch_model.bin.index.json").write_text(json.dumps(index))
        file = Path("m/b.bin")
    file.write_bytes(whole[:size])
    with pytest.raises(CheckpointError, match="is damaged: it is cut off"):
        plimsoll.train(data=ragged_file(), max_steps=1, model="m")


def test_a_generation_config_that_is_cut_off_is_called_damaged(capsys):
    save_model(Path("m"), "llama")
    Path("m/generation_config.json").write_text("{")
    assert main(["generate", "m", "--prompt", "a"]) == CheckpointError.exit_status
    assert "m is damaged" in capsys.readouterr().err
