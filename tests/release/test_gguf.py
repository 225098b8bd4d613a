"""The file is always read back with the gguf library. Where llama.cpp is on the PATH, it is run too."""

import json
import pydoc_data.topics
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GemmaTokenizer,
    GenerationConfig,
    GPT2Tokenizer,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
    Qwen2Tokenizer,
    Qwen3_5Tokenizer,
)

from plimsoll.data.encoding.tokenizer import load_tokenizer
from support.models import save_model, tiny_model
from support.runs import train

gguf = pytest.importorskip("gguf")
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-completion"), reason="llama.cpp is not on the PATH")

TEXT = "It's the statement's 1234567th value,  isn't it?\n\n\tcafé 日本語 🙂 (x) = 2000 or  10"
TEXT += " THEY'LL camelCase a/b.\n/c \r\n    <b>x</b> Привет"
MARKS = " हिन्दी"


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


def learnt(tokenizer, pre_tokenizer=None, ignore_merges=False, normalizer=None):
    """A small tokenizer of the same kind, saved with a model for it."""
    if pre_tokenizer:
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizer
    texts = [pydoc_data.topics.topics["assignment"], *[TEXT + MARKS] * 50]
    backend = tokenizer.train_new_from_iterator(texts, 700, show_progress=False).backend_tokenizer
    backend.model.ignore_merges = ignore_merges
    if normalizer:
        backend.normalizer = normalizer
    return saved_with_a_model(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>"))


def saved_with_a_model(tokenizer):
    tiny_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).save_pretrained("model")
    tokenizer.save_pretrained("model")
    return AutoTokenizer.from_pretrained("model")


def split_by(pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def pieces():
    letters = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁\nabcdefghilmnorstuv"]
    merges = [("t", "e"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("s", "t"), ("a", "t"), ("▁", "st"), ("e", "n")]
    merges += [("\n", "\n"), ("▁", "▁"), ("▁▁", "▁▁")]
    vocabulary = {piece: index for index, piece in enumerate([*letters, *sorted(map("".join, merges))])}
    return {"vocab": vocabulary, "merges": merges}


def sentencepiece():
    return saved_with_a_model(LlamaTokenizer(**pieces(), add_bos_token=True))


def gemma():
    """Its runs of white space and its HTML tags are added tokens too."""
    tokenizer = GemmaTokenizer(**pieces(), extra_special_tokens=['<|"|>'])
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in ("\n", "\n\n", "▁▁", "▁▁▁▁", "<b>", "</b>")])
    return saved_with_a_model(tokenizer)


