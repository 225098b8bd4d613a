"""A model comes back as it was published: its class, its tensors' names, its other towers, and its processor."""

import copy
import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub import HfApi
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import plimsoll
from plimsoll.checkpoint import piecewise, plain_loading
from plimsoll.checkpoint.carried import CARRIED, Carried
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.errors import CheckpointError, InputError
from plimsoll.memory.torch_private import AllocationTracker
from plimsoll.model.blueprint import Blueprint
from plimsoll.store.exports import model_files
from support.models import edit_config, save_in_4bit, save_model, tiny_model
from support.published import LAYOUTS, PROCESSOR, assert_as_published, save_published
from support.runs import column, metrics, pointed, ragged_file, read_json, tensors, train, write_jsonl

IDS = torch.tensor([list(b"The ship is deep")])


def tune(out, texts, **settings):
    return train(out, **{"model": "base", "data": texts, "max_steps": 2, "lr": 1e-2, "weight_decay": 0.1} | settings)


def load(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("family", LAYOUTS)
def test_a_full_fine_tune_needs_no_base_to_come_back_as_published(cli, texts, family, monkeypatch):
    save_published("base", family)
    tune("run", texts, stop_after_steps=1, keep=1)
    Path("base").rename("gone")
    tune("run", texts, keep=1)
    assert_as_published("run/final", "gone", torch.float32)
    monkeypatch.setattr(piecewise, "SHARD_BYTES", 20_000)
    assert "Checked" in cli("export", "run", "--out", "auto").out
    assert_as_published("auto", "gone")
    cli("export", "run/final", "--out", "half", "--dtype", "fp16")
    assert_as_published("half", "gone", torch.float16)
    towers = [name for name in read_json(pointed("run") / "manifest.json")["tensors"] if re.search("vis|audio", name)]
    # An unknown wrapper's own forward may need them.
    assert not [name for name in towers if ":" in name or family != "llava"]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_moe"])
def test_a_merged_adapter_comes_back_as_published(cli, texts, family):
    save_published("base", family)
    tune("run", texts, lora_rank=2, lora_targets="q_proj")
    assert "Checked" in cli("export", "run/final", "--merge", "--out", "merged", "--dtype", "fp32").out
    assert_as_published("merged", "base", torch.float32, frozen=["A_log"])
    assert PROCESSOR.keys() <= {*model_files(Path("base"))}


def test_the_carried_file_has_a_format_and_keeps_its_bytes():
    Carried.of(Blueprint.of_base(str(save_published("base", "gemma3")), 0, False)).write(Path())
    written = Path(CARRIED).read_bytes()
    Carried.read(Path(CARRIED)).write(Path("base"))
    assert Path("base", CARRIED).read_bytes() == written
    Path("newer").write_bytes(written.replace(b'\\"format\\":1', b'\\"format\\":2'))
    with pytest.raises(CheckpointError, match="Upgrade Plimsoll"):
        Carried.read(Path("newer"))


def test_only_the_text_tower_is_built_and_counted():
    blueprint, whole = Blueprint.of_base(str(save_published("base", "gemma4")), 0, False), load("base")
    text = sum(parameter.numel() for parameter in whole.model.language_model.parameters())
    assert blueprint.n_params == blueprint.build_pretrained(torch.float32, None, 0).num_parameters() == text
    assert blueprint.tower_bytes == 2 * (whole.num_parameters() - text)


def test_a_published_wrapper_generates_and_its_card_loads_it(cli, hub, texts, quick_room, capsys):
    HfApi().create_repo("owner/base")
    HfApi().upload_folder(repo_id="owner/base", folder_path=save_published("base", "qwen3_vl_moe"))
    tune("run", texts, model="owner/base", hub_repo="owner/run")
    shutil.rmtree("run")
    assert "passes" in cli("publish", "owner/run", "--repo", "owner/model").out
    assert {name: hub.repo("owner/model").read(name).decode() for name in PROCESSOR} == PROCESSOR
    exec(re.search("```python\n(.*?)```", hub.repo("owner/model").read("README.md").decode(), re.DOTALL)[1], {})
    tokenizer, model = AutoTokenizer.from_pretrained("owner/model"), load("owner/model")
    expected = tokenizer.decode(model.generate(IDS, max_new_tokens=5, do_sample=False)[0, IDS.shape[1] :])
    assert expected in cli("generate", "owner/model", "--prompt", "The ship is deep", "--greedy", "--max_new=5").out


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2, "lora_targets": "per_layer_projection"}])
def test_new_tokens_get_rows_in_the_table_of_each_layer_too(cli, lora):
    save_published("base", "gemma4")
    texts = write_jsonl("new.jsonl", [{"text": f"a <new> {number}"} for number in range(16)])
    tune("run", texts, add_tokens="<new>", **lora, stop_after_steps=1)
    tune("run", texts)
    assert "Checked" in cli("export", "run", "--out", "model", *["--merge"] * bool(lora)).out
    assert len(tensors("model")["model.language_model.embed_tokens_per_layer.weight"]) == 258


def test_gemmas_largest_table_is_not_widened_whole_for_a_check():
    model = tiny_model("gemma4", vocab_size_per_layer_input=100_000).bfloat16()
    table, exact = model.model.language_model.embed_tokens_per_layer.weight, copy.deepcopy(model).float()(IDS).logits
    with AllocationTracker() as tracker, torch.no_grad():
        torch.testing.assert_close(plain_loading._widened(model)(IDS).logits, exact)
    assert tracker.peak < table.nbytes


