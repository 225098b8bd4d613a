"""The file is always read back with the gguf library. Where llama.cpp is on the PATH, it is run too."""

import json
import pydoc_data.topics
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    GPT2Tokenizer,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
    Qwen2Tokenizer,
)

from plimsoll.data.encoding.tokenizer import load_tokenizer
from support.models import save_model, tiny_model
from support.runs import train

gguf = pytest.importorskip("gguf")
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-completion"), reason="llama.cpp is not on the PATH")

TEXT = "It's the statement's 1234567th value,  isn't it?\n\n\tcafé 日本語 🙂 (x) = 2000 or  10"
NO_WINDOW = {"use_sliding_window": False, "sliding_window": None, "layer_types": ["full_attention"] * 2}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
MODELS = {
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "vocab_size": 260}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": 128}),
    "qwen2": ("qwen2", NO_WINDOW),
    "qwen3": ("qwen3", NO_WINDOW),
}


def llama_cpp(program, *words, prompt):
    command = [program, "-m", "model.gguf", "--no-escape", "-p", prompt, *words]
    finished = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    assert finished.returncode == 0, finished.stderr.decode(errors="replace")
    return finished.stdout


def greedy_in_llama_cpp(prompt, length):
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "--temp", "0", "-t", "1", "-c", "256", "-fit", "off")
    quiet = ("-no-cnv", "--no-display-prompt", "--no-warmup")
    # It prints from a thread, and on a busy machine may exit before that has finished. A whole output ends like this.
    outputs = (llama_cpp("llama-completion", "-n", str(length), *exact, *quiet, prompt=prompt) for _ in range(20))
    text = next(output for output in outputs if output.endswith(b"\n\n"))
    return text.removesuffix(b"\n\n").removesuffix(b" [end of text]\n")


def greedy_in_transformers(folder, prompt, length):
    """Without EOS and the zero byte, which llama.cpp does not print."""
    model, ids = AutoModelForCausalLM.from_pretrained(folder), torch.tensor([list(prompt.encode())])
    return bytes(token for token in model.generate(ids, max_new_tokens=length)[0, ids.shape[1] :] if 0 < token < 256)


def read(path="model.gguf"):
    reader = gguf.GGUFReader(path)
    tensors = {
        each.name: (each.tensor_type.name, gguf.dequantize(each.data, each.tensor_type)) for each in reader.tensors
    }
    return {name: field.contents() for name, field in reader.fields.items()}, tensors


@pytest.mark.parametrize(("kind", "tolerance"), [("f32", 0), ("f16", 1e-3), ("bf16", 8e-3), ("q8_0", 8e-3)])
def test_the_file_holds_the_runs_shape_tokens_and_weights(cli, trained, kind, tolerance):
    cli("export", trained, "--out", "model.gguf", "--gguf-type", kind)
    fields, tensors = read()
    assert fields["general.architecture"] == "llama"
    sizes = ("block_count", "embedding_length", "attention.head_count", "attention.head_count_kv", "context_length")
    assert [fields[f"llama.{size}"] for size in sizes] == [2, 32, 4, 2, 64]
    assert fields["tokenizer.ggml.tokens"][ord("A")] == "A"
    assert fields["tokenizer.ggml.tokens"][fields["tokenizer.ggml.eos_token_id"]] == "<|endoftext|>"
    weights = {
        name: each.numpy()
        for name, each in AutoModelForCausalLM.from_pretrained(trained / "final").state_dict().items()
    }
    interleaved = [8 * head + channel + half for head in range(2) for channel in range(4) for half in (0, 4)]
    expected = {
        "token_embd.weight": (kind.upper(), weights["model.embed_tokens.weight"]),
        "blk.1.attn_k.weight": (kind.upper(), weights["model.layers.1.self_attn.k_proj.weight"][interleaved]),
        "blk.0.ffn_down.weight": (kind.upper().replace("Q8_0", "F16"), weights["model.layers.0.mlp.down_proj.weight"]),
        "output_norm.weight": ("F32", weights["model.norm.weight"]),
    }
    assert len(tensors) == len(weights) - 1
    for name, (stored_as, values) in expected.items():
        assert tensors[name][0] == stored_as
        np.testing.assert_allclose(tensors[name][1], values, rtol=0, atol=tolerance * np.abs(values).max())


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["f32", "f16", "bf16", "q8_0"])
def test_llama_cpp_writes_a_trained_models_text_and_stops(cli, trained, kind):
    cli("export", trained, "--out", "model.gguf", "--gguf-type", kind)
    assert (
        greedy_in_llama_cpp("The café is 11", 40)
        == greedy_in_transformers(trained / "final", "The café is 11", 40)
        != b""
    )


