"""A tokenizer as a GGUF file holds it. One that llama.cpp would not follow is refused."""

import json
import re
from contextlib import suppress
from typing import Any

import gguf
from jinja2 import TemplateError
from tokenizers import Regex, models, pre_tokenizers
from transformers import PreTrainedTokenizerBase

from plimsoll.errors import InputError

_TRIAL = "It's  1234567 O'CLOCK, they'LL pay $5.50!\r\n\n\tcamelCase (café) ﬁn a/b.\n/ कि 日本語 🙂   42  "
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
# llama.cpp refuses a BPE without merges. Nothing can ever be merged into the halves of this one.
_IDLE_MERGE = "<never> <never>"
# llama.cpp prints no control token, and its parser of Gemma 4's reasoning and tool calls has to see these.
_PRINTED = frozenset({"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'})
# If a model's name has this in it, llama.cpp drops white space after added tokens, and fails without these four.
_PHI3_NAME = re.compile("(phi)-?(3)", re.IGNORECASE)
_PHI3_TOKENS = frozenset({"<unk>", "<s>", "</s>", "<|endoftext|>"})

_LEAD, _ENDINGS = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SIGNS, _SIGNS_OF_PATHS = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"


def _tiktoken_style(*patterns: str) -> Any:
    split = pre_tokenizers.Split(Regex("|".join([*patterns, r"\s*[\r\n]+|\s+(?!\S)|\s+"])), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
# By llama.cpp's name: how text is split, and whether a word that is a token skips the merges.
_RULES = {
    "gpt-2": (_GPT2, False),
    "smollm": (pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), _GPT2]), False),
    "qwen2": (_tiktoken_style(_WORD, _DIGIT, _SIGNS), False),
    "qwen35": (_tiktoken_style(_ENDINGS, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"), False),
    "dbrx": (_tiktoken_style(_WORD, _DIGITS, _SIGNS), False),
    "llama-bpe": (_tiktoken_style(_WORD, _DIGITS, _SIGNS), True),
    "tekken": (_tiktoken_style(_CASED_WORD, _DIGIT, _SIGNS_OF_PATHS), True),
    "gpt-4o": (_tiktoken_style(f"(?:{_CASED_WORD}){_ENDINGS}?", _DIGITS, _SIGNS_OF_PATHS), False),
}


class Vocabulary:
    """A tokenizer in GGUF's terms.

    A GGUF file holds the tokens, but only names the rule that splits text into words: llama.cpp has the rules built in.
    The rule is told by what the tokenizer does to a trial text, so one that the user has trained is recognised too.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, is_for_chats: bool) -> None:
        """Refuses a tokenizer that llama.cpp would not follow."""
        self._tokenizer, self._is_for_chats = tokenizer, is_for_chats
        self._model = json.loads(tokenizer.backend_tokenizer.to_str())["model"] if tokenizer.is_fast else {}
        if self._model.get("type") != "BPE":
            raise _unsupported("is not a BPE")
        self._rule = None if self._is_sentencepiece() else self._byte_level_rule()
        added = tokenizer.added_tokens_decoder.values()
        self._is_phi3 = any(token.rstrip for token in added) and tokenizer.get_vocab().keys() >= _PHI3_TOKENS
        if not self._is_phi3 and (token := self._token_that_strips()):
            raise _unsupported(f"drops the white space that the chat template puts beside {token}")

    def fitting_name(self, name: str) -> str:
        """For the model: the one under which llama.cpp reads these tokens rightly."""
        return f"{name} (phi3)" if self._is_phi3 else _PHI3_NAME.sub(r"\1 \2", name)

    def add_to(self, writer: gguf.GGUFWriter, rows: int, stops: list[int]) -> None:
        """`rows` is the number of embeddings, each of which needs a token."""
        tokenizer = self._tokenizer
        known = {index: token for token, index in tokenizer.get_vocab().items()}
        tokens = [known.get(index, f"[PAD{index}]") for index in range(rows)]
        writer.add_token_list(tokens)
        types = self._types(known, stops)
        writer.add_token_types([types.get(index, gguf.TokenType.UNUSED) for index in range(rows)])
        if self._rule is None:
            self._add_sentencepiece(writer, tokens)
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._rule)
            writer.add_token_merges([" ".join(pair) for pair in self._model["merges"]] or [_IDLE_MERGE])
        # Left unnamed, the BOS would be whichever token has the id that llama.cpp assumes.
        writer.add_bos_token_id(stops[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id)

    def _is_sentencepiece(self) -> bool:
        """As Llama 2 and Gemma have it: spaces are marked, nothing is split, and bytes stand in for the unknown."""
        marked = _TRIAL.replace(" ", _SPACE)
        has_bytes = self._model["byte_fallback"] and self._model["vocab"].keys() >= _BYTE_TOKENS
        return has_bytes and _words(self._tokenizer) in ([marked], [_SPACE + marked])

    def _byte_level_rule(self) -> str:
        is_plain = not (self._model["continuing_subword_prefix"] or self._model["end_of_word_suffix"])
        alike = {name: skips for name, (splitter, skips) in _RULES.items() if is_plain and self._splits_as(splitter)}
        if exact := [name for name, skips in alike.items() if skips == self._model["ignore_merges"]]:
            return exact[0]
        if alike and self._merges_make_every_token():
            return next(iter(alike))
        raise _unsupported(f"splits text otherwise than {', '.join(_RULES)} and SentencePiece do")

    def _splits_as(self, splitter: Any) -> bool:
        words, expected = _words(self._tokenizer), [word for word, _ in splitter.pre_tokenize_str(_TRIAL)]
        # Without merges, as in the byte tokenizer, it makes no difference where words end.
        return words == expected if self._model["merges"] else "".join(words) == "".join(expected)

    def _merges_make_every_token(self) -> bool:
        """Then it makes no difference whether a word that is a token skips them."""
        vocabulary = self._model["vocab"]
        merging = models.BPE(vocabulary, [tuple(pair) for pair in self._model["merges"]])
        return all(len(merging.tokenize(token)) == 1 for token in vocabulary.keys() - self._tokenizer.get_added_vocab())

    def _token_that_strips(self) -> str | None:
        chat = self._chat()
        for token in self._tokenizer.added_tokens_decoder.values():
            text = re.escape(token.content)
            if (token.lstrip and re.search(rf"\s{text}", chat)) or (token.rstrip and re.search(rf"{text}\s", chat)):
                return str(token.content)
        return None

    def _chat(self) -> str:
        """One in the model's template. Empty if it is not prompted so."""
        messages = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
        if self._is_for_chats:
            with suppress(TemplateError, TypeError, ValueError):
                return str(self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        return ""

    def _types(self, known: dict[int, str], stops: list[int]) -> dict[int, gguf.TokenType]:
        """An end marker is a control token even if it was added as a plain one, or it would be printed."""
        kinds, bytes_ = gguf.TokenType, _BYTE_TOKENS if self._rule is None else ()
        types = {index: kinds.BYTE if token in bytes_ else kinds.NORMAL for index, token in known.items()}
        for index, token in self._tokenizer.added_tokens_decoder.items():
            if index in stops or (token.special and token.content not in _PRINTED):
                types[index] = kinds.CONTROL
            # Gemma lists its runs of spaces as added tokens, and llama.cpp would print such a one with its marks.
            elif self._rule or _SPACE not in token.content:
                types[index] = kinds.USER_DEFINED
        return types

    def _add_sentencepiece(self, writer: gguf.GGUFWriter, tokens: list[str]) -> None:
        """llama.cpp joins the neighbours that make the token with the highest score, so earlier merges score higher."""
        merges = self._model["merges"]
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(self._marks_starts())
        if self._tokenizer.unk_token_id is not None:
            writer.add_unk_token_id(self._tokenizer.unk_token_id)

    def _marks_starts(self) -> bool:
        """llama.cpp puts a space at the start of a text and after each added token, or nowhere.

        Some tokenizers put it only at the start. A chat that begins with an added token then has none at all.
        """
        tokenizer, chat = self._tokenizer, self._chat()
        opener = next((token for token in tokenizer.get_added_vocab() if chat.startswith(token)), None)
        return _SPACE in "".join(tokenizer.tokenize(f"{opener}a")[1:]) if opener else marks_start(tokenizer)


def marks_start(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether it puts SentencePiece's space before a text."""
    return _words(tokenizer)[0].startswith(_SPACE)


def _words(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    backend = tokenizer.backend_tokenizer
    text = backend.normalizer.normalize_str(_TRIAL) if backend.normalizer else _TRIAL
    return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]


def _unsupported(reason: str) -> InputError:
    return InputError(
        f"The model's tokenizer {reason}, so llama.cpp would read a prompt as other tokens.",
        "Export a transformers folder. llama.cpp's own convert_hf_to_gguf.py knows more tokenizers.",
    )
