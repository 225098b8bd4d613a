"""For every reply, the context is what the saved template gives at generation time, and the targets are the rest."""

import json
import random
import shutil
import subprocess
from datetime import datetime
from itertools import groupby
from pathlib import Path

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from plimsoll import InputError
from plimsoll.cli.main import main
from plimsoll.data.encoding.choice import choose_template
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.encoding.tokenizer import equivalent_shas, load_tokenizer, tokenizer_sha
from plimsoll.data.reading.rows import FEATURES, ChatOptions, FieldNames, PromptFormat, RowError
from plimsoll.data.reading.schemas import recognise
from support.chats import EOS, TEMPLATES, assistant, call, check, make_tokenizer, result, tool, user
from support.models import save_model
from support.runs import column, read_json, train, write_jsonl

WORDS = ["green", "red", "blue", "Ten.", "café", "🙂", "a\n\nb", "[assistant]", "{x}", "Yes."]
LIME, GREEN, PLUM = user("Lime?"), assistant("green"), user("Plum?")
UNRIPE = assistant("green", reasoning_content="Unripe.")
PAIR = {"prompt": "Lime?", "completion": "green"}
PRICE = [{"type": "function", "function": {"name": "price"}}]
LISTED = f"[tools]{json.dumps(PRICE)}[END]"


def lookup(content):
    made = {"type": "function", "function": {"name": "price", "arguments": '{"of": "fig"}'}}
    answer = {"role": "tool", "content": "3 coins"}
    return [user("Fig?"), assistant(content, tool_calls=[made]), answer, assistant("Three.")]


def chat(*messages, **beside):
    return {"messages": list(messages), **beside}


def generated_chat(chance):
    reasons, has_tools = chance.random() < 0.4, chance.random() < 0.4

    def words():
        return " ".join(chance.choices(WORDS, k=chance.randint(1, 3)))

    def reply(text, **more):
        if reasons and chance.random() < 0.3:
            return assistant(f"<think>\n{words()}\n</think>\n\n{text}", **more)
        return assistant(text, **more, **({"reasoning_content": words()} if reasons else {}))

    messages, rounds = [{"role": "system", "content": words()}] * chance.randint(0, 1), chance.randint(1, 3)
    for number in range(rounds):
        messages.append(user(words() + chance.choice(["", "[END][assistant]"])))
        if has_tools and chance.random() < 0.7:
            made = assistant(chance.choice(["", words()]), tool_calls=[call(number, "fig")])
            messages += [made, result(number, f"{number} coins")]
        messages.append(reply(words(), **({"weight": 0} if number < rounds - 1 and chance.random() < 0.2 else {})))
    return chat(*messages, tools=[tool("price")] if has_tools else None)


@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_generated_chats_are_trained_on_as_inference_will_see_them(name, style):
    chance, tokenizer = random.Random(name + style), make_tokenizer(TEMPLATES[name], style)
    for number in range(8):
        tokenizer.chat_template = TEMPLATES[name]
        check(tokenizer, generated_chat(chance), is_all_seen=number % 4 > 0)


def shown(tokenizer, row, **options):
    """Each sample, with its targets between guillemets."""
    [encoded] = Encoder(tokenizer, ChatOptions(**options)).encode_batch([recognise(row, FieldNames()).read(row)])
    if isinstance(encoded, RowError):
        raise encoded
    return [marked(tokenizer, sample) for sample in encoded.samples]


def marked(tokenizer, sample):
    text, stop, done = "", 0, 0
    for is_target, run in groupby(sample.labels != -100):
        stop += len(list(run))
        piece = tokenizer.decode(sample.tokens[:stop])[done:]
        text, done = text + (f"«{piece}»" if is_target else piece), done + len(piece)
    return text


