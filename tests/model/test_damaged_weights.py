"""A download that was cut off, or a git clone without LFS."""

from pathlib import Path

import pytest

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