def phi3():
    """It puts a space after every added token, where it drops any other white space."""
    backend = LlamaTokenizer(**pieces()).backend_tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = None
    backend.add_special_tokens(["<|endoftext|>", AddedToken("<|over|>", rstrip=True, normalized=False)])
    return saved_with_a_model(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>"))


SMOLLM = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K = TEKKEN.replace("]+|[", f"]+{ENDING}|[").replace(r"|\p{N}|", rf"{ENDING}|\p{{N}}{{1,3}}|")
TOKENIZERS = {
    "GPT-2": ("gpt-2", lambda: learnt(GPT2Tokenizer())),
    "SmolLM": ("smollm", lambda: learnt(GPT2Tokenizer(), pre_tokenizers.Sequence(SMOLLM))),
    "Qwen 2": ("qwen2", lambda: learnt(Qwen2Tokenizer())),
    "Qwen3.5": ("qwen35", lambda: learnt(Qwen3_5Tokenizer())),
    "LFM2": ("dbrx", lambda: learnt(GPT2Tokenizer(), split_by(LLAMA3))),
    "Llama 3": ("llama-bpe", lambda: learnt(GPT2Tokenizer(), split_by(LLAMA3), ignore_merges=True)),
    "Tekken": ("tekken", lambda: learnt(GPT2Tokenizer(), split_by(TEKKEN), ignore_merges=True)),
    "Phi-4-mini": ("gpt-4o", lambda: learnt(GPT2Tokenizer(), split_by(O200K), ignore_merges=True)),
    "Llama 2": (None, sentencepiece),
    "Gemma": (None, gemma),
    "Phi-3": (None, phi3),
}


def tokens_in_llama_cpp(text):
    return json.loads(llama_cpp("llama-tokenize", "--ids", prompt=text))


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_each_kind_of_tokenizer_is_recognised_and_llama_cpp_agrees_with_it(cli, kind):
    rule, make = TOKENIZERS[kind]
    tokenizer = make()
    cli("export", "model", "--out", "model.gguf")
    assert read()[0].get("tokenizer.ggml.pre") == rule
    if shutil.which("llama-tokenize"):
        # For these two rules llama.cpp has an approximation, in which a combining mark ends a word.
        text = TEXT + MARKS * (rule not in ("tekken", "gpt-4o")) + tokenizer.eos_token
        assert tokens_in_llama_cpp(text) == tokenizer(text).input_ids


def with_a_word_that_no_merge_makes():
    tokenizer = json.loads(learnt(Qwen2Tokenizer(), ignore_merges=True).backend_tokenizer.to_str())
    tokenizer["model"]["merges"].pop()
    Path("model/tokenizer.json").write_text(json.dumps(tokenizer))


def test_gemmas_spaces_are_printed_as_spaces_and_the_quotes_of_its_tool_calls_are_printed(cli):
    tokenizer = gemma()
    cli("export", "model", "--out", "model.gguf", "--no-check")
    types = read()[0]["tokenizer.ggml.token_type"]
    kinds = [gguf.TokenType(types[each]).name for each in tokenizer.convert_tokens_to_ids(["▁▁", '<|"|>', "<bos>"])]
    assert kinds == ["NORMAL", "USER_DEFINED", "CONTROL"]


@needs_llama_cpp
@pytest.mark.parametrize(("make", "name"), [(sentencepiece, "phi-3"), (gemma, "Phi3"), (phi3, "mine")])
def test_llama_cpp_reads_a_chat_as_training_did_whatever_the_file_is_called(cli, make, name):
    tokenizer = make()
    tokenizer.add_tokens([AddedToken("<|over|>", rstrip=make is phi3, normalized=False)], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}<|over|>\n{{ m.content }}{{ eos_token }}{% endfor %}"
    saved_with_a_model(tokenizer)
    cli("export", "model", "--out", f"{name}.gguf")
    Path(f"{name}.gguf").rename("model.gguf")
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "the state"}] * 2, tokenize=False)
    assert tokens_in_llama_cpp(chat) == tokenizer(chat, add_special_tokens=False).input_ids


TURNS = "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}<|over|>{% endfor %}"
CHAT = TURNS + '{{ "[assistant]\n" if add_generation_prompt }}'


def chat_model(template=CHAT, is_special=True, rstrip=False):
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_tokens([AddedToken("<|over|>", rstrip=rstrip)], special_tokens=is_special)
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
    real = gguf.GGUFWriter.add_key_value

    def with_another_base(self, key, value, *types):
        real(self, key, value / 10 if key == "llama.rope.freq_base" else value, *types)

    monkeypatch.setattr(gguf.GGUFWriter, "add_key_value", with_another_base)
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
        (lambda: learnt(GPT2Tokenizer(), normalizer=normalizers.Lowercase()), "splits text otherwise"),
        (with_a_word_that_no_merge_makes, "splits text otherwise"),
        (lambda: chat_model(CHAT.replace("<|over|>", "<|over|>\n"), rstrip=True), "drops the white space"),
        (too_large_for_f16, "--gguf-type bf16"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused_and_nothing_is_left(cli, make, said):
    make()
    assert said in cli("export", "model", "--out", "model.gguf", status=2).err
    assert [path.name for path in Path().iterdir()] == ["model"]
