"""Loading a tokenizer, and telling whether two are the same."""

import hashlib
import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.utils import CHAT_TEMPLATE_FILE, cached_file

from plimsoll.config.presets import BYTE_TOKENIZER
from plimsoll.data.encoding.preambles import bare
from plimsoll.errors import InputError, first_line

PROCESSOR_TEMPLATE = "chat_template.json"
_END_OF_TEXT = "<|endoftext|>"
_NAME_ANOTHER = "Give --tokenizer a Hub id, a folder with tokenizer files, or `bytes`."
# It needs no new token, and ends a reply with the EOS that the model already stops at.
_DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{{ '### Assistant:\\n' if add_generation_prompt }}"
)


def load_tokenizer(
    name: str, trust_remote_code: bool = False, download: bool = True, fix_if_missing: str = _NAME_ANOTHER
) -> PreTrainedTokenizerBase:
    if name == BYTE_TOKENIZER:
        return _byte_tokenizer()
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, trust_remote_code=trust_remote_code, local_files_only=not download
        )
        _follow_processor(tokenizer, name, download)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load a tokenizer from {name}: {first_line(error)}", fix_if_missing) from None
    # Given a model's folder with no tokenizer in it, transformers makes up one that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer files.", fix_if_missing)
    if tokenizer.eos_token is None:
        if tokenizer.sep_token is None:
            raise InputError(
                f"The tokenizer {name} has no EOS or SEP token, so nothing can mark the end of a text.",
                "Set `eos_token` in its tokenizer_config.json.",
            )
        tokenizer.eos_token = tokenizer.sep_token
    return tokenizer


def _follow_processor(tokenizer: PreTrainedTokenizerBase, name: str, download: bool) -> None:
    """A multimodal model may keep its template where only its processor looks, and give its tokenizer another."""
    own = optional_file(name, PROCESSOR_TEMPLATE, download=download)
    if own and not optional_file(name, CHAT_TEMPLATE_FILE, download=download):
        tokenizer.chat_template = json.loads(own.read_bytes()).get("chat_template", tokenizer.chat_template)


def optional_file(model: str, name: str, revision: str | None = None, download: bool = True) -> Path | None:
    """Of a folder, or of a repo on the Hub."""
    path = cached_file(
        model, name, revision=revision, local_files_only=not download, _raise_exceptions_for_missing_entries=False
    )
    return Path(path) if path else None


def default_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """For a model that has none."""
    return opening_of(tokenizer) + _DEFAULT_TEMPLATE


def opening_of(tokenizer: PreTrainedTokenizerBase) -> str:
    """A template of ours begins with a BOS if the tokenizer puts one before a text."""
    return "{{ bos_token }}" if tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id] else ""


def bare_template(tokenizer: PreTrainedTokenizerBase) -> str | dict[str, str]:
    """The one that it writes chats in, without what a run or a mix has put before it."""
    template = tokenizer.chat_template or default_template(tokenizer)
    return {name: bare(each) for name, each in template.items()} if isinstance(template, dict) else bare(template)


def tokenizer_sha(tokenizer: PreTrainedTokenizerBase) -> str:
    """A hash of what the tokenizer does, which outlives a move, a re-save, a run, and an upgrade of the library."""
    return _sha(tokenizer, tokenizer.chat_template and bare_template(tokenizer))


def equivalent_shas(tokenizer: PreTrainedTokenizerBase) -> set[str]:
    """Having the default template is the same as having none."""
    template = bare_template(tokenizer)
    others = (None, template) if template == default_template(tokenizer) else ()
    return {tokenizer_sha(tokenizer), *(_sha(tokenizer, each) for each in others)}


def _sha(tokenizer: PreTrainedTokenizerBase, chat_template: object) -> str:
    # The library's serialisation changes between releases, so rules are covered by their effect on the vocabulary's
    # own words and on text that exercises case, accents, digits and white space.
    vocabulary = sorted((index, token) for token, index in tokenizer.get_vocab().items())
    words = "".join(token for _, token in vocabulary[:: max(1, len(vocabulary) // 2000)])
    trial = f"It's  1234567 O'CLOCK,\tcafé ﬁn\n\n    日本語 🙂 {words}"
    behaviour = [vocabulary, tokenizer(trial, verbose=False).input_ids, tokenizer.eos_token_id, chat_template]
    return hashlib.sha256(json.dumps(behaviour).encode()).hexdigest()


def _byte_tokenizer() -> PreTrainedTokenizerBase:
    """Ids 0 to 255 are the UTF-8 bytes, and 256 is EOS. It is an ordinary tokenizer, so an export needs no Plimsoll."""
    # The byte-level scheme spells a printable byte as itself, and the others, in order, from U+0100 up.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(char for char in alphabet if ord(char) > 255))
    vocabulary = {(chr(byte) if chr(byte) in alphabet else next(stand_ins)): byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END_OF_TEXT)
