"""A Llama-style model as a GGUF file. What llama.cpp would compute differently is refused, not approximated."""

import json
import logging
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Storage
from tokenizers import Regex, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from plimsoll.checkpoint.piecewise import LazyTensors
from plimsoll.checkpoint.saved import SavedModel
from plimsoll.errors import InputError
from plimsoll.release.loading import prompts_of, stop_ids, tokenizer_of
from plimsoll.release.options import GgufType

log = logging.getLogger(__name__)

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
# These only divide each frequency by a constant, which llama.cpp's llama reads from a tensor.
_RESCALED_ROPES = ("llama3", "linear")

_TRIAL = "It's  1234567 O'CLOCK, they'LL pay $5.50!\r\n\n\tcamelCase (café) ﬁn a/b.\n/ कि 日本語 🙂   42  "
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
# llama.cpp refuses a BPE without merges. Nothing can ever be merged into the halves of this one.
_IDLE_MERGE = "<never> <never>"


def write_gguf(saved: SavedModel, path: Path, name: str, kind: GgufType) -> None:
    architecture = _architecture(saved.blueprint.config)
    tokenizer = tokenizer_of(saved)
    vocabulary = Vocabulary(tokenizer)
    model, pieces = saved.empty(), saved.pieces()
    with closing(gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], use_temp_file=True)) as writer:
        writer.add_name(name)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "f32" else f"MOSTLY_{kind.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_shape(writer, model.config)
        vocabulary.add_to(writer, model.config.vocab_size, stop_ids(model, tokenizer, prompts_of(saved, tokenizer)))
        _add_tensors(writer, _tensors(model, pieces, architecture), Storage[kind.upper()])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _architecture(config: PreTrainedConfig) -> gguf.MODEL_ARCH:
    fix = "Export a transformers folder. llama.cpp's own convert_hf_to_gguf.py knows more kinds of model."
    if config.model_type not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise InputError(f"GGUF is written for the model types {known}, and this is {config.model_type}.", fix)
    architecture, rope = _ARCHITECTURES[config.model_type], config.rope_parameters["rope_type"]
    is_llama = architecture == gguf.MODEL_ARCH.LLAMA
    obstacles = {
        f"the activation {config.hidden_act}": config.hidden_act not in ("silu", "swish"),
        f"{rope} rotary scaling": rope != "default" and not (is_llama and rope in _RESCALED_ROPES),
        "biases in its attention": config.model_type == "qwen3" and config.attention_bias,
    }
    if obstacle := next((what for what, is_there in obstacles.items() if is_there), None):
        raise InputError(f"A {config.model_type} model with {obstacle} cannot be written as GGUF.", fix)
    return architecture


def _add_shape(writer: gguf.GGUFWriter, config: PreTrainedConfig) -> None:
    # llama.cpp gives these architectures no sliding window, so it is the same model only as far as one reaches.
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    writer.add_context_length(min(window, config.max_position_embeddings))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_width(config))
    writer.add_value_length(_head_width(config))
    writer.add_rope_dimension_count(_head_width(config))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _head_width(config: PreTrainedConfig) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _tensors(
    model: PreTrainedModel, pieces: LazyTensors, architecture: gguf.MODEL_ARCH
) -> Iterator[tuple[str, Tensor]]:
    """A tied head is left out, and llama.cpp then uses the embeddings."""
    config, width = model.config, _head_width(model.config)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, make in pieces.items():
        layer, _, role = name.rpartition(".")
        tensor = make()
        if architecture == gguf.MODEL_ARCH.LLAMA and layer.endswith((".q_proj", ".k_proj")):
            # transformers rotates channel i of a head with channel i + width / 2, and llama.cpp's llama with i + 1.
            tensor = tensor.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
        yield f"{names[layer]}.{role}", tensor
    if config.rope_parameters["rope_type"] in _RESCALED_ROPES:
        unscaled = config.rope_parameters["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        yield "rope_freqs.weight", unscaled / model.base_model.rotary_emb.inv_freq


def _add_tensors(writer: gguf.GGUFWriter, tensors: Iterator[tuple[str, Tensor]], wanted: Storage) -> None:
    block, misfits = gguf.GGML_QUANT_SIZES[wanted][0], 0
    for name, tensor in tensors:
        stored = Storage.F32 if tensor.dim() == 1 else Storage.F16 if tensor.shape[-1] % block else wanted
        misfits += tensor.dim() > 1 and stored != wanted
        if stored == Storage.F16 and tensor.abs().max() > np.finfo(np.float16).max:
            raise InputError(f"{name} has values beyond the range of f16.", "Use --gguf-type bf16.")
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), stored), raw_dtype=stored)
    if misfits:
        log.warning("%d matrices are stored in f16, because their rows are no multiple of %d long.", misfits, block)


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
        types = self._types(known)
        writer.add_token_types([types.get(index, gguf.TokenType.UNUSED) for index in range(rows)])
        if self._rule is None:
            self._add_sentencepiece(writer, tokens)
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._rule)
            writer.add_token_merges([" ".join(pair) for pair in self._model["merges"]] or [_IDLE_MERGE])
        # Left unnamed, the BOS would be whichever token has the id that llama.cpp assumes.
        writer.add_bos_token_id(stops[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
        writer.add_add_bos_token(tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id])
        writer.add_add_eos_token(False)
        for add, token in zip(
            (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False
        ):
            add(token)
        if tokenizer.chat_template:
            writer.add_chat_template(tokenizer.get_chat_template())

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

    def _types(self, known: dict[int, str]) -> dict[int, gguf.TokenType]:
        kinds, bytes_ = gguf.TokenType, _BYTE_TOKENS if self._rule is None else ()
        types = {index: kinds.BYTE if token in bytes_ else kinds.NORMAL for index, token in known.items()}
        added = self._tokenizer.added_tokens_decoder
        return types | {index: kinds.CONTROL if token.special else kinds.USER_DEFINED for index, token in added.items()}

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
