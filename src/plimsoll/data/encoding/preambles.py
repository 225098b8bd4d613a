"""Jinja that is put before a chat template, to give it defaults or a form for what it would drop.

It is saved with the model, so it keeps to what llama.cpp's Jinja knows too, which has no `dict()`. Each preamble leaves
a chat that does not need it as it is, and is marked, so that the template within can be had again.
"""

import json
import re
from collections.abc import Mapping
from datetime import datetime

THINK, END_THINK = "<think>", "</think>"

_MARKED = r"\{#-? plimsoll: %s #\}\n.*?\{#- plimsoll: end #\}\n"
_TODAY = datetime(2025, 1, 1)
_CLOCK_READING = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_REASONING = "(m.reasoning_content or m.reasoning or m.thinking)"


def bare(template: str) -> str:
    return re.sub(_MARKED % r"[\w ]+", "", template, flags=re.DOTALL)


def names(template: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"\{# plimsoll: ([\w ]+) #\}", template)))


def take(name: str, template: str) -> tuple[list[str], str]:
    """The preambles of that name, and the template without them."""
    pattern = re.compile(_MARKED % name, re.DOTALL)
    return pattern.findall(template), pattern.sub("", template)


def defaults(variables: Mapping[str, object], name: str = "defaults") -> str:
    lines = (f"if {key} is not defined\nset {key} = {_literal(value)}\nendif" for key, value in variables.items())
    return _preamble(name, *lines) if variables else ""


def default_system(text: str) -> str:
    system = f"{{'role': 'system', 'content': {_literal(text)}}}"
    return _preamble("defaults", f"if messages[0].role != 'system'\nset messages = [{system}] + messages\nendif")


def fixed_date(template: str) -> str:
    """A template that writes today's date would give other tokens tomorrow, to a resume and to the model's user."""
    dates = {form: _TODAY.strftime(form) for _, form in _CLOCK_READING.findall(template)}
    if not dates or take("a fixed date", template)[0]:
        return ""
    return _preamble("a fixed date", "macro strftime_now(form)", f"{{{{- {_literal(dates)}[form] }}}}", "endmacro")


def with_last_thought(template: str, closing: str) -> str:
    """For one that cuts the reasoning out of every reply: the last is written as it is, after the generation prompt."""
    head = _preamble(
        "the last thought kept",
        "set m = messages[-1]",
        f"set plimsoll_reply = {_text()} if m.role == 'assistant' and not m.tool_calls else ''",
        f"set plimsoll_thinks = '{END_THINK}' in plimsoll_reply and not add_generation_prompt",
        "if plimsoll_thinks\nset messages = messages[:-1]\nset add_generation_prompt = true\nendif",
        "set plimsoll_prompt",
    )
    tail = _preamble(
        "the last thought kept",
        "endset",
        "{{- plimsoll_prompt }}",
        "if plimsoll_thinks",
        f"if plimsoll_prompt.rstrip().endswith('{THINK}') and plimsoll_reply.lstrip().startswith('{THINK}')",
        f"set plimsoll_reply = plimsoll_reply.lstrip()[{len(THINK)}:].lstrip()",
        "endif",
        f"{{{{- plimsoll_reply + {_literal(closing)} }}}}",
        "endif",
    )
    # Jinja drops the line end that a template ends with, and this one no longer ends there.
    return head + template + (tail.replace("{#", "{#-", 1) if template.endswith("\n") else tail)


def _preamble(name: str, *statements: str) -> str:
    lines = [line if line.startswith("{{") else f"{{%- {line} %}}" for each in statements for line in each.split("\n")]
    return "\n".join([f"{{# plimsoll: {name} #}}", *lines, "{#- plimsoll: end #}\n"])


