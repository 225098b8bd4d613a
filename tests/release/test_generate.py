import io
import shutil
import sys
from collections import Counter

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.release.generation import Streamer, generate
from plimsoll.release.options import GenerationOptions
from support.models import save_model, tiny_model
from support.processes import ROOT, run
from support.runs import pointed, train, write_jsonl

PROMPT = "The ship"


@pytest.fixture(scope="module")
def wild(tmp_path_factory):
    """Random weights, whose text is not even UTF-8."""
    return save_model(tmp_path_factory.mktemp("wild"))


def by_transformers(folder, prompt=PROMPT, length=30, seed=0, **options):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    torch.manual_seed(seed)
    ids = model.generate(**inputs, max_new_tokens=length, **options)[0, inputs.input_ids.shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True)


def test_every_form_of_a_model_gives_the_text_of_transformers_and_stops_at_eos(cli, trained):
    expected = by_transformers(trained / "final", use_cache=False)
    assert expected.endswith("feet deep.")
    for where in (trained, pointed(trained), trained / "final"):
        assert cli("generate", where, "--prompt", PROMPT, "--greedy", "--max-new-tokens", 30).out == expected


def test_a_run_on_the_hub_is_used_without_its_optimizer(cli, hub, texts):
    train("run", data=texts, hub_repo="owner/run", max_steps=2)
    hub.requests.clear()
    text = cli("generate", "owner/run", "--prompt", PROMPT, "--temperature", 0, "--max-new-tokens", 30).out
    assert text == by_transformers("run/final") != ""
    assert not [request.path for request in hub.requests if "optimizer" in request.path]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.7},
        {"top_k": 3},
        {"top_p": 0.4},
        {"min_p": 0.3},
        {"repetition_penalty": 1.8, "top_k": 9},
        {"no_repeat_ngram_size": 1, "top_k": 4},
    ],
)
def test_each_control_samples_as_in_transformers(cli, wild, options):
    def sampled(**options):
        return cli(
            "generate", wild, "--prompt", PROMPT, "--max_new=30", *(f"--{k}={v}" for k, v in options.items())
        ).out

    expected = by_transformers(wild, seed=7, do_sample=True, **{"temperature": 0.8, "top_k": 0} | options)
    assert sampled(seed=7, **options) == expected != sampled(seed=7)


def test_extreme_controls_do_not_overflow(cli, wild):
    words = ("generate", wild, "--prompt", PROMPT, "--max_new=30")
    assert cli(*words, "--temperature=1e-45").out == by_transformers(wild)
    extremes = (
        "--temperature=1e-6",
        "--repetition-penalty=1e-6",
        "--frequency-penalty=-1e6",
        "--presence-penalty=-1e6",
    )
    assert len(set(cli(*words, *extremes).out)) == 1


def test_without_a_seed_every_text_is_new(cli, wild):
    words = ("generate", wild, "--prompt", PROMPT, "--max_new=20", "--temperature=3")
    assert len({cli(*words, "--seed=1").out + cli(*words).out for _ in range(3)}) > 1


@pytest.mark.parametrize(
    ("repetition", "presence", "frequency", "last"), [(1, 3, 0, 0), (1, 0, 0.9, 0), (3, 0, 0, 4), (1.5, 2, 0.7, 6)]
)
def test_the_penalties_follow_their_definitions(cli, trained, repetition, presence, frequency, last):
    model, ids = AutoModelForCausalLM.from_pretrained(trained / "final"), list(PROMPT.encode())
    while len(ids) < len(PROMPT) + 25 and ids[-1] != 256:
        logits = model(torch.tensor([ids])).logits[0, -1].tolist()
        for token, count in Counter(ids[-last:]).items():
            scaled = logits[token] / repetition if logits[token] > 0 else logits[token] * repetition
            logits[token] = scaled - presence - frequency * count
        ids.append(logits.index(max(logits)))
    expected = bytes(token for token in ids[len(PROMPT) :] if token != 256).decode(errors="replace")
    penalties = [f"--repetition-penalty={repetition}", f"--presence-penalty={presence}"]
    penalties += [f"--frequency-penalty={frequency}", f"--penalty-last-n={last}"]
    assert cli("generate", trained, "--prompt", PROMPT, "--greedy", "--max_new=25", *penalties).out == expected
    assert expected != by_transformers(trained / "final", length=25)


def test_text_is_written_as_it_comes_and_each_step_computes_one_token(trained):
    events = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            events.append(inputs[0].shape[1])

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        generate(str(trained), PROMPT, GenerationOptions(greedy=True, max_new_tokens=3), events.append)
    assert events == [len(PROMPT), " ", 1, "i", 1, "s"]


def streamed(tokenizer, prompt, continuation):
    pieces = []
    streamer = Streamer(tokenizer, [tokenizer.eos_token_id], pieces.append)
    streamer.put(torch.tensor([tokenizer(prompt).input_ids]))
    for token in continuation:
        streamer.put(torch.tensor([token]))
    streamer.end()
    return pieces


def test_the_stream_splits_no_character_and_loses_no_space():
    assert streamed(load_tokenizer("bytes"), "a", [*"é🙂.".encode(), 0xC3, 256]) == ["é", "🙂", ".", "\ufffd"]
    backend = Tokenizer(models.WordLevel({"▁a": 0, "▁ship": 1, "s": 2, "</s>": 3}))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    marking_spaces = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    assert streamed(marking_spaces, "a", [1, 2, 0, 3]) == [" ship", "s", " a"]


