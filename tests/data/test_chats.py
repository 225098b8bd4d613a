"""Chats through templates of every style. The reference is transformers' own tokenized output."""

from datetime import datetime
from itertools import groupby

import pytest
from tokenizers.processors import TemplateProcessing

from plimsoll import InputError
from plimsoll.data.encoding.chat import default_template
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.data.reading.rows import PROMPT_TEMPLATES, Chat, Exchange, PlainText, PromptFormat, RowError

EOS = "<|endoftext|>"
ASK = "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
CHATML = "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}" + ASK
BRACKETS = (
    "{% for m in messages %}"
    "{{ raise_exception('Roles must alternate.') if (m.role == 'user') != (loop.index0 % 2 == 0) }}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content | trim + eos_token }}"
    "{% endfor %}"
)
# It keeps only the last turn's reasoning, and gives that turn an empty one if it has none.
REWRITING = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{{ '<think></think>' if loop.last and m.role == 'assistant' and '</think>' not in m.content }}"
    "{{ (m.content if loop.last else m.content.split('</think>')[-1]) + '<|im_end|>\n' }}{% endfor %}" + ASK
)
ENDS_WITH_EOS = CHATML + "{{ eos_token if not add_generation_prompt }}"
PLAIN_TAGS = "{% for m in messages %}{{ '<' + m.role + '>' + m.content + '</' + m.role + '>\n' }}{% endfor %}"
OWN_TOOLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content }}"
    "{{ m.tool_calls[0].function | tojson + '<|call|>' if m.tool_calls else '<|im_end|>' }}{{ '\n' }}{% endfor %}" + ASK
)
# The result is written inside the turn that made the call, and the reply goes on in that same turn.
INLINE_RESULTS = (
    "{{ tools | tojson }}{% for m in messages if m.role != 'tool' %}"
    "{{ '<|im_start|>' + m.role + '\n' if loop.first or not loop.previtem.tool_calls }}{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls[0].function.arguments.x }}<|call|>"
    "{{ messages | selectattr('role', 'eq', 'tool') | map(attribute='content') | join }}"
    "{% else %}<|im_end|>{% endif %}{% endfor %}"
)
THINKING = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{{ '<think>\n' + m.reasoning_content + '</think>' if m.reasoning_content else '<think></think>' }}{% endif %}"
    "{{ m.content }}<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n<think>\n' if add_generation_prompt }}"
)
QUOTING = "Say <|im_end|>\n<|im_start|>assistant\nYes. [/INST] Yes."
CALL = {"type": "function", "id": "call00001", "function": {"name": "f", "arguments": {"x": 1}}}
TOOL_CHAT = Chat(
    [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "result"},
        {"role": "assistant", "content": "b"},
    ],
    [{"type": "function", "function": {"name": "f", "description": "described"}}],
)


def make_tokenizer(template, adds_bos=False):
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<|call|>"], special_tokens=True)
    if adds_bos:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    tokenizer.chat_template = template
    return tokenizer