@needs_llama_cpp
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_computes_what_transformers_does(cli, name):
    family, overrides = MODELS[name]
    save_model("model", family, **overrides)
    cli("export", "model", "--out", "model.gguf", "--gguf-type", "f32")
    expected = greedy_in_transformers("model", "A ship may carry", 40)
    assert len(set(expected)) > 5
    assert greedy_in_llama_cpp("A ship may carry", 40) == expected


def learnt(tokenizer, pre_tokenizer=None, ignore_merges=False, normalizer=None):
    """A small tokenizer of the same kind, saved with a model for it."""
    if pre_tokenizer:
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizer
    texts = [pydoc_data.topics.topics["assignment"], *[TEXT] * 50]
    backend = tokenizer.train_new_from_iterator(texts, 600, show_progress=False).backend_tokenizer
    backend.model.ignore_merges = ignore_merges
    if normalizer:
        backend.normalizer = normalizer
    return saved_with_a_model(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>"))


def saved_with_a_model(tokenizer):
    tiny_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).save_pretrained("model")
    tokenizer.save_pretrained("model")
    return AutoTokenizer.from_pretrained("model")


def digits_in_threes():
    pattern = json.loads(Qwen2Tokenizer().backend_tokenizer.to_str())["pre_tokenizer"]["pretokenizers"][0]["pattern"]
    split = pre_tokenizers.Split(Regex(pattern["Regex"].replace(r"|\p{N}|", r"|\p{N}{1,3}|")), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def sentencepiece():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghilmnorstuv"]
    merges = [("t", "e"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("s", "t"), ("a", "t"), ("▁", "st"), ("e", "n")]
    vocabulary = {piece: index for index, piece in enumerate([*pieces, *sorted(map("".join, merges))])}
    return saved_with_a_model(LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True))


SMOLLM = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
TOKENIZERS = {
    "gpt-2": lambda: learnt(GPT2Tokenizer()),
    "smollm": lambda: learnt(GPT2Tokenizer(), pre_tokenizers.Sequence(SMOLLM)),
    "qwen2": lambda: learnt(Qwen2Tokenizer()),
    "dbrx": lambda: learnt(GPT2Tokenizer(), digits_in_threes()),
    "llama-bpe": lambda: learnt(GPT2Tokenizer(), digits_in_threes(), ignore_merges=True),
    None: sentencepiece,
}


@pytest.mark.parametrize("rule", TOKENIZERS)
def test_each_kind_of_tokenizer_is_recognised_and_llama_cpp_agrees_with_it(cli, rule):
    tokenizer = TOKENIZERS[rule]()
    cli("export", "model", "--out", "model.gguf")
    assert read()[0].get("tokenizer.ggml.pre") == rule
    if shutil.which("llama-tokenize"):
        text = TEXT + tokenizer.eos_token
        assert json.loads(llama_cpp("llama-tokenize", "--ids", prompt=text)) == tokenizer(text).input_ids


TURNS = "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}<|over|>{% endfor %}"
CHAT = TURNS + '{{ "[assistant]\n" if add_generation_prompt }}'


def chat_model(template=CHAT, is_special=True):
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_tokens(["<|over|>"], special_tokens=is_special)
    tokenizer.chat_template = template
    return saved_with_a_model(tokenizer)


def test_every_template_goes_along_and_a_plain_end_marker_becomes_a_control_token(cli):
    chat_model({"default": CHAT, "rag": TURNS}, is_special=False)
    cli("export", "model", "--out", "model.gguf")
    fields = read()[0]
    assert (fields["tokenizer.chat_template"], fields["tokenizer.chat_template.rag"]) == (CHAT, TURNS)
    assert fields["tokenizer.ggml.eot_token_id"] == 257
    assert fields["tokenizer.ggml.token_type"][257] == gguf.TokenType.CONTROL


def test_a_chat_model_that_was_tuned_on_text_keeps_its_end_of_turn(cli, texts):
    chat_model()
    train("run", model="model", data=texts, max_steps=1)
    cli("export", "run", "--out", "model.gguf", "--dtype", "bf16")
    fields, tensors = read()
    assert (fields["tokenizer.ggml.eot_token_id"], tensors["token_embd.weight"][0]) == (257, "BF16")
    assert 'TEMPLATE """{{ .Prompt }}"""' in Path("model.Modelfile").read_text()


@needs_llama_cpp
def test_llama_cpp_stops_at_every_stop_id(cli):
    save_model("model")
    text = greedy_in_transformers("model", "A ship may carry", 8)
    stops = [256, *[token for token in range(1, 20) if token not in text][:4], text[-1]]
    GenerationConfig(eos_token_id=stops).save_pretrained("model")
    cli("export", "model", "--out", "model.gguf", "--dtype", "fp32")
    assert read()[0]["tokenizer.ggml.eos_token_ids"] == stops
    assert greedy_in_llama_cpp("A ship may carry", 40) == text[: text.index(text[-1]) + 1]


def test_a_chat_gets_no_bos_that_its_template_did_not_give_it(cli):
    tokenizer = sentencepiece()
    for name, opening in (("bare", ""), ("opened", "{{ bos_token }}")):
        tokenizer.chat_template = opening + CHAT.replace("<|over|>", "</s>")
        tokenizer.save_pretrained("model")
        cli("export", "model", "--out", f"{name}.gguf")
        assert read(f"{name}.gguf")[0]["tokenizer.ggml.add_bos_token"] == bool(opening)
        assert "<s>" not in Path(f"{name}.Modelfile").read_text()


def test_the_modelfile_frames_a_chat_as_the_template_does(cli):
    chat_model()
    cli("export", "model", "--out", "model.gguf")
    assert Path("model.Modelfile").read_text() == (
        'FROM ./model.gguf\nTEMPLATE """'
        '{{- if .System }}{{ "[system]\\n" }}{{ .System }}{{ "<|over|>[user]\\n" }}'
        '{{ else }}{{ "[user]\\n" }}{{ end }}\n'
        "{{- range $i, $_ := .Messages }}\n"
        "{{- $last := eq (len (slice $.Messages $i)) 1 }}\n"
        '{{- if eq .Role "user" }}{{ .Content }}'
        '{{ if $last }}{{ "<|over|>[assistant]\\n" }}{{ else }}{{ "<|over|>[assistant]\\n" }}{{ end }}\n'
        '{{- else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}{{ "<|over|>[user]\\n" }}{{ end }}\n'
        '{{- end }}\n{{- end }}"""\nPARAMETER stop "<|endoftext|>"\nPARAMETER stop "<|over|>"\n'
    )
    Path("model.gguf").unlink()
    assert "model.Modelfile exists" in cli("export", "model", "--out", "model.gguf", status=2).err
    chat_model(CHAT.replace("m.role", "loop.index"))
    assert "no Modelfile" in cli("export", "model", "--out", "numbered.gguf").err
    assert not Path("numbered.Modelfile").exists()


@needs_llama_cpp
def test_4_bits_are_made_and_run_by_llama_cpp(cli, trained):
    in_4_bits = ("--out", "model.gguf", "--gguf-type", "Q4_0")
    assert "rows of 48" in cli("export", trained, *in_4_bits, status=2).err
    assert "Checked in llama.cpp" in cli("export", save_model("model", intermediate_size=64), *in_4_bits).out
    assert read()[1]["blk.0.attn_q.weight"][0] == "Q4_0"
    assert sorted(path.name for path in Path().iterdir()) == ["model", "model.Modelfile", "model.gguf"]


@needs_llama_cpp
def test_metadata_that_makes_llama_cpp_compute_otherwise_is_found(cli, trained, monkeypatch):
    real = gguf.GGUFWriter.add_rope_freq_base
    monkeypatch.setattr(gguf.GGUFWriter, "add_rope_freq_base", lambda self, base: real(self, base / 10))
    assert "rounding explains" in cli("export", trained, "--out", "model.gguf", status=4).err
    assert not list(Path().iterdir())


def test_without_llama_cpp_4_bits_are_refused_at_once_and_the_tensors_are_still_checked(cli, trained, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "llama-quantize" in cli("export", "absent", "--out", "model.gguf", "--gguf-type", "q4_k_m", status=2).err
    assert "llama.cpp has not run the file" in cli("export", trained, "--out", "model.gguf").out
    real = gguf.quantize
    monkeypatch.setattr(gguf, "quantize", lambda values, kind: real(values * 1.02, kind))
    cli("export", trained, "--out", "wrong.gguf", status=4)


def too_large_for_f16():
    model = tiny_model()
    model.lm_head.weight.data[0, 0] = 1e5
    model.save_pretrained(save_model("model"))


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: save_model("model", "gpt2"), "and this is gpt2"),
        (lambda: save_model("model", hidden_act="gelu"), "the activation gelu"),
        (lambda: save_model("model", rope_parameters={"rope_type": "yarn", "factor": 2.0}), "yarn rotary scaling"),
        (lambda: learnt(GPT2Tokenizer(), normalizer=normalizers.Lowercase()), "splits text otherwise"),
        (too_large_for_f16, "--gguf-type bf16"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused_and_nothing_is_left(cli, make, said):
    make()
    assert said in cli("export", "model", "--out", "model.gguf", status=2).err
    assert [path.name for path in Path().iterdir()] == ["model"]
