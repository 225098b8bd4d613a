"""--chat-template: giving a tokenizer another template, and the markers that this writes."""

import re
from pathlib import Path

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

from plimsoll.config.text import decode
from plimsoll.data.encoding import preambles
from plimsoll.data.encoding.template import ChatTemplates
from plimsoll.data.encoding.tokenizer import bare_template, default_template, load_tokenizer, opening_of
from plimsoll.data.reading.rows import NO_TEMPLATE, ChatOptions
from plimsoll.errors import InputError

BUILTIN = "builtin"
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
# A file does not say which of its words are tokens. These are the spellings that leave no doubt.
_MARKER = re.compile(r"<[|\uff5c][\w\u2581/:.-]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_of_turn>")
_FIX = "Give --chat-template a Jinja file, a model that has a template, chatml or none."


def choose_template(tokenizer: PreTrainedTokenizerBase, name: str | None, trust_remote_code: bool = False) -> None:
    if name is None or name == NO_TEMPLATE:
        return
    lender = None
    if name == "chatml":
        tokenizer.chat_template = opening_of(tokenizer) + _CHATML
    elif name == BUILTIN:
        tokenizer.chat_template = default_template(tokenizer)
    elif Path(name).is_file():
        tokenizer.chat_template = decode(Path(name).read_bytes(), name).replace("\r\n", "\n")
    elif name.endswith((".jinja", ".j2")):
        raise InputError(f"There is no file {name}.", _FIX)
    else:
        lender = load_tokenizer(name, trust_remote_code, fix_if_missing=_FIX)
        tokenizer.chat_template = lender.chat_template
    if not tokenizer.chat_template:
        raise InputError(f"{name} has no chat template.", _FIX)
    _add_markers(tokenizer, lender)


def template_for_base(has_chats: bool) -> str:
    """Chats make it a chat model, which is never again prompted as a bare pair is. So pairs become chats too."""
    return BUILTIN if has_chats else NO_TEMPLATE


def follow_mix(tokenizer: PreTrainedTokenizerBase, folder: str, trust_remote_code: bool = False) -> None:
    """Take on the template that wrote a mix's chats. A tokenizer that has another keeps it, and is then refused."""
    lender = load_tokenizer(folder, trust_remote_code)
    if lender.chat_template and (not tokenizer.chat_template or bare_template(tokenizer) == bare_template(lender)):
        tokenizer.chat_template = lender.chat_template
        _add_markers(tokenizer, lender)


def template_in_words(tokenizer: PreTrainedTokenizerBase, name: str | None) -> str:
    """Which one a run has, and what has been put before it."""
    if name not in (None, NO_TEMPLATE, BUILTIN):
        which = f"the template of {name}"
    else:
        is_default = bare_template(tokenizer) == default_template(tokenizer)
        which = "the default template" if is_default else "the model's template"
    template = tokenizer.chat_template or ""
    names = ", ".join(preambles.names("".join(template.values()) if isinstance(template, dict) else template))
    return f"in {which}" + f" (with {names})" * bool(names)


def _add_markers(tokenizer: PreTrainedTokenizerBase, lender: PreTrainedTokenizerBase | None) -> None:
    templates = ChatTemplates(tokenizer, tokenizer.chat_template, ChatOptions())
    written = "\n".join(templates.trial_texts())
    if lender is None:
        markers = [AddedToken(each, special=True, normalized=False) for each in dict.fromkeys(_MARKER.findall(written))]
    else:
        markers = [each for each in lender.added_tokens_decoder.values() if each.content.strip()]
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([each for each in markers if each.content in written and each.content not in known])