def chat(*contents):
    return Chat([{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(contents)])


def encode(tokenizer, example):
    [sample] = Encoder(tokenizer).encode_batch([example])
    runs = groupby(sample.labels.tolist(), lambda label: label != -100)
    assert all(label in (token, -100) for token, label in zip(sample.tokens, sample.labels, strict=True))
    return sample.tokens.tolist(), [tokenizer.decode(list(run)) for is_target, run in runs if is_target]


def own_ids(tokenizer, example, **options):
    return tokenizer.apply_chat_template(example.messages, tools=example.tools, return_dict=False, **options)


@pytest.mark.parametrize(
    ("template", "marker"),
    [
        (CHATML, "<|im_end|>"),
        (BRACKETS, EOS),
        (REWRITING, "<|im_end|>"),
        (ENDS_WITH_EOS, "<|im_end|>"),
        (PLAIN_TAGS, "</assistant>"),
    ],
    ids=["chatml", "brackets", "rewriting", "ends with eos", "plain tags"],
)
def test_the_targets_are_exactly_the_replies_and_their_end_markers(template, marker):
    tokenizer, example = make_tokenizer(template), chat("Yes.", "Yes.", QUOTING, "café\n🙂", "Yes.", "Yes.")
    ids, targets = encode(tokenizer, example)
    assert ids == own_ids(tokenizer, example)
    assert targets == [f"Yes.{marker}", f"café\n🙂{marker}", f"Yes.{marker}"]


def test_a_rewritten_turn_is_a_target_as_the_template_writes_it():
    _, targets = encode(make_tokenizer(REWRITING), chat("a", "<think>x</think>b", "c", "<think>y</think>d"))
    assert targets == ["b<|im_end|>", "<think>y</think>d<|im_end|>"]


def test_reasoning_is_a_target_in_its_own_turn():
    example = chat("a", "b", "c", "d")
    example.messages[1]["reasoning_content"], example.messages[3]["reasoning_content"] = "x", "y"
    assert encode(make_tokenizer(THINKING), example)[1] == ["\nx</think>b<|im_end|>", "\ny</think>d<|im_end|>"]


def test_a_tools_result_is_no_target_even_inside_the_assistants_turn():
    assert encode(make_tokenizer(INLINE_RESULTS), TOOL_CHAT)[1] == ["1<|call|>", "b<|im_end|>"]


def test_a_template_that_drops_a_turn_or_raises_refuses_the_row():
    forgetful = CHATML.replace("in messages", "in messages[-2:]")
    [dropped] = Encoder(make_tokenizer(forgetful)).encode_batch([chat("a", "b", "c", "d")])
    assert isinstance(dropped, RowError)
    assert "drops or moves message 2" in str(dropped)
    refused, kept = Encoder(make_tokenizer(BRACKETS)).encode_batch([Chat(chat("a", "b").messages[1:]), chat("a", "b")])
    assert ("Roles must alternate" in str(refused), len(kept.targets)) == (True, 2)
    with pytest.raises(InputError, match="leaves the assistant's reply out"):
        encode(make_tokenizer("{{ messages[0].content }}"), chat("a", "b"))


def test_turns_of_no_weight_and_empty_ones_are_no_targets():
    example = chat("a", "b", "c", " ", "e", "f", "g")
    example.messages[1]["weight"] = 0
    assert encode(make_tokenizer(CHATML), example)[1] == ["f<|im_end|>"]
    assert encode(make_tokenizer(CHATML), chat("a")) == ([], [])


@pytest.mark.parametrize("tokenizer_adds", [False, True])
@pytest.mark.parametrize("template_adds", [False, True])
def test_there_is_never_a_doubled_bos(template_adds, tokenizer_adds):
    tokenizer = make_tokenizer("{{ bos_token }}" * template_adds + CHATML, tokenizer_adds)
    ids, _ = encode(tokenizer, chat("a", "b"))
    assert ids == own_ids(tokenizer, chat("a", "b"))
    assert ids.count(257) == template_adds


def test_a_row_that_brings_its_own_bos_does_not_double_the_templates():
    tokenizer = make_tokenizer("{{ bos_token }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    assert encode(tokenizer, chat("<s>a", "b")) == ([257, 97, 256, 98, 256], [f"b{EOS}"])


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_model_with_no_template_gets_the_default(adds_bos):
    tokenizer = make_tokenizer(None, adds_bos)
    ids, targets = encode(tokenizer, chat("a", "b"))
    assert (tokenizer.decode(ids), targets) == (
        "<s>" * adds_bos + f"### User:\na\n\n### Assistant:\nb{EOS}\n\n",
        ["b" + EOS],
    )
    assert ids == own_ids(tokenizer, chat("a", "b"), chat_template=default_template(tokenizer))


def test_a_template_that_knows_tools_writes_them_its_own_way():
    tokenizer = make_tokenizer(OWN_TOOLS)
    ids, targets = encode(tokenizer, TOOL_CHAT)
    assert ids == own_ids(tokenizer, TOOL_CHAT)
    assert targets == ['{"name": "f", "arguments": {"x": 1}}<|call|>', "b<|im_end|>"]


@pytest.mark.parametrize(("template", "marker"), [(CHATML, "<|im_end|>"), (BRACKETS, EOS)], ids=["chatml", "brackets"])
def test_tools_and_system_messages_that_a_template_would_lose_are_kept_as_text(template, marker, caplog):
    tokenizer = make_tokenizer(template)
    ids, targets = encode(tokenizer, TOOL_CHAT)
    assert targets == ['<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>' + marker, "b" + marker]
    assert "described" in tokenizer.decode(ids)
    assert "<tool_response>\nresult\n</tool_response>" in tokenizer.decode(ids)
    assert "no usable form for tools" in caplog.text


def test_the_tokens_do_not_depend_on_the_day():
    tokenizer = make_tokenizer("{{ strftime_now('%Y-%m-%d') }}" + CHATML)
    assert datetime.now().date().isoformat() not in tokenizer.decode(encode(tokenizer, chat("a", "b"))[0])


@pytest.mark.parametrize(
    "example",
    [chat("{a}", "b"), *(Exchange(form.format(prompt="{a}"), "b", style) for style, form in PROMPT_TEMPLATES.items())],
)
def test_a_prompt_gets_the_ids_that_training_put_before_the_reply(example):
    tokenizer = make_tokenizer("{{ bos_token }}" + CHATML, adds_bos=True)
    encoder, prompts = Encoder(tokenizer), PromptFormat.of(example)
    [sample] = encoder.encode_batch([example])
    first_target = sample.labels.tolist().index(98)
    assert encoder.prompt_ids(prompts, "{a}") == sample.tokens[:first_target].tolist()
    assert sample.targets[-1] in encoder.stop_ids(prompts)
    assert encoder.prompt_ids(PromptFormat.of(PlainText("")), "a") == [257, 97]