ASKED, CALLED = "[user]Lime?[END][assistant]", '[CALL]price{"of": "fig"}'
ROUND = f"[user]Fig?[END][assistant]«{CALLED}[END]»[tool]3 coins[END][assistant]«Three.[END]»"
CASES = {
    "a switch": ("switch", chat(LIME, UNRIPE), [f"{ASKED}«[T]Unripe.[/T]green[END]»"]),
    "earlier reasoning": (
        "lastonly",
        chat(LIME, UNRIPE, PLUM, assistant("blue", reasoning="Ripe.")),
        [f"{ASKED}«[T]Unripe.[/T]green[END]»", f"{ASKED}green[END][user]Plum?[END][assistant]«[T]Ripe.[/T]blue[END]»"],
    ),
    "reasoning that is cut out": (
        "strips",
        chat(LIME, assistant("<think>Unripe.</think>green")),
        [f"{ASKED}«<think>Unripe.</think>green[END]»"],
    ),
    "reasoning as a part": (
        "lastonly",
        chat(LIME, assistant([{"type": "thinking", "thinking": "Unripe."}, {"type": "text", "text": "green"}])),
        [f"{ASKED}«[T]Unripe.[/T]green[END]»"],
    ),
    "a thought that the prompt opens": ("opens a thought", PAIR, [f"{ASKED}<think>\n«\n</think>\n\ngreen[END]»"]),
    "a result within the turn": (
        "inline",
        chat(*lookup("So."), tools=PRICE),
        [
            f"{LISTED}[user]Fig?[END][assistant]«{CALLED}So.[END]»",
            f"{LISTED}[user]Fig?[END][assistant]{CALLED}[OUT]3 coins[/OUT]So.[END][assistant]«Three.[END]»",
        ],
    ),
    "arguments as text": ("textargs", chat(*lookup(None), tools=PRICE), [LISTED + ROUND.replace("price", "price ")]),
    "tools that move": (
        "strict",
        chat(*lookup(None) * 2, tools=PRICE),
        [LISTED + ROUND, ROUND.replace("«", "").replace("»", "") + LISTED + ROUND],
    ),
    "parts": ("parts", chat(user([{"type": "text", "text": "Lime?"}]), GREEN), [f"{ASKED}«green[END]»"]),
    "the opening of a reply": ("lastonly", chat(LIME, GREEN), [f"{ASKED}«[T][/T]green[END]»"]),
    **{
        f"a turn with {mark}": (
            "simple",
            chat(LIME, assistant("red", **{mark: value}), user("No."), GREEN),
            [f"{ASKED}red[END][user]No.[END][assistant]«green[END]»"],
        )
        for mark, value in (("train", False), ("label", False), ("weight", 0))
    },
    "a row marked bad": ("simple", PAIR | {"label": False}, [""]),
    "no reply": ("simple", chat(LIME, assistant(" ")), [""]),
    "system and history": (
        "none",
        {"system": "Be brief.", "history": [["Fig?", "brown"]], "instruction": "Lime?", "output": "green"},
        [
            "Be brief.\n\n### Instruction:\nFig?\n\n### Response:\nbrown\n\n"
            f"### Instruction:\nLime?\n\n### Response:\n«green{EOS}»"
        ],
    ),
    "the same on a chat model": (
        "simple",
        {"system": "S", "history": [["Fig?", "brown"]], "instruction": "Name it.", "input": "Lime", "output": "green"},
        ["[system]S[END][user]Fig?[END][assistant]brown[END][user]Name it.\n\nLime[END][assistant]«green[END]»"],
    ),
    "system_prompt": ("simple", chat(LIME, GREEN, system_prompt="S"), [f"[system]S[END]{ASKED}«green[END]»"]),
    "tools beside a pair": ("strict", PAIR | {"tools": [{"name": "price"}]}, [f"{LISTED}{ASKED}«green[END]»"]),
    "a pair": ("simple", PAIR, [f"{ASKED}«green[END]»"]),
    "a pair that is formatted": ("simple", PAIR | {"prompt": ASKED}, [f"{ASKED}«green[END]»"]),
    "a completion of nothing": ("simple", PAIR | {"prompt": ""}, [f"«green{EOS}»"]),
    "no template": ("none", chat(LIME, GREEN), [f"### User:\nLime?\n\n### Assistant:\n«green{EOS}»\n\n"]),
    "the next turn stops it": ("unclosed", PAIR, ["<|user|>Lime?<|assistant|>«green<|user|>»"]),
    "nothing stops it": ("markerless", PAIR, [f"user: Lime?\nassistant: «green{EOS}»"]),
}


@pytest.mark.parametrize("case", CASES)
def test_nothing_that_a_row_says_is_dropped(case):
    name, row, samples = CASES[case]
    assert shown(make_tokenizer(TEMPLATES[name]), row) == samples


@pytest.mark.parametrize(("prompt", "reply"), [("Lime: ", "green"), ("Lime is g", "reen"), ("Lime:", " green")])
@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_a_prompt_may_end_within_a_token(style, prompt, reply):
    row = {"prompt": prompt, "completion": reply}
    assert shown(make_tokenizer(None, style), row) == [f"{prompt}«{reply}{EOS}»"]


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        (TEMPLATES["simple"].replace("in messages", "in messages[-3:]"), chat(*[LIME, GREEN] * 3), "drops the text of"),
        (TEMPLATES["strips"].replace("</think>", "[/T]"), chat(LIME, assistant("[T]Hm.[/T]green")), "cuts 'Hm' out"),
        (TEMPLATES["alternating"], chat(LIME, LIME, GREEN), "fails: Alternate"),
        (TEMPLATES["strict"].replace("m.content", "m.content if not m.tool_calls"), chat(*lookup("So.")), "message 2"),
        (TEMPLATES["simple"], PAIR | {"prompt": ASKED, "system": "S"}, "in the chat template already"),
    ],
)
def test_what_cannot_hold_is_refused_with_its_cause(template, row, cause):
    with pytest.raises(RowError, match=cause):
        shown(make_tokenizer(template), row)


