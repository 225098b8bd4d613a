"""What is trained on is what inference will see: that check, by `apply_chat_template` and the tokenizer alone."""

import json
from itertools import groupby
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.reading.messages import read_chat
from plimsoll.data.reading.rows import PromptFormat, RowError

EOS = "<|endoftext|>"
# Several of these lie across the end of a generation prompt.
MERGES = ["\n \n", "_ g", "_g r", "r e", "e n", "_ b", ": _", "\n g", "] b", "_ T", "> \n", ". <"]

_EACH, _DONE = "{% for m in messages %}", "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
_ROLE, _THOUGHT = "[{{ m.role }}]", "[T]{{ m.reasoning_content }}[/T]"
_TOOLS = "{% if tools %}[tools]{{ tools | tojson }}[END]{% endif %}"
_CALLS = "{% for c in m.tool_calls %}[CALL]{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
_TEXT, _WITH_CALLS = "{{ m.content }}[END]", _ROLE + "{{ m.content }}" + _CALLS + "[END]"
_IS_REPLY = "m.role == 'assistant'"
MARKERS = ["[CALL]", "[OUT]", "[/OUT]", "[T]", "[/T]", "[END]", "<|im_start|>", "<|im_end|>", "<|user|>", "<|tool|>"]
TEMPLATES = {
    "none": None,
    "simple": _EACH + _ROLE + _TEXT + _DONE,
    "switch": _EACH + _ROLE + "{% if enable_thinking and m.reasoning_content %}" + _THOUGHT + "{% endif %}"
    + _TEXT + _DONE,
    "lastonly": _EACH + _ROLE + "{% if loop.last and " + _IS_REPLY + " %}" + _THOUGHT + "{% endif %}" + _TEXT + _DONE,
    "strips": _EACH + _ROLE + "{{ m.content.split('</think>') | last }}[END]" + _DONE,
    # A result is written into the turn that made the call.
    "inline": _TOOLS + _EACH + "{% if m.tool_calls %}[assistant]" + _CALLS + "{% if loop.nextitem %}[OUT]"
    "{{ loop.nextitem.content }}[/OUT]{% endif %}{{ m.content ~ '[END]' if m.content }}"
    "{% elif m.role != 'tool' %}" + _ROLE + _TEXT + "{% endif %}" + _DONE,
    "textargs": _TOOLS + _EACH
    + _WITH_CALLS.replace("c.function.arguments | tojson", "' ' + c.function.arguments") + _DONE,
    # The tools are listed before the last question.
    "strict": _EACH + "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}"
    "{% if m.role == 'user' and 'user' not in messages[loop.index:] | map(attribute='role') %}" + _TOOLS + "{% endif %}"
    + _WITH_CALLS + _DONE,
    "parts": _EACH + _ROLE + "{% for part in m.content %}{{ part.text }}{% endfor %}[END]" + _DONE,
    "chatml": _EACH + "{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt else eos_token }}",
    "alternating": "{{ bos_token }}" + _EACH +
    "{{ raise_exception('Alternate.') if (m.role == 'user') == (loop.index is even) }}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content | trim + eos_token }}{% endfor %}",
    "unclosed": _TOOLS + _EACH + "<|{{ m.role }}|>{{ m.content }}" + _CALLS + "{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}",
    "markerless": _EACH + "{{ m.role }}: {{ m.content + '\n' }}{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}",
    "opens a thought": _EACH + _ROLE + "{{ m.content.split('</think>') | last }}[END]{% endfor %}"
    "{{ '[assistant]<think>\n' if add_generation_prompt }}\n",
    "dated": "{{ strftime_now('%Y-%m-%d') }}" + _EACH + _ROLE + _TEXT + _DONE,
}  # fmt: skip


