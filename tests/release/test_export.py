import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.runs import assert_same_tensors, pointed, read_json, tensors, train

IDS = torch.tensor([list(b"The ship is")])


def test_an_earlier_checkpoint_exports_with_its_own_figures_and_no_optimizer(cli, trained):
    checkpoint = trained / "checkpoints" / "step-00000030"
    cli("export", checkpoint, "--out", "deep/model")
    assert read_json("deep/model/run_summary.json")["steps"] == read_json("deep/model/cursor.json")["step"] == 30
    stored, exported = tensors(checkpoint), tensors("deep/model")
    assert all(torch.equal(tensor, stored[name]) for name, tensor in exported.items())
    assert exported.keys() == dict(AutoModelForCausalLM.from_pretrained("deep/model").named_parameters()).keys()


def test_an_adapter_is_merged_on_request_and_computes_the_same(cli, trained, texts):
    pytest.importorskip("peft")
    train("tuned", model=trained / "final", data=texts, lora_rank=2, lr=1e-2, max_steps=3)
    cli("export", "tuned", "--out", "adapter")
    cli("export", "tuned", "--out", "merged", "--merge")
    cli("export", "adapter", "--out", "merged-later", "--merge")
    assert [path.name for path in Path("adapter").glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert not Path("merged/adapter_config.json").exists()
    assert_same_tensors("merged-later", "merged")
    base, adapted, merged = (
        AutoModelForCausalLM.from_pretrained(folder)(IDS).logits for folder in (trained / "final", "adapter", "merged")
    )
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=1e-4)
    assert (merged - base).abs().max() > 0.01


def test_nothing_is_replaced_and_a_failure_leaves_nothing(cli, trained):
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("mine")
    assert "exists already" in cli("export", trained, "--out", "notes", status=2).err
    assert "Cannot write" in cli("export", trained, "--out", "notes/mine.txt/model", status=2).err
    assert "inside the model's" in cli("export", trained / "final", "--out", trained / "final" / "copy", status=2).err
    assert "ends in .gguf" in cli("export", trained, "--out", "model", "--gguf-type", "f16", status=2).err
    shutil.copytree(pointed(trained), "damaged")
    Path("damaged/model-000.safetensors").write_bytes(b"")
    assert "is damaged" in cli("export", "damaged", "--out", "model", status=4).err
    assert sorted(path.name for path in Path().iterdir()) == ["damaged", "notes"]
    assert Path("notes/mine.txt").read_text() == "mine"
