"""A tokenizer as a GGUF file holds it. One that llama.cpp would not follow is refused."""

import json
from typing import Any

import gguf
from tokenizers import Regex, pre_tokenizers
from transformers import PreTrainedTokenizerBase

from plimsoll.errors import InputError

_TRIAL = "It's  1234567 O'CLOCK, they'LL pay $5.50!\r\n\n\tcamelCase (café) ﬁn a/b.\n/ कि 日本語 🙂   42  "
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
# llama.cpp refuses a BPE without merges. Nothing can ever be merged into the halves of this one.
_IDLE_MERGE = "<never> <never>"


def _tiktoken_style(digits: str) -> Any:
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
    rest = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    split = pre_tokenizers.Split(Regex(f"{words}|{digits}|{rest}"), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
# By llama.cpp's name: how text is split, and whether a word that is a token skips the merges.
_RULES = {
    "gpt-2": (_GPT2, False),
    "smollm": (pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), _GPT2]), False),
    "qwen2": (_tiktoken_style(r"\p{N}"), False),
    "dbrx": (_tiktoken_style(r"\p{N}{1,3}"), False),
    "llama-bpe": (_tiktoken_style(r"\p{N}{1,3}"), True),
}


class Vocabulary:
    """A tokenizer in GGUF's terms.

    A GGUF file holds the tokens, but only names the rule that splits text into words: llama.cpp has the rules built in.
    The rule is told by what the tokenizer does to a trial text, so one that the user has trained is recognised too.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Refuses a tokenizer that llama.cpp would not follow."""
        self._tokenizer = tokenizer
        self._model = json.loads(tokenizer.backend_tokenizer.to_str())["model"] if tokenizer.is_fast else {}
        if self._model.get("type") != "BPE":
            raise _unsupported("is not a BPE")
        self._rule = None if self._is_sentencepiece() else self._byte_level_rule()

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
        """As Llama 2 and Mistral have it: spaces are marked, nothing is split, and bytes stand in for the unknown."""
        marked = _TRIAL.replace(" ", _SPACE)
        has_bytes = self._model["byte_fallback"] and self._model["vocab"].keys() >= _BYTE_TOKENS
        return has_bytes and self._words() in ([marked], [_SPACE + marked])

    def _byte_level_rule(self) -> str:
        words = self._words()
        is_plain = not (self._model["continuing_subword_prefix"] or self._model["end_of_word_suffix"])
        for name, (splitter, skips_merges) in _RULES.items():
            expected = [word for word, _ in splitter.pre_tokenize_str(_TRIAL)]
            # Without merges, as in the byte tokenizer, it makes no difference where words end.
            splits_alike = words == expected if self._model["merges"] else "".join(words) == "".join(expected)
            if is_plain and splits_alike and self._model["ignore_merges"] == skips_merges:
                return name
        raise _unsupported(f"splits text otherwise than {', '.join(_RULES)} and SentencePiece do")

    def _words(self) -> list[str]:
        backend = self._tokenizer.backend_tokenizer
        text = backend.normalizer.normalize_str(_TRIAL) if backend.normalizer else _TRIAL
        return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]

    def _types(self, known: dict[int, str], stops: list[int]) -> dict[int, gguf.TokenType]:
        """An end marker is a control token even if it was added as a plain one, or it would be printed."""
        kinds, bytes_ = gguf.TokenType, _BYTE_TOKENS if self._rule is None else ()
        types = {index: kinds.BYTE if token in bytes_ else kinds.NORMAL for index, token in known.items()}
        added = self._tokenizer.added_tokens_decoder
        controls = {index for index, token in added.items() if token.special or index in stops}
        return types | {index: kinds.CONTROL if index in controls else kinds.USER_DEFINED for index in added}

    def _add_sentencepiece(self, writer: gguf.GGUFWriter, tokens: list[str]) -> None:
        """llama.cpp joins the neighbours that make the token with the highest score, so earlier merges score higher."""
        merges = self._model["merges"]
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(self._words()[0].startswith(_SPACE))
        if self._tokenizer.unk_token_id is not None:
            writer.add_unk_token_id(self._tokenizer.unk_token_id)


def _unsupported(reason: str) -> InputError:
    return InputError(
        f"The model's tokenizer {reason}, so llama.cpp would read a prompt as other tokens.",
        "Export a transformers folder. llama.cpp's own convert_hf_to_gguf.py knows more tokenizers.",
    )
