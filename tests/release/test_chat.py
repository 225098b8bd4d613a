"""`plimsoll chat`, and the Python forms of the commands on a model."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import plimsoll
from plimsoll.release.conversation import Conversation
from plimsoll.release.generation import Replier, replying
from plimsoll.release.options import ReplyOptions
from support.chats import TEMPLATES
from support.models import save_model
from support.runs import TINY, read_json, settings_for

QUESTIONS = ["How deep?", "Et le café?"]
PAIRS = [{"question": f"Dock {number}?", "answer": "Deep."} for number in range(8)]


@pytest.fixture(scope="module")
def chatty(_private_cache, tmp_path_factory):
    settings = {"data": PAIRS, "chat_template": "chatml", "system": "Be brief.", "seq_len": 256, "max_steps": 1}
    return plimsoll.train(**settings_for(tmp_path_factory.mktemp("chatty") / "run", **settings))


@pytest.fixture
def chat(cli, monkeypatch):
    """What it prints for these lines, and the text that the model was given for each."""

    def hold(run, lines, *flags, reply=None):
        prompts, real = [], Replier.reply

        def recording(self, ids, length, write):
            prompts.append(self.tokenizer.decode(ids))
            return real(self, ids, length, write) if reply is None else write(reply)

        with monkeypatch.context() as patch:
            patch.setattr(Replier, "reply", recording)
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\r\n\n".join(lines).encode("utf-8-sig"))))
            return cli("chat", Path(run), "--greedy", "--max-new-tokens", 8, *flags), prompts

    return hold


@pytest.mark.parametrize("system", [None, "Be kind."])
def test_a_conversation_is_that_of_transformers(chat, chatty, system):
    printed, prompts = chat(chatty, QUESTIONS, *(["--system", system] if system else []))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(chatty.final), AutoTokenizer.from_pretrained(chatty.final)
    messages, replies = [{"role": "system", "content": system or "Be brief."}], []
    for question, prompt in zip(QUESTIONS, prompts, strict=True):
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        assert prompt == tokenizer.decode(inputs.input_ids[0])
        replies.append(tokenizer.decode(model.generate(**inputs, max_new_tokens=8)[0, inputs.input_ids.shape[1] :]))
        messages.append({"role": "assistant", "content": replies[-1]})
    assert printed.out == "".join(reply + "\n" for reply in replies)
    assert plimsoll.generate(chatty, messages[1:-1], system=system, greedy=True, max_new_tokens=8) == replies[-1] != ""


def test_tools_are_written_as_in_training(chat, chatty, cli):
    tools = [{"name": "depth", "description": "Of a quai, in mètres", "parameters": {"type": "object"}}]
    row = {"tools": tools, "question": QUESTIONS[0], "answer": "No."}
    (sample,) = plimsoll.preview(data=[row], chat_template="chatml", system="Be brief.", **TINY).samples
    Path("tools.json").write_text(json.dumps(tools, ensure_ascii=False), encoding="utf-8-sig")
    printed, (prompt,) = chat(chatty, QUESTIONS[:1], "--tools", "tools.json")
    assert prompt == sample.stretches[0][0] and "mètres" in prompt
    assert plimsoll.generate(chatty, QUESTIONS[0], tools=tools, greedy=True, max_new_tokens=8) + "\n" == printed.out
    for content in ("depth", "[1]", '[{"description": "No name"}]'):
        Path("tools.json").write_text(content)
        assert "definitions" in cli("generate", chatty.out, "--prompt", "a", "--tools", "tools.json", status=2).err
    with pytest.raises(plimsoll.InputError, match="no place for tools"):
        plimsoll.generate(save_model("base"), "a", tools=tools)


def test_the_results_of_calls_are_written_as_in_training(chat, chatty):
    calls = [{"name": "depth", "arguments": {"dock": dock}} for dock in (7, 8)]
    messages = [{"role": "user", "content": QUESTIONS[0]}, {"role": "assistant", "tool_calls": calls}]
    messages += [
        {"role": role, "content": text} for role, text in (("tool", "70"), ("tool", "a/tool b"), ("ai", "No."))
    ]
    (sample,) = plimsoll.preview(data=[messages], chat_template="chatml", system="Be brief.", **TINY).samples
    asked, called, answered = (text for text, _ in sample.stretches[:3])
    prompts = chat(chatty, [QUESTIONS[0], "/tool 70 /tool a/tool b"], reply=called.removesuffix("<|im_end|>"))[1]
    assert prompts == [asked, asked + called + answered]


def test_a_result_that_the_model_would_not_see_is_refused(chatty):
    (shutil.copytree(chatty.final, Path("model")) / "chat_template.jinja").write_text(TEMPLATES["inline"])
    with replying("model", ReplyOptions(max_new_tokens=1), "dialogue", False) as replier:
        conversation = Conversation(replier, 1)
        with pytest.raises(plimsoll.InputError, match="has made none"):
            conversation.say("/tool 70", print)
        conversation.say(QUESTIONS[0], print)
        with pytest.raises(plimsoll.InputError, match=r"(?s)drops the tool's result.*`tool_calls`"):
            conversation.say("/tool 70", print)


def test_without_a_template_the_history_is_written_as_in_training(chat):
    settings = {"system": "Be brief.", **TINY}
    run = plimsoll.train(**settings_for("run", data=PAIRS, max_steps=1, **settings))
    row = {"history": [[QUESTIONS[0], "Deep."]], "question": QUESTIONS[1], "answer": "No."}
    (sample,) = plimsoll.preview(data=[row], **settings).samples
    assert chat(run, QUESTIONS, reply="Deep.")[1][1] == sample.stretches[0][0]


def test_the_oldest_rounds_go_where_the_positions_end(chat):
    printed, prompts = chat(
        save_model("model", "gpt2", n_positions=32), ["First of all?", "Second?", "Third?"], reply="No."
    )
    assert (prompts[-1], "its start is left out" in printed.err) == ("Second?\nNo.\n\nThird?\n", True)


def test_a_message_that_is_too_long_costs_no_history(monkeypatch):
    prompts = []
    monkeypatch.setattr(Replier, "reply", lambda self, ids, *_: prompts.append(self.tokenizer.decode(ids)))
    with replying(str(save_model("model", "gpt2", n_positions=32)), ReplyOptions(), "dialogue", False) as replier:
        conversation = Conversation(replier, 1)
        conversation.say("First?", print)
        with pytest.raises(plimsoll.InputError, match="Shorten the prompt"):
            conversation.say("Long. " * 9, print)
        conversation.say("Second?", print)
    assert prompts[-1].split() == ["First?", "Second?"]


def test_a_template_that_refuses_its_markers_gets_the_answer_after_them(chat, chatty):
    template = shutil.copytree(chatty.final, Path("model")) / "chat_template.jinja"
    end = AutoTokenizer.from_pretrained("model").eos_token
    refusal = f"{{% for m in messages if '{end}' in m.content %}}{{{{ raise_exception('No.') }}}}{{% endfor %}}"
    template.write_text(refusal + template.read_text())
    prompt = chat("model", QUESTIONS, reply=f"Hmm{end}Deep.")[1][1]
    assert ("Deep." in prompt, "Hmm" in prompt) == (True, False)


def test_the_functions_give_what_their_commands_do(cli, trained, texts, capsys):
    expected, before = cli("generate", trained, "--prompt", "The", "--seed", 3).out, torch.get_rng_state()
    assert plimsoll.generate(trained, prompt="The", seed=3) == expected != ""
    assert torch.equal(torch.get_rng_state(), before) and capsys.readouterr().out == ""
    rows = [json.loads(line) for line in texts.read_text().splitlines()]
    scores = plimsoll.evaluate(trained, data=[rows, texts])
    loss = pytest.approx(read_json(trained / "final" / "run_summary.json")["val_loss"], rel=1e-5)
    assert {task: figures["loss"] for task, figures in scores.items()} == {"data": loss, "texts.jsonl": loss}
    assert read_json(plimsoll.export(trained, out="model", dtype="bf16") / "config.json")["dtype"] == "bfloat16"


def test_a_model_that_is_an_unset_variable_is_refused(cli):
    assert "Name one model" in cli("generate", "", "--prompt", "The", status=2).err