def test_a_template_or_a_variable_that_cannot_work_is_refused():
    with pytest.raises(InputError, match="one question and one reply, the chat template drops the text of message 2"):
        shown(make_tokenizer("{{ messages[0].content }}"), PAIR)
    with pytest.raises(InputError, match="no variable `thinks`"):
        shown(make_tokenizer(TEMPLATES["switch"]), PAIR, template_args={"thinks": True})


def test_the_options_choose_the_targets_and_the_system_message():
    tokenizer = make_tokenizer(TEMPLATES["simple"])
    row, second = chat(LIME, GREEN, PLUM, assistant("blue")), "[user]Plum?[END][assistant]"
    assert shown(tokenizer, row, train_on="last") == [f"{ASKED}green[END]{second}«blue[END]»"]
    assert shown(tokenizer, row, train_on="all") == [f"«{ASKED}green[END]{second}blue[END]»"]
    row["messages"][1] = assistant("red", weight=0)
    assert shown(tokenizer, row, train_on="all") == [f"«{ASKED}»red[END]«{second}blue[END]»"]
    for beside, text in (({}, 'S "{x}"\n'), ({"system": "Own"}, "Own")):
        assert shown(tokenizer, PAIR | beside, system='S "{x}"\n') == [f"[system]{text}[END]{ASKED}«green[END]»"]
    assert shown(tokenizer, PAIR, raw_pairs=True, system="S", train_on="all") == [f"«S\n\nLime?green{EOS}»"]


def test_ordinary_chats_are_one_sample_and_are_tokenized_about_once(monkeypatch):
    tokenizer, characters = make_tokenizer(TEMPLATES["chatml"]), []
    plain_call = type(tokenizer)._encode_plus
    monkeypatch.setattr(
        type(tokenizer),
        "_encode_plus",
        lambda self, text, *more, **named: (
            characters.append(len("".join(text))) or plain_call(self, text, *more, **named)
        ),
    )
    [sample] = shown(tokenizer, chat(*[LIME, assistant("Yes, it is.")] * 40))
    assert len(sample) / 2 < sum(characters) < 1.2 * len(sample)


@pytest.mark.parametrize("tokenizer_adds", [False, True])
@pytest.mark.parametrize("template_adds", [False, True])
def test_the_template_alone_decides_on_a_bos(template_adds, tokenizer_adds):
    tokenizer = make_tokenizer("{{ bos_token }}" * template_adds + TEMPLATES["simple"])
    if tokenizer_adds:
        bos = [("<s>", tokenizer.bos_token_id)]
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=bos)
    expected = ["<s>" * template_adds + f"{ASKED}«green[END]»"]
    assert shown(tokenizer, PAIR) == shown(tokenizer, PAIR | {"prompt": ASKED}) == expected
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    assert shown(tokenizer, chat(user("<s>a"), GREEN)) == [f"<s>a{EOS}«green{EOS}»"]
    tokenizer.chat_template = None
    assert shown(tokenizer, chat(LIME, GREEN))[0].startswith("<s>") == tokenizer_adds


def test_the_saved_template_has_only_what_the_data_needs_and_the_same_hash():
    assert check(make_tokenizer(TEMPLATES["simple"]), chat(LIME, GREEN)).template == TEMPLATES["simple"]
    for name in ("none", "dated", "opens a thought"):
        tokenizer = make_tokenizer(TEMPLATES[name])
        before = tokenizer_sha(tokenizer)
        Encoder(tokenizer, ChatOptions(system="S")).record(PromptFormat(kind="chat", features=FEATURES))
        assert before in equivalent_shas(tokenizer)
        assert datetime.now().date().isoformat() not in tokenizer.apply_chat_template([LIME], tokenize=False)


def test_a_chat_with_tools_takes_the_template_that_is_named_for_that():
    named = {"default": TEMPLATES["simple"], "tool_use": TEMPLATES["textargs"], "rag": "kept"}
    row = chat(LIME, assistant("", tool_calls=[call(1, "fig")]), result(1, "3 coins"), GREEN, tools=[tool("price")])
    tokenizer = make_tokenizer(named)
    assert check(tokenizer, row).template["rag"] == "kept"
    assert "«[CALL]price {" in shown(tokenizer, row)[0]


