"""A model that was trained on little memory is used on little memory, and is still the model that was trained."""

import gc
import shutil
import threading
from contextlib import chdir, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from plimsoll.checkpoint import piecewise
from plimsoll.checkpoint.checking import check_export
from plimsoll.checkpoint.saved import open_model
from plimsoll.checkpoint.trial import TextTrial
from plimsoll.errors import DoesNotFitError
from plimsoll.memory import host, malloc
from plimsoll.memory.meter import process_bytes
from plimsoll.release.loading import Compute
from support.models import save_model
from support.runs import metrics, read_json, train

pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")
pytest.importorskip("gguf")

IDS = torch.tensor([list(b"The ship is")])
TUNING = {"lora_rank": 2, "lr": 1e-2, "max_steps": 2}
WIDE = {"hidden_size": 64, "intermediate_size": 128}


def logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(IDS).logits


def put_on_hub(hub, folder, name="owner/base"):
    repo = hub.create(name, private=False)
    for path in Path(folder).iterdir():
        repo.write(path.name, path.read_bytes(), large=path.suffix == ".safetensors")
    return name


def test_a_qlora_run_is_evaluated_merged_and_published_as_it_was_trained(cli, hub, texts, quick_room):
    base = put_on_hub(hub, save_model("base", dtype=torch.bfloat16, **WIDE))
    train("run", model=base, data=texts, val_data=texts, load_in_4bit=True, **TUNING)
    trained = metrics("run")[-1]["val_loss"]
    model = Compute.choose("fp32", False).load(open_model("run/final"))
    assert model.model.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.uint8
    assert cli("generate", "run", "--prompt", "The", "--max_new=2", "--greedy").out
    cli("export", "run", "--out", "merged", "--merge", "--dtype", "fp32")
    for name in ("run", "merged"):
        printed = cli("eval", name, "--data", texts, "--out", f"evals-{name}").out
        (result,) = Path(f"evals-{name}").rglob("*.json")
        (loss,) = (score["value"] for score in read_json(result)["scores"] if score["metric"] == "loss")
        assert loss == pytest.approx(trained, rel=1e-5)
        assert ("4-bit base" in printed) == (name == "run")
    assert (logits("run/final") - logits("merged")).abs().max() > 0.1
    for flags in ([], ["--merge"]):
        assert "passes" in cli("publish", "run", "--repo", "owner/model", *flags).out


@pytest.mark.parametrize(
    ("family", "targets"),
    [("gpt2", None), ("gemma", None), ("mixtral", None), ("llama", "embed_tokens,q_proj,lm_head")],
)
def test_a_merge_in_shards_is_pefts_own_and_both_forms_pass_the_clean_room(
    cli, hub, texts, quick_room, monkeypatch, family, targets
):
    base = put_on_hub(hub, save_model("base", family, dtype=torch.bfloat16))
    train("run", model=base, data=texts, lora_targets=targets, **TUNING)
    monkeypatch.setattr(piecewise, "SHARD_BYTES", 40_000)
    cli("export", "run", "--out", "merged", "--merge", "--dtype", "fp32")
    files = set(read_json("merged/model.safetensors.index.json")["weight_map"].values())
    assert len(files) > 1 and files == {path.name for path in Path("merged").glob("*.safetensors")}
    torch.testing.assert_close(logits("merged"), logits("run/final"), atol=1e-3, rtol=1e-3)
    for flags in ([], ["--merge"]):
        assert "passes" in cli("publish", "run", "--repo", "owner/model", *flags).out


@contextmanager
def growth():
    """Of the memory that Linux cannot take back, as it can mapped files. Sampled, so it never errs upwards."""
    gc.collect()
    malloc.return_freed_memory()
    malloc.trim()
    before, seen, ended = process_bytes("RssAnon"), [0], threading.Event()

    def sample():
        while not ended.wait(0.002):
            if process_bytes("RssAnon") - before > max(seen):
                # Tensors go first into the holes that earlier tests left in the heap, which stay resident once freed.
                malloc.trim()
                seen.append(process_bytes("RssAnon") - before)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield seen
    finally:
        ended.set()
        thread.join()


@pytest.fixture(scope="module")
def large(_private_cache, tmp_path_factory, texts):
    """Runs on a base of 32M parameters in bf16."""
    with chdir(folder := tmp_path_factory.mktemp("large")):
        save_model("base", dtype=torch.bfloat16, hidden_size=384, intermediate_size=1024, num_hidden_layers=20)
        for name, more in (("lora", {}), ("qlora", {"load_in_4bit": True, "add_tokens": "<a>", "lora_also": "head"})):
            step = {"max_steps": 1, "batch_size": 1, "seq_len": 8, "lora_targets": "q_proj"}
            train(name, model="base", data=texts, **TUNING | step | more)
    return folder


@pytest.mark.parametrize(
    "command",
    [
        "generate qlora --prompt a --max_new=1",
        "export qlora --merge --out merged",
        "export lora --out merged.gguf",
        "publish lora --merge --dry-run --repo owner/model",
    ],
)
@pytest.mark.slow
def test_no_command_holds_the_model_whole(cli, large, monkeypatch, command):
    verb, run, *flags = command.split()
    whole = 4 * open_model(large / run).blueprint.n_params
    monkeypatch.setattr(piecewise, "SHARD_BYTES", whole // 14)
    with growth() as seen:
        cli(verb, large / run, *flags)
    # With the libraries that it is the first to load, a command may take half of that.
    assert max(seen) < 0.7 * whole


def test_the_check_does_not_hold_an_adapters_base_whole(large):
    saved = open_model(large / "lora/final")
    with growth() as seen:
        check_export(saved, saved.folder, TextTrial.in_folder(saved.folder))
    assert max(seen) < saved.blueprint.n_params


def test_what_cannot_fit_is_refused_before_it_is_loaded(cli, large, monkeypatch):
    monkeypatch.setattr(host, "available_bytes", lambda: 50 * 10**6)
    refusal = cli("generate", large / "lora", "--prompt", "a", status=3).err
    assert all(words in refusal for words in ("in fp32, and the host has 47.7 MiB", "--precision bf16"))
    shutil.copytree(large / "lora/final", "foreign", ignore=shutil.ignore_patterns("run_summary.json"))
    assert "of host memory" in cli("export", "foreign", "--merge", "--out", "merged", status=3).err
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    assert "95.4 MiB free" in cli("export", large / "lora", "--merge", "--dtype=fp32", "--out=merged", status=2).err
    assert not Path("merged").exists()


def test_a_gpu_that_cannot_hold_a_merged_qlora_run_is_pointed_to_the_adapter(large, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (40 * 10**6, 0))
    on_gpu = Compute(torch.device("cuda"), torch.float16, fp8=False)
    on_gpu._require_room(open_model(large / "qlora"))
    shutil.copytree(large / "base", "merged", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copy(large / "qlora/final/run_summary.json", "merged")
    with pytest.raises(DoesNotFitError, match=r"the GPU has 38.1 MiB.*\n.*the adapter that this was merged from"):
        on_gpu.load(open_model("merged"))
