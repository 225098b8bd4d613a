"""A Llama-style model as a GGUF file. What llama.cpp would compute differently is refused, not approximated."""

import logging
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Storage
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from plimsoll.checkpoint.piecewise import LazyTensors
from plimsoll.checkpoint.saved import SavedModel
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.reading.rows import PromptFormat, RowError
from plimsoll.errors import InputError
from plimsoll.release.gguf_vocabulary import Vocabulary
from plimsoll.release.loading import prompts_of, stop_ids, tokenizer_of
from plimsoll.release.modelfile import modelfile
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


def write_gguf(saved: SavedModel, path: Path, name: str, kind: GgufType) -> None:
    architecture = _architecture(saved.blueprint.config)
    tokenizer = tokenizer_of(saved)
    vocabulary = Vocabulary(tokenizer)
    model, pieces, prompts = saved.empty(), saved.pieces(), prompts_of(saved, tokenizer)
    with closing(gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], use_temp_file=True)) as writer:
        writer.add_name(name)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "f32" else f"MOSTLY_{kind.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_shape(writer, model.config)
        stops = _stops(model, tokenizer, prompts)
        vocabulary.add_to(writer, model.config.vocab_size, stops)
        _add_stops(writer, stops)
        _add_prompting(writer, tokenizer, prompts)
        _add_tensors(writer, _tensors(model, pieces), Storage[kind.upper()])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def modelfile_for(saved: SavedModel, file_name: str) -> str | None:
    tokenizer = tokenizer_of(saved)
    prompts = prompts_of(saved, tokenizer)
    stops = _stops(saved.empty(), tokenizer, prompts)
    return modelfile(file_name, tokenizer, prompts, stops, _adds_bos(tokenizer, prompts))


class TensorLayout:
    """How a GGUF file names and orders a model's tensors."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self._architecture, self._width = _architecture(config), _head_width(config)
        self._names = gguf.get_tensor_name_map(self._architecture, config.num_hidden_layers)

    def name_of(self, name: str) -> str:
        layer, _, role = name.rpartition(".")
        return f"{self._names[layer]}.{role}"

    def stored(self, name: str, tensor: Tensor) -> Tensor:
        return self._transposed(name, tensor, (2, self._width // 2))

    def restored(self, name: str, tensor: Tensor) -> Tensor:
        return self._transposed(name, tensor, (self._width // 2, 2))

    def _transposed(self, name: str, tensor: Tensor, head: tuple[int, int]) -> Tensor:
        """transformers rotates channel i of a head with channel i + width / 2, and llama.cpp's llama with i + 1."""
        is_rotated = self._architecture == gguf.MODEL_ARCH.LLAMA and name.split(".")[-2] in ("q_proj", "k_proj")
        return tensor.unflatten(0, (-1, *head)).transpose(1, 2).flatten(0, 2) if is_rotated else tensor


def context_length(config: PreTrainedConfig) -> int:
    """llama.cpp gives these architectures no sliding window, so it is the same model only as far as one reaches."""
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    return int(min(window, config.max_position_embeddings))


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
    writer.add_context_length(context_length(config))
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


def _stops(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: PromptFormat) -> list[int]:
    """EOS, the end of a turn, and the rest. The file has the chat template whatever the run's data was."""
    of_a_chat, added = [], tokenizer.added_tokens_decoder
    if tokenizer.chat_template:
        with suppress(InputError, ValueError):  # There may be no default template, or one that takes no plain chat.
            of_a_chat = [token for token in Encoder(tokenizer).stop_ids(PromptFormat(kind="chat")) if token in added]
    return list(dict.fromkeys([tokenizer.eos_token_id, *of_a_chat, *stop_ids(model, tokenizer, prompts)]))


def _add_stops(writer: gguf.GGUFWriter, stops: list[int]) -> None:
    """llama.cpp stops at the tokens of these roles, and Ollama at those of the list."""
    roles = gguf.Keys.Tokenizer
    keys = (roles.EOS_ID, roles.EOT_ID, roles.EOM_ID, roles.FIM_PAD_ID, roles.FIM_REP_ID, roles.FIM_SEP_ID)
    for key, token in zip(keys, stops * 2 if len(stops) == 1 else stops, strict=False):
        writer.add_uint32(key, token)
    writer.add_array("tokenizer.ggml.eos_token_ids", stops)
    if len(stops) > len(keys):
        log.warning("llama.cpp can be given %d tokens to stop at, so it lacks %s.", len(keys), stops[len(keys) :])


def _add_prompting(writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerBase, prompts: PromptFormat) -> None:
    writer.add_add_bos_token(_adds_bos(tokenizer, prompts))
    writer.add_add_eos_token(False)
    if templates := tokenizer.chat_template:
        named = templates if isinstance(templates, dict) else {"default": templates}
        writer.add_chat_template([{"name": name, "template": template} for name, template in named.items()])


def _adds_bos(tokenizer: PreTrainedTokenizerBase, prompts: PromptFormat) -> bool:
    """llama.cpp would put one before a chat too, where in training the template alone decided."""
    starts = [tokenizer("a").input_ids]
    with suppress(InputError, RowError, ValueError):
        starts.append(Encoder(tokenizer).prompt_ids(prompts, "a"))
    return all(ids[:1] == [tokenizer.bos_token_id] for ids in starts)


def _tensors(model: PreTrainedModel, pieces: LazyTensors) -> Iterator[tuple[str, Tensor]]:
    """A tied head is left out, and llama.cpp then uses the embeddings."""
    config, width, layout = model.config, _head_width(model.config), TensorLayout(model.config)
    for name, make in pieces.items():
        yield layout.name_of(name), layout.stored(name, make())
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
        log.info("%d matrices are stored in f16, because their rows are no multiple of %d long.", misfits, block)