def make_tokenizer(template, style="bytes", markers=MARKERS):
    """A byte-level BPE, or one in the manner of SentencePiece, which puts a space before a text."""
    if style == "pieces":
        letters, spelling = ["▁", "\n", *map(chr, range(33, 127))], {"_": "▁"}
        letters += sorted({char for char in f"é🙂{template}" if ord(char) > 126} - {"▁"})
        steps = (
            pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
            decoders.Metaspace(prepend_scheme="first"),
        )
    else:
        letters, spelling = sorted(pre_tokenizers.ByteLevel.alphabet()), {"_": "Ġ", "\n": "Ċ"}
        steps = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    merges = [tuple(part.translate(str.maketrans(spelling)) for part in merge.split(" ")) for merge in MERGES]
    core = Tokenizer(models.BPE({token: n for n, token in enumerate([*letters, *map("".join, merges)])}, merges))
    core.pre_tokenizer, core.decoder = steps
    core.add_special_tokens([EOS, "<s>", *markers])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=EOS, bos_token="<s>", chat_template=template)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(number, of):
    return {"type": "function", "id": f"call{number:05d}", "function": {"name": "price", "arguments": {"of": of}}}


def result(number, text):
    return {"role": "tool", "content": text, "tool_call_id": f"call{number:05d}", "name": "price"}


def tool(name):
    parameters = {"type": "object", "properties": {"of": {"type": "string", "description": "A"}}, "required": ["of"]}
    return {"type": "function", "function": {"name": name, "description": "Costs.", "parameters": parameters}}


class Checked(NamedTuple):
    template: str
    samples: list
    is_whole_text: bool
    """Whether each sample is also the start of what the template makes of the finished chat, but for a stop token."""


def check(tokenizer, row, is_all_seen=True):
    """Raises `RowError` if the row is refused. Afterwards the tokenizer has the template that a run would save."""
    encoder, chat = Encoder(tokenizer), read_chat(row, "messages")
    [encoded] = encoder.encode_batch([chat])
    if isinstance(encoded, RowError):
        raise encoded
    prompts = encoder.record(PromptFormat.of(chat), is_all_seen)
    messages, stops, is_whole_text = row["messages"], encoder.stop_ids(prompts), True
    replies = [n for n, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight") != 0]
    runs = [run for sample in encoded.samples for run in target_runs(sample)]
    assert len(runs) == len(replies), "there is not one run of targets for each reply"
    for index in replies:
        prompt, whole = _applied(tokenizer, row, index, True), _applied(tokenizer, row, index + 1, False)
        context = tokenizer(prompt, add_special_tokens=False).input_ids
        targets = next((targets for before, targets in runs if before == context), None)
        assert targets, f"no targets follow the prompt of message {index + 1}"
        assert [token for token in targets if token in stops] == targets[-1:], "it does not end at its first stop token"
        start = len(tokenizer.decode(context))
        written, unstopped = (tokenizer.decode(context + each)[start:] for each in (targets, targets[:-1]))
        assert all(text in written for text in _said(messages[index])), f"message {index + 1} is not all in its targets"
        assert not any(each["content"] in written for each in messages if each["role"] == "tool"), (
            "a result is a target"
        )
        if whole.startswith(prompt):
            rest, written, unstopped = (each.replace("▁", " ") for each in (whole[len(prompt) :], written, unstopped))
            assert rest.startswith(written) or rest.strip() == unstopped.strip(), "the targets are not the template's"
        is_whole_text &= whole.startswith(prompt)
    for index, message in enumerate(messages[: replies[-1]]):
        if message["role"] != "assistant":
            prompt = _applied(tokenizer, row, min(n for n in replies if n > index), True)
            assert all(text in prompt for text in _said(message)), f"message {index + 1} is in no context"
    [again] = Encoder(tokenizer).encode_batch([chat])
    assert [each.digest() for each in again.samples] == [each.digest() for each in encoded.samples], "a resume differs"
    return Checked(tokenizer.chat_template, encoded.samples, is_whole_text)


def target_runs(sample):
    """The ids before each run of targets, and those of the run."""
    ids, start = sample.tokens.tolist(), 0
    for is_target, run in groupby(sample.labels.tolist(), lambda label: label != -100):
        labels = list(run)
        if is_target:
            assert labels == ids[start : start + len(labels)]
            yield ids[:start], labels
        start += len(labels)


def _applied(tokenizer, row, count, prompting):
    return tokenizer.apply_chat_template(
        row["messages"][:count], tools=row.get("tools"), add_generation_prompt=prompting, tokenize=False
    )


def _said(message):
    texts = [message["content"].replace("<think>", "").replace("</think>", ""), message.get("reasoning_content", "")]
    texts += [json.dumps(each["function"]["arguments"]["of"]).strip('"') for each in message.get("tool_calls", ())]
    return " ".join(texts).split()