@pytest.mark.parametrize(
    "row",
    [
        lambda ask, reply: {"instruction": ask, "input": "", "output": reply},
        lambda ask, reply: {"messages": [{"role": "user", "content": ask}, {"role": "assistant", "content": reply}]},
    ],
    ids=["alpaca", "chat"],
)
def test_the_prompt_is_formatted_as_in_training(cli, row):
    data = write_jsonl("rows.jsonl", [row("Deep?", "Nine feet.")] * 2)
    train("run", data=data, seq_len=256, batch_size=2, max_steps=40, lr=1e-2)
    seen = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding) and inputs[0].shape[1] > 1:
            seen.append(bytes(inputs[0][0].tolist()).decode())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        assert cli("generate", "run", "--prompt", "Deep?", "--greedy", "--max_new=40").out == "Nine feet."
        cli("generate", "run", "--prompt", "Deep?", "--raw", "--max_new=1")
    formatted, raw = seen
    assert formatted.endswith(("Deep?\n\n### Response:\n", "Deep?\n\n### Assistant:\n"))
    assert raw == "Deep?"


def test_the_spellings_of_single_file_trainers(cli, texts):
    train(
        "run", data=texts, max_steps=1, preset="tiny", **dict.fromkeys(["layers", "hidden", "heads", "kv_heads", "ffn"])
    )
    words = ("infer", "--ckpt", "run", "--prompt", PROMPT, "--max_new", 5, "--greedy", "--amp")
    assert cli(*words, "--mode", "ar", "--preset", "tiny").out == by_transformers("run/final", length=5)
    assert "num_hidden_layers is 2, not 8" in cli(*words, "--preset", "small", status=2).err
    assert "The presets are tiny" in cli(*words, "--preset", "huge", status=2).err
    assert "'ar'" in cli(*words, "--mode", "nat", status=2).err
    assert "no FP8 hardware" in cli(*words, "--fp8-only", status=2).err
    fallen_back = cli(*words, "--fp8-only", "--fp8-fallback")
    assert (fallen_back.out, "goes on in fp32" in fallen_back.err) == (cli(*words).out, True)


def test_a_prompt_may_be_empty_or_come_from_standard_input(cli, trained, monkeypatch):
    # With no BOS, nothing is trained to predict a document's first token.
    assert len(cli("generate", trained, "--prompt", "", "--greedy", "--max_new=4").out) == 4
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfThe ship")))
    assert cli("generate", trained, "--prompt", "-", "--greedy", "--max_new=3", "--precision=bf16").out == " is"


def test_a_table_of_positions_is_never_overrun(cli):
    save_model("gpt2", "gpt2", n_positions=12)
    printed = cli("generate", "gpt2", "--prompt", PROMPT, "--greedy")
    assert printed.out == by_transformers("gpt2", length=4)
    assert "room for 4 new tokens" in printed.err
    assert "Shorten the prompt" in cli("generate", "gpt2", "--prompt", PROMPT * 2, status=2).err


def test_a_broken_model_is_named_and_writes_nothing(cli, wild):
    shutil.copytree(wild, "model")
    model = tiny_model()
    model.model.norm.weight.data[0] = torch.nan
    model.save_pretrained("model")
    printed = cli("generate", "model", "--prompt", PROMPT, "--greedy", status=5)
    assert (printed.out, "not finite" in printed.err) == ("", True)
    for name in ("model.safetensors", "config.json"):
        with open(f"model/{name}", "r+b") as file:  # noqa: PTH123
            file.truncate(100)
        assert "model is damaged" in cli("generate", "model", "--prompt", PROMPT, status=4).err


def test_a_model_with_no_tokenizer_gets_advice_that_fits_the_command(cli):
    tiny_model().save_pretrained("model")
    said = cli("generate", "model", "--prompt", PROMPT, status=2).err
    assert "Put the model's tokenizer files in its folder" in said
    assert "--tokenizer" not in said


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--prompt", "a"], "Name one model"),
        (["run", "--ckpt", "run", "--prompt", "a"], "Name one model"),
        (["run"], "--prompt"),
        (["run", "--prompt", "\udcff"], "not UTF-8"),
        (["run", "--prompt", "a", "--top-p", "1.5"], "--top-p cannot be '1.5'"),
        (["run", "--prompt", "a", "--temperature", "nan"], "--temperature cannot be"),
        (["run", "--prompt", "a", "--temperature", "1e300"], "--temperature cannot be"),
        (["run", "--prompt", "a", "--repetition-penalty", "1e-45"], "--repetition-penalty cannot be"),
        (["run", "--prompt", "a", "--frequency-penalty=-1e39"], "--frequency-penalty cannot be"),
        (["run", "--prompt", "a", "--repetition-penalty", "0"], "greater than or equal to 0.000001"),
        ([".", "--prompt", "a"], "holds no trained model"),
    ],
)
def test_bad_input(cli, words, said):
    assert said in cli("generate", *words, status=2).err


@pytest.mark.parametrize(
    ("script", "command"),
    [("eval/generate.py", "generate"), ("eval/run_benchmarks.py", "eval"), ("build/publish_model.py", "publish")],
)
def test_a_script_is_its_command_and_its_help_needs_no_torch(script, command):
    finished = run([sys.executable, "-X", "importtime", ROOT / script, "--help"])
    assert finished.status == 0
    assert f"usage: plimsoll {command}" in finished.output
    assert "torch" not in finished.output.split()