def test_a_placeholder_is_no_part_of_the_trial_and_is_refused_in_a_row(cli, texts):
    """Gemma 4 reads it as padding, where its text tower alone would not."""
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_tokens(["<|image|>"], special_tokens=True)
    edit_config(save_model("base", "gemma4", vocab_size=258, vocab_size_per_layer_input=258), image_token_id=257)
    tokenizer.save_pretrained("base")
    tune("run", texts)
    assert read_json("run/final/trial.json")["markers"] == [256]
    rows = write_jsonl("rows.jsonl", [{"text": "a ship"}, {"text": "<|image|> a ship"}])
    Path("recipe.yaml").write_text(json.dumps({"tokenizer": "base", "sources": [{"data": str(rows)}]}))
    cli("mix", "recipe.yaml", "--out", "mix")
    for settings in ({"data": rows}, {"data": rows, "streaming": True}, {"data": "mix"}):
        with pytest.raises(InputError, match=r"has <\|image\|>, which stands for an image"):
            tune("refused", texts, **settings)
    assert "rows.jsonl, line 2" in cli("preview", "--model", "base", "--data", rows, status=2).err


@pytest.mark.parametrize("chosen", [None, "chatml"])
def test_the_processor_writes_chats_as_they_were_trained(chosen):
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{{ '[assistant]' if add_generation_prompt }}"
    save_published("base", "gemma3")
    Path("base/chat_template.json").write_text(json.dumps({"chat_template": template}))
    chat = [{"role": "user", "content": "How deep?"}, {"role": "assistant", "content": "Six feet."}]
    tune("run", write_jsonl("chats.jsonl", [{"messages": chat}] * 8), chat_template=chosen, max_steps=1)
    assert (Path("run/final/chat_template.jinja").read_text() == template) == (chosen is None)
    # A processor prefers that file.
    assert Path("run/final/chat_template.json").exists() == (chosen is None)


@pytest.mark.parametrize(
    ("family", "auto"), [("qwen3_5", AutoModelForCausalLM), ("gemma3", AutoModelForImageTextToText)]
)
def test_an_adapter_on_the_text_class_or_on_the_vision_tower_merges(cli, family, auto):
    base = auto.from_pretrained(save_published("base", family, torch.float32).resolve())
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained("adapter")
    load_tokenizer("bytes").save_pretrained("adapter")
    cli("export", "adapter", "--merge", "--out", "merged")
    torch.testing.assert_close(auto.from_pretrained("merged").state_dict(), adapted.merge_and_unload().state_dict())


def test_quantized_towers_are_widened_with_the_rest(cli, texts):
    save_in_4bit("base", save_published("plain", "gemma3", torch.float32))
    tune("run", texts, lora_rank=2, lora_targets="gate_proj")
    cli("export", "run", "--merge", "--out", "merged")
    ours, plain = load("merged").model.vision_tower.state_dict(), load("plain").model.vision_tower.state_dict()
    torch.testing.assert_close(ours, plain, atol=0.2, rtol=0)


def test_a_warm_start_takes_a_text_tower_alone_and_the_earlier_models_other_towers(texts):
    save_published("base", "gemma3")
    save_model("text", "gemma3_text")
    save_published("other", "gemma3", torch.float32)
    for earlier, ours, theirs in (
        ("text", "language_model.model.norm.weight", "model.norm.weight"),
        ("other", *["vision_tower.vision_model.post_layernorm.weight"] * 2),
    ):
        tune(f"from-{earlier}", texts, warmstart_from=earlier, lr=1e-12, max_steps=1)
        torch.testing.assert_close(tensors(f"from-{earlier}/final")[ours], tensors(earlier)[theirs])


def test_a_run_that_trained_its_vision_tower_and_ignored_its_images_goes_on():
    shutil.copytree(Path(__file__).parents[1] / "fixtures/wrapper-1", ".", dirs_exist_ok=True)
    before = tensors(pointed("run"))
    plimsoll.train(out="run", model="gemma3", data="rows.jsonl")
    assert column(metrics("run"), "loss") == pytest.approx(read_json("losses.json"), rel=1e-5)
    tower = {f"model.vision_tower.{n}": each for n, each in load("run/final").model.vision_tower.state_dict().items()}
    torch.testing.assert_close(tower, {name: before[name] for name in tower}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        ({"model_type": "qwen9", "transformers_version": "9.1.0.dev0"}, ">=9.1.0"),
        ({"model_type": "qwen9", "transformers_version": "4.57.0.dev0"}, f">{transformers.__version__}"),
        ({"model_type": "mistral3", "text_config": {"model_type": "qwen9"}}, f">{transformers.__version__}"),
    ],
)
def test_a_model_type_that_is_too_new_names_the_version_to_install(cli, texts, values, wanted):
    Path("base").mkdir()
    Path("base/config.json").write_text(json.dumps(values))
    said = cli("train", "--model", "base", "--data", texts, status=2).err
    assert "qwen9" in said
    assert f"pip install -U 'transformers{wanted}'" in said


def test_a_checkpoint_keeps_the_bases_spelling_of_its_other_towers():
    """transformers 5.27 would write `axial`, which Kaggle's does not know."""
    base = save_model("base", "gemma4")
    vision = read_json("base/config.json")["vision_config"]
    vision["rope_parameters"]["rope_type"] = "default"
    edit_config(base, vision_config=vision)
    for _ in range(2):
        train("run", model=base, data=ragged_file(), max_steps=3, stop_after_steps=1)
        assert read_json(pointed("run") / "config.json")["vision_config"] == vision
