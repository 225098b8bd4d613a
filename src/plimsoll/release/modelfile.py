"""A Modelfile, with which Ollama prompts a GGUF file as training did.

Ollama's templates are Go's and not Jinja's. So the model's template is run on stand-ins, and the texts between them are
put into a fixed Go template.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Self

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from plimsoll.data.reading.rows import PromptFormat

# Private-use characters, which no template treats specially.
_STAND_IN = "\ue000\ue001"
_CHAT = """\
{{- if .System }}%(before_system)s{{ .System }}%(after_system)s{{ else }}%(opening)s{{ end }}
{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}
{{- if eq .Role "user" }}{{ .Content }}{{ if $last }}%(prompting)s{{ else }}%(after_question)s{{ end }}
{{- else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}%(after_reply)s{{ end }}
{{- end }}
{{- end }}"""


@dataclass(frozen=True)
class _Frame:
    """The texts around a chat's messages."""

    opening: str
    after_question: str
    after_reply: str
    prompting: str
    before_system: str
    after_system: str

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> Self | None:
        """`None` if the template does more than put fixed texts between the messages."""
        one, two, three = (_between(tokenizer, _rounds(count)) for count in (1, 2, 3))
        if len(two) != 4 or one != [two[0], two[3]] or three != [*two[:3], *two[1:]]:
            return None
        with_system = _between(tokenizer, ["system", "user"])
        if with_system[2:] != two[3:]:
            # It has no system turn, so that text leads the first question.
            with_system = [two[0], "\n\n"]
        return cls(*two, *with_system[:2])


def modelfile(
    file_name: str, tokenizer: PreTrainedTokenizerBase, prompts: PromptFormat, stops: Sequence[int], adds_bos: bool
) -> str | None:
    """`None` if Ollama cannot be given the model's chat template. It adds a BOS itself, where the file `adds_bos`."""

    def literal(text: str, is_first: bool = False) -> str:
        text = text.removeprefix(tokenizer.bos_token) if is_first and adds_bos else text
        return text and f"{{{{ {_go_string(text)} }}}}"

    if prompts.kind != "chat":
        before, _, after = prompts.template.format(prompt=_STAND_IN).partition(_STAND_IN)
        template = f"{literal(before)}{{{{ .Prompt }}}}{literal(after)}"
    elif frame := _Frame.of(tokenizer):
        template = _CHAT % {
            name: literal(text, name in ("opening", "before_system")) for name, text in vars(frame).items()
        }
    else:
        return None
    words = [word for word, token in tokenizer.get_added_vocab().items() if token in stops and word.isprintable()]
    lines = [
        f"FROM ./{file_name}",
        f'TEMPLATE """{template}"""',
        *(f'PARAMETER stop "{word}"' for word in sorted(words) if '"' not in word),
    ]
    return "\n".join(lines) + "\n"


def _rounds(count: int) -> list[str]:
    return [role for role, _ in zip(cycle(["user", "assistant"]), range(2 * count - 1))]


def _between(tokenizer: PreTrainedTokenizerBase, roles: Sequence[str]) -> list[str]:
    messages = [{"role": role, "content": _STAND_IN} for role in roles]
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)).split(_STAND_IN)
    except (TemplateError, TypeError, ValueError):
        return []


def _go_string(text: str) -> str:
    """A Modelfile has no escapes of its own, and loses what is not printable."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in quoted)