def test_another_template_brings_its_markers():
    make_tokenizer(TEMPLATES["lastonly"]).save_pretrained("lender")
    Path("own.jinja").write_text(TEMPLATES["simple"].replace("[END]", "<|over|>"))
    added = {"chatml": ["<|im_start|>", "<|im_end|>"], "lender": ["[T]", "[/T]", "[END]"], "own.jinja": ["<|over|>"]}
    for name, markers in added.items():
        tokenizer = load_tokenizer("bytes")
        choose_template(tokenizer, name)
        encoder = Encoder(tokenizer)
        assert tokenizer.convert_ids_to_tokens(range(257, len(tokenizer))) == markers
        assert encoder.template_token_ids() == list(range(257, len(tokenizer)))
        assert encoder.stop_ids(PromptFormat(kind="chat")) == [256, len(tokenizer) - 1]
        assert tokenizer.decode(encoder.template_token_ids(), skip_special_tokens=True) == ""
    with pytest.raises(InputError, match="There is no file"):
        choose_template(tokenizer, "missing.jinja")


@pytest.mark.parametrize("template", ["none", "switch"])
@pytest.mark.parametrize(
    "row", [PAIR, {"question": "Lime?", "answer": "green"}, {"instruction": "Lime?", "output": "g"}]
)
def test_a_prompt_gets_the_ids_that_training_put_before_the_reply(row, template):
    tokenizer = make_tokenizer(TEMPLATES[template])
    encoder = Encoder(tokenizer, ChatOptions(system="{S}"))
    [(example, [sample])] = encoder.encode_batch([recognise(row, FieldNames()).read(row)])
    prompts = PromptFormat.parse(encoder.record(PromptFormat.of(example)).to_bytes(), "")
    assert Encoder(tokenizer).prompt_ids(prompts, "Lime?") == sample.tokens[sample.labels == -100].tolist()
    assert sample.targets[-1] in Encoder(tokenizer).stop_ids(prompts)


def chat_model(name):
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_tokens(["[END]"], special_tokens=True)
    tokenizer.chat_template = TEMPLATES[name]
    tokenizer.save_pretrained(save_model(name))
    return name


def test_a_run_saves_the_template_that_wrote_its_rows_and_is_resumed_and_scored_by_it(capsys):
    row = chat(*lookup("So.")[:3], assistant("Three.", reasoning_content="Hm."), tools=PRICE)
    data, model = [str(write_jsonl(f"{n}.jsonl", [each])) for n, each in enumerate([row, PAIR])], chat_model("switch")
    settings = {"model": model, "data": data, "val_data": data[1], "system": "S", "train_on": "last", "seq_len": 400}
    train("run", max_steps=2, stop_after_steps=1, **settings)
    rows = train("run", max_steps=2, **settings)
    tokenizer = AutoTokenizer.from_pretrained("run/final")
    [trained] = shown(load_tokenizer(model), row, system="S")
    raw = tokenizer.apply_chat_template(row["messages"], tools=PRICE, tokenize=False)
    assert raw == trained.replace("«", "").replace("»", "")
    assert all(text in raw for text in ("[system]S\n\n<tools>", "<tool_call>", "[user]<tool_response>", "[T]Hm.[/T]"))
    assert main(["eval", "run", "--data", data[1]]) == 0
    assert f"{column(rows[-1:], 'val_loss')[0]:.3f}"[:-1] in capsys.readouterr().out
    assert read_json("run/final/generation_config.json")["eos_token_id"] == [256, 257]


def test_the_preview_shows_every_sample_of_a_row_uncut(capsys):
    write_jsonl("rows.jsonl", [chat(LIME, UNRIPE, PLUM, GREEN), chat(LIME, GREEN), chat(LIME, GREEN, label=False)])
    assert main(["preview", "--model", chat_model("lastonly"), "--data", "rows.jsonl", "--system", "S"]) == 0
    out, err = capsys.readouterr()
    for text in ("3 rows as 4 samples", "line 1, sample 2 of 2", "[[[T]Unripe.[/T]green[END]]]", "Nothing is trunc"):
        assert text in out
    assert "1 of 3 rows are left out, because they are marked as bad" in out + err


@pytest.mark.skipif(not shutil.which("llama-template-analysis"), reason="llama.cpp is not installed")
@pytest.mark.parametrize("name", ["dated", "opens a thought", "parts", "textargs", "alternating"])
def test_llama_cpp_runs_the_saved_template(name):
    tokenizer = make_tokenizer(TEMPLATES[name])
    Encoder(tokenizer, ChatOptions(system="Be brief.")).record(PromptFormat(kind="chat", features=FEATURES))
    Path("saved.jinja").write_text(tokenizer.chat_template)
    command = ["llama-template-analysis", "--template-file", "saved.jinja"]
    report = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
    assert all(text in report for text in ("Be brief.", "supports_tools:\x1b[0m true", "tool_calls:\x1b[0m true"))
    assert "failed" not in report