def _literal(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _text(message: str = "m") -> str:
    content = f"{message}.content"
    return f"({content} if {content} is string else ({content} or []) | map(attribute='text') | join(''))"


def _each_message(name: str, condition: str, *statements: str) -> str:
    """The statements take the place of a message `m` that meets the condition, and add to `plimsoll.messages`."""
    return _preamble(
        name,
        "set plimsoll = namespace(messages=[], calls=[], text='')",
        f"for m in messages\nif {condition}",
        *statements,
        f"else\n{_add('m')}\nendif\nendfor",
        "set messages = plimsoll.messages",
    )


def _add(message: str) -> str:
    return f"set plimsoll.messages = plimsoll.messages + [{message}]"


def _add_copy(content: str, calls: str = "m.tool_calls", thought: str = _REASONING) -> str:
    """Templates ask whether a key is there, so the copy has only those that it needs."""
    said, called = "'role': m.role, 'content': content", "'tool_calls': calls"
    thinks = "'reasoning_content': thought, 'reasoning': thought, 'thinking': thought"
    forms = {
        "if m.role == 'tool'": [said, "'tool_call_id': m.tool_call_id, 'name': m.name"],
        "elif calls and thought": [said, called, thinks],
        "elif calls": [said, called],
        "elif thought": [said, thinks],
        "else": [said],
    }
    branches = (f"{test}\n{_add('{' + ', '.join(keys) + '}')}" for test, keys in forms.items())
    return "\n".join([f"set content = {content}\nset calls = {calls}\nset thought = {thought}", *branches, "endif"])


def _system_as_user(further_condition: str = "") -> str:
    return _preamble(
        "system as user",
        f"if messages[0].role == 'system'{further_condition}",
        "if messages | length > 1 and messages[1].role == 'user'",
        f"set plimsoll_text = {_text('messages[0]')} + '\\n\\n' + {_text('messages[1]')}",
        "set messages = [{'role': 'user', 'content': plimsoll_text}] + messages[2:]",
        "else",
        "set messages = [{'role': 'user', 'content': messages[0].content}] + messages[1:]",
        "endif\nendif",
    )


_ARGUMENTS = "(c.function.arguments if c.function.arguments is string else c.function.arguments | tojson)"
_AFTER_A_RESULT = "loop.index0 > 0 and messages[loop.index0 - 1].role == 'tool'"

NO_BOS = defaults({"bos_token": ""}, "no BOS")
CONTENT_AS_PARTS = _each_message(
    "content as parts", "m.content is string", _add_copy("[{'type': 'text', 'text': m.content}]")
)
SYSTEM_AS_USER, SYSTEM_AS_USER_BESIDE_TOOLS = _system_as_user(), _system_as_user(" and tools")
THOUGHT_AS_FIELD = _each_message(
    "thought as field",
    f"m.role == 'assistant' and m.content is string and '{END_THINK}' in m.content",
    f"set pieces = m.content.split('{END_THINK}')",
    _add_copy(f"(pieces[1:] | join('{END_THINK}')).lstrip()", thought=f"pieces[0].replace('{THINK}', '').strip()"),
)
REASONING_BY_ANY_NAME = _each_message("reasoning by any name", _REASONING, _add_copy("m.content"))
REASONING_AS_PART = _each_message(
    "reasoning as part",
    _REASONING,
    _add_copy(
        f"[{{'type': 'thinking', 'thinking': {_REASONING}}}, {{'type': 'text', 'text': {_text()}}}]", thought="none"
    ),
)
REASONING_AS_TEXT = _each_message(
    "reasoning as text",
    _REASONING,
    _add_copy(f"'{THINK}\\n' + {_REASONING} + '\\n{END_THINK}\\n\\n' + {_text()}", thought="none"),
)
ARGUMENTS_AS_TEXT = _each_message(
    "arguments as text",
    "m.tool_calls",
    "set plimsoll.calls = []\nfor c in m.tool_calls",
    f"set function = {{'name': c.function.name, 'arguments': {_ARGUMENTS}}}",
    "set plimsoll.calls = plimsoll.calls + [{'type': 'function', 'id': c.id, 'function': function}]\nendfor",
    _add_copy(_text(), "plimsoll.calls"),
)
NULL_BESIDE_CALLS = _each_message("null beside calls", "m.tool_calls and not m.content", _add_copy("none"))
# These two write the tags of the Hermes and Qwen models, which inference servers can parse.
DEFINITIONS_AS_TEXT = _preamble(
    "definitions as text",
    "if tools\nset plimsoll = namespace(text='<tools>\\n')",
    "for tool in tools\nset plimsoll.text = plimsoll.text + (tool | tojson) + '\\n'\nendfor",
    "if messages[0].role == 'system'",
    f"set plimsoll.text = {_text('messages[0]')} + '\\n\\n' + plimsoll.text\nset messages = messages[1:]\nendif",
    "set messages = [{'role': 'system', 'content': plimsoll.text + '</tools>'}] + messages",
    "set tools = none\nendif",
)
CALLS_AS_TEXT = _each_message(
    "calls as text",
    "m.tool_calls or m.role == 'tool'",
    "if m.role == 'tool'",
    f"set plimsoll.text = '<tool_response>\\n' + {_text()} + '\\n</tool_response>'",
    f"if {_AFTER_A_RESULT}",
    "set plimsoll.text = plimsoll.messages[-1].content + '\\n' + plimsoll.text",
    "set plimsoll.messages = plimsoll.messages[:-1]\nendif",
    _add("{'role': 'user', 'content': plimsoll.text}"),
    f"else\nset plimsoll.text = {_text()}\nfor c in m.tool_calls",
    f"""set made = '{{"name": ' + (c.function.name | tojson) + ', "arguments": ' + {_ARGUMENTS} + '}}'""",
    "set gap = '\\n' if plimsoll.text else ''",
    "set plimsoll.text = plimsoll.text + gap + '<tool_call>\\n' + made + '\\n</tool_call>'",
    "endfor",
    _add_copy("plimsoll.text", "none"),
    "endif",
)
